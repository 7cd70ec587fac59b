"""The experts of a mixture in transformers, which call whichever registered function their configuration names.

Models share configurations and pass them on, so the name is never written into one: a fused module gets a view of it.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from apex import _torch
from apex._fuse import guards, leaves, match, transformers
from apex._fuse.patterns import activation
from apex._ops import activation as kinds
from apex._ops import backend
from apex._ops.experts import EXPERTS, Spec, why_not_matrices

NAME = "experts"
_IMPLEMENTATION = "apex"
#: What ours stands in for. Any other is someone's choice, such as `generate`'s for decoding.
_REPLACED = (transformers.GROUPED_EXPERTS, transformers.AUTOMATIC_EXPERTS, _IMPLEMENTATION)
_FUNCTIONS = {functional.silu: kinds.SILU, functional.gelu: kinds.GELU_ERF, functional.relu: kinds.RELU}


class ConfigView:
    """A configuration that names our function. Pickles of fused models name this class, so it must keep its place."""

    __slots__ = ("_apex_config",)
    _apex_config: Any

    def __init__(self, config: Any) -> None:
        object.__setattr__(self, "_apex_config", config)
        transformers.experts_functions().register(_IMPLEMENTATION, _forward)

    @property
    def _experts_implementation(self) -> str | None:
        own = transformers.experts_implementation(self._apex_config)
        return _IMPLEMENTATION if own in _REPLACED else own

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # such as the configuration's own way of being copied
            raise AttributeError(name)
        return getattr(self._apex_config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._apex_config, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return ConfigView, (self._apex_config,)


def is_swapped(module: nn.Module) -> bool:
    return type(vars(module).get("config")) is ConfigView


def swap(module: Any) -> None:
    module.config = ConfigView(module.config)


def why_not_fused(module: Any) -> str | None:
    """What can be foreseen of its calls."""
    if reason := transformers.why_not_plain_experts(module):
        return reason
    if (name := _own_implementation(module)) not in _REPLACED:
        return f"its implementation is {name!r}; call set_experts_implementation({_REPLACED[0]!r}) before apex.fuse"
    gate_up, down = transformers.experts_matrices(module)
    kind = _kind_of(module.act_fn, torch.empty(0, 0, dtype=torch.float32, device="cpu"))
    if isinstance(kind, str):
        return kind
    shapes = match.full_shape(gate_up), match.full_shape(down)
    return why_not_matrices(Spec(kind, module.is_transposed), *shapes, gate_up.dtype, gate_up.device)


def _own_implementation(module: Any) -> str | None:
    config = module.config
    return transformers.experts_implementation(config._apex_config if type(config) is ConfigView else config)


def _kind_of(function: Any, x: Tensor) -> int | str:
    """The activation's number, or why it has none."""
    if not isinstance(function, nn.Module):
        return _FUNCTIONS.get(function, "its activation is not known")
    if not guards.may_skip(guards.answers_so_far(), function):
        return "its activation has hooks"
    found = None if _torch.children_of(function) else leaves.identify(function, x, backend.autocast_dtype(x))
    return found.kind if isinstance(found, activation.Match) else "its activation is not known"


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    own = _own_implementation(module)
    # The automatic one has a quicker way to decode. torch.compile fuses a module's own code itself.
    if not (torch.compiler.is_compiling() or (own == transformers.AUTOMATIC_EXPERTS and not module.training)):
        result = _fused(module, hidden_states, top_k_index, top_k_weights)
        if result is not None:
            return result
    function = transformers.experts_functions()[transformers.GROUPED_EXPERTS if own == _IMPLEMENTATION else own]
    return function(module, hidden_states, top_k_index, top_k_weights)


def _fused(module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor | None:
    if not backend.on_kernel(x) or transformers.why_not_plain_experts(module):
        return None
    matrices = transformers.experts_matrices(module)
    if not backend.on_kernel(*matrices):
        return None
    gate_up, down = backend.cast_like_linear(*matrices)
    cast = x if x.dtype == gate_up.dtype else x.to(gate_up.dtype)
    kind = _kind_of(module.act_fn, cast)
    if isinstance(kind, str):
        return None
    arguments = Spec(kind, module.is_transposed), cast, chosen, weights, gate_up, down
    if EXPERTS.why_not(*arguments):
        return None
    result = EXPERTS.apply(*arguments)
    return result if cast is x else result.to(x.dtype)
