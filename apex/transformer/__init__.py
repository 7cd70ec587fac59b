"""Building blocks of Megatron-style transformers. The parts that need torch.distributed load at their first use."""

import importlib
from types import ModuleType

from apex.transformer import functional
from apex.transformer.enums import AttnMaskType, AttnType, LayerType

_LAZY = ("amp", "layers", "log_util", "microbatches", "parallel_state", "pipeline_parallel", "tensor_parallel", "utils")

__all__ = ["AttnMaskType", "AttnType", "LayerType", "functional", *_LAZY]


def __getattr__(name: str) -> ModuleType:
    if name in _LAZY:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
