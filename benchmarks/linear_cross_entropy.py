"""A language model's head and loss in bf16, forward and backward, beside torch's two forms and Liger's."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from apex.losses import linear_cross_entropy
from benchmarks.compare import from_liger
from benchmarks.log_probs import scratch
from benchmarks.measure import check_target, device_time, markdown_table, output_folder, publish

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]  # of hidden states, the weight and targets

#: Rows, features and classes.
HEADS = {"GPT-2": (8192, 768, 50257), "Llama 3.2 1B": (8192, 2048, 128256), "Gemma 3 1B": (4096, 1152, 262144)}
REPEATS = 3


def losses() -> dict[str, Loss]:
    """Ours, and then each peer that is installed."""
    found: dict[str, Loss] = {
        "apex": linear_cross_entropy,
        "torch, unfused": lambda x, weight, y: functional.cross_entropy(functional.linear(x, weight).float(), y),
    }
    nn: Any = torch.nn
    if hasattr(nn, "LinearCrossEntropyOptions"):  # without options, torch's function is the unfused form
        options = nn.LinearCrossEntropyOptions()
        found["torch's `linear_cross_entropy`"] = functools.partial(nn.functional.linear_cross_entropy, options=options)
    if torch.cuda.is_available() and (
        liger := from_liger("fused_linear_cross_entropy", "LigerFusedLinearCrossEntropyFunction")
    ):
        found["Liger"] = lambda *operands: liger.apply(*operands)[0]
    return found


def row(name: str, contenders: dict[str, Loss]) -> list[str]:
    rows, features, classes = HEADS[name]
    hidden = torch.randn(rows, features, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    weight = hidden.new_empty(classes, features).normal_(std=features**-0.5).requires_grad_()
    target = torch.randint(classes, (rows,), device="cuda")

    def measure(loss: Loss) -> tuple[float, float]:
        def job() -> object:
            return torch.autograd.grad(loss(hidden, weight, target), [hidden, weight])

        return device_time(job, REPEATS), scratch(job, [hidden, weight])

    figures = {title: measure(loss) for title, loss in contenders.items()}
    check_target(f"{name}: ahead of every peer", figures["apex"] == min(figures.values()))
    cells = (f"{time / 1e3:.1f} ({gigabytes:.2f})" for time, gigabytes in figures.values())
    return [f"{name}, {rows}×{features}×{classes}", *cells]


def main() -> None:
    folder, contenders = output_folder(__doc__), losses()
    note = "The mean loss in bf16, forward + backward, in ms (and peak GB beyond operands and gradients)."
    if not any("linear_cross_entropy" in title for title in contenders):
        note += " This torch has no `linear_cross_entropy` of its own."
    table = markdown_table(["Head, rows × features × classes", *contenders], [row(name, contenders) for name in HEADS])
    publish(folder, "linear_cross_entropy", "Linear cross-entropy speed", note, table)


if __name__ == "__main__":
    main()
