"""Times FusedMuon beside torch.optim.Muon, and trains a byte-level GPT with it and with AdamW."""

import importlib
import math
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

import apex
from apex.optimizers import FusedMuon
from benchmarks.measure import check_target, markdown_table, output_folder, publish, wall_time
from benchmarks.shapes import Shapes

_LLAMA_LAYER: Shapes = [*[(2048, 2048), (512, 2048), (8192, 2048)] * 2, (2048, 8192)]
_GPT2_LAYER: Shapes = [(768, 2304), (768, 768), (768, 3072), (3072, 768)]
#: The hidden matrices, the calls to a timing, and the least speed-up over torch.
MODELS: dict[str, tuple[Shapes, int, float]] = {
    "Llama 3.2 1B": (_LLAMA_LAYER * 16, 2, 1.6),
    "GPT-2 small": (_GPT2_LAYER * 12, 5, 4.0),
}

SIZE = {"context": 256, "width": 512, "layers": 6, "heads": 8}
STEPS, BATCH, RATES = 200, 32, (5e-4, 1.5e-3, 4.5e-3)
#: The clock starts after the steps that capture the CUDA graph.
UNTIMED, EVERY = 5, 20
OPTIMIZERS = {"adamw": "FusedAdam", "muon": "FusedMuon"}


class Point(NamedTuple):
    seconds: float
    loss: float


Curves = dict[tuple[str, float], list[Point]]


def time_steps(name: str, dtype: torch.dtype, device: str = "cuda") -> list[str]:
    shapes, calls, target = MODELS[name]
    params = [torch.randn(shape, dtype=dtype, device=device).requires_grad_() for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    times, scratch = [], []
    for kind in (torch.optim.Muon, FusedMuon):
        optimizer = kind(params)
        times.append(wall_time(optimizer.step, calls, repeats=3) / 1e3)
        torch.cuda.reset_peak_memory_stats()
        optimizer.step()
        scratch.append((torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 1e6)
    gain, title = times[0] / times[1], f"{name}, {'fp32' if dtype == torch.float32 else 'bf16'}"
    check_target(f"{title}: {target}x torch's Muon ({times[0]:.1f} ms against {times[1]:.1f})", gain >= target)
    return [
        title,
        *(f"{each:.1f}" for each in times),
        f"{gain:.2f}\N{MULTIPLICATION SIGN}",
        *(f"{each:.0f}" for each in scratch),
    ]


def _example(name: str) -> Any:
    if (folder := str(Path(__file__).parents[1] / "examples")) not in sys.path:
        sys.path.insert(0, folder)
    return importlib.import_module(name)


def train(text: bytes, name: str, rate: float, device: str = "cuda") -> list[Point]:
    """The loss on the text's last twentieth, against the time spent on the rest."""
    byte_gpt, cut = _example("byte_gpt"), len(text) * 19 // 20
    torch.manual_seed(0)
    with torch.device(device):
        model = byte_gpt.ByteGPT(**SIZE).bfloat16()
    apex.fuse(model)
    tokens, generator = byte_gpt.as_tokens(text[cut:]), torch.Generator().manual_seed(0)
    held_out = byte_gpt.random_windows(tokens, 4 * BATCH, model.context, generator).to(device)
    points: list[Point] = []
    spent = resumed = 0.0

    def on_step(losses: list[float]) -> None:  # reading the loss has waited for the whole step
        nonlocal spent, resumed
        if len(losses) > UNTIMED:
            spent += time.perf_counter() - resumed
        if len(losses) % EVERY == 0:
            with torch.no_grad():
                points.append(Point(spent, model.loss(held_out).item()))
        resumed = time.perf_counter()

    options = {"optimizer_name": name, "steps": STEPS, "batch": BATCH, "lr": rate, "precision": "bf16-remainder"}
    _example("train_gpt").train(text[:cut], **options, device=device, model=model, on_step=on_step)
    return points


def _best(curves: Curves, name: str) -> tuple[float, list[Point]]:
    rate = min(RATES, key=lambda rate: loss if math.isfinite(loss := curves[name, rate][-1].loss) else math.inf)
    return rate, curves[name, rate]


def _plot(curves: Curves, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for (name, title), style in zip(OPTIMIZERS.items(), ["--", "-"], strict=True):
        rate, points = _best(curves, name)
        axes.plot(*zip(*points, strict=True), style, label=f"{title}, rate {rate}")
    axes.set(xlabel="wall time, s", ylabel="held-out loss, nats per byte")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def report(speeds: list[list[str]], curves: Curves, folder: Path) -> None:
    goal, rows = _best(curves, "adamw")[1][-1].loss, []
    for (name, rate), points in curves.items():
        reached = next((f"{point.seconds:.2f}" for point in points if point.loss <= goal), "never")
        step = points[-1].seconds / (STEPS - UNTIMED) * 1e3
        rows.append([OPTIMIZERS[name], rate, f"{step:.1f}", f"{points[-1].loss:.3f}", reached])
    publish(
        folder,
        "muon",
        "Muon",
        "## The step",
        "Wall time over each model's hidden matrices, with the default settings.",
        markdown_table(["Matrices", "torch, ms", "apex, ms", "Speed-up", "torch's scratch, MB", "apex's, MB"], speeds),
        "## Loss against time",
        f"The demo's GPT with {SIZE['layers']} layers of width {SIZE['width']}, in bf16 with remainders, from one seed:"
        f" {STEPS} steps of {BATCH * SIZE['context']:,} bytes of Python's docstrings. The loss is on text that was held"
        f" out, every {EVERY} steps. The clock leaves out that and the first {UNTIMED} steps, which capture the graph.",
        markdown_table(["Optimizer", "Peak rate", "Step, ms", "Final loss", "Seconds to AdamW's best"], rows),
        "![Each optimizer's loss at its best rate](muon.png)",
    )
    _plot(curves, folder / "muon.png")


def main() -> None:
    folder = output_folder(__doc__)
    speeds = [time_steps(name, dtype) for name in MODELS for dtype in (torch.bfloat16, torch.float32)]
    text = _example("corpus").python_docstrings()
    report(speeds, {(name, rate): train(text, name, rate) for name in OPTIMIZERS for rate in RATES}, folder)


if __name__ == "__main__":
    main()
