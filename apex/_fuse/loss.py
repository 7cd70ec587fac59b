"""The fused forward of a model with a head: its own code, during which the head's linear layers defer their logits."""

import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor, nn

from apex import _torch
from apex._fuse import compiled, deferred, guards, transformers
from apex._fuse.patterns.head import Term
from apex._ops import backend

NAME = "linear cross-entropy"
#: Attributes of a fused model, which its pickles hold: the path of its head, and when it leaves out the logits.
HEAD, SKIPS = "_apex_head", "_apex_skips_logits"
Skips = Literal["never", "in training", "always"]

_SHARDERS = ("torch.distributed.", "deepspeed.")
_OWN_LOSS = "compute it with apex.losses.linear_cross_entropy, or pass keep_logits=True"
NO_HEAD = f"it has no output layer that get_output_embeddings names; {_OWN_LOSS}"
NO_LOSS = "its forward computes no loss; call F.cross_entropy there, or pass keep_logits=True"

#: By model: what `obstacle` said at its last step, and what became of that step's logits, then or since.
_last_steps: weakref.WeakKeyDictionary[nn.Module, tuple[str | None, deferred.Outcome]] = weakref.WeakKeyDictionary()
_warned: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def head_of(model: nn.Module) -> Any:
    path = vars(model).get(HEAD)
    if path is None:
        return transformers.head_of(model)
    return functools.reduce(lambda module, name: getattr(module, name, None), path.split("."), model)  # type: ignore[arg-type,return-value]


def _layers_of(head: nn.Module | None) -> list[nn.Linear]:
    """The plain linear layers that end a head: itself, or the base and the adapters of a wrapped one."""
    layers: list[Any] = [] if head is None else [part for part in head.modules() if isinstance(part, nn.Linear)]
    classes = max((layer.out_features for layer in layers), default=0)
    return [layer for layer in layers if layer.out_features == classes and type(layer).forward is guards.LINEAR]


def obstacle(model: nn.Module) -> str | None:
    """What can be seen without a step of why the loss will not be fused."""
    if vars(model).get(SKIPS) == "never":
        return "keep_logits is set"
    if transformers.is_taken_over(model):
        return "TRL computes it, with a chunked head of its own"
    head = head_of(model)
    if not _layers_of(head):
        return f"its head is a {type(head).__name__}, which has no plain nn.Linear; {_OWN_LOSS}"
    if any(not getattr(hook, "__module__", "").startswith(_SHARDERS) for hook in _torch.forward_hooks(head)):
        return "its head has a hook, which may read the logits; remove that, or pass keep_logits=True"
    if transformers.has_own_loss(model):
        return f"it has a loss function of its own; {_OWN_LOSS}"
    return transformers.why_logits_are_read()


def why_not_fused(model: nn.Module) -> str | None:
    """What the last step showed, unless the model has changed since."""
    expected = obstacle(model)
    then, outcome = _last_steps.get(model, (None, None))
    return _explain(outcome, expected) if outcome and then == expected else expected


def warn_once(model: nn.Module, reason: str) -> None:
    if model not in _warned:
        _warned.add(model)
        message = f"apex.fuse: {type(model).__name__}'s loss is not fused, so a step holds all its logits: {reason}"
        warnings.warn(message, stacklevel=3)


