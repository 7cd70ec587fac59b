"""Makes the page and the picture from the JSON of one run or several, and prints the targets. It needs no GPU."""

from collections.abc import Sequence
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from benchmarks.measure import check_target, markdown_table, publish
from benchmarks.training_step.row import WARM_UP_STEPS
from benchmarks.training_step.setups import SETUPS
from benchmarks.training_step.workloads import LORA_RANK, MASKED_SHARE, WORKLOADS

Run = dict[str, Any]  # its "conditions", and its "rows"
Row = dict[str, Any]
Table = dict[str, dict[str, Row]]  # by workload and setup

PEERS = [name for name, setup in SETUPS.items() if setup.layers != "apex"]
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
CUT_SHORT = "the run was cut short"
MOST_WARM_UP_SECONDS, MOST_RESERVED = 5, 1.15

NOTE = f"""\
Models have their published configurations and random weights, and train on one random batch, of sequences × tokens or \
of images. GPT-2, BERT and ViT are fp32 under bf16 autocast, and the others bf16. BERT predicts {MASKED_SHARE:.0%} of \
its tokens. LoRA has rank {LORA_RANK}, on every linear layer but the head. Qwen3-MoE is cut down to 8 layers of width \
1024, with 8 of 64 experts of width 512. Every step clips its gradients. The peers take torch's fused AdamW, and apex \
takes FusedAdam, both with moments in the weights' dtype. [The method](method.md#whole-steps) explains the columns."""
NO_COMPILER = """**torch.compile is not among the peers here**, and on most of these models it would be the best of \
them. [The method](method.md#torchcompile) has its figures."""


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


def _timed(rows: dict[str, Row]) -> dict[str, Row]:
    return {setup: row for setup, row in rows.items() if "wall_ms" in row}


def _label(row: Row) -> str:
    return SETUPS[row["setup"]].title + (f" (run {row['run']})" if row["run"] else "")


def _why_untimed(row: Row) -> str:
    return "not timed" if row["error"] == CUT_SHORT else "failed"


def _cells(row: Row, rows: dict[str, Row]) -> list[str]:
    def figure(name: str, form: str = ".1f") -> str:
        return format(row[name], form) if name in row else ""

    if "wall_ms" not in row:
        return [_label(row), _why_untimed(row), *[""] * 6]
    peers = {setup: peer["wall_ms"] for setup, peer in _timed(rows).items() if setup in PEERS}
    baselines = peers.get("eager"), min(peers.values(), default=None)
    ratios = [f"{baseline / row['wall_ms']:.2f}×" if baseline else "" for baseline in baselines]
    others = map(figure, ("gpu_ms", "allocated_gb", "reserved_gb", "warm_up_s"))
    return [_label(row), figure("wall_ms"), *ratios, *others]


def _section(rows: dict[str, Row]) -> str:
    header = ["Setup", "Step, ms", "Over eager", "Over the best peer", "GPU, ms", "Allocated, GB", "Reserved, GB"]
    table = markdown_table([*header, "Warm-up, s"], [_cells(row, rows) for row in rows.values()])
    remarks = [(row, row[kind]) for row in rows.values() for kind in ("error", "note") if row.get(kind)]
    errors = "".join(f"\n{_label(row)}: `{remark}`\n" for row, remark in remarks)
    return f"## {next(iter(rows.values()))['title']}\n\n{table}{errors}"


def _plot(table: Table, path: Path) -> None:
    from matplotlib.figure import Figure

    columns = min(3, len(table))
    lines = -(-len(table) // columns)
    shown = [setup for setup in SETUPS if any(setup in rows for rows in table.values())]
    figure = Figure(figsize=(2.2 + 3 * columns, lines * (0.5 + 0.24 * len(shown)) + 0.4), layout="constrained")
    panels = figure.subplots(lines, columns, sharey=True, squeeze=False).flatten()
    for panel, rows in zip(panels, table.values(), strict=False):
        for setup, row in rows.items():
            text = f"{row['wall_ms']:.0f} ms" if "wall_ms" in row else _why_untimed(row)
            text += f", {row['allocated_gb']:.1f} GB" if "allocated_gb" in row else ""
            text += f" ({row['run']})" if row["run"] else ""
            color = "#b0b0b0" if setup in PEERS else "#2a7f62"
            bar = panel.barh(shown.index(setup), row.get("wall_ms", 0), color=color)
            panel.bar_label(bar, [text], padding=3, fontsize=8)
        panel.set_title(next(iter(rows.values()))["title"], loc="left", fontsize=10)
        panel.set(xticks=[], xmargin=0.65)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    for panel in panels[len(table) :]:
        panel.set_visible(False)
    panels[0].set_yticks(range(len(shown)), [SETUPS[setup].title for setup in shown])
    panels[0].invert_yaxis()
    mixed = any(row["run"] for rows in table.values() for row in rows.values())
    figure.supxlabel("Time of a step, and peak allocated memory" + mixed * ". Letters mark separate runs", fontsize=9)
    figure.savefig(path, dpi=100)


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


def write(runs: Sequence[Run], folder: Path) -> None:
    table = table_of(runs)
    caption = runs[0]["conditions"]
    if len(runs) > 1:
        each = (f"Run {letter}: {run['conditions']}." for letter, run in zip(ascii_uppercase, runs, strict=False))
        caption = "\n".join([*each, "Steps that the host limits vary between runs, and so do ratios across them"])
    has_compiler = any(SETUPS[setup].compile for rows in table.values() for setup in rows)
    notes = [NOTE] if has_compiler else [NOTE, NO_COMPILER]
    sections = [*notes, "![Time and peak memory of a step](training-step.png)", *map(_section, table.values())]
    publish(folder, "training_step", "A whole training step", *sections, measured_on=caption)
    for workload, rows in table.items():
        losses = ", ".join(f"{setup} {row['loss']:.3f}" for setup, row in _timed(rows).items())
        print(f"{workload}, loss after {WARM_UP_STEPS} steps: {losses}")
        _check_targets(workload, _timed(rows))
    _plot(table, folder / "training-step.png")
