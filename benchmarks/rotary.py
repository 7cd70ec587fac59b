"""Rotary embeddings. The floor moves the activation twice in each direction, and leaves the tables out."""

from collections.abc import Iterator

import torch
from torch import Tensor

from apex.transformer import functional
from benchmarks.compare import Case, from_liger, main

MOVES = (2, 4)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """As Megatron and transformers write it, in x's dtype."""
    turning, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    lower, upper = turning.chunk(2, -1)
    turned = turning * cos.to(x.dtype) + torch.cat([-upper, lower], -1) * sin.to(x.dtype)
    return torch.cat([turned, rest], -1) if rest.numel() else turned


def angles(positions: int, width: int) -> Tensor:
    rates = 10000 ** -torch.linspace(0, 1, width // 2, device="cuda")
    return torch.outer(torch.arange(positions, device="cuda"), rates).repeat(1, 2)[:, None, None]


def activation(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def plain(shape: tuple[int, int, int, int], width: int, compile: bool = False) -> Case:
    freqs = angles(shape[0], width)
    return Case(
        f"angles, {'×'.join(map(str, shape))}, r = {width}",
        activation(*shape),
        MOVES,
        lambda x: functional.fused_apply_rotary_pos_emb(x, freqs),
        lambda x: rotate(x, freqs.cos(), freqs.sin()),
        compile=compile,
    )


def cached() -> Case:
    freqs = angles(16384, 128)
    cos, sin = freqs.cos().bfloat16(), freqs.sin().bfloat16()
    liger = from_liger("rope", "LigerRopeFunction")

    def with_liger(x: Tensor) -> Tensor:
        # Liger turns queries and keys [b, h, s, d] together and in place; a single head of keys adds 3%.
        queries, keys = x.permute(1, 2, 0, 3), x.new_empty(1, 16384, 1, 128).transpose(1, 2)
        return liger.apply(queries, keys, cos.view(1, -1, 128), sin.view(1, -1, 128))[0]

    return Case(
        "cached, 16384×1×32×128",
        activation(16384, 1, 32, 128),
        MOVES,
        lambda x: functional.fused_apply_rotary_pos_emb_cached(x, cos, sin),
        lambda x: rotate(x, cos, sin),
        with_liger if liger else None,
    )


def packed() -> Case:
    freqs, starts = angles(1000, 128), torch.arange(17, device="cuda", dtype=torch.int32) * 1000
    at_tokens = freqs[:, 0].repeat(16, 1, 1)
    return Case(
        "thd, 16 sequences, 16000×32×128",
        activation(16000, 32, 128),
        MOVES,
        lambda x: functional.fused_apply_rotary_pos_emb_thd(x, starts, freqs),
        lambda x: rotate(x, at_tokens.cos(), at_tokens.sin()),
        compile=False,
    )


def images() -> Case:
    freqs = angles(64, 32).transpose(0, 1)
    cos, sin = freqs.cos(), freqs.sin()

    def eager(x: Tensor) -> Tensor:
        by_row, by_column = x.unflatten(1, (64, 64)).chunk(2, -1)
        turned = [rotate(by_row, cos[:, :, None], sin[:, :, None]), rotate(by_column, cos, sin)]
        return torch.cat(turned, -1).flatten(1, 2)

    return Case(
        "2d, 16×(64·64)×16×64",
        activation(16, 4096, 16, 64),
        MOVES,
        lambda x: functional.fused_apply_rotary_pos_emb_2d(x, 64, 64, cos, sin, cos, sin),
        eager,
        compile=False,
    )


def cases() -> Iterator[Case]:
    yield plain((4096, 4, 32, 128), 128, compile=True)
    yield plain((2048, 8, 40, 96), 32)
    yield plain((65536, 1, 8, 128), 128)
    yield cached()
    yield packed()
    yield images()


if __name__ == "__main__":
    main("rotary", lambda: (case._replace(targets=(0.85, None)) for case in cases()), "Rotary embedding speed", "bf16.")
