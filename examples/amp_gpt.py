"""Trains the byte-level GPT under apex.amp, with gradient accumulation, clipping, a schedule and checkpoints."""

import argparse
import sys
from pathlib import Path

import torch

import corpus
from apex import amp
from apex.optimizers import FusedAdam
from byte_gpt import ByteGPT, as_tokens, random_windows


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    devices = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("file", nargs="?", help="the text to learn, in place of Python's docstrings")
    parser.add_argument("--opt-level", choices=["O0", "O1", "O2", "O3"], default="O1", help="the kind of precision")
    parser.add_argument("--bf16", action="store_true", help="use bfloat16 in place of float16")
    parser.add_argument("--steps", type=int, default=300, help="the step to stop at")
    parser.add_argument("--batch", type=int, default=8, help="windows per backward pass")
    parser.add_argument("--accumulate", type=int, default=2, help="backward passes per step")
    parser.add_argument("--width", type=int, default=128, help="the model's width, a multiple of 4")
    parser.add_argument("--checkpoint", type=Path, help="resume from this file if it exists, and save to it at the end")
    parser.add_argument("--device", choices=devices, default=devices[-1], help="most CPUs are slow in 16 bits")
    options = parser.parse_args(arguments)
    for name in ("steps", "batch", "accumulate", "width"):
        if getattr(options, name) < 1:
            parser.error(f"--{name} is {getattr(options, name)}; give a number above 0")
    if options.width % 4:
        parser.error(f"--width is {options.width}; give a multiple of 4")
    if options.bf16 and options.opt_level == "O0":
        parser.error("--bf16 came with O0, which is fp32; choose another --opt-level")
    if options.checkpoint and (options.checkpoint.is_dir() or not options.checkpoint.parent.is_dir()):
        parser.error(f"--checkpoint is {options.checkpoint}; name a file in a folder that exists")
    return options


def main(arguments: list[str] | None = None) -> list[float]:
    """Returns each step's loss."""
    options = parse_arguments(arguments)
    try:
        tokens = as_tokens(corpus.load(options.file))
    except corpus.CorpusError as error:
        sys.exit(f"error: {error}")

    torch.manual_seed(0)
    model = ByteGPT(width=options.width).to(options.device)
    optimizer = FusedAdam(model.parameters(), lr=4e-3, betas=(0.9, 0.99), weight_decay=0.01)
    model, optimizer = amp.initialize(
        model, optimizer, opt_level=options.opt_level, cast_model_type=torch.bfloat16 if options.bf16 else None
    )
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.25, total_iters=10)

    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "amp": amp}
    if options.checkpoint and options.checkpoint.exists():
        saved = torch.load(options.checkpoint, map_location=options.device)
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    losses = []
    for step in range(scheduler.last_epoch + 1, options.steps + 1):
        generator = torch.Generator().manual_seed(step)
        optimizer.zero_grad()
        total = torch.zeros((), device=options.device)
        for _ in range(options.accumulate):
            windows = random_windows(tokens, options.batch, model.context, generator).to(options.device)
            loss = model.loss(windows) / options.accumulate
            with amp.scale_loss(loss, optimizer) as scaled_loss:
                scaled_loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1.0)
        optimizer.step()
        scheduler.step()
        losses.append(total)
        if step % 25 == 0 or step == options.steps:
            print(f"step {step:4}  loss {total:.3f}  loss scale {amp.state_dict()['loss_scaler0']['loss_scale']:g}")

    if options.checkpoint:
        torch.save({name: part.state_dict() for name, part in parts.items()}, options.checkpoint)
    return [loss.item() for loss in losses]


if __name__ == "__main__":
    main()
