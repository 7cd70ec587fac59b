"""GroupNorm with SiLU, in bf16. The floor moves the activation twice forward and three times backward."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from apex.contrib.group_norm import GroupNorm
from benchmarks.compare import Case, from_liger, main

GROUPS = 32
#: Large inputs whose groups a cluster holds in either layout: two levels of a UNet, and a VAE's innermost.
HELD = [(32, 320, 64, 64), (32, 1280, 32, 32), (4, 512, 128, 128)]
#: Larger images, whose groups it does not always hold, and small batches, where launches set the pace.
OTHERS = [(8, 320, 128, 128), (8, 128, 256, 256), (1, 128, 1024, 1024), (2, 320, 64, 64), (2, 640, 32, 32)]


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
    for channels_last in (True, False):
        for shape in HELD:
            yield case(shape, channels_last, compile=channels_last and shape == HELD[0])._replace(targets=(None, 0.7))
        for shape in OTHERS:
            yield case(shape, channels_last)


if __name__ == "__main__":
    main("group_norm", cases, "GroupNorm speed", "bf16, with SiLU.")