def forward(original: Any, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_ours = "skip_logits" in kwargs and not transformers.takes(model, "skip_logits")
    skip_logits, is_theirs = kwargs.pop("skip_logits") if is_ours else None, HEAD not in vars(model)
    if skip_logits and is_theirs and transformers.argument(model, "labels", args, kwargs) is None:
        raise ValueError("apex.fuse: skip_logits=True leaves only the loss, which needs labels; pass them too")
    if not (_skips_by_default(model, is_theirs, args, kwargs) if skip_logits is None else skip_logits):
        return original.forward(model, *args, **kwargs)
    head, is_read = head_of(model), not skip_logits and transformers.why_logits_are_read()
    if torch.compiler.is_compiling() and not is_read:
        return compiled.forward(original, model, head, args, kwargs)
    if torch.compiler.is_compiling() or _torch.is_transforming():
        return original.forward(model, *args, **kwargs)

    expected, outcome = obstacle(model), deferred.Outcome()
    layers = [] if is_read else _layers_of(head)
    if any(isinstance(vars(layer).get(_slot_of(layer)), _Deferring) for layer in layers):
        return original.forward(model, *args, **kwargs)  # a model around this one has seen to it
    with _deferring(head, layers, outcome, may_outlive=not is_theirs or expected is not None):
        output = original.forward(model, *args, **kwargs)

    reason = _explain(outcome, expected)
    _last_steps[model] = (expected, outcome)
    if reason is None:
        outcome.hand_out()
        # Any but a stock model of transformers keeps its logits, which are computed if they are ever used.
        is_stock = is_theirs and expected is None and transformers.is_output(output)
        return _replace(output, lambda logits: None) if is_stock or skip_logits else output
    warn_once(model, reason)
    outcome.compute_all(None)
    return _replace(output, deferred.Logits.compute)


def _skips_by_default(model: Any, is_theirs: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    skips = vars(model).get(SKIPS, "in training")
    if skips == "never" or (skips == "in training" and not (model.training and torch.is_grad_enabled())):
        return False
    return not is_theirs or transformers.asks_for_loss_alone(model, args, kwargs)


def _explain(outcome: deferred.Outcome, expected: str | None) -> str | None:
    if outcome.read_by is None and outcome.is_fused:
        return None
    if expected is not None:
        return expected
    if outcome.read_by is not None:
        return f"its logits go to {outcome.read_by}, which the fused loss does not cover; {_OWN_LOSS}"
    return NO_LOSS if outcome.was_deferred else f"its head ran under a checkpoint or on unusual tensors; {_OWN_LOSS}"


class _Deferring:
    """A linear layer's forward, for one call of its model."""

    def __init__(self, layer: nn.Linear, outcome: deferred.Outcome, copies: bool) -> None:
        self.layer, self.outcome, self.copies = layer, outcome, copies
        self.caller = _caller()

    def __call__(self, input: Any) -> Tensor:
        operands = (input, self.layer.weight, self.layer.bias)
        if self.caller == _caller() and backend.takes_function(*operands):
            (x, weight, _), dtype = operands, backend.autocast_dtype(input)
            dtypes = {dtype or x.dtype, *(dtype or each.dtype for each in operands if each is not None)}
            if len(dtypes) == 1 and x.shape[-1:] == weight.shape[1:] and x.device == weight.device and x.numel():
                term = Term(operands, dtypes.pop(), self.copies or not isinstance(weight, nn.Parameter))
                return deferred.defer(self.outcome, term, operands, (*x.shape[:-1], weight.shape[0]))
        return guards.LINEAR(self.layer, input)


def _caller() -> tuple[Any, ...]:
    """A checkpoint within the model would run the head again in backward, where nothing defers it."""
    return threading.get_ident(), torch.is_grad_enabled(), _torch.current_checkpoint()


def _slot_of(layer: nn.Module) -> str:
    """accelerate's hooks replace `forward`, and call what they found under another name."""
    return "_old_forward" if "_hf_hook" in vars(layer) else "forward"


@contextlib.contextmanager
def _deferring(
    head: nn.Module, layers: list[nn.Linear], outcome: deferred.Outcome, may_outlive: bool
) -> Iterator[None]:
    before = {}
    for layer in layers:
        own, slot = vars(layer), _slot_of(layer)
        if slot not in own or getattr(own[slot], "__func__", None) is guards.LINEAR:
            before[layer] = own.get(slot)
            # A sharder's hook frees the weight as soon as the layer returns.
            own[slot] = _Deferring(layer, outcome, may_outlive or _torch.has_hooks(layer) or _torch.has_hooks(head))
    try:
        yield
    finally:
        for layer, previous in before.items():
            if previous is None:
                del vars(layer)[_slot_of(layer)]
            else:
                vars(layer)[_slot_of(layer)] = previous


def _replace(output: Any, replacement: Callable[[deferred.Logits], Any]) -> Any:
    if transformers.is_output(output):
        for name, value in list(output.items()):
            if (new := _replace(value, replacement)) is not value:
                transformers.set_field(output, name, new)
        return output
    if isinstance(output, (Tensor, tuple, list, dict)) and any(
        isinstance(x, deferred.Logits) for x in _torch.leaves(output)
    ):
        return _torch.map_only(deferred.Logits, replacement, output)
    return output
