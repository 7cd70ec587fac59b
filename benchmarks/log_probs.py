"""`linear_log_probs` in bf16, forward and backward through log-probabilities and entropy, beside its bare GEMMs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from apex.losses import linear_log_probs
from benchmarks.measure import Job, check_target, device_time, markdown_table, output_folder, peak_bytes, publish

TITLE = "Log-probabilities without logits"
ROWS, FEATURES, CLASSES = 8192, 4096, 131072
MOST_OVER_GEMMS, MOST_GIGABYTES = 1.15, 1.5
REPEATS = 5


def plain(hidden: Tensor, weight: Tensor, target: Tensor) -> Sequence[Tensor]:
    logits = torch.nn.functional.linear(hidden, weight)
    log_p = logits.log_softmax(1, dtype=torch.float32)
    return log_p.gather(1, target[:, None])[:, 0], -(log_p.exp() * log_p).sum(1), logits.argmax(1)


def gemms_time(hidden: Tensor, weight: Tensor) -> float:
    """Of the GEMMs whole, one after another: the logits twice, and each gradient."""

    @torch.no_grad()
    def job() -> None:
        hidden.mm(weight.t())
        logits = hidden.mm(weight.t())
        logits.mm(weight)
        if weight.requires_grad:
            logits.t().mm(hidden)

    return device_time(job, REPEATS)


def scratch(job: Job, leaves: Sequence[Tensor]) -> float:
    """The peak beyond operands and gradients, in GB."""
    return (peak_bytes(job) - sum(leaf.nbytes for leaf in leaves)) / 1e9


def row(name: str, trains_weight: bool) -> list[str]:
    hidden = torch.randn(ROWS, FEATURES, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    weight = hidden.new_empty(CLASSES, FEATURES).normal_(std=FEATURES**-0.5).requires_grad_(trains_weight)
    target, cotangents = torch.randint(CLASSES, (ROWS,), device="cuda"), torch.randn(2, ROWS, device="cuda").unbind()
    leaves = [hidden, weight] if trains_weight else [hidden]

    def measure(function: Callable[..., Sequence[Tensor]]) -> tuple[float, float]:
        def job() -> object:
            return torch.autograd.grad(function(hidden, weight, target)[:2], leaves, cotangents)

        return device_time(job, REPEATS), scratch(job, leaves)

    def cell(time: float, gigabytes: float) -> str:
        return f"{time / 1e3:.1f} ({gigabytes:.2f})"

    gemms, (time, gigabytes) = gemms_time(hidden, weight), measure(linear_log_probs)
    if trains_weight:
        check_target(f"within {MOST_OVER_GEMMS}× of the four GEMMs", time <= MOST_OVER_GEMMS * gemms)
        check_target(f"at most {MOST_GIGABYTES} GB beyond operands and gradients", gigabytes <= MOST_GIGABYTES)
    try:
        torchs = cell(*measure(plain))
    except torch.OutOfMemoryError:
        torchs = "out of memory"
    return [name, f"{gemms / 1e3:.1f}", cell(time, gigabytes), f"{time / gemms:.2f}×", torchs]


def main() -> None:
    folder = output_folder(TITLE)
    note = (
        f"{ROWS} rows, {FEATURES} wide, over {CLASSES:,} classes, in bf16. Forward + backward through both the "
        "log-probabilities and the entropy, in ms (and peak GB beyond operands and gradients)."
    )
    rows = [row("trained: four GEMMs", True), row("frozen: three GEMMs", False)]
    publish(folder, "log_probs", TITLE, note, markdown_table(["Weight", "GEMMs", "apex", "Over GEMMs", "torch"], rows))


if __name__ == "__main__":
    main()
