"""For each way that FusedAdam holds weights and state: memory, speed and validation loss, beside other 8-bit Adams."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import multiprocessing
import os
import statistics
import time
from multiprocessing.pool import AsyncResult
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
#: The seconds that a peer may take to compile, while the losses are found, and then to be timed.
COMPILING, TIMING = 45, 10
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


FORMATS = [
    *(Format("fp32", moments) for moments in ("fp32", "int8")),
    Format("bf16, masters", "fp32"),
    *(Format("bf16, remainder", moments) for moments in ("fp32", "int8")),
    *(Format("bf16, stochastic", moments) for moments in ("fp32", "bf16", "int8")),
    *(Format("bf16", moments) for moments in ("fp32", "int8")),
]
LIKE_PEERS = Format("bf16", "int8")


class Speed(NamedTuple):
    #: Bytes of a weight and its state.
    held: float
    microseconds: float
    share: float


def speed_of(format: Format) -> Speed:
    params = random_params([SHAPE] * MATRICES, format.dtype, "cuda")
    optimizer = FusedAdam(params, lr=1e-4, weight_decay=0.01, **format.options)
    taken, weight = DEVICE(optimizer.step), params[0]
    held = weight.nbytes + sum(tensor.nbytes for tensor in optimizer.state[weight].values())
    # All that is held is read and written, but a weight that has a master is only written. The gradient is read.
    traffic = MATRICES * (2 * held + (0 if optimizer.master_weights else weight.nbytes))
    return Speed(held / weight.numel(), taken, traffic / copy_bandwidth() / taken)


def time_peer(package: str, matrices: int) -> float:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool of compilers takes longer to start than one kernel
    module, name, options = PEERS[package]
    params = [param.requires_grad_() for param in random_params([SHAPE] * matrices, torch.bfloat16, "cuda")]
    return DEVICE(getattr(importlib.import_module(module), name)(params, lr=1e-4, weight_decay=0.01, **options).step)


def losses_of(seed: int) -> list[float]:
    torch.set_num_threads(1)
    return [bf16_training.validation_loss(format.dtype, format.options, seed, "cuda") for format in FORMATS]


def _outcome(name: str, result: AsyncResult, seconds: float) -> float | None:
    try:
        return result.get(max(seconds, 0))
    except Exception as error:  # whatever a peer raises costs only its own row
        print(f"{name} was not timed: {error!r}")
        return None


def measure() -> tuple[dict[Format, Speed], dict[Format, tuple[float, ...]], dict[str, float | None]]:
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


def format_rows(speeds: dict[Format, Speed], losses: dict[Format, tuple[float, ...]]) -> list[list[str]]:
    rows = []
    for format, (held, taken, share) in speeds.items():
        own, wide = losses[format], losses[format._replace(moments="fp32")]
        loss = statistics.fmean(own)
        gap = loss / statistics.fmean(wide) - 1
        if format.moments == "int8":
            check_target(f"{format.weights} with int8 moments: {LEAST_SHARE:.0%} of the floor", share >= LEAST_SHARE)
            is_close = loss <= max(wide) or gap <= LARGEST_GAP
            check_target(f"{format.weights} with int8 moments: the loss of fp32 moments", is_close)
        figures = f"{held:g}", f"{taken:,.0f} ({share:.0%})", f"{loss:.4f}", f"{min(own):.4f} to {max(own):.4f}"
        rows.append([*format, *figures, "" if format.moments == "fp32" else f"{gap:+.2%}"])
    return rows


def peer_rows(ours: float, peers: dict[str, float | None]) -> list[list[str]]:
    rows = [["apex", f"{ours:,.0f}", ""]]
    for name, taken in peers.items():
        figures = ["did not run", ""] if taken is None else [f"{taken:,.0f}", f"{taken / ours:.2f}×"]
        rows.append([f"{name} {importlib.metadata.version(name)}", *figures])
        if taken is not None:
            check_target(f"int8 moments: ahead of {name}", ours < taken)
    return rows


def main() -> None:
    output = output_folder(__doc__)
    speeds, losses, peers = measure()
    note = (
        f"A step is AdamW's over {MATRICES} matrices of {SHAPE[0]} × {SHAPE[1]}, with its share of the floor in"
        " brackets. Bytes are those of a weight and its state. The loss, in nats per byte, is the demo model's on the"
        f" last tenth of Python's docstrings, after {bf16_training.VALIDATED_STEPS} steps on the rest at a peak rate of"
        f" {bf16_training.VALIDATED_RATE} and β₂ = 0.999: the mean of {len(SEEDS)} seeds, and their range."
    )
    header = ["Weights", "Moments", "Bytes", "Step, µs", "Loss", "Range", "Above fp32 moments"]
    formats = markdown_table(header, format_rows(speeds, losses))
    header = ["8-bit AdamW on plain bf16 weights", "Step, µs", "Over apex"]
    others = markdown_table(header, peer_rows(speeds[LIKE_PEERS].microseconds, peers))
    publish(output, "adam_formats", "Formats of weights and state", note, formats, others)


if __name__ == "__main__":
    main()
