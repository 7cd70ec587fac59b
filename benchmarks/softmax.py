"""Attention softmax in bf16 beside torch and torch.compile: python -m benchmarks.softmax --output DIR

Liger's softmax takes no scale or mask, so it runs on the unmasked case alone.
"""

import argparse
import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from apex.transformer.functional.fused_softmax import scaled_masked_softmax, scaled_upper_triang_masked_softmax
from benchmarks.measure import conditions, copy_bandwidth, device_time, markdown_table

SCALE = 0.125
CASES = [
    ("causal", (4, 16, 2048, 2048)),
    ("causal", (1, 4, 8192, 8192)),
    ("padding", (32, 16, 512, 512)),
    ("unmasked", (4, 16, 1024, 2048)),
    ("unmasked", (256, 12, 197, 197)),
]


def torch_softmax(x: Tensor, mask: Tensor | None) -> Tensor:
    scores = x * SCALE
    return (scores if mask is None else scores.masked_fill(mask, -torch.inf)).softmax(-1)


def mask_for(kind: str, shape: Sequence[int]) -> Tensor | None:
    batch, _, queries, keys = shape
    if kind == "causal":
        return torch.ones(queries, keys, dtype=torch.bool, device="cuda").triu(1)
    if kind == "padding":
        lengths = torch.randint(keys // 2, keys, (batch, 1, 1, 1), device="cuda")
        return (torch.arange(keys, device="cuda") >= lengths).expand(batch, 1, queries, keys).contiguous()
    return None


def row(kind: str, shape: Sequence[int], peers: Sequence[str]) -> list[str]:
    x, dy = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    x.requires_grad_()
    mask = mask_for(kind, shape)

    def both_times(job: Callable[[], Tensor]) -> list[float]:
        return [device_time(job), device_time(lambda: torch.autograd.grad(job(), x, dy))]

    ours = scaled_upper_triang_masked_softmax if kind == "causal" else scaled_masked_softmax
    times = [both_times(lambda: ours(x, mask, SCALE)), both_times(lambda: torch_softmax(x, mask))]
    if "torch.compile" in peers:
        torch.compiler.reset()
        compiled = torch.compile(torch_softmax, dynamic=False)
        times.append(both_times(lambda: compiled(x, mask)))
    if "Liger" in peers:
        liger = importlib.import_module("liger_kernel.ops.softmax").LigerSoftmaxFunction
        times.append(both_times(lambda: liger.apply(x)) if mask is None else [])

    # The causal form reads half of each input and writes whole results.
    floor = [moves * x.nbytes / copy_bandwidth() for moves in ((1.5, 3.5) if kind == "causal" else (2, 5))]
    shares = [100 * least / time for least, time in zip(floor, times[0], strict=True)]
    cells = [" / ".join(f"{value:.0f}" for value in values) for values in (floor, shares, *times)]
    return [f"{kind} {'×'.join(map(str, shape))}", *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="folder for softmax.md")
    parser.add_argument("--quick", action="store_true", help="leave out the peers that have to compile")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    peers = [] if options.quick else ["torch.compile", *(["Liger"] if importlib.util.find_spec("liger_kernel") else [])]
    header = ["µs, forward / forward + backward", "Floor", "apex, % of floor", "apex", "torch", *peers]
    text = f"{conditions()}\n\n{markdown_table(header, [row(kind, shape, peers) for kind, shape in CASES])}"
    print(text)
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "softmax.md").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
