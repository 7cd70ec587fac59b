"""FastLayerNorm: the kernels of `apex.normalization` under another interface."""

from apex.contrib.layer_norm.layer_norm import FastLayerNorm

__all__ = ["FastLayerNorm"]
