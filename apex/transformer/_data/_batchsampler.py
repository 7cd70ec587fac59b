"""Each sampler yields one data-parallel rank's lists of indices, and can resume after `consumed_samples`."""

from collections.abc import Iterator

import torch


class _Sampler:
    _error: type[Exception]

    def __init__(
        self,
        total_samples: int,
        consumed_samples: int,
        local_minibatch_size: int,
        data_parallel_rank: int,
        data_parallel_size: int,
    ) -> None:
        self._check_positive("total_samples", total_samples)
        self._check_positive("data_parallel_size", data_parallel_size)
        if consumed_samples < 0:
            raise self._error(f"consumed_samples is {consumed_samples}; it must be 0 or more")
        if not 0 <= data_parallel_rank < data_parallel_size:
            raise self._error(f"data_parallel_rank is {data_parallel_rank}; it must be 0 to {data_parallel_size - 1}")
        self.total_samples = total_samples
        self.consumed_samples = consumed_samples
        self.local_minibatch_size = local_minibatch_size
        self.data_parallel_rank = data_parallel_rank
        self.data_parallel_size = data_parallel_size

    def _check_positive(self, name: str, size: int) -> None:
        if size < 1:
            raise self._error(f"{name} is {size}; it must be at least 1")

    def __len__(self) -> int:
        return self.total_samples

    @property
    def local_minibatch_size(self) -> int:
        """The length of a list. A new value takes effect with the next one."""
        return self._local_minibatch_size

    @local_minibatch_size.setter
    def local_minibatch_size(self, size: int) -> None:
        self._check_positive("local_minibatch_size", size)
        self._local_minibatch_size = size

    @property
    def _global_batch_size(self) -> int:
        return self.local_minibatch_size * self.data_parallel_size


class MegatronPretrainingSampler(_Sampler):
    """Walks the samples in order, and takes this rank's slice of each global batch."""

    _error = RuntimeError

    def __init__(
        self,
        total_samples: int,
        consumed_samples: int,
        local_minibatch_size: int,
        data_parallel_rank: int,
        data_parallel_size: int,
        drop_last: bool = True,
    ) -> None:
        super().__init__(total_samples, consumed_samples, local_minibatch_size, data_parallel_rank, data_parallel_size)
        if consumed_samples >= total_samples:
            raise RuntimeError(f"consumed_samples is {consumed_samples}, which leaves none of the {total_samples}")
        self.drop_last = drop_last

    def get_start_end_idx(self) -> tuple[int, int]:
        """This rank's slice of a global batch."""
        start = self.data_parallel_rank * self.local_minibatch_size
        return start, start + self.local_minibatch_size

    def __iter__(self) -> Iterator[list[int]]:
        left = range(self.consumed_samples, self.total_samples)
        while len(left) >= (self._global_batch_size if self.drop_last else 1):
            start, end = self.get_start_end_idx()
            own, left = left[start:end], left[self._global_batch_size :]
            yield list(own)


class MegatronPretrainingRandomSampler(_Sampler):
    """Gives each rank a fixed part of the samples, shuffled anew for each epoch. One iteration ends the epoch."""

    _error = ValueError

    def __iter__(self) -> Iterator[list[int]]:
        part = self.total_samples // self._global_batch_size * self.local_minibatch_size
        if part == 0:
            raise ValueError(
                f"{self.total_samples} samples do not fill one batch of {self.local_minibatch_size} on each of"
                f" {self.data_parallel_size} ranks; lower local_minibatch_size"
            )
        self.epoch, consumed = divmod(self.consumed_samples, part * self.data_parallel_size)
        order = torch.randperm(part, generator=torch.Generator().manual_seed(self.epoch), device="cpu")
        left = order[consumed // self.data_parallel_size :] + self.data_parallel_rank * part
        while len(left) >= self.local_minibatch_size:
            own, left = left[: self.local_minibatch_size], left[self.local_minibatch_size :]
            self.consumed_samples += self._global_batch_size
            yield own.tolist()
