"""What fused code asks before it does a module's arithmetic in place of calling the module."""

import weakref
from typing import Any

from apex import _torch

_answers: weakref.WeakKeyDictionary[Any, dict[int, bool]] = weakref.WeakKeyDictionary()


def original_of(cls: Any) -> Any:
    """The class that a fused one was made from, even under a subclass such as FSDP's; any other as it is."""
    return getattr(cls.forward, "_apex_original", cls)


def stock_forward(cls: Any) -> Any:
    """torch's own forward of one of its classes; None if that was patched before apex was imported."""
    return cls.forward if getattr(cls.forward, "__globals__", {}).get("__name__") == cls.__module__ else None


def answers_so_far() -> dict[int, bool] | None:
    """Under an activation checkpoint: by a module's id, whether its call was skipped.

    The recomputation must save the tensors that the forward pass did, even if a hook has come or gone since.
    """
    checkpoint = _torch.current_checkpoint()
    return None if checkpoint is None else _answers.setdefault(checkpoint, {})
