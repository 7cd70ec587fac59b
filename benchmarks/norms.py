"""LayerNorm and RMSNorm in bf16 beside torch, torch.compile and Liger."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from apex.normalization import FusedAddLayerNorm, FusedAddRMSNorm, FusedLayerNorm, FusedRMSNorm
from benchmarks.measure import Job, check_target, copy_bandwidth, device_time, markdown_table, output_folder, publish

KINDS = {
    "LayerNorm": (FusedLayerNorm, nn.LayerNorm, FusedAddLayerNorm),
    "RMSNorm": (FusedRMSNorm, nn.RMSNorm, FusedAddRMSNorm),
}
SHAPES = [(524288, 128), (65536, 768), (16384, 4096), (8192, 8192), (4096, 16384)]
SWEEP_ELEMENTS = 1 << 26  # 128 MiB
SWEEP_WIDTHS = sorted(
    [1 << power for power in range(6, 17)]
    + [3 << power for power in range(5, 15)]
    + [72, 136, 1032, 1152, 2560, 5120, 8200, 14336, 16392, 20480]  # awkward multiples of 8
    + [100, 772, 1028, 4100, 20004]  # multiples of 4
    + [65, 127, 197, 257, 770, 1023, 2049, 4095, 8193, 16383, 32769, 65535]
)
EPS = 1e-5
# Targets, forward and forward + backward: % of the floor. `benchmarks.small` has those for the wall clock.
LEAST_SHARES = (95, 88)
# Targets for forward + backward alone, in % of the floor: with a residual, and at any hidden size of the sweep.
LEAST_RESIDUAL_SHARE, LEAST_SWEEP_SHARE = 88, 70


def on_gpu(layer: nn.Module) -> nn.Module:
    return layer.to("cuda", torch.bfloat16)


def contenders(kind: str, width: int, peers: Sequence[str]) -> dict[str, nn.Module]:
    ours, theirs, _ = KINDS[kind]
    layers = {"apex": on_gpu(ours(width, EPS)), "torch": on_gpu(theirs(width, EPS))}
    if "torch.compile" in peers:
        torch.compiler.reset()
        layers["torch.compile"] = torch.compile(on_gpu(theirs(width, EPS)), dynamic=False)  # type: ignore[assignment]
    if "Liger" in peers:
        liger = importlib.import_module("liger_kernel.transformers")
        if kind == "LayerNorm":
            layers["Liger"] = on_gpu(liger.LigerLayerNorm(width, EPS, bias=True))
        else:
            layers["Liger"] = on_gpu(liger.LigerRMSNorm(width, EPS, in_place=False))
    return layers


def activations(rows: int, width: int, count: int = 2) -> list[Tensor]:
    return [torch.randn(rows, width, device="cuda", dtype=torch.bfloat16) for _ in range(count)]


def both_times(
    clock: Callable[[Job], float], layer: nn.Module, inputs: Sequence[Tensor], grads: Sequence[Tensor]
) -> tuple[float, float]:
    """Forward as in training, and forward + backward."""
    leaves = [*(tensor.requires_grad_() for tensor in inputs), *layer.parameters()]
    return clock(lambda: layer(*inputs)), clock(lambda: torch.autograd.grad(layer(*inputs), leaves, grads))


def floors(x: Tensor, moves: tuple[int, int] = (2, 5)) -> tuple[float, float]:
    one_move = x.nbytes / copy_bandwidth()
    return moves[0] * one_move, moves[1] * one_move


def pair(times: Sequence[float]) -> str:
    return " / ".join(f"{time:.0f}" for time in times)


def shares(floor: Sequence[float], times: Sequence[float]) -> list[float]:
    return [100 * least / time for least, time in zip(floor, times, strict=True)]


def peer_table(peers: Sequence[str]) -> str:
    table = []
    for kind in KINDS:
        for rows, width in SHAPES:
            x, dy = activations(rows, width)
            times = [both_times(device_time, layer, [x], [dy]) for layer in contenders(kind, width, peers).values()]
            met = all(share >= least for share, least in zip(shares(floors(x), times[0]), LEAST_SHARES, strict=True))
            check_target(f"{kind} {rows}×{width}: {pair(LEAST_SHARES)}% of the floor", met)
            table.append(
                [f"{kind} {rows}×{width}", pair(floors(x)), pair(shares(floors(x), times[0])), *map(pair, times)]
            )
    return markdown_table(
        ["µs, forward / forward + backward", "Floor", "apex, % of floor", "apex", "torch", *peers], table
    )


class AddThenNorm(nn.Module):
    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return self.norm(total), total


def residual_table() -> str:
    table = []
    for kind, (plain, theirs, fused) in KINDS.items():
        for rows, width in SHAPES[1:3]:
            tensors = activations(rows, width, 4)
            layers = [fused(width, EPS), AddThenNorm(plain(width, EPS)), AddThenNorm(theirs(width, EPS))]
            times = [both_times(device_time, on_gpu(layer), tensors[:2], tensors[2:]) for layer in layers]
            floor = floors(tensors[0], moves=(4, 8))
            met = shares(floor, times[0])[1] >= LEAST_RESIDUAL_SHARE
            check_target(f"add + {kind} {rows}×{width}, forward + backward: {LEAST_RESIDUAL_SHARE}% of the floor", met)
            table.append(
                [f"add + {kind} {rows}×{width}", pair(floor), pair(shares(floor, times[0])), *map(pair, times)]
            )
    header = ["µs, forward / forward + backward", "Floor", "Fused, % of floor", "Fused", "Add, then apex", "torch"]
    return markdown_table(header, table)


Sweep = dict[tuple[str, str], list[list[float]]]  # by kind and contender, the two shares at each width


def sweep() -> Sweep:
    found: Sweep = {}
    clock = functools.partial(device_time, repeats=7)
    for width in SWEEP_WIDTHS:
        x, dy = activations(SWEEP_ELEMENTS // width, width)
        for kind in KINDS:
            for name, layer in contenders(kind, width, []).items():
                found.setdefault((kind, name), []).append(shares(floors(x), both_times(clock, layer, [x], [dy])))
    for kind in KINDS:
        share, width = min(zip((both[1] for both in found[kind, "apex"]), SWEEP_WIDTHS, strict=True))
        target = f"{kind} at any hidden size, forward + backward: {LEAST_SWEEP_SHARE}% of the floor"
        check_target(f"{target} (the least is {share:.0f}%, at {width})", share >= LEAST_SWEEP_SHARE)
    return found


def sweep_table(found: Sweep) -> str:
    rows = [[width, *(pair(series[index]) for series in found.values())] for index, width in enumerate(SWEEP_WIDTHS)]
    return markdown_table(["Hidden size; % of floor", *(f"{kind}, {name}" for kind, name in found)], rows)


def sweep_summary(found: Sweep) -> str:
    lead, kind, width = min(
        (ours / theirs, kind, width)
        for kind in KINDS
        for width, *both in zip(SWEEP_WIDTHS, found[kind, "apex"], found[kind, "torch"], strict=True)
        for ours, theirs in zip(*both, strict=True)
    )
    return f"Over {len(SWEEP_WIDTHS)} hidden sizes, torch takes at least {lead:.2f}× apex's time ({kind} at {width}).\n"


def plot(found: Sweep, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 6), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True, sharey=True)
    for (kind, name), series in found.items():
        for column, title in enumerate(["forward", "forward + backward"]):
            panel, color = panels[list(KINDS).index(kind), column], "C0" if name == "apex" else "C1"
            for aligned, style, label in [(True, ".-", name), (False, "x", f"{name}, not a multiple of 8")]:
                points = [
                    (w, both[column]) for w, both in zip(SWEEP_WIDTHS, series, strict=True) if (w % 8 == 0) == aligned
                ]
                panel.plot(*zip(*points, strict=True), style, color=color, label=label)
            panel.set_xscale("log", base=2)
            panel.set(title=f"{kind}, {title}", ylim=(0, 110))
            panel.grid(alpha=0.3)
    figure.supxlabel("hidden size, for 128 MiB of bf16")
    figure.supylabel("% of the memory floor")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=90)


def main() -> None:
    output = output_folder(__doc__)
    peers = ["torch.compile", *(["Liger"] if importlib.util.find_spec("liger_kernel") else [])]
    found = sweep()
    plot(found, output / "norms.png")
    publish(
        output,
        "norms",
        "LayerNorm and RMSNorm speed",
        "bf16.",
        peer_table(peers),
        "## With a residual",
        residual_table(),
        "## Every hidden size",
        sweep_summary(found),
        "![Share of the floor by hidden size](norms.png)",
        sweep_table(found),
    )


if __name__ == "__main__":
    main()
