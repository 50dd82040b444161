"""A residual add, a running average of the branch and the next LayerNorm, in one pass."""

from audoformer_kernels.ema_norm.api import add_ema_norm, resolve_backend

__all__ = ["add_ema_norm", "resolve_backend"]
