"""Modules with the constructors, calls and values of other libraries' MMD losses, on the fused kernel."""

from .deepda import LMMD_loss, LMMDLoss, MMDLoss
from .tllib import GaussianKernel, MultipleKernelMaximumMeanDiscrepancy

__all__ = ["GaussianKernel", "LMMDLoss", "LMMD_loss", "MMDLoss", "MultipleKernelMaximumMeanDiscrepancy"]
