"""What the benchmarks that time forward + backward against torch share."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from benchmarks.measure import Job, output_folder, publish


def training_step(function: Callable[[], Tensor], leaves: Sequence[Tensor]) -> Job:
    cotangent = torch.rand_like(function())
    return lambda: torch.autograd.grad(function(), leaves, cotangent)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def main(name: str, title: str, *tables: Callable[[], str]) -> None:
    publish(output_folder(title), name, title, "Forward + backward, in µs.", *(table() for table in tables))
