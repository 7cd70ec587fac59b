"""What fused code asks before it does a module's arithmetic in place of calling the module."""

import dis
import functools
import re
import weakref
from collections.abc import Iterable
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from apex import _torch

#: Why a module cannot be given a subclass, or be traced as one.
READS_CLASS = "its forward asks for its exact class, which fusing would change"

_answers: weakref.WeakKeyDictionary[Any, dict[int, bool]] = weakref.WeakKeyDictionary()


def original_of(cls: Any) -> Any:
    """The class that a fused one was made from, even under a subclass such as FSDP's; any other as it is."""
    try:
        return getattr(cls.forward, "_apex_original", cls)
    except AttributeError:  # a scripted module's class has no forward to read
        return nn.Module


def is_wrapped(forward: Any) -> bool:
    """Whether it is a fused class's forward under a decorator, which has copied that one's attributes."""
    return getattr(forward, "_apex_forward", forward) is not forward


def reads_its_class(forward: Any) -> bool:
    """Whether it or a decorator of it could act otherwise in a subclass, as after `if type(self) is Block`."""
    return type(forward) is FunctionType and (
        _takes_class(forward.__code__) or reads_its_class(getattr(forward, "__wrapped__", None))
    )


@functools.lru_cache(maxsize=1024)
def _takes_class(code: CodeType) -> bool:
    """Or that class's `forward`. To read another attribute of it, or to format it, gives what it gave before."""
    if not code.co_argcount or {"type", "__class__"}.isdisjoint(code.co_names):
        return False
    own, text = code.co_varnames[0], " ".join(filter(None, map(_word_of, dis.get_instructions(code))))
    return bool(re.search(rf"(?<!\S)(type {own} \(\)|{own} \.__class__) (\.forward |[^.{{])", text))


def _word_of(instruction: dis.Instruction) -> str:
    """The same on every version of Python."""
    name, value = instruction.opname, instruction.argval
    if name in ("PUSH_NULL", "PRECALL", "EXTENDED_ARG"):
        return ""
    if name in ("LOAD_ATTR", "LOAD_METHOD"):
        return f".{value}"
    if "LOAD_FAST" in name or name in ("LOAD_GLOBAL", "LOAD_DEREF"):
        return " ".join(value) if isinstance(value, tuple) else value
    return "()" if name.startswith("CALL") else "{}" if name.startswith(("FORMAT", "CONVERT")) else "?"


class _Unannounced:
    def __init_subclass__(cls) -> None:
        """Comes before the original's, which may enter each subclass in a registry."""


def subclass(original: Any, members: dict[str, Any], is_announced: bool = False) -> Any:
    has_hook = not is_announced and isinstance(original.__init_subclass__, MethodType)
    return type(original.__name__, (_Unannounced, original) if has_hook else (original,), members)


def stock_forward(cls: Any) -> Any:
    """torch's own forward of one of its classes; None if that was patched before apex was imported."""
    return cls.forward if getattr(cls.forward, "__globals__", {}).get("__name__") == cls.__module__ else None


LINEAR = stock_forward(nn.Linear)


def answers_so_far() -> dict[int, bool] | None:
    """Under an activation checkpoint: by a module's id, whether its call was skipped.

    The recomputation must save the tensors that the forward pass did, even if a hook has come or gone since.
    """
    checkpoint = _torch.current_checkpoint()
    return None if checkpoint is None else _answers.setdefault(checkpoint, {})


def may_skip(answers: dict[int, bool] | None, module: Any) -> bool:
    """Whether the module need not be called as usual. An earlier answer, from `answers_so_far`, stands."""
    skips = _torch.may_skip_call(module)
    return skips if answers is None else answers.setdefault(id(module), skips)


def versions(tensors: Iterable[Any]) -> list[int]:
    """Whoever computes from these later first checks that none was changed in place."""
    return [_torch.version(x) for x in tensors if x is not None and not x.is_inference()]
