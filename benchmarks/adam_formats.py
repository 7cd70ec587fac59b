"""For each way that FusedAdam holds weights and state: memory, speed and validation loss, beside other 8-bit Adams."""

import contextlib
import gc
import importlib
import importlib.metadata
import importlib.util
import math
import multiprocessing
import os
import time
from multiprocessing.pool import AsyncResult
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch

from apex.optimizers import FusedAdam
from benchmarks import bf16_training
from benchmarks.measure import check_target, copy_bandwidth, markdown_table, output_folder, publish
from benchmarks.optimizers import DEVICE, random_params

# The MLPs of Llama 3.2 1B. With one shape, a peer compiles once.
SHAPE, MATRICES = (8192, 2048), 48
SEEDS = (0, 1, 2)
LEAST_SHARE, LARGEST_GAP = 0.8, 0.005
MARK = "<!-- benchmarks.adam_formats writes between these marks -->"
#: The seconds that a peer may take to compile, while the losses are found, and then to be timed.
COMPILING, TIMING = 90, 20
#: For each package, the module and name of its AdamW, and the options for plain bf16 weights.
PEERS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "flashoptim": ("flashoptim", "FlashAdamW", {"master_weight_bits": None}),
    "torchao": ("torchao.optim", "AdamW8bit", {}),
    "bitsandbytes": ("bitsandbytes.optim", "AdamW8bit", {}),
}
_WEIGHT_OPTIONS: dict[str, dict[str, Any]] = {
    "fp32": {},
    "bf16, masters": {"master_weights": True},
    "bf16, remainder": {"bf16_mode": "remainder"},
    "bf16, stochastic": {"bf16_mode": "stochastic"},
    "bf16": {},
}
_MOMENT_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "int8": torch.int8}


class Format(NamedTuple):
    weights: str
    moments: str

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.weights == "fp32" else torch.bfloat16

    @property
    def options(self) -> dict[str, Any]:
        return _WEIGHT_OPTIONS[self.weights] | {"moment_dtype": _MOMENT_DTYPES[self.moments]}


#: With the reason to choose each, for the guide.
FORMATS = {
    Format("fp32", "fp32"): "by default, with autocast",
    Format("fp32", "int8"): "to save memory and change nothing else",
    Format("bf16, masters", "fp32"): "where a program reads the masters; it also serves fp16",
    Format("bf16, remainder", "fp32"): "for the exact fp32 update of bf16 weights",
    Format("bf16, remainder", "int8"): "for exact weights in half that memory",
    Format("bf16, stochastic", "fp32"): "for exact moments, and weights that are right on average",
    Format("bf16, stochastic", "bf16"): "in place of `torch.optim.AdamW` on bf16 weights, in its memory",
    Format("bf16, stochastic", "int8"): "for the least memory",
    Format("bf16", "fp32"): "only at rates that [rounding does not swallow](#16-bit-parameters)",
    Format("bf16", "int8"): "likewise",
}
LIKE_PEERS = Format("bf16", "int8")


class Speed(NamedTuple):
    #: Bytes of a weight and its state.
    held: float
    moved: float
    microseconds: float
    share: float


#: A peer's bytes for each parameter, and its microseconds. Under `python -m benchmarks` no class here can be pickled.
Peer = tuple[float, float]


def speed_of(format: Format) -> Speed:
    params = random_params([SHAPE] * MATRICES, format.dtype, "cuda")
    optimizer = FusedAdam(params, lr=1e-4, weight_decay=0.01, **format.options)
    taken, weight = DEVICE(optimizer.step), params[0]
    held = weight.nbytes + sum(tensor.nbytes for tensor in optimizer.state[weight].values())
    # All that is held is read and written, but a weight that has a master is only written. The gradient is read.
    moved = 2 * held + (0 if optimizer.master_weights else weight.nbytes)
    return Speed(held / weight.numel(), moved / weight.numel(), taken, MATRICES * moved / copy_bandwidth() / taken)


def time_peer(package: str, matrices: int) -> Peer:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool of compilers takes longer to start than one kernel
    module, name, options = PEERS[package]
    gc.collect()
    before = torch.cuda.memory_allocated()
    params = [param.requires_grad_() for param in random_params([SHAPE] * matrices, torch.bfloat16, "cuda")]
    optimizer = getattr(importlib.import_module(module), name)(params, lr=1e-4, weight_decay=0.01, **options)
    taken = DEVICE(optimizer.step)
    optimizer.zero_grad(set_to_none=True)
    return (torch.cuda.memory_allocated() - before) / (matrices * math.prod(SHAPE)), taken


def losses_of(seed: int) -> list[float]:
    torch.set_num_threads(1)
    return [bf16_training.validation_loss(format.dtype, format.options, seed, "cuda") for format in FORMATS]


def _outcome(name: str, result: AsyncResult, seconds: float) -> Peer | None:
    try:
        return result.get(max(seconds, 0))
    except Exception as error:  # whatever a peer raises costs only its own row
        print(f"{name} was not timed: {error!r}")
        return None


