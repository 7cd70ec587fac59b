"""Trains one wide Llama in bf16 and in each FP8 recipe, and compares the validation loss. It needs transformers."""

import collections
import itertools
import random
import re
import sysconfig
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import apex
from apex.optimizers import FusedAdam
from benchmarks.measure import check_target, markdown_table, output_folder, publish, without_gpu
from benchmarks.training_step.setups import fp8_layers
from benchmarks.training_step.workloads import WORKLOADS, build_model, decoder, import_code

VOCABULARY, WIDTH, INNER, LAYERS, BATCH, LENGTH = 4096, 2048, 8192, 2, 16, 256
WORKLOAD = WORKLOADS["llama"]._replace(config=decoder(VOCABULARY, WIDTH, INNER, LAYERS, (16, 16, 128)))
STEPS, WARM_UP, RATE = 1000, 100, 3e-4
EVERY, HELD_OUT_BATCHES = 50, 16
RECIPES = (None, "tensorwise", "rowwise")
LARGEST_GAP = 0.01
LONGEST_FILE = 30_000  # bytes; the held-out text then comes from many files, and generated tables are left out


class Text(NamedTuple):
    """Batches of tokens."""

    training: Tensor
    held_out: Tensor


class Run(NamedTuple):
    layers_in_fp8: int
    losses: dict[int, float]  # on the held-out text, by step


def read_text(steps: int = STEPS, held_out: int = HELD_OUT_BATCHES) -> Text:
    """Python files of torch and the standard library. No passage is trained on twice, nor any file that is held out."""
    paths = sorted([*Path(torch.__file__).parent.rglob("*.py"), *Path(sysconfig.get_path("stdlib")).glob("*.py")])
    random.Random(0).shuffle(paths)
    files = (path.read_bytes()[:LONGEST_FILE] for path in paths)

    def words_for(batches: int) -> list[bytes]:
        words: list[bytes] = []
        while len(words) < batches * BATCH * LENGTH:
            words += re.findall(rb" ?[A-Za-z]+|\s+|.", next(files))
        return words

    held_words, words = words_for(held_out), words_for(steps)
    common = [word for word, _ in collections.Counter(words).most_common() if len(word) > 1][: VOCABULARY - 256]
    numbers = {word: (256 + index,) for index, word in enumerate(common)}

    def batches_of(words: list[bytes], batches: int) -> Tensor:
        tokens = torch.tensor(list(itertools.chain.from_iterable(map(numbers.get, words, words))))  # or else its bytes
        passages = tokens.unfold(0, LENGTH, LENGTH)
        chosen = torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))[: batches * BATCH]
        return passages[chosen].view(batches, BATCH, LENGTH)

    return Text(batches_of(words, steps), batches_of(held_words, held_out))


def train(recipe: str | None, text: Text, device: str = "cuda") -> Run:
    options: dict[str, Any] = {"fp8": recipe} if recipe else {}
    model = apex.fuse(build_model(WORKLOAD, device), graphs=True, **options)
    narrow = fp8_layers(model, BATCH * LENGTH)
    if recipe and not narrow:
        raise RuntimeError(f"no layer runs in FP8; widen the model. Its report:\n{apex.fusion_report(model)}")
    optimizer = FusedAdam(
        model.parameters(), RATE, betas=(0.9, 0.95), weight_decay=0.1, max_grad_norm=1.0, bf16_mode="remainder"
    )
    steps = len(text.training)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min((done + 1) / WARM_UP, (steps - done) / max(steps - WARM_UP, 1))
    )

    losses, held_out = {}, text.held_out.to(device)
    for done, tokens in enumerate(text.training.to(device), 1):
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if done % EVERY == 0:
            with torch.no_grad():
                losses[done] = torch.stack([model(input_ids=each, labels=each).loss for each in held_out]).mean().item()
    return Run(narrow, losses)


def _gaps(run: Run, wide: Run) -> dict[int, float]:
    return {step: loss / wide.losses[step] - 1 for step, loss in run.losses.items()}


def _plot(runs: dict[str, Run], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for (name, run), style in zip(runs.items(), ["-", "--", ":"], strict=True):
        left.plot(list(run.losses), list(run.losses.values()), style, label=name)
        right.plot(list(run.losses), list(_gaps(run, runs["bf16"]).values()), style)
    left.set(xlabel="step", ylabel="validation loss, nats per token")
    left.legend(frameon=False)
    right.set(xlabel="step", ylabel="above bf16")
    right.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def report(runs: dict[str, Run], folder: Path) -> None:
    lines = []
    for name, run in runs.items():
        gaps, last = _gaps(run, runs["bf16"]), max(run.losses)
        figures = [f"{gaps[last]:+.2%}", f"{max(gaps.values(), key=abs):+.2%}"]
        if name != "bf16":
            if not any(gaps.values()):
                raise RuntimeError(f"the {name} run repeats bf16's to the last bit, so it did not use FP8")
            check_target(f"{name}: {figures[0]} on bf16's loss; {LARGEST_GAP:.0%}", abs(gaps[last]) <= LARGEST_GAP)
        lines.append([name, run.layers_in_fp8, f"{run.losses[last]:.4f}", *(figures if name != "bf16" else ["", ""])])
    note = (
        f"A Llama of {LAYERS} layers, {WIDTH} wide and {INNER} in its MLP, which has {7 * LAYERS} linear layers beside"
        f" its head. Each run takes {STEPS:,} steps of {BATCH}×{LENGTH} tokens from one seed, with bf16 weights and"
        f" FusedAdam's remainders, at a rate that rises to {RATE} and falls to zero. The text is the source of torch"
        f" and of Python's library, as {VOCABULARY:,} words and bytes, and no passage comes twice. The loss is on"
        f" {HELD_OUT_BATCHES * BATCH * LENGTH:,} tokens of other files."
    )
    header = ["Linear layers", "In FP8", "Final loss", "Above bf16", "Largest gap on the way"]
    picture = "![The validation loss, and its gap to bf16's](fp8-loss.png)"
    publish(folder, "fp8_loss", "The loss in FP8", note, markdown_table(header, lines), picture)
    _plot(runs, folder / "fp8-loss.png")


def main() -> None:
    folder = output_folder(__doc__)
    with without_gpu():
        import_code([WORKLOAD])
        text = read_text()
    report({recipe or "bf16": train(recipe, text) for recipe in RECIPES}, folder)


if __name__ == "__main__":
    main()
