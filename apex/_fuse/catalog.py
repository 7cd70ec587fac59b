"""The classes that have a fused form. They are listed by name, so that transformers is never imported for them."""

import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from apex._fuse import activations, gpt2, guards, loss, norms, rotary

# The fused forms restate what these versions' modules compute.
_OLDEST_TRANSFORMERS, _NEXT_TRANSFORMERS = (4, 57), (6, 0)


class Form(NamedTuple):
    name: str
    make_forward: Callable[[Any], Callable[..., Any]]  # given the original class
    obstacle: Callable[[Any], str | None] = lambda module: None  # why this module cannot use the form just now


LOSS = Form("linear cross-entropy", loss.make_forward, loss.obstacle)

_FORMS = {
    gpt2.LAYER_NORM: Form("LayerNorm", lambda _: norms.layer_norm),
    "torch.nn.modules.normalization.RMSNorm": Form("RMSNorm", lambda _: norms.rms_norm),
    "torch.nn.modules.normalization.GroupNorm": Form("GroupNorm", lambda _: norms.group_norm),
    gpt2.GELU: Form("GELU", lambda _: activations.gelu),
    f"{gpt2.PREFIX}Block": Form("GPT-2 block", gpt2.make_forward, gpt2.obstacle),
    f"{gpt2.PREFIX}LMHeadModel": LOSS,
}
# For each block, the children whose output goes into linear layers and nowhere else.
_FEEDERS = {f"{gpt2.PREFIX}Block": ("ln_1", "ln_2"), f"{gpt2.PREFIX}MLP": ("act",)}

for _family in ("Llama", "Mistral", "Qwen2", "Qwen3"):
    _prefix = f"transformers.models.{_family.lower()}.modeling_{_family.lower()}.{_family}"
    _FORMS[f"{_prefix}RMSNorm"] = Form("RMSNorm", norms.make_llama_forward)
    _FORMS[f"{_prefix}MLP"] = Form("SwiGLU", activations.make_swiglu_forward, activations.swiglu_obstacle)
    _FORMS[f"{_prefix}Attention"] = Form("rotary embedding", rotary.make_forward, rotary.obstacle)
    _FORMS[f"{_prefix}ForCausalLM"] = LOSS
    _FEEDERS[f"{_prefix}DecoderLayer"] = ("input_layernorm", "post_attention_layernorm")


def form_of(cls: type) -> Form | None:
    return _FORMS.get(guards.name_of(cls))


def feeders_of(module: nn.Module) -> tuple[str, ...]:
    names = _FEEDERS.get(guards.name_of(type(module)), ())
    return () if not names or unfamiliar(module) else names


def unfamiliar(module: nn.Module) -> str | None:
    """Why a module of a listed class may not compute what that class is known to."""
    if "forward" in vars(module):
        return "its forward has been replaced; call apex.fuse before whatever wraps it"
    return unfamiliar_class(guards.original_of(type(module)))


def unfamiliar_class(cls: Any) -> str | None:
    if cls.__module__.startswith("transformers."):
        version = sys.modules["transformers"].__version__
        if not _OLDEST_TRANSFORMERS <= tuple(map(int, re.findall(r"\d+", version)[:2])) < _NEXT_TRANSFORMERS:
            return f"transformers is {version}, and the fused forms are for 4.57 and 5"
    return guards.why_patched(cls)