def measure() -> tuple[dict[Format, Speed], dict[Format, tuple[float, ...]], dict[str, Peer | None]]:
    """Seeds train and peers compile side by side, each in a process. Then each is timed while the others are idle."""
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + COMPILING
    with contextlib.ExitStack() as stack:
        pools = {name: stack.enter_context(context.Pool(1)) for name in PEERS if importlib.util.find_spec(name)}
        trials = {name: pool.apply_async(time_peer, (name, 1)) for name, pool in pools.items()}
        with context.Pool(len(SEEDS)) as trainers:
            losses = dict(zip(FORMATS, zip(*trainers.map(losses_of, SEEDS), strict=True), strict=True))
        peers = {name: _outcome(name, trial, deadline - time.monotonic()) for name, trial in trials.items()}
        for name in sorted(pools, key=lambda name: peers[name] is not None):  # any that is still busy ends first
            if peers[name] is not None:
                peers[name] = _outcome(name, pools[name].apply_async(time_peer, (name, MATRICES)), TIMING)
            pools[name].terminate()
    return {format: speed_of(format) for format in FORMATS}, losses, peers


def guide_table(speeds: dict[Format, Speed], losses: dict[Format, tuple[float, ...]]) -> str:
    rows = []
    for format, reason in FORMATS.items():
        settings = (f"`{key}={value!r}`".replace("'", '"') for key, value in _WEIGHT_OPTIONS[format.weights].items())
        weights, speed = ", ".join([format.weights.partition(",")[0], *settings]), speeds[format]
        figures = f"{speed.held:g}", f"{_per_billion(speed.microseconds):.1f}", f"{fmean(losses[format]):.3f}"
        rows.append([weights, format.moments, *figures, reason])
    table = markdown_table(["Weights", "`moment_dtype`", "Bytes", "Step, ms", "Loss", "Choose it"], rows)
    table = table.replace("| --- | --: |", "| --- | --- |").replace("--: |\n", "--- |\n")  # words are set left
    return f"{table}\nThe loss is the mean of {len(SEEDS)} seeds. [Conditions and peers](../results/adam-formats.md).\n"


def _per_billion(microseconds: float) -> float:
    """In milliseconds."""
    return microseconds * 1e6 / (MATRICES * math.prod(SHAPE))


def format_rows(speeds: dict[Format, Speed], losses: dict[Format, tuple[float, ...]]) -> list[list[str]]:
    rows = []
    for format, speed in speeds.items():
        own, wide = losses[format], losses[format._replace(moments="fp32")]
        gap = fmean(own) / fmean(wide) - 1
        if format.moments == "int8":
            title = f"{format.weights} with int8 moments"
            check_target(f"{title}: {LEAST_SHARE:.0%} of the floor", speed.share >= LEAST_SHARE)
            check_target(f"{title}: the loss of fp32 moments", fmean(own) <= max(wide) or gap <= LARGEST_GAP)
        figures = f"{speed.moved:g}", f"{speed.share:.0%}", f"{min(own):.3f} to {max(own):.3f}"
        rows.append([*format, *figures, "" if format.moments == "fp32" else f"{gap:+.2%}"])
    return rows


def peer_rows(ours: float, peers: dict[str, Peer | None]) -> list[list[str]]:
    rows = []
    for name, peer in peers.items():
        figures = ["", "did not run", ""]
        if peer is not None:
            held, taken = peer
            figures = [f"{held:.2f}", f"{_per_billion(taken):.1f}", f"{taken / ours:.2f}×"]
            check_target(f"int8 moments: ahead of {name}", ours < taken)
        rows.append([f"{name} {importlib.metadata.version(name)}", *figures])
    return rows


def publish_guide_table(output: Path, table: str) -> None:
    """Between the guide's two marks if the results go to the manual, and otherwise beside the results."""
    print(table)
    guide = output.parent / "guide" / "optimizers.md"
    if guide.exists():
        before, _, after = guide.read_text(encoding="utf-8").split(MARK)
        guide.write_text(f"{before}{MARK}\n\n{table}\n{MARK}{after}", encoding="utf-8")
    else:
        (output / "guide-table.txt").write_text(table, encoding="utf-8")


def report(
    output: Path, speeds: dict[Format, Speed], losses: dict[Format, tuple[float, ...]], peers: dict[str, Peer | None]
) -> None:
    note = (
        "[The optimizers' guide](../guide/optimizers.md#choosing-a-format) has each format's size, time and mean loss"
        f" from this run. A step is AdamW's over {MATRICES} matrices of {SHAPE[0]} × {SHAPE[1]}, and times are scaled"
        " to a billion parameters. The loss, in nats per byte, is the demo model's on the last tenth of Python's"
        f" docstrings, after {bf16_training.VALIDATED_STEPS} steps on the rest at a peak rate of"
        f" {bf16_training.VALIDATED_RATE} and β₂ = 0.999."
    )
    header = ["Weights", "Moments", "Bytes moved", "Of the floor", f"Loss, {len(SEEDS)} seeds", "Above fp32 moments"]
    formats = markdown_table(header, format_rows(speeds, losses))
    header = ["8-bit AdamW on plain bf16 weights", "Bytes", "Step, ms", "Over apex's"]
    others = markdown_table(header, peer_rows(speeds[LIKE_PEERS].microseconds, peers))
    publish(output, "adam_formats", "Formats of weights and state", note, formats, others)
    publish_guide_table(output, guide_table(speeds, losses))


def main() -> None:
    report(output_folder(__doc__), *measure())


if __name__ == "__main__":
    main()
