"""Trains the byte-level GPT on several ranks: torchrun --nproc-per-node 2 examples/train_distributed.py"""

import argparse
import math
import os
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import corpus
from apex.contrib.optimizers import DistributedFusedAdam
from apex.optimizers import FusedAdam
from apex.parallel import DistributedDataParallel
from byte_gpt import ByteGPT, as_tokens, random_windows
from train_gpt import BATCH, LEARNING_RATE, STEPS, Progress, make_model

SCHEMES = ("ddp", "sharded")
BETAS, WEIGHT_DECAY, MAX_GRAD_NORM = (0.9, 0.99), 0.01, 1.0


def train(
    model: ByteGPT,
    text: bytes,
    scheme: str,
    steps: int,
    lr: float = LEARNING_RATE,
    on_step: Callable[[list[float]], None] | None = None,
) -> list[float]:
    """Returns each step's loss over all ranks. They split one batch equally, rounding its size up."""
    forward: nn.Module
    optimizer: torch.optim.Optimizer
    if scheme == "ddp":
        forward = DistributedDataParallel(model)
        optimizer = FusedAdam(
            model.parameters(), lr, betas=BETAS, weight_decay=WEIGHT_DECAY, max_grad_norm=MAX_GRAD_NORM
        )
    else:  # this optimizer averages the gradients itself
        forward = model
        optimizer = DistributedFusedAdam(model.parameters(), lr, betas=BETAS, weight_decay=WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(20 * (step + 1) / steps, 1 - 0.9 * step / steps)
    )
    rank, ranks, device = dist.get_rank(), dist.get_world_size(), model.position_embedding.device
    tokens, generator = as_tokens(text), torch.Generator().manual_seed(0)
    batch = math.ceil(BATCH / ranks) * ranks
    losses = []
    for _ in range(steps):
        windows = random_windows(tokens, batch, model.context, generator)[rank::ranks].to(device)
        loss = F.cross_entropy(forward(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
        loss.backward()
        if isinstance(optimizer, DistributedFusedAdam):
            optimizer.clip_grad_norm(MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        dist.all_reduce(total := loss.detach())
        losses.append(total.item() / ranks)
        if on_step:
            on_step(losses)
    return losses


def join_ranks(kind: str) -> torch.device:
    """Starts NCCL if each rank has a GPU to itself, and otherwise gloo."""
    device, backend = torch.device("cpu"), "gloo"
    if kind == "cuda":
        cards = torch.cuda.device_count()
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"]) % cards))
        if dist.is_nccl_available() and int(os.environ["LOCAL_WORLD_SIZE"]) <= cards:
            backend = "nccl"
    dist.init_process_group(backend)
    return device


def main() -> None:
    devices = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", help="the text to learn (default: Python's docstrings)")
    parser.add_argument("--scheme", choices=SCHEMES, default="ddp", help="sharded is DistributedFusedAdam")
    parser.add_argument("--steps", type=int, default=STEPS, help="(default: %(default)s)")
    parser.add_argument("--device", choices=devices, default=devices[-1], help="(default: %(default)s)")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps is {options.steps}; give a number above 0")
    if "LOCAL_WORLD_SIZE" not in os.environ:
        parser.error(f"this program needs its launcher: torchrun --nproc-per-node 2 {sys.argv[0]}")
    try:
        text = corpus.load(options.file)
    except corpus.CorpusError as error:
        sys.exit(f"error: {error}")

    device = join_ranks(options.device)
    reports = dist.get_rank() == 0
    if reports:
        print(f"Training on {dist.get_world_size()} ranks ({options.scheme}, {device.type}, {dist.get_backend()})\n")
    model = make_model(device=device)
    train(model, text, options.scheme, options.steps, on_step=Progress(options.steps) if reports else None)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
