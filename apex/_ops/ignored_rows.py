"""Whether a head leaves its ignored rows out of its GEMMs. For that the host must know how many rows count.

Waiting for that number stops the host from running ahead of the GPU, so a head waits only if its recent batches were
worth it. The number itself is never guessed: without it, all rows are kept.
"""

import ctypes

import torch
from torch import Tensor

from apex._ops import backend, capture
from apex._ops.head_chunks import ROW_MULTIPLE, round_up

# Of the rows, what must be left out to pay for moving the rest, and for a wait as well.
_SHARE_FOR_MOVING, _SHARE_FOR_WAITING = 1 / 8, 1 / 4
# On a GPU, fewer multiplications than this in each GEMM take less time than the extra launches.
_LEAST_WORK = 1 << 34
# For how many calls one batch that was worth a wait makes the head wait.
_PATIENCE = 32


class Count:
    """How many labels are not ignored, on its way to the host."""

    def __init__(self, labels: Tensor, ignore_index: int) -> None:
        self.rows, self._arrival = labels.numel(), None
        self._number = (labels != ignore_index).sum().to("cpu", non_blocking=True)
        if labels.is_cuda:
            self._arrival = torch.cuda.current_stream(labels.device).record_event()
        # Read as plain memory: to whatever watches a later call, such as a capture, this tensor is none of its inputs.
        self._value = ctypes.c_int64.from_address(self._number.data_ptr())

    def wait(self) -> int:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self.last()

    def last(self) -> int:
        """For a caller that has waited for the whole GPU since."""
        return self._value.value


# By device and shape of the head: the latest call's count, and for how many more calls it waits.
_history: dict[tuple[torch.device, torch.Size], tuple[Count, int]] = {}


def rows_to_keep(labels: Tensor, ignore_index: int, weight: Tensor) -> int | None:
    """A number of rows that holds all that count, or None where all had better be kept."""
    if not capture.may_read(labels):
        return None if torch.compiler.is_compiling() else _rows_in_a_graph(labels, ignore_index, weight)
    rows, is_on_gpu = labels.numel(), backend.is_on_gpu(labels)
    least_skipped = max(rows * _SHARE_FOR_MOVING, _LEAST_WORK / max(weight.numel(), 1) if is_on_gpu else 1)
    if rows < least_skipped:
        return None
    count = Count(labels, ignore_index)
    # Where the user asks for determinism, not even the order of a sum may depend on earlier calls.
    if is_on_gpu and not torch.are_deterministic_algorithms_enabled() and not _is_worth_a_wait(count, weight):
        return None
    kept = round_up(count.wait(), ROW_MULTIPLE if is_on_gpu else 1)
    return kept if rows - kept >= least_skipped else None


def _rows_in_a_graph(labels: Tensor, ignore_index: int, weight: Tensor) -> int | None:
    """Each number needs a graph of its own, so there is just one: a quarter, which holds a masked language model's."""
    previous, _ = _history.get((weight.device, weight.shape), (None, 0))
    guarantees = capture.current.guarantees
    if guarantees is None or previous is None or previous.last() > previous.rows // 4:
        return None
    kept = round_up(max(labels.numel() // 4, 1), ROW_MULTIPLE)
    return kept if kept < labels.numel() and guarantees(_count_is_at_most, labels, ignore_index, kept) else None


def _count_is_at_most(labels: Tensor, ignore_index: int, rows: int) -> bool:
    return bool((labels != ignore_index).sum() <= rows)


def _is_worth_a_wait(count: Count, weight: Tensor) -> bool:
    """It goes by the call before, whose count has had a whole step to arrive."""
    key = (weight.device, weight.shape)
    if key not in _history:
        _history[key] = (count, 0)
        return True
    previous, patience = _history[key]
    if previous.wait() <= previous.rows * (1 - _SHARE_FOR_WAITING):
        patience = _PATIENCE
    _history[key] = (count, max(patience - 1, 0))
    return patience > 0


class Kept:
    """The rows of one call that enter the GEMMs: all, or those that count, in their order, and some that do not."""

    def __init__(self, labels: Tensor, ignore_index: int, weight: Tensor) -> None:
        self._rows, self._places = labels.shape[0], None
        if (kept := rows_to_keep(labels, ignore_index, weight)) is not None:
            self._places = (labels == ignore_index).to(torch.uint8).argsort(stable=True)[:kept]

    def of(self, values: Tensor) -> Tensor:
        return values if self._places is None else values.index_select(0, self._places)

    def put_back(self, values: Tensor, others: int = 0) -> Tensor:
        if self._places is None:
            return values
        return values.new_full((self._rows, *values.shape[1:]), others).index_copy_(0, self._places, values)
