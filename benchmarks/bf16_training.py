"""Trains the demo model in fp32 and in each bf16 mode from one seed; writes the final losses and the curves."""

import functools
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import apex
from apex.optimizers import FusedAdam
from benchmarks.measure import markdown_table, output_folder, publish

# A rate of the size that large models train at. Its steps are near bf16's spacing at these weights.
STEPS, LEARNING_RATE, WINDOW = 600, 1e-4, 50
# A run that is validated goes faster, to get past the frequencies of letters.
VALIDATED_STEPS, VALIDATED_RATE, VALIDATED_BATCH = 500, 2e-3, 16

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))


@functools.cache
def _text() -> bytes:
    import corpus

    return corpus.python_docstrings()


def train_each(device: str) -> dict[str, list[float]]:
    import train_gpt

    return {
        precision: train_gpt.train(_text(), precision=precision, steps=STEPS, lr=LEARNING_RATE, device=device)
        for precision in train_gpt.PRECISIONS
    }


def validation_loss(dtype: torch.dtype, options: dict[str, Any], seed: int, device: str) -> float:
    """Trains the demo model on nine tenths of the text with FusedAdam's `options`, and scores it on the last tenth."""
    import byte_gpt
    import train_gpt

    steps, tokens = VALIDATED_STEPS, byte_gpt.as_tokens(_text())
    training, held_out = tokens.tensor_split([len(tokens) * 9 // 10])
    model = train_gpt.make_model("fp32" if dtype == torch.float32 else "bf16", device, seed)
    optimizer = FusedAdam(model.parameters(), VALIDATED_RATE, weight_decay=0.01, seed=seed, **options)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(20 * (step + 1), steps - step) / steps)

    @apex.capture
    def train_step(windows: Tensor) -> Tensor:
        loss = model.loss(windows)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        return loss

    drawn = byte_gpt.random_windows(
        training, steps * VALIDATED_BATCH, model.context, torch.Generator().manual_seed(seed)
    )
    for windows in drawn.to(device).split(VALIDATED_BATCH):
        train_step(windows)
    with torch.no_grad():
        return float(model.loss(held_out.unfold(0, model.context + 1, model.context).long().to(device)))


def plot(curves: dict[str, list[float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    steps = range(WINDOW, STEPS + 1)
    for (name, losses), style in zip(curves.items(), ["-", "-", "--", ":"], strict=True):
        axes.plot(steps, [statistics.fmean(losses[step - WINDOW : step]) for step in steps], style, label=name)
    axes.set(xlabel="step", ylabel="loss, nats per byte")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    output = output_folder(__doc__, needs_gpu=False)
    curves = train_each("cuda" if torch.cuda.is_available() else "cpu")
    final = {name: statistics.fmean(losses[-WINDOW:]) for name, losses in curves.items()}
    rows = [[name, f"{loss:.4f}", f"{loss - final['fp32']:+.4f}"] for name, loss in final.items()]
    note = (
        f"The demo model, {STEPS} steps of FusedAdam at a peak rate of {LEARNING_RATE}, from one seed."
        f" Losses are means of {WINDOW} steps."
    )
    table = markdown_table(["Weights", "Final loss", "Above fp32"], rows)
    publish(output, "bf16_training", "Training in bf16", note, table, "![The four loss curves](bf16-training.png)")
    plot(curves, output / "bf16-training.png")


if __name__ == "__main__":
    main()
