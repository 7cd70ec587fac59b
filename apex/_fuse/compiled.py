"""The fused loss under torch.compile, which cannot trace deferred logits.

There the model's code computes its logits as usual, and a mode follows them to cross-entropy. The fused loss starts
from the head's input instead, so nothing uses the logits, and the compiler drops them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from apex._fuse import transformers
from apex._fuse.patterns import head as pattern


class _Term(NamedTuple):
    operands: list[Any]
    dtype: torch.dtype

    def checked(self) -> list[Any]:
        return self.operands


class _Follower(TorchFunctionMode):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight, self.is_fused = weight, False
        self.known: list[tuple[Tensor, pattern.Recipe]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        known = [(logits, recipe) for arg in args for logits, recipe in self.known if arg is logits]
        if known and function is functional.cross_entropy and args[0] is known[0][0]:
            options = pattern.loss_options(known[0][1], *args, **kwargs)
            if options is not None:
                self.is_fused = True
                return pattern.loss(known[0][1], options)
        result = function(*args, **kwargs)
        if function is functional.linear and len(args) == 3 and args[1] is self.weight:
            self.known.append((result, pattern.Recipe.of(_Term(list(args), result.dtype), result.shape)))  # type: ignore[arg-type]
        elif known and (result is None or isinstance(result, (Tensor, tuple, list))) and type(result) is not torch.Size:
            derived = pattern.derive(function, args, kwargs, known)
            if derived is None:  # it may have written to the logits, or made a view through which to do so
                self.known = []
            elif result is not known[0][0]:  # a cast or a reshape with nothing to do returns its argument
                self.known.append((result, derived[0]))  # type: ignore[arg-type]
        return result


def forward(original: Any, model: Any, head: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    follower = _Follower(getattr(head, "weight", None))  # type: ignore[arg-type]
    with follower:
        output = original.forward(model, *args, **kwargs)
    if follower.is_fused and transformers.is_output(output) and "logits" in output:
        transformers.set_field(output, "logits", None)
    return output
