"""Fused drop-in ops for domain adaptation. Importing them loads nothing but torch."""

from .mmd import CMKMMDLoss, MKMMDLoss, cmk_mmd, mk_mmd

__all__ = ["CMKMMDLoss", "MKMMDLoss", "cmk_mmd", "mk_mmd"]
