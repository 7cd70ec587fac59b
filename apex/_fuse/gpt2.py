"""The fused forward of GPT-2's block. Its attention, with the cache and the masks, stays transformers' own code."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from apex._fuse import cache, guards
from apex._ops import backend, gpt2_block

PREFIX = "transformers.models.gpt2.modeling_gpt2.GPT2"
GELU = "transformers.activations.NewGELUActivation"
LAYER_NORM = "torch.nn.modules.normalization.LayerNorm"
_CONV1D, _DROPOUT = "transformers.pytorch_utils.Conv1D", "torch.nn.modules.dropout.Dropout"

# The modules that the fused form does not call, and their classes. A parent comes before its children.
_PARTS = {
    "ln_1": LAYER_NORM,
    "attn": f"{PREFIX}Attention",
    "attn.c_attn": _CONV1D,
    "attn.c_proj": _CONV1D,
    "attn.resid_dropout": _DROPOUT,
    "ln_2": LAYER_NORM,
    "mlp": f"{PREFIX}MLP",
    "mlp.c_fc": _CONV1D,
    "mlp.act": GELU,
    "mlp.c_proj": _CONV1D,
    "mlp.dropout": _DROPOUT,
}
_PLACES = [(name, *name.rpartition(".")[::2]) for name in _PARTS]
_WITH_PARAMETERS = ("ln_1", "ln_2", "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")


def obstacle(block: Any) -> str | None:
    parts = _parts_of(block)
    return parts if isinstance(parts, str) else None


def _parts_of(block: Any) -> dict[str, Any] | str:
    """The modules by name, or why one of them must be called."""
    parts = {"": block}
    for name, parent, child in _PLACES:
        part = parts[name] = parts[parent]._modules.get(child)
        kind: type = type(part)
        if reason := _why_unknown(name, kind, getattr(kind, "forward", None)):
            return reason
        calls_hooks = name == "attn" and all(map(_records_weights, part._forward_hooks.values()))
        if reason := guards.why_it_must_run(part, calls_hooks):
            return f"{name} {reason}"
    return _why_foreign(parts["attn"]) or parts


def _records_weights(hook: Any) -> bool:
    """Whether it is the hook that transformers leaves on each attention once any call has asked for extra outputs."""
    if getattr(hook, "__name__", "") != "output_capturing_hook" or not guards.is_stock(hook):
        return False
    values = (cell.cell_contents for cell in hook.__closure__ or ())
    captured = dict(zip(hook.__code__.co_freevars, values, strict=True))
    return (captured.get("key"), captured.get("index")) == ("attentions", 1)


def _why_foreign(attention: Any) -> str | None:
    """An attention function is given the module, and a user's might tell it from its twin."""
    names, chosen = vars(sys.modules[type(attention).__module__]), attention.config._attn_implementation
    function = names["ALL_ATTENTION_FUNCTIONS"].get(chosen) or names["eager_attention_forward"]
    return None if guards.is_stock(function) else f"its attention function, {chosen!r}, is not transformers' own"


@functools.lru_cache
def _why_unknown(name: str, kind: type, forward: Any) -> str | None:
    """`forward` is in the cache's key, so that a later patch is noticed."""
    if guards.name_of(kind) != _PARTS[name]:
        return f"{name} is a {kind.__name__}, not a plain {_PARTS[name].rpartition('.')[2]}"
    return guards.why_patched(guards.original_of(kind))


def make_forward(original: Any) -> Callable[..., Any]:
    signature = inspect.signature(original.forward)
    names = guards.positional_names(signature)
    cache_name = names[1]  # which differs between versions, as does the result
    returns_tuple = "output_attentions" in names

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = guards.by_name(names, args, kwargs)
        x, _ = given.pop("hidden_states", None), given.pop("encoder_attention_mask", None)
        is_plain = given.pop("encoder_hidden_states", None) is None and not given.get("output_attentions")
        # A checkpoint's recomputation must take the path that forward took, even after `eval()`.
        if (self.training or torch.is_grad_enabled()) and is_plain and guards.on_kernel(x):
            given[cache_name] = cache.without_copies(given.get(cache_name))
            if (y := _fused(self, x, given)) is not None:
                return (y,) if returns_tuple else y
        return original.forward(self, *args, **kwargs)

    forward.__signature__ = signature  # type: ignore[attr-defined]
    return forward


def _fused(block: Any, x: Tensor, for_attention: dict[str, Any]) -> Tensor | None:
    """None where the block's own code must give the result, or the error."""
    if isinstance(parts := _parts_of(block), str):
        return None
    first, second = parts["ln_1"], parts["ln_2"]
    if x.dim() != 3 or not first.normalized_shape == second.normalized_shape == x.shape[2:]:
        return None
    parameters = [tensor for name in _WITH_PARAMETERS for tensor in (parts[name].weight, parts[name].bias)]
    dtype = guards.autocast_dtype(x)
    # The residual sums must keep x's dtype.
    allowed = {dtype, torch.float32} if dtype else {x.dtype}
    if not {getattr(tensor, "dtype", None) for tensor in (x, *parameters)} <= allowed:
        return None
    if not backend.takes_function(*parameters):
        return None
    rates = (_rate_of(parts["attn.resid_dropout"]), _rate_of(parts["mlp.dropout"]))
    settings = gpt2_block.Settings(dtype or x.dtype, (first.eps, second.eps), rates, x.is_cuda)
    return gpt2_block.block(x, parameters, settings, functools.partial(_attend, parts["attn"], for_attention))


def _rate_of(dropout: Any) -> float:
    return dropout.p if dropout.training else 0.0


def _attend(attention: Any, arguments: dict[str, Any], qkv: Tensor) -> Tensor:
    """Runs a twin of the module that takes the projected input, and returns what is still to be projected."""
    twin = object.__new__(type(attention))
    vars(twin).update(vars(attention), c_attn=_unchanged, c_proj=_unchanged, resid_dropout=_unchanged)
    result = twin.forward(qkv, **arguments)
    for hook in attention._forward_hooks.values():  # each of which `_records_weights`
        hook(attention, (), result)
    return result[0]


def _unchanged(x: Tensor) -> Tensor:
    return x
