"""The stages of `benchmarks.suite.train`."""
