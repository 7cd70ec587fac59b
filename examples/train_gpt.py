"""Trains a small byte-level GPT with apex.fuse, apex.capture and AdamW or Muon, then times FusedAdam beside torch."""

import argparse
import copy
import math
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, Literal

import torch

import apex
import corpus
from apex.optimizers import FusedAdam, FusedMuon, muon_groups
from byte_gpt import ByteGPT, as_tokens, random_windows

# The model's dtype, and how the optimizer writes an update to a bf16 weight.
PRECISIONS: dict[str, tuple[torch.dtype, Literal["nearest", "remainder", "stochastic"]]] = {
    "fp32": (torch.float32, "nearest"),
    "bf16": (torch.bfloat16, "nearest"),
    "bf16-remainder": (torch.bfloat16, "remainder"),
    "bf16-stochastic": (torch.bfloat16, "stochastic"),
}
STEPS, LEARNING_RATE, BETAS, BATCH = 800, 4e-3, (0.9, 0.99), 16


def make_model(precision: str = "fp32", device: torch.device | str = "cpu", seed: int = 0) -> ByteGPT:
    torch.manual_seed(seed)
    return apex.fuse(ByteGPT().to(device, PRECISIONS[precision][0]))


def make_optimizer(model: ByteGPT, name: str, lr: float, precision: str, seed: int) -> torch.optim.Optimizer:
    shared: dict[str, Any] = {"lr": lr, "weight_decay": 0.01, "max_grad_norm": 1.0}
    shared |= {"bf16_mode": PRECISIONS[precision][1], "seed": seed}
    if name == "adamw":
        return FusedAdam(model.parameters(), betas=BETAS, **shared)
    groups = muon_groups(model, parts={"query_key_value": 3}, adamw={"betas": BETAS})
    return FusedMuon(groups, adjust_lr_fn="match_rms_adamw", **shared)  # so that AdamW's rate suits it


def train(
    text: bytes,
    *,
    precision: str = "fp32",
    optimizer_name: str = "adamw",
    steps: int = STEPS,
    batch: int = BATCH,
    lr: float = LEARNING_RATE,
    seed: int = 0,
    device: torch.device | str = "cpu",
    model: ByteGPT | None = None,
    on_step: Callable[[list[float]], None] | None = None,
) -> list[float]:
    """Trains `model`, by default a new one, and returns each step's loss in nats per byte."""
    if model is None:
        model = make_model(precision, device, seed)
    optimizer = make_optimizer(model, optimizer_name, lr, precision, seed)
    # A short warm-up, then a straight fall to a tenth.
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(20 * (step + 1) / steps, 1 - 0.9 * step / steps)
    )

    @apex.capture  # on a GPU it replays CUDA graphs; on a CPU it just runs
    def train_step(windows: torch.Tensor) -> torch.Tensor:
        loss = model.loss(windows)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        return loss

    tokens, generator = as_tokens(text), torch.Generator().manual_seed(seed)
    losses = []
    for _ in range(steps):
        losses.append(train_step(random_windows(tokens, batch, model.context, generator).to(device)).item())
        if on_step:
            on_step(losses)
    return losses


class Progress:
    """A bar that leaves a line behind at each tenth of the run, so that the fall of the loss stays in view."""

    def __init__(self, steps: int) -> None:
        self.steps, self.start = steps, time.perf_counter()

    def __call__(self, losses: list[float]) -> None:
        step = len(losses)
        keep = step == 1 or 10 * step // self.steps > 10 * (step - 1) // self.steps
        if keep or sys.stdout.isatty():
            bar = "#" * (30 * step // self.steps)
            print(
                f"[{bar:.<30}] step {step:>{len(str(self.steps))}}/{self.steps}"
                f"  loss {statistics.fmean(losses[-20:]):6.3f}  {time.perf_counter() - self.start:4.0f} s",
                end="\n" if keep else "\r",
                flush=True,
            )


def step_times(model: ByteGPT, precision: str, device: torch.device) -> dict[str, float]:
    """The median seconds of a plain AdamW step on copies of the model. Taking turns shares out any noise."""

    def parameters() -> list[torch.nn.Parameter]:
        copies = list(copy.deepcopy(model).parameters())
        for parameter in copies:
            parameter.grad = torch.randn_like(parameter)
        return copies

    optimizers = {
        "apex FusedAdam": FusedAdam(parameters(), weight_decay=0.01, bf16_mode=PRECISIONS[precision][1]),
        "torch AdamW, fused": torch.optim.AdamW(parameters(), fused=True),
        "torch AdamW, default": torch.optim.AdamW(parameters()),
    }
    times: dict[str, list[float]] = {name: [] for name in optimizers}
    for _ in range(50):
        for name, optimizer in optimizers.items():
            start = time.perf_counter()
            optimizer.step()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def parse_arguments() -> argparse.Namespace:
    devices = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", help="the text to learn (default: Python's docstrings)")
    parser.add_argument("--precision", choices=PRECISIONS, default="fp32", help="(default: %(default)s)")
    parser.add_argument("--optimizer", choices=["adamw", "muon"], default="adamw", help="(default: %(default)s)")
    parser.add_argument("--steps", type=int, default=STEPS, help="(default: %(default)s)")
    parser.add_argument("--lr", type=float, default=LEARNING_RATE, help="the peak rate (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="(default: %(default)s)")
    parser.add_argument("--device", choices=devices, default=devices[-1], help="(default: %(default)s)")
    options = parser.parse_args()
    for name in ("steps", "lr"):
        if not 0 < getattr(options, name) < math.inf:
            parser.error(f"--{name} is {getattr(options, name)}; give a number above 0")
    if not 0 <= options.seed < 2**63:
        parser.error(f"--seed is {options.seed}; give a number from 0 to 2**63 - 1")
    return options


def main() -> None:
    options = parse_arguments()
    try:
        text = corpus.load(options.file)
    except corpus.CorpusError as error:
        sys.exit(f"error: {error}")
    device = torch.device(options.device)
    model = make_model(options.precision, device, options.seed)
    size = sum(parameter.numel() for parameter in model.parameters())
    source = options.file or "Python's docstrings"
    print(f"Training {size:,} {options.precision} parameters on {device}, on {len(text):,} bytes of {source}\n")
    losses = train(
        text,
        precision=options.precision,
        optimizer_name=options.optimizer,
        steps=options.steps,
        lr=options.lr,
        seed=options.seed,
        device=device,
        model=model,
        on_step=Progress(options.steps),
    )
    if not math.isfinite(losses[-1]):
        sys.exit(f"error: the loss became {losses[-1]}; lower --lr from {options.lr}")

    sample = model.generate(text[:16], 300).decode(errors="replace")
    # A model in training can emit any byte, a terminal's control codes included.
    print("\nSample:\n" + "".join(char if char.isprintable() or char in "\n\t" else "?" for char in sample))

    print("\nOptimizer step:")
    for name, seconds in step_times(model, options.precision, device).items():
        print(f"  {name:<22}{seconds * 1e6:8.0f} us")


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # a sample may not fit a pipe's code page
    main()
