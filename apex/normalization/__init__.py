"""Fused LayerNorm and RMSNorm."""

from apex.normalization.fused_add_norm import (
    FusedAddLayerNorm,
    FusedAddRMSNorm,
    fused_add_layer_norm,
    fused_add_rms_norm,
)
from apex.normalization.fused_layer_norm import FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm, MixedFusedRMSNorm

__all__ = [
    "FusedAddLayerNorm",
    "FusedAddRMSNorm",
    "FusedLayerNorm",
    "FusedRMSNorm",
    "MixedFusedLayerNorm",
    "MixedFusedRMSNorm",
    "fused_add_layer_norm",
    "fused_add_rms_norm",
]
