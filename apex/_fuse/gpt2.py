"""The training forward of GPT-2's block. Its attention, with the cache and the masks, stays transformers' own code."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from apex._fuse import guards
from apex._ops import gpt2_block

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
_NORMS, _DROPOUTS = ("ln_1", "ln_2"), ("attn.resid_dropout", "mlp.dropout")
_LAYERS = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")


def obstacle(block: Any) -> str | None:
    parts = _parts_of(block)
    return parts if isinstance(parts, str) else None


def _parts_of(block: Any) -> dict[str, Any] | str:
    """The modules by name, or why one of them must be called."""
    parts = {"": block}
    for name in _PARTS:
        parent, _, child = name.rpartition(".")
        part = parts[name] = parts[parent]._modules.get(child)
        kind = guards.original_of(type(part))
        if reason := _why_unknown(name, kind, getattr(kind, "forward", None)):
            return reason
        if reason := guards.why_it_must_run(part):
            return f"{name} {reason}"
    return parts


@functools.lru_cache
def _why_unknown(name: str, kind: type, forward: Any) -> str | None:
    """`forward` is in the cache's key, so that a later patch is noticed."""
    if guards.name_of(kind) != _PARTS[name]:
        return f"{name} is a {kind.__name__}, not a plain {_PARTS[name].rpartition('.')[2]}"
    return guards.why_patched(kind)


def make_forward(original: Any) -> Callable[..., Any]:
    signature = inspect.signature(original.forward)
    names = guards.positional_names(signature)
    returns_tuple = "output_attentions" in names  # in older versions

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = guards.by_name(names, args, kwargs)
        if self.training and given and not given.get("output_attentions"):
            x, _ = given.pop("hidden_states", None), given.pop("encoder_attention_mask", None)
            if given.pop("encoder_hidden_states", None) is None and (y := _fused(self, x, given)) is not None:
                return (y,) if returns_tuple else y
        return original.forward(self, *args, **kwargs)

    forward.__signature__ = signature  # type: ignore[attr-defined]
    return forward


def _fused(block: Any, x: Any, for_attention: dict[str, Any]) -> Tensor | None:
    """None where the block's own code must give the result, or the error."""
    if not guards.on_kernel(x) or isinstance(parts := _parts_of(block), str):
        return None
    norms, layers = (
        [tensor for name in names for tensor in (parts[name].weight, parts[name].bias)] for names in (_NORMS, _LAYERS)
    )
    narrow = guards.autocast_dtype(x)
    if not (_fits(x, norms, layers, narrow) and guards.on_kernel(x, *norms, *layers)):
        return None
    settings = gpt2_block.Settings(
        narrow or x.dtype,
        (parts["ln_1"].eps, parts["ln_2"].eps),
        tuple(parts[name].p if parts[name].training else 0.0 for name in _DROPOUTS),  # type: ignore[arg-type]
        x.is_cuda,
    )
    attention = _without_projections(parts["attn"])
    return gpt2_block.block(x, norms, layers, settings, lambda qkv: attention.forward(qkv, **for_attention)[0])


def _fits(x: Tensor, norms: list[Any], layers: list[Any], narrow: Any) -> bool:
    width = x.shape[2:]
    if x.dim() != 3 or any(tensor is None for tensor in norms + layers) or any(norm.shape != width for norm in norms):
        return False
    if narrow:  # the residual sums must keep x's dtype
        return x.dtype == narrow or x.itemsize == 4
    return all(tensor.dtype == x.dtype for tensor in norms + layers)


def _without_projections(attention: Any) -> Any:
    """A twin that takes the projected input, and returns what is still to be projected."""
    twin = object.__new__(type(attention))
    vars(twin).update(vars(attention), c_attn=_unchanged, c_proj=_unchanged, resid_dropout=_unchanged)
    return twin


def _unchanged(x: Tensor) -> Tensor:
    return x
