"""Attention over a sliding window. Given the window as a mask, torch computes every score and then drops most.

Its flash kernel can skip them instead, but only takes the window's width. The model's code hints at that width, and
the mask confirms it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from apex import _torch
from apex._fuse import guards
from apex._fuse.tape import Tape, handles
from apex._ops import backend, capture


class Hint(NamedTuple):
    """How many keys before and after its own a query is said to see."""

    before: int
    after: int
    layer: int  # the id of the module that says so
    mask: Tensor  # of booleans


class _Finding(NamedTuple):
    question: tuple[Any, ...]
    is_window: bool
    layers: set[int]  # that have been told


# Looking at a mask waits for the GPU, so a model's layers share one look.
_findings = WeakIdKeyDictionary()


@handles(functional.scaled_dot_product_attention)
def _attention(
    tape: Tape, query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0.0,
    is_causal: bool = False, scale: float | None = None, **others: Any,
) -> Any:  # fmt: skip
    hint = tape.window
    if hint is None or attn_mask is not hint.mask or dropout_p or is_causal or others:
        return NotImplemented
    operands = tape.settle((query, key, value))
    if not all(map(tape.serves, operands)) or not _pays(hint, *operands):
        return NotImplemented
    query, key, value = backend.cast_like_linear(*operands)
    if not _has_flash_kernel(query, key, value) or not _is_confirmed(hint):
        return NotImplemented
    return _torch.window_attention(query, key, value, hint.before, hint.after, scale)


def _pays(hint: Hint, query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether the mask is of the usual kind, and the window leaves out half of the scores."""
    if query.dim() != 4 or not query.shape == key.shape == value.shape or not query.numel():
        return False
    (batch, _, length, _), mask = query.shape, hint.mask
    if mask.device != query.device or mask.shape not in ((1, 1, length, length), (batch, 1, length, length)):
        return False
    return sum(max(length - reach, 0) ** 2 for reach in (hint.before, hint.after)) > length**2


def _has_flash_kernel(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """For this build of torch, this card and these tensors; and the program has not ruled it out."""
    problem = torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, False, False)
    return query.shape[3] % 8 == 0 and torch.backends.cuda.can_use_flash_attention(problem)


def _is_confirmed(hint: Hint) -> bool:
    mask, may_read = hint.mask, capture.may_read(hint.mask)
    question, known = (hint.before, hint.after, may_read, *guards.versions([mask])), _findings.get(mask)
    # A layer that asks again begins a new pass, and a write through `.data` leaves the version as it was.
    if known is None or known.question != question or (may_read and hint.layer in known.layers):
        known = _findings[mask] = _Finding(question, capture.is_sure(_is_window, mask, hint.before, hint.after), set())
    known.layers.add(hint.layer)
    return known.is_window


def _is_window(mask: Tensor, before: int, after: int) -> bool:
    keys = torch.arange(mask.shape[3], device=mask.device)
    queries = keys.unsqueeze(1)
    return bool((mask == ((keys >= queries - before) & (keys <= queries + after))).all())
