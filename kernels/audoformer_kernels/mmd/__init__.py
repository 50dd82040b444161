"""Multi-kernel maximum mean discrepancy, plain and class-conditional."""

from .api import cmk_mmd, mk_mmd
from .backends import resolve_backend
from .modules import CMKMMDLoss, MKMMDLoss

__all__ = ["CMKMMDLoss", "MKMMDLoss", "cmk_mmd", "mk_mmd", "resolve_backend"]
