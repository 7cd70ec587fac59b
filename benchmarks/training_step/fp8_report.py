"""Makes the page of the steps in FP8, and prints their targets."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.measure import check_target, publish
from benchmarks.training_step.report import Row, Run, caption_of, section, table_of, timed
from benchmarks.training_step.setups import SETUPS

HEADER = ["Over apex in bf16", "Over torchao", "Layers in FP8"]
#: By workload, the least speed over apex in bf16, and over torchao.
SPEED_TARGETS = {"llama": (1.15, 1.15), "llama8b": (1.3, None), "llama8b-head": (1.3, None)}

NOTE = """\
The steps are those of [the bf16 benchmark](training-step.md), with bf16 weights. torchao converts every linear layer \
but the head, and runs under torch.compile by layer, with the loss compiled too. Each row is compared with apex's \
bf16 step in the same use of graphs, and with torchao in the same recipe. An eighth of Llama 8B has 4 of its 32 layers \
and an eighth of its vocabulary, so that the head, which stays in bf16, has the share that it has in the whole model."""


def _rivals(setup: str) -> tuple[str, str]:
    wide = {None: "fuse", "model": "graphs", "step": "capture"}[SETUPS[setup].graphs]
    return wide, f"torchao-{SETUPS[setup].fp8}"


def _cells(row: Row, rows: dict[str, Row]) -> list[str]:
    rivals = [rows.get(rival) for rival in _rivals(row["setup"])]
    ratios = [f"{rival['wall_ms'] / row['wall_ms']:.2f}×" if rival else "" for rival in rivals]
    return [*ratios, str(row.get("fp8_layers", ""))]


def _check_targets(workload: str, rows: dict[str, Row]) -> None:
    for setup, row in rows.items():
        if "fp8_layers" not in row:
            continue
        for rival, least in zip(_rivals(setup), SPEED_TARGETS.get(workload, (1.0, None)), strict=True):
            if least and rival in rows:
                ratio = rows[rival]["wall_ms"] / row["wall_ms"]
                check_target(f"{workload}, {setup}: {ratio:.2f}× {rival}; {least}×", ratio >= least)
        wide = rows.get(_rivals(setup)[0], {})
        if workload == "llama" and "allocated_gb" in row and "allocated_gb" in wide:
            ratio = row["allocated_gb"] / wide["allocated_gb"]
            check_target(f"{workload}, {setup}: {ratio:.2f}× the memory of bf16; 1.0×", ratio <= 1)


def write(runs: Sequence[Run], folder: Path) -> None:
    table = {}
    for workload, rows in table_of(runs).items():
        if narrow := [setup for setup in rows if SETUPS[setup].fp8]:
            shown = {*narrow, *(_rivals(setup)[0] for setup in narrow)}
            table[workload] = {setup: row for setup, row in rows.items() if setup in shown}
    if table:
        sections = [section(rows, HEADER, _cells) for rows in table.values()]
        publish(folder, "training_step", "Steps in FP8", NOTE, *sections, measured_on=caption_of(runs), page="fp8-step")
    for workload, rows in table.items():
        _check_targets(workload, timed(rows))
