"""How many microbatches make one step: the global batch size over (microbatch size × data-parallel size)."""

import abc
from collections.abc import Sequence

from apex.transformer.log_util import get_transformer_logger

_logger = get_transformer_logger(__name__)


class NumMicroBatchesCalculator(abc.ABC):
    num_micro_batches: int
    current_global_batch_size: int
    micro_batch_size: int

    def get(self) -> int:
        return self.num_micro_batches

    def get_current_global_batch_size(self) -> int:
        return self.current_global_batch_size

    @abc.abstractmethod
    def update(self, consumed_samples: int, consistency_check: bool) -> None:
        """Moves to the batch size that holds after so many samples."""


def _check_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if size < 1:
            raise AssertionError(f"{name} is {size}; it must be at least 1")


def _check_divides(global_batch_size: int, micro_batch_size: int, data_parallel_size: int) -> None:
    if global_batch_size % (micro_batch_size * data_parallel_size):
        raise AssertionError(
            f"the global batch size {global_batch_size} must be a multiple of the microbatch size {micro_batch_size}"
            f" times the data-parallel size {data_parallel_size}"
        )


class ConstantNumMicroBatches(NumMicroBatchesCalculator):
    def __init__(self, global_batch_size: int, micro_batch_size: int, data_parallel_size: int) -> None:
        _check_positive(
            global_batch_size=global_batch_size,
            micro_batch_size=micro_batch_size,
            data_parallel_size=data_parallel_size,
        )
        _check_divides(global_batch_size, micro_batch_size, data_parallel_size)
        self.micro_batch_size = micro_batch_size
        self.current_global_batch_size = global_batch_size
        self.num_micro_batches = global_batch_size // (micro_batch_size * data_parallel_size)

    def update(self, consumed_samples: int, consistency_check: bool) -> None:
        """Does nothing: the size is constant."""


class RampupBatchsizeNumMicroBatches(NumMicroBatchesCalculator):
    """Grows the global batch from `start_batch_size` in equal increments, spread evenly over `ramup_samples`."""

    def __init__(
        self,
        start_batch_size: int,
        batch_size_increment: int,
        ramup_samples: int,
        global_batch_size: int,
        micro_batch_size: int,
        data_parallel_size: int,
    ) -> None:
        _check_positive(
            start_batch_size=start_batch_size,
            batch_size_increment=batch_size_increment,
            micro_batch_size=micro_batch_size,
            data_parallel_size=data_parallel_size,
        )
        if ramup_samples < 0:
            raise AssertionError(f"the ramp-up lasts {ramup_samples} samples; it must last 0 or more")
        if global_batch_size < start_batch_size or (global_batch_size - start_batch_size) % batch_size_increment:
            raise AssertionError(
                f"the global batch size {global_batch_size} must be the starting size {start_batch_size} plus a whole"
                f" number of increments of {batch_size_increment}"
            )
        self.start_batch_size = start_batch_size
        self.batch_size_increment = batch_size_increment
        self.ramup_samples = ramup_samples
        self.global_batch_size = global_batch_size
        self.micro_batch_size = micro_batch_size
        self.data_parallel_size = data_parallel_size
        self.update(0, False)

    def update(self, consumed_samples: int, consistency_check: bool) -> None:
        size = self.global_batch_size
        if consumed_samples < self.ramup_samples:
            increments = (size - self.start_batch_size) // self.batch_size_increment
            taken = int(consumed_samples * increments // self.ramup_samples)
            size = self.start_batch_size + taken * self.batch_size_increment
        if consistency_check:
            _check_divides(size, self.micro_batch_size, self.data_parallel_size)
        self.current_global_batch_size = size
        self.num_micro_batches = size // (self.micro_batch_size * self.data_parallel_size)


def build_num_microbatches_calculator(
    rank: int,
    rampup_batch_size: Sequence[int | str] | None,
    global_batch_size: int,
    micro_batch_size: int,
    data_parallel_size: int,
) -> NumMicroBatchesCalculator:
    """A constant calculator, or one that ramps up by [start, increment, samples]. Rank 0 logs the choice."""
    sizes = global_batch_size, micro_batch_size, data_parallel_size
    calculator: NumMicroBatchesCalculator
    if rampup_batch_size is None:
        calculator = ConstantNumMicroBatches(*sizes)
    elif len(rampup_batch_size) == 3:
        start, increment, samples = map(int, rampup_batch_size)
        calculator = RampupBatchsizeNumMicroBatches(start, increment, samples, *sizes)
    else:
        raise AssertionError(f"rampup_batch_size is {rampup_batch_size}; pass [start, increment, samples] or None")
    if rank == 0:
        _logger.info("%s starts at %d microbatches", type(calculator).__name__, calculator.get())
    return calculator
