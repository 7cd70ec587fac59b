"""Times one op's implementations beside its memory floor, and writes the table."""

import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.measure import check_target, copy_bandwidth, device_time, markdown_table, output_folder, publish

#: It returns a tensor, or a tuple of them.
Implementation = Callable[[Tensor], Any]


class Case(NamedTuple):
    name: str
    input: Tensor
    moves: tuple[float, float]  # the least traffic forward, and forward + backward, in sizes of the input
    ours: Implementation
    eager: Implementation
    liger: Implementation | None = None
    parameters: Sequence[Tensor] = ()
    compile: bool = True  # each compilation takes seconds, so minor cases go without
    targets: tuple[float | None, float | None] = (None, None)  # the least shares of the two floors


def from_liger(module: str, name: str) -> Any:
    """A name from `liger_kernel.ops`, or None where Liger is not installed."""
    try:
        return getattr(importlib.import_module(f"liger_kernel.ops.{module}"), name)
    except ImportError:
        return None


def _times(case: Case, implementation: Implementation) -> tuple[float, float]:
    x = case.input.detach().clone().requires_grad_()  # Liger works in place
    output = implementation(x)
    cotangent = [torch.randn_like(each) for each in (output if isinstance(output, tuple) else [output])]
    leaves = [x, *case.parameters]
    return (
        device_time(lambda: implementation(x)),
        device_time(lambda: torch.autograd.grad(implementation(x), leaves, cotangent)),
    )


def _row(case: Case) -> list[str]:
    compiled = torch.compile(case.eager, dynamic=False) if case.compile else None
    floors = [moves * case.input.nbytes / copy_bandwidth() for moves in case.moves]
    ours = _times(case, case.ours)
    for passes, least, floor, time in zip(("forward", "forward + backward"), case.targets, floors, ours, strict=True):
        if least:
            check_target(f"{case.name}, {passes}: {least:.0%} of the floor", floor >= least * time)

    def cell(values: Iterable[float], form: str = ".0f") -> str:
        return " / ".join(format(value, form) for value in values)

    share = cell((floor / time for floor, time in zip(floors, ours, strict=True)), ".0%")
    others = [cell(_times(case, peer)) if peer else "not run" for peer in (case.eager, compiled, case.liger)]
    return [case.name, cell(floors), cell(ours), share, *others]


def main(name: str, cases: Callable[[], Iterable[Case]], title: str, note: str) -> None:
    output = output_folder(title)
    header = ["µs, forward / forward + backward", "Floor", "apex", "Share of floor", "torch", "torch.compile", "Liger"]
    publish(output, name, title, note, markdown_table(header, map(_row, cases())))
