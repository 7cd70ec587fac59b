"""One picture of every workload's step: apex beside eager torch, Liger and the quickest mode of torch.compile."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.training_step.setups import SETUPS

Rows = dict[str, dict[str, Any]]  # a workload's, by setup

#: Each bar shows the quickest of its setups.
PEER_BARS = {
    "eager torch": ["eager"],
    "Liger": ["liger"],
    "torch.compile": [name for name, setup in SETUPS.items() if setup.compile and not setup.fp8],
}
BARS = PEER_BARS | {SETUPS[name].title: [name] for name in ("fuse", "graphs")}
PEER, AHEAD, BEHIND = "#b0b0b0", "#2a7f62", "#d9822b"


def bars(rows: Rows) -> dict[str, tuple[float, str, str]]:
    """Each bar's milliseconds, text and colour."""
    best = {}
    for bar, setups in BARS.items():
        if found := [rows[setup] for setup in setups if setup in rows]:
            best[bar] = min(found, key=lambda row: row.get("wall_ms", float("inf")))
    to_beat = min((row["wall_ms"] for bar, row in best.items() if bar in PEER_BARS and "wall_ms" in row), default=None)
    shown = {}
    for bar, row in best.items():
        if "wall_ms" not in row:
            shown[bar] = 0.0, "not timed", PEER
            continue
        text, colour = f"{row['wall_ms']:.0f} ms", PEER if bar in PEER_BARS else AHEAD
        text += f", {row['allocated_gb']:.1f} GB" if "allocated_gb" in row else ""
        if bar not in PEER_BARS and to_beat:
            text += f", {to_beat / row['wall_ms']:.2f}×"
            colour = AHEAD if row["wall_ms"] <= to_beat else BEHIND
        shown[bar] = row["wall_ms"], text + (f" ({row['run']})" if row["run"] else ""), colour
    return shown


def draw(workloads: Sequence[Rows], path: Path) -> None:
    from matplotlib.figure import Figure

    columns = min(3, len(workloads))
    lines = -(-len(workloads) // columns)
    figure = Figure(figsize=(2 + 3.1 * columns, 1.6 * lines + 0.55), layout="constrained")
    panels = figure.subplots(lines, columns, sharey=True, squeeze=False).flatten()
    for panel, rows in zip(panels, workloads, strict=False):
        for bar, (milliseconds, text, colour) in bars(rows).items():
            drawn = panel.barh(list(BARS).index(bar), milliseconds, color=colour)
            panel.bar_label(drawn, [text], padding=3, fontsize=9)
        panel.set_title(next(iter(rows.values()))["title"], loc="left", fontsize=11)
        panel.set(xticks=[], xmargin=0.95)
        panel.tick_params(left=False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    for panel in panels[len(workloads) :]:
        panel.set_visible(False)
    panels[0].set_yticks(range(len(BARS)), list(BARS))
    panels[0].invert_yaxis()
    is_mixed = any(row["run"] for rows in workloads for row in rows.values())
    legend = "Time of a step, peak memory, and speed over the best peer. Orange marks where apex loses."
    figure.supxlabel(f"{legend}\ntorch.compile is in its quickest mode." + is_mixed * " Letters mark runs.", fontsize=9)
    figure.savefig(path, dpi=120)
