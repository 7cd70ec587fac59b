"""Makes the page and the picture from the JSON of one run or several, and prints the targets. It needs no GPU."""

from collections.abc import Callable, Sequence
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from benchmarks.measure import check_target, markdown_table, publish
from benchmarks.training_step import picture
from benchmarks.training_step.row import WARM_UP_STEPS
from benchmarks.training_step.setups import SETUPS
from benchmarks.training_step.workloads import LORA_RANK, MASKED_SHARE, WORKLOADS

Run = dict[str, Any]  # its "conditions", and its "rows"
Row = dict[str, Any]
Table = dict[str, dict[str, Row]]  # by workload and setup

PEERS = [name for name, setup in SETUPS.items() if setup.layers != "apex" and not setup.fp8]
_DENSE = ["gpt2", "llama", "smollm", "qwen3", "gemma3", "bert", "vit"]
#: Our setup, the peers whose best it must beat, by how much, and on which workloads.
SPEED_TARGETS = [
    ("fuse", ["eager"], 1.15, _DENSE),
    ("fuse", ["liger"], 1.05, _DENSE),
    ("graphs", PEERS, 1.2, ["gpt2", "smollm", "qwen3"]),
    ("capture", PEERS, 1.4, ["gpt2", "smollm", "qwen3", "bert", "vit"]),
    ("capture", PEERS, 1.15, ["gemma3"]),
    ("capture", PEERS, 1.08, ["llama"]),
    ("fuse", ["eager", "liger"], 1.3, ["lora"]),
    ("capture", [name for name in PEERS if SETUPS[name].compile], 1.2, ["lora"]),
    ("fuse", ["eager", "liger"], 1.5, ["moe"]),
]
HEADER = ["Over eager", "Over the best peer"]
FIGURES = {
    "gpu_ms": "GPU, ms",
    "allocated_gb": "Allocated, GB",
    "reserved_gb": "Reserved, GB",
    "warm_up_s": "Warm-up, s",
}
CUT_SHORT = "the run was cut short"
MOST_WARM_UP_SECONDS, MOST_RESERVED = 5, 1.15

NOTE = f"""\
Models have their published configurations and random weights, and train on one random batch, of sequences × tokens or \
of images. GPT-2, BERT and ViT are fp32 under bf16 autocast, and the others bf16. BERT predicts {MASKED_SHARE:.0%} of \
its tokens. LoRA has rank {LORA_RANK}, on every linear layer but the head. Qwen3-MoE is cut down to 8 layers of width \
1024, with 8 of 64 experts of width 512 and a tied head. Every step clips its gradients. The peers take torch's fused \
AdamW, and apex takes FusedAdam, both with moments in the weights' dtype. \
[The method](method.md#whole-steps) explains the columns."""
NO_COMPILER = """**torch.compile is not among the peers here**, and on most of these models it would be the best of \
them."""


def table_of(runs: Sequence[Run]) -> Table:
    """A later run's row replaces an earlier one's, unless it has no time. Each is marked with its run's letter."""
    rows: dict[tuple[str, str], Row] = {}
    for letter, run in zip(ascii_uppercase, runs, strict=False):
        for row in run["rows"]:
            key = row["workload"], row["setup"]
            if "wall_ms" in row or key not in rows:
                rows[key] = {**row, "run": letter if len(runs) > 1 else ""}
    table = {name: {setup: rows[name, setup] for setup in SETUPS if (name, setup) in rows} for name in WORKLOADS}
    return {name: found for name, found in table.items() if found}


def timed(rows: dict[str, Row]) -> dict[str, Row]:
    return {setup: row for setup, row in rows.items() if "wall_ms" in row}


def _label(row: Row) -> str:
    return SETUPS[row["setup"]].title + (f" (run {row['run']})" if row["run"] else "")


def _cells(row: Row, rows: dict[str, Row]) -> list[str]:
    peers = {setup: peer["wall_ms"] for setup, peer in rows.items() if setup in PEERS}
    baselines = peers.get("eager"), min(peers.values(), default=None)
    return [f"{baseline / row['wall_ms']:.2f}×" if baseline else "" for baseline in baselines]


