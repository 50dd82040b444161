"""Timing, saving and reporting for the benchmarks. `benchmarks/conftest.py` offers it as fixtures."""
