import os

import pytest
import torch

if not torch.cuda.is_available():
    # Triton reads this when a kernel is defined, so it has to be set before any test imports one.
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
