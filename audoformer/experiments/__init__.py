"""Many runs at once: the paper's tables, and sweeps."""
