"""Keeps the FP8 casts of weights that have several backward passes in one optimizer step, as under accumulation.

Other weights are cast once for each layout anyway, and would only lose memory. Nothing here decides whether a cast is
current: torch does not report every write to a weight, so each forward pass checks that on the device.
"""

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from apex import _torch
from apex._ops import capture, fp8_casts


class _Key(NamedTuple):
    """Of weights that are cast as one matrix. Not by identity, since checkpointing hands backward other tensors."""

    addresses: tuple[int, ...]
    shapes: tuple[torch.Size, ...]
    dtype: torch.dtype
    device: torch.device
    rowwise: bool
    stacked: bool


#: Changes whenever more casts are kept, so that graphs are captured again with them.
generation = 0

_kept: dict[_Key, fp8_casts.Kept] = {}
# Since the last optimizer step: the weights that had a backward pass, and the memory of those that had more.
_used: set[_Key] = set()
_reused: dict[_Key, list[weakref.ref[UntypedStorage]]] = {}


def find(weights: Sequence[Tensor], rowwise: bool, stacked: bool) -> fp8_casts.Kept | None:
    """For one forward pass and its backward."""
    if not (fp8_casts.on_kernel(weights[0]) and _kept):  # in this order, so that torch.compile sets no guard on _kept
        return None
    # A graph that is not apex's would not keep the casts alive.
    if capture.current.asks is None and capture.is_capturing():
        return None
    kept = _kept.get(_key(weights, rowwise, stacked))
    return kept and kept._replace(hash=kept.stamps.new_empty(1))


def count_backward(weights: Sequence[Tensor], rowwise: bool, stacked: bool) -> None:
    if fp8_casts.on_kernel(weights[0]):
        _follow_optimizers()
        key = _key(weights, rowwise, stacked)
        if key in _used and key not in _reused:
            _reused[key] = [weakref.ref(weight.untyped_storage()) for weight in weights]
        _used.add(key)


def release(weights: Iterable[Tensor]) -> None:
    if _kept:
        plain = (each for each in weights if type(each) is torch.nn.Parameter and each.layout is torch.strided)
        addresses = set(map(Tensor.data_ptr, plain))
        for key in [key for key in list(_kept) if addresses.intersection(key.addresses)]:
            _kept.pop(key, None)


def _key(weights: Sequence[Tensor], rowwise: bool, stacked: bool) -> _Key:
    addresses, shapes = tuple(map(Tensor.data_ptr, weights)), tuple(map(Tensor.size, weights))
    return _Key(addresses, shapes, weights[0].dtype, weights[0].device, rowwise, stacked)


@functools.cache
def _follow_optimizers() -> None:
    _torch.after_every_step(_end_step)


def _end_step(*_: Any) -> None:
    """Only now does the optimizer's state exist, and is the step's peak known."""
    if torch.compiler.is_compiling():
        return
    _used.clear()
    if not _reused or capture.current.asks is not None or capture.is_capturing():
        return
    storages = {key: [each() for each in _reused.pop(key)] for key in list(_reused)}
    lasting: dict[_Key, Any] = {key: each for key, each in storages.items() if all(map(_holds, each, key.addresses))}
    for device in {key.device for key in lasting}:
        keys = [key for key in lasting if key.device == device and key not in _kept]
        # Half of what is spare is left for longer batches.
        if 2 * sum(shape.numel() for key in keys for shape in key.shapes) <= _spare_bytes(device) // 2:
            for key in keys:
                _keep(key, lasting[key])


def _holds(storage: UntypedStorage | None, address: int) -> bool:
    """False for a weight that was computed or gathered for its call, as FSDP2's are."""
    return storage is not None and 0 <= address - storage.data_ptr() < storage.nbytes()


def _spare_bytes(device: torch.device) -> int:
    """At worst the next step needs the peak so far on top of all that is now allocated, which is mostly new state."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    limit = min(free + torch.cuda.memory_reserved(device), allowed)
    return limit - torch.cuda.max_memory_reserved(device) - torch.cuda.memory_allocated(device)


def _keep(key: _Key, storages: list[UntypedStorage]) -> None:
    global generation
    _kept[key] = fp8_casts.new_kept(key.shapes, key.device, key.rowwise, key.stacked)
    generation += 1
    for storage in storages:
        weakref.finalize(storage, _kept.pop, key, None)
