"""Trains the demo model in fp32 and in each bf16 mode from one seed; writes the final losses and the curves."""

import statistics
import sys
from pathlib import Path

import torch

from benchmarks.measure import markdown_table, output_folder, publish

# A rate of the size that large models train at. Its steps are near bf16's spacing at these weights.
STEPS, LEARNING_RATE, WINDOW = 600, 1e-4, 50


def train_each(device: str) -> dict[str, list[float]]:
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    import corpus
    import train_gpt

    text = corpus.python_docstrings()
    return {
        precision: train_gpt.train(text, precision=precision, steps=STEPS, lr=LEARNING_RATE, device=device)
        for precision in train_gpt.PRECISIONS
    }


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
