"""Self-attention over sequences that are laid end to end."""

from apex.contrib.fmha.fmha import FMHAFun

__all__ = ["FMHAFun"]
