"""Times a whole training step of GPT-2 small and of a Llama. It needs transformers, and compiles for minutes."""

import functools
import importlib.util
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import language_models as models
from benchmarks.language_models import APEX, APEX_NARROW, GPT2, LIGER, LLAMA, LLAMA_AUTOCAST, TORCH, Setup, Workload
from benchmarks.measure import device_time, markdown_table, output_folder, publish, verdict, wall_time


class Result(NamedTuple):
    milliseconds: float
    gigabytes: float
    graph_breaks: int
    gpu_milliseconds: float


Results = dict[tuple[Workload, Setup], Result]

TORCH_COMPILED, APEX_COMPILED = TORCH._replace(compiled=True), APEX._replace(compiled=True)
LIGER_WIDE = LIGER._replace(optimizer="FusedAdam")

SETUPS = {
    GPT2: [TORCH, APEX, TORCH_COMPILED, APEX_COMPILED],
    LLAMA: [TORCH, LIGER, LIGER_WIDE, APEX, APEX_NARROW, TORCH_COMPILED, APEX_COMPILED],
    LLAMA_AUTOCAST: [TORCH, LIGER, APEX],
}
# Each bounds one of our figures by a multiple of a peer's.
TARGETS = [
    (GPT2, APEX, "milliseconds", 1 / 1.8, TORCH),
    (GPT2, APEX, "gigabytes", 0.7, TORCH),
    *(
        (workload, ours, figure, 1.0, peer)
        for workload, ours, peer in [
            (LLAMA, APEX_NARROW, LIGER),
            (LLAMA, APEX, LIGER_WIDE),
            (LLAMA, APEX, LIGER),
            (LLAMA_AUTOCAST, APEX, LIGER),
        ]
        for figure in ("milliseconds", "gigabytes")
    ),
    *(
        (workload, APEX_COMPILED, figure, 1.0, TORCH_COMPILED)
        for workload in (GPT2, LLAMA)
        for figure in ("milliseconds", "graph_breaks")
    ),
]


def measure(workload: Workload, setup: Setup) -> Result:
    breaks = importlib.import_module("torch._dynamo.utils").counters["graph_break"]
    breaks.clear()
    with models.training(workload, setup) as training:
        tokens = torch.randint(training.vocabulary, workload.batch, device=models.DEVICE)
        step = functools.partial(training.step, tokens)
        step()  # compiles, and allocates the optimizer's state
        torch.cuda.reset_peak_memory_stats()
        wall, peak = wall_time(step, calls=8, repeats=5), torch.cuda.max_memory_allocated()
        return Result(wall / 1e3, peak / 1e9, breaks.total(), device_time(step, repeats=3) / 1e3)


def _figures(results: Results) -> str:
    lines = []
    for (workload, setup), (milliseconds, gigabytes, _, gpu) in results.items():
        speedup = results[workload, TORCH].milliseconds / milliseconds
        lines.append([workload.name, setup, f"{milliseconds:.1f}", f"{speedup:.2f}×", f"{gpu:.1f}", f"{gigabytes:.2f}"])
    return markdown_table(["Model", "Setup", "Step, ms", "Speed-up", "GPU time, ms", "Peak memory, GB"], lines)


def _targets(results: Results) -> str:
    lines = []
    for workload, setup, figure, multiple, peer in TARGETS:
        cells = ["", "", "not run"]
        if (workload, peer) in results:
            ours, bound = getattr(results[workload, setup], figure), multiple * getattr(results[workload, peer], figure)
            cells = [f"{ours:.4g}", f"{bound:.4g}", verdict(ours <= bound)]
        lines.append([workload.name, setup, f"{figure.replace('_', ' ')}: {multiple:.0%} of {peer}", *cells])
    return markdown_table(["Model", "Setup", "Target, at most", "Figure", "Bound", "Result"], lines)


def _plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    shown = {
        workload: [setup for setup in SETUPS[workload] if (workload, setup) in results and setup != LIGER_WIDE]
        for workload in (GPT2, LLAMA)
    }
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    grid = figure.subplots(2, 2, sharey="row", height_ratios=[len(setups) for setups in shown.values()])
    for row, (workload, setups) in zip(grid, shown.items(), strict=True):
        colors = ["#2a7f62" if setup.layers == "apex.fuse" else "#b0b0b0" for setup in setups]
        for axes, name, unit in zip(row, ("milliseconds", "gigabytes"), ("ms", "GB"), strict=True):
            values = [getattr(results[workload, setup], name) for setup in setups]
            axes.bar_label(axes.barh(list(map(str, setups)), values, color=colors), fmt=f"%.1f {unit}", padding=3)
            axes.set(xticks=[], xmargin=0.2)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        row[0].invert_yaxis()
        row[0].set_title(f"{workload.name}: step", loc="left", fontsize=10)
        row[1].set_title("peak memory", loc="left", fontsize=10)
    figure.savefig(path, dpi=100)


def report(results: Results, folder: Path) -> None:
    note = (
        f"transformers {models.transformers_version()}, random weights and one random batch, with clipping. A step is "
        "timed by the host's clock; where its GPU time is much less, the host sets the pace.\n\n"
        "AdamW is torch's fused one. Its moments have the weights' dtype, where FusedAdam's are fp32 unless "
        "`moment_dtype` says otherwise: 4 more bytes for each bf16 parameter."
    )
    picture = "![Time and peak memory of a step](training-step.png)"
    publish(folder, "training_step", "A whole training step", note, _figures(results), _targets(results), picture)
    _plot(results, folder / "training-step.png")


def main() -> None:
    folder = output_folder(__doc__)
    has_liger = importlib.util.find_spec("liger_kernel") is not None
    rows = [(workload, setup) for workload, setups in SETUPS.items() for setup in setups]
    report({row: measure(*row) for row in rows if has_liger or row[1].layers != "Liger"}, folder)


if __name__ == "__main__":
    main()
