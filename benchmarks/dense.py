"""Dense layers against the same layers in eager torch. Both use torch's GEMMs, which take most of the time."""

import functools
import itertools
import statistics

import torch
from torch import nn

from apex._ops.small import as_if_captured
from apex.fused_dense import FusedDense, FusedDenseGeluDense
from apex.mlp import MLP
from benchmarks.measure import check_target, device_time, markdown_table
from benchmarks.versus import dtype_name, main, training_step

CASES = [
    ("FusedDense", 16384, (1024, 4096), torch.bfloat16),
    ("FusedDense", 131072, (256, 1024), torch.bfloat16),
    ("FusedDenseGeluDense", 16384, (1024, 4096, 1024), torch.bfloat16),
    ("FusedDenseGeluDense", 131072, (192, 768, 192), torch.float16),
    ("FusedDenseGeluDense", 16384, (256, 1024, 256), torch.float32),
    ("MLP relu", 65536, (480, 1024, 1024, 512, 256, 1), torch.float16),
    ("MLP sigmoid", 65536, (512, 512, 256, 128), torch.bfloat16),
    ("MLP relu", 1024, (480, 1024, 1024, 512, 256, 1), torch.float16),
]


def modules(kind: str, sizes: tuple[int, ...]) -> tuple[nn.Module, nn.Module]:
    linears = [nn.Linear(*pair) for pair in itertools.pairwise(sizes)]
    ours: nn.Module
    theirs: nn.Module
    if kind == "FusedDense":
        ours, theirs = FusedDense(sizes[0], sizes[1]), linears[0]
    elif kind == "FusedDenseGeluDense":
        ours = FusedDenseGeluDense(sizes[0], sizes[1], sizes[2])
        theirs = nn.Sequential(linears[0], nn.GELU("tanh"), linears[1])
    else:
        activation = kind.removeprefix("MLP ")
        follower = nn.ReLU() if activation == "relu" else nn.Sigmoid()
        ours = MLP(sizes, activation=activation)
        theirs = nn.Sequential(*(module for linear in linears for module in (linear, follower)))
    # A GEMM's power draw, and so the clock, depends on its data.
    theirs.load_state_dict(dict(zip(theirs.state_dict(), ours.state_dict().values(), strict=True)))
    return ours, theirs


def name_of(kind: str, rows: int, sizes: tuple[int, ...], dtype: torch.dtype) -> str:
    return f"{kind} {'→'.join(map(str, sizes))}, {rows} rows, {dtype_name(dtype)}"


def row(kind: str, rows: int, sizes: tuple[int, ...], dtype: torch.dtype) -> list[str]:
    x = torch.randn(rows, sizes[0], device="cuda", dtype=dtype, requires_grad=True)
    pair = [module.to("cuda", dtype) for module in modules(kind, sizes)]
    steps = [training_step(functools.partial(module, x), [x, *module.parameters()]) for module in pair]
    # In turns, since the difference can be smaller than the clock's drift.
    with as_if_captured():  # as our kernels are at any size in a CUDA graph
        turns = [[device_time(step, repeats=7) for step in steps] for _ in range(3)]
    ours, eager = map(statistics.median, zip(*turns, strict=True))
    name = name_of(kind, rows, sizes, dtype)
    check_target(f"{name}: less GPU time than torch", ours < eager)
    return [name, f"{ours:.0f}", f"{eager:.0f}", f"{eager / ours:.2f}×"]


def table() -> str:
    header = ["GPU time", "apex", "torch", "Speed-up"]
    return markdown_table(header, [row(*case) for case in CASES])


if __name__ == "__main__":
    main("dense", "Dense layers", table)
