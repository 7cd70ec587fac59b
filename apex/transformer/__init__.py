"""Building blocks of Megatron-style transformers."""

from apex.transformer import functional
from apex.transformer.enums import AttnMaskType, AttnType, LayerType

__all__ = ["AttnMaskType", "AttnType", "LayerType", "functional"]