def section(rows: dict[str, Row], header: list[str], cells: Callable[[Row, dict[str, Row]], list[str]]) -> str:
    """A workload's table. `cells` fills the columns of `header`, from a timed row and all of them."""

    def line(row: Row) -> list[str]:
        if "wall_ms" not in row:
            return [_label(row), "not timed" if row["error"] == CUT_SHORT else "failed", *[""] * (len(header) + 4)]
        figures = (f"{row[name]:.1f}" if name in row else "" for name in FIGURES)
        return [_label(row), f"{row['wall_ms']:.1f}", *cells(row, timed(rows)), *figures]

    table = markdown_table(["Setup", "Step, ms", *header, *FIGURES.values()], map(line, rows.values()))
    remarks = [(row, row[kind]) for row in rows.values() for kind in ("error", "note") if row.get(kind)]
    errors = "".join(f"\n{_label(row)}: `{remark}`\n" for row, remark in remarks)
    return f"## {next(iter(rows.values()))['title']}\n\n{table}{errors}"


def _check_targets(workload: str, rows: dict[str, Row]) -> None:
    for ours, peers, least, workloads in SPEED_TARGETS:
        rivals = [peer for peer in peers if peer in rows]
        if workload in workloads and ours in rows and rivals:
            best = min(rivals, key=lambda peer: rows[peer]["wall_ms"])
            ratio = rows[best]["wall_ms"] / rows[ours]["wall_ms"]
            check_target(f"{workload}, {ours}: {ratio:.2f}× {best}, best of {len(rivals)}; {least}×", ratio >= least)
    bounds = [("fuse", "liger", "allocated_gb", 1.0)]
    for ours in ("graphs", "capture"):
        bounds.append((ours, "fuse", "reserved_gb", MOST_RESERVED))
        if ours in rows:
            seconds = rows[ours]["warm_up_s"]
            wanted = f"{workload}, {ours}: full speed after {seconds:.1f} s; {MOST_WARM_UP_SECONDS} s"
            check_target(wanted, seconds <= MOST_WARM_UP_SECONDS)
    for ours, other, figure, most in bounds:
        if figure in rows.get(ours, {}) and figure in rows.get(other, {}):
            ratio = rows[ours][figure] / rows[other][figure]
            check_target(f"{workload}, {ours}: {figure} {ratio:.2f}× that of {other}; {most}×", ratio <= most)


def print_profiles(table: Table) -> None:
    for row in (row for rows in table.values() for row in rows.values() if "kernels" in row):
        print(f"\n{row['workload']} {row['setup']}\n{row.get('fusion', '')}".rstrip())
        for name, calls, milliseconds in row["kernels"]:
            print(f"{milliseconds:9.3f} ms {calls:5}×  {name}")


def caption_of(runs: Sequence[Run]) -> str:
    if len(runs) == 1:
        return runs[0]["conditions"]
    each = (f"Run {letter}: {run['conditions']}." for letter, run in zip(ascii_uppercase, runs, strict=False))
    return "\n".join([*each, "Steps that the host limits vary between runs, and so do ratios across them"])


def write(runs: Sequence[Run], folder: Path) -> None:
    whole = table_of(runs)
    for workload, rows in whole.items():
        losses = ", ".join(f"{setup} {row['loss']:.3f}" for setup, row in timed(rows).items())
        print(f"{workload}, loss after {WARM_UP_STEPS} steps: {losses}")
    table = {
        workload: wide
        for workload, rows in whole.items()
        if "eager" in rows or "eager" in WORKLOADS[workload].setups  # the others are there for FP8
        if (wide := {setup: row for setup, row in rows.items() if not SETUPS[setup].fp8})
    }
    if not table:
        return
    has_compiler = any(SETUPS[setup].compile for rows in table.values() for setup in rows)
    notes = [NOTE] if has_compiler else [NOTE, NO_COMPILER]
    tables = [section(rows, HEADER, _cells) for rows in table.values()]
    sections = [*notes, "![Time and peak memory of a step](training-step.png)", *tables]
    publish(folder, "training_step", "A whole training step", *sections, measured_on=caption_of(runs))
    for workload, rows in table.items():
        _check_targets(workload, timed(rows))
    picture.draw(list(table.values()), folder / "training-step.png")
