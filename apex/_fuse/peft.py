"""All that apex.fuse knows of PEFT, which it does not import: what a LoRA layer will compute at its next call."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from apex import _torch
from apex._fuse import guards, transformers
from apex._fuse.patterns import fp8, linear, lora
from apex._fuse.tape import Tape
from apex._native import KERNEL_DTYPES

NAME = "LoRA"

# A version whose forward mentions anything else may have a feature that `_read` would overlook.
_KNOWN_NAMES = """_cast_input_dtype _check_forward_args _mixed_batch_forward VARIANT_KWARG_KEYS active_adapters
    base_layer disable_adapters dtype forward keys lora_A lora_B lora_dropout lora_variant merged pop scaling to
    unmerge weight"""
_LINEAR, _DROPOUT, _IDENTITY = map(guards.stock_forward, (nn.Linear, nn.Dropout, nn.Identity))
_HOOKED = "a part of it has hooks or a replaced forward"


class _Parts(NamedTuple):
    weight: Any
    bias: Any
    is_transposed: bool
    choice: Any  # the base layer's `fp8.CHOICE`, or None
    adapter: lora.Adapter | None  # None while it is disabled or merged


def owns(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")


def is_layer(module: nn.Module) -> bool:
    """Whether it wraps a layer with adapters of any kind."""
    return "base_layer" in _torch.children_of(module) and owns(module)


def record(tape: Tape, module: nn.Module, x: Any, may_skip: Callable[[nn.Module], bool]) -> Any:
    parts = _read(module, may_skip)
    if isinstance(parts, str):
        return NotImplemented
    if parts.adapter is None:
        if parts.choice:
            return fp8.record(tape, x, *parts[:4])
        return linear.record(tape, x, parts.weight, parts.bias, parts.is_transposed)
    if not (tape.autocast or _casts_input(module) or parts.adapter.a.dtype == parts.weight.dtype):
        return NotImplemented  # for torch's error
    return lora.record(tape, x, *parts)  # type: ignore[arg-type]


def obstacle(module: nn.Module) -> str | None:
    """Why the layer, as it stands, would run its own code."""
    parts = _read(module, _torch.may_skip_call)
    if isinstance(parts, str):
        return parts
    # FSDP2 has a plain weight in a DTensor's place during a call.
    if type(parts.weight).__name__ not in ("Tensor", "Parameter", "DTensor") or parts.weight.dtype not in KERNEL_DTYPES:
        return "its weight is quantised, or not of fp32, fp16 or bf16"
    return None


def _casts_input(module: nn.Module) -> bool:
    return vars(module).get("cast_input_dtype_enabled", True)


@functools.lru_cache(maxsize=256)
def _why_not_known(forward: Any) -> str | None:
    home = getattr(forward, "__globals__", {}).get("__name__")
    if (home, getattr(forward, "__qualname__", None)) != ("peft.tuners.lora.layer", "Linear.forward"):
        return "it is not LoRA on a plain linear layer"
    names = set(forward.__code__.co_names)
    is_known = "lora_variant" in names and names <= set(_KNOWN_NAMES.split())
    return None if is_known else "this version of PEFT has a LoRA that apex does not know; install peft 0.22"


def _read(module: Any, may_skip: Callable[[nn.Module], bool]) -> _Parts | str:
    """It follows the branches of PEFT's forward."""
    if reason := _why_not_known(guards.original_of(type(module)).forward):
        return reason
    children = _torch.children_of(module)
    base = children["base_layer"]
    forward, choice = type(base).forward, None
    if forward is not _LINEAR:
        forward, choice = guards.original_of(type(base)).forward, vars(base).get(fp8.CHOICE)
    is_transposed = forward is not _LINEAR
    if _torch.children_of(base) or (is_transposed and not transformers.is_conv1d(forward)):
        return f"its base layer is a {type(base).__name__}"
    if not may_skip(base):
        return _HOOKED
    if module.disable_adapters and module.merged:
        return "its next call takes the merged adapters out of the weight"
    adapter = None if module.disable_adapters or module.merged else _active_adapter(module, children, may_skip)
    if isinstance(adapter, str):
        return adapter
    return _Parts(_torch.tensor_of(base, "weight"), _torch.tensor_of(base, "bias"), is_transposed, choice, adapter)


def _active_adapter(module: Any, children: Any, may_skip: Callable[[nn.Module], bool]) -> lora.Adapter | str | None:
    all_a = _torch.children_of(children["lora_A"])
    names = [name for name in module.active_adapters if name in all_a]
    if len(names) != 1:
        return "several adapters are active" if names else None
    (name,) = names
    if name in module.lora_variant:
        return f"its adapter is a {type(module.lora_variant[name]).__name__}"
    a, b = all_a[name], _torch.children_of(children["lora_B"])[name]
    dropout, scale = _torch.children_of(children["lora_dropout"])[name], module.scaling[name]
    if not (_is_plain(a) and _is_plain(b)) or type(scale) not in (int, float):
        return "its adapter is not two linear layers without a bias, and a number"
    rate = _rate_of(dropout)
    if rate is None:
        return "its adapter has an unusual dropout"
    if not (may_skip(a) and may_skip(b) and may_skip(dropout)):
        return _HOOKED
    return lora.Adapter(_torch.tensor_of(a, "weight"), _torch.tensor_of(b, "weight"), scale, rate)


def _is_plain(layer: nn.Module) -> bool:
    return type(layer).forward is _LINEAR and not _torch.children_of(layer) and _torch.tensor_of(layer, "bias") is None


def _rate_of(dropout: Any) -> float | None:
    forward = type(dropout).forward
    if forward is _DROPOUT and type(dropout.p) in (int, float) and 0 <= dropout.p < 1 and not dropout.inplace:
        return dropout.p if dropout.training else 0.0
    return 0.0 if forward is _IDENTITY else None
