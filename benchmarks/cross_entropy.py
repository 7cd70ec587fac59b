"""Cross-entropy with label smoothing. The floor reads the logits once forward, and moves them twice backward."""

from collections.abc import Iterator

import torch
from torch import Tensor

from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from benchmarks.compare import Case, from_liger, main
from benchmarks.versus import dtype_name

SMOOTHING, PADDING = 0.1, -100


def case(rows: int, classes: int, dtype: torch.dtype = torch.bfloat16, compile: bool = False) -> Case:
    labels = torch.randint(classes, (rows,), device="cuda")
    liger = from_liger("cross_entropy", "LigerCrossEntropyFunction")

    def eager(logits: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(logits.float(), labels, reduction="none", label_smoothing=SMOOTHING)

    return Case(
        f"{rows}×{classes}, {dtype_name(dtype)}",
        torch.randn(rows, classes, device="cuda", dtype=dtype),
        (1, 3),
        lambda logits: SoftmaxCrossEntropyLoss.apply(logits, labels, SMOOTHING, PADDING),
        eager,
        (lambda x: liger.apply(x, labels, None, PADDING, 0.0, SMOOTHING, "none")[0]) if liger and compile else None,
        compile=compile,
        targets=(None, 0.85),
    )


def cases() -> Iterator[Case]:
    yield case(8192, 50257, compile=True)
    yield case(4096, 128256, compile=True)
    yield case(4096, 32000, torch.float32)
    yield case(256, 262144)
    yield case(131072, 1000)


if __name__ == "__main__":
    main("cross_entropy", cases, "Cross-entropy speed", "Smoothing 0.1.")
