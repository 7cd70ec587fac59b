"""Compares the losses of models trained with and without apex. It needs transformers and peft."""

import importlib.metadata
import re
import sys
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.measure import check_target, markdown_table, output_folder, publish, without_gpu
from benchmarks.training_step.setups import LEARNING_RATE, Setup, prepare
from benchmarks.training_step.workloads import WORKLOADS, import_code

STEPS, WARM_UP, WINDOW, BATCH = 200, 40, 10, (4, 512)
LARGEST_GAP = 0.02
TORCH = Setup("torch, AdamW")
APEX = Setup("apex.fuse, FusedAdam", "apex", graphs="step", moment_dtype=torch.float32)
APEX_NARROW = Setup("apex.fuse, FusedAdam (bf16 moments)", "apex", graphs="step", moment_dtype=torch.bfloat16)
SETUPS = {"gpt2": [TORCH, APEX], "llama": [TORCH, APEX, APEX_NARROW], "lora": [TORCH, APEX], "moe": [TORCH, APEX]}
#: Each page's title and workloads.
PAGES = {
    "training-loss": ("The loss of a fused model", ["gpt2", "llama"]),
    "fine-tuning-loss": ("The loss with fused LoRA and experts", ["lora", "moe"]),
}

Curves = dict[tuple[str, Setup], list[float]]


def _words() -> Tensor:
    """Python's docstrings, with a number for each word and sign."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    import corpus

    numbers: dict[bytes, int] = {}
    words = re.findall(rb"\w+|\S", corpus.python_docstrings())
    return torch.tensor([numbers.setdefault(word, len(numbers)) for word in words])


def train(workload: str, setup: Setup, words: Tensor) -> list[float]:
    samples, length = BATCH
    passages = words.unfold(0, length, 1)
    chosen = torch.randint(len(passages), (STEPS, samples), generator=torch.Generator().manual_seed(0))
    losses = []
    training = prepare(WORKLOADS[workload], setup, "cuda")
    schedule = torch.optim.lr_scheduler.LinearLR(training.optimizer, 1 / WARM_UP, total_iters=WARM_UP)
    for tokens in passages[chosen].cuda() % training.model.config.vocab_size:
        losses.append(training.step(input_ids=tokens, labels=tokens))
        schedule.step()
    return torch.stack(losses).tolist()


def _plot(curves: Curves, workloads: list[str], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, workload in zip(figure.subplots(1, len(workloads)), workloads, strict=True):
        for setup, style in zip(SETUPS[workload], ["-", "--", ":"], strict=False):
            axes.plot(curves[workload, setup], style, linewidth=1, label=setup.title)
        axes.set(title=WORKLOADS[workload].title, xlabel="step", ylabel="loss")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def report(page: str, curves: Curves, folder: Path) -> None:
    title, workloads = PAGES[page]
    means = {row: torch.tensor(losses).view(-1, WINDOW).mean(1) for row, losses in curves.items()}
    lines = []
    for (workload, setup), mean in means.items():
        gap = float((mean / means[workload, TORCH] - 1).abs().max())
        if setup != TORCH:
            check_target(f"{workload}, {setup.title}: within {LARGEST_GAP:.0%} of torch's loss", gap <= LARGEST_GAP)
        figures = f"{mean[0]:.4f}", f"{mean[-1]:.4f}", "" if setup == TORCH else f"{gap:.2%}"
        lines.append([WORKLOADS[workload].title, setup.title, *figures])
    note = (
        f"transformers {importlib.metadata.version('transformers')}. {STEPS} steps of {BATCH[0]}×{BATCH[1]} words of "
        f"Python's docstrings, from one seed, at a rate that rises to {LEARNING_RATE}. Losses are means of {WINDOW} "
        "steps. GPT-2 is fp32 under bf16 autocast, and the others bf16, with fp32 adapters for LoRA. apex's steps run "
        "under `apex.capture`."
    )
    header = ["Model", "Setup", "First loss", "Last loss", "Largest gap to torch"]
    table, picture = markdown_table(header, lines), f"![The loss at each step]({page}.png)"
    publish(folder, "training_loss", title, note, table, picture, page=page)
    _plot(curves, workloads, folder / f"{page}.png")


def main() -> None:
    folder = output_folder(__doc__)
    with without_gpu():
        import_code(WORKLOADS[workload] for workload in SETUPS)
        words = _words()
    for page, (_, workloads) in PAGES.items():
        rows = [(workload, setup) for workload in workloads for setup in SETUPS[workload]]
        report(page, {row: train(*row, words) for row in rows}, folder)


if __name__ == "__main__":
    main()
