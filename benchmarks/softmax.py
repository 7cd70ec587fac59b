"""Attention softmax in bf16. Liger's takes no scale or mask, so it runs on the unmasked cases alone."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from apex.transformer.functional.fused_softmax import scaled_masked_softmax, scaled_upper_triang_masked_softmax
from benchmarks.compare import Case, from_liger, main

SCALE = 0.125
RAGGED_ELEMENTS = 1 << 27  # at most, where the number of keys is no multiple of 8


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


def case(kind: str, shape: Sequence[int], compile: bool = False) -> Case:
    mask = mask_for(kind, shape)
    ours = scaled_upper_triang_masked_softmax if kind == "causal" else scaled_masked_softmax
    liger = from_liger("softmax", "LigerSoftmaxFunction")
    return Case(
        f"{kind} {'×'.join(map(str, shape))}",
        torch.randn(shape, device="cuda", dtype=torch.bfloat16),
        (1.5, 3.5) if kind == "causal" else (2, 5),  # the causal form reads half of each input
        lambda x: ours(x, mask, SCALE),
        lambda x: torch_softmax(x, mask),
        liger.apply if liger and mask is None else None,
        compile=compile,
        targets=(0.85 if kind == "causal" else None, 0.7 if shape[-1] % 8 else None),
    )


def cases() -> Iterator[Case]:
    yield case("causal", (4, 16, 2048, 2048), compile=True)
    yield case("causal", (1, 4, 8192, 8192))
    yield case("padding", (32, 16, 512, 512), compile=True)
    yield case("unmasked", (4, 16, 1024, 2048))
    yield case("unmasked", (256, 12, 197, 197), compile=True)
    yield case("padding", (256, 12, 197, 197))
    for keys in (65, 127, 257, 770, 2049):
        yield case("unmasked", (RAGGED_ELEMENTS // (4 * keys * keys), 4, keys, keys))


if __name__ == "__main__":
    main("softmax", cases, "Softmax speed", "bf16.")
