"""What the benchmarks that time forward + backward against a target share."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.measure import Job, conditions


def training_step(function: Callable[[], Tensor], leaves: Sequence[Tensor]) -> Job:
    cotangent = torch.rand_like(function())
    return lambda: torch.autograd.grad(function(), leaves, cotangent)


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def main(name: str, *tables: Callable[[], str]) -> None:
    parser = argparse.ArgumentParser(description=f"Times {name} on the GPU, forward + backward, in microseconds.")
    parser.add_argument("--output", type=Path, metavar="DIR", help=f"write {name}.md here too")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    text = "\n".join([f"{conditions()}. Forward + backward, in µs.\n", *(table() for table in tables)])
    print(text)
    if options.output:
        options.output.mkdir(parents=True, exist_ok=True)
        (options.output / f"{name}.md").write_text(text, encoding="utf-8")
