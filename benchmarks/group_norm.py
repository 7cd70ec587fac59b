"""GroupNorm with SiLU, in bf16. The floor moves the activation twice forward and three times backward."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from apex.contrib.group_norm import GroupNorm
from benchmarks.compare import Case, from_liger, main

GROUPS = 32


def case(shape: tuple[int, int, int, int], channels_last: bool = True, compile: bool = False) -> Case:
    module = GroupNorm(GROUPS, shape[1], device="cuda", dtype=torch.bfloat16, act="silu")
    x = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    liger = from_liger("group_norm", "LigerGroupNormFunction")

    def with_liger(x: Tensor) -> Tensor:
        return functional.silu(liger.apply(x, module.weight, module.bias, shape[1], GROUPS, module.eps))

    return Case(
        f"{'×'.join(map(str, shape))}, {'channels-last' if channels_last else 'contiguous'}",
        x.contiguous(memory_format=torch.channels_last) if channels_last else x,
        (2, 5),
        module,
        lambda x: functional.silu(functional.group_norm(x, GROUPS, module.weight, module.bias, module.eps)),
        with_liger if liger and compile else None,
        list(module.parameters()),
        compile,
    )


def cases() -> Iterator[Case]:
    yield case((32, 320, 64, 64), compile=True)._replace(targets=(None, 0.55))
    yield case((32, 320, 64, 64), channels_last=False)
    yield case((32, 1280, 32, 32))
    yield case((1, 128, 1024, 1024))
    yield case((2, 640, 32, 32))


if __name__ == "__main__":
    main("group_norm", cases, "GroupNorm speed", "bf16, with SiLU.")
