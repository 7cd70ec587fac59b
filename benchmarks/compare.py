"""Times one op's implementations beside its memory floor, and writes the table."""

import argparse
import importlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.measure import conditions, copy_bandwidth, device_time, markdown_table

Implementation = Callable[[Tensor], Tensor]


class Case(NamedTuple):
    name: str
    input: Tensor
    moves: tuple[float, float]  # the least traffic forward, and forward + backward, in sizes of the input
    ours: Implementation
    eager: Implementation
    liger: Implementation | None = None
    parameters: Sequence[Tensor] = ()
    compile: bool = True  # each compilation takes seconds, so minor cases go without


def from_liger(module: str, name: str) -> Any:
    """A name from `liger_kernel.ops`, or None where Liger is not installed."""
    try:
        return getattr(importlib.import_module(f"liger_kernel.ops.{module}"), name)
    except ImportError:
        return None


def _times(case: Case, implementation: Implementation) -> tuple[float, float]:
    x = case.input.detach().clone().requires_grad_()  # Liger works in place
    cotangent = torch.randn_like(implementation(x))
    leaves = [x, *case.parameters]
    return (
        device_time(lambda: implementation(x)),
        device_time(lambda: torch.autograd.grad(implementation(x), leaves, cotangent)),
    )


def _row(case: Case, with_compile: bool) -> list[str]:
    compiled = torch.compile(case.eager, dynamic=False) if with_compile and case.compile else None
    floors = [moves * case.input.nbytes / copy_bandwidth() for moves in case.moves]
    ours = _times(case, case.ours)

    def cell(values: Iterable[float], form: str = ".0f") -> str:
        return " / ".join(format(value, form) for value in values)

    share = cell((floor / time for floor, time in zip(floors, ours, strict=True)), ".0%")
    others = [cell(_times(case, peer)) if peer else "not run" for peer in (case.eager, compiled, case.liger)]
    return [case.name, cell(floors), cell(ours), share, *others]


def main(name: str, cases: Callable[[], Iterable[Case]]) -> None:
    parser = argparse.ArgumentParser(description=f"Times {name} on the GPU, in microseconds.")
    parser.add_argument("--output", type=Path, metavar="DIR", help=f"write {name}.md here too")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes the longest")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    header = ["µs, forward / forward + backward", "Floor", "apex", "Share of floor", "torch", "torch.compile", "Liger"]
    rows = [_row(case, not options.no_compile) for case in cases()]
    text = f"{conditions()}\n\n{markdown_table(header, rows)}"
    print(text)
    if options.output:
        options.output.mkdir(parents=True, exist_ok=True)
        (options.output / f"{name}.md").write_text(text, encoding="utf-8")
