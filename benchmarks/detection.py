"""The focal loss against its memory floor, and index_mul_2d against each way to write it in eager torch."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from apex.contrib.focal_loss.focal_loss import focal_loss
from apex.contrib.index_mul_2d import index_mul_2d
from benchmarks.measure import Job, check_target, copy_bandwidth, device_time, markdown_table
from benchmarks.versus import dtype_name, main, training_step

ANCHORS = 120_087  # RetinaNet's, on an image of 800×800
FOCAL = [  # anchors, classes, real classes
    (8 * ANCHORS, 264, 264, torch.float16),
    (16 * ANCHORS, 80, 80, torch.bfloat16),
    (16 * ANCHORS, 96, 91, torch.float16),
    (16 * ANCHORS, 91, 91, torch.float16),
    (16 * ANCHORS, 80, 80, torch.float32),
]
ALPHA, GAMMA = 0.25, 2.0
POSITIVE_SHARE = DROPPED_SHARE = 0.002

PRODUCTS = [  # M, N, K
    (32_768, 1_048_576, 64, torch.float32),
    (32_768, 1_048_576, 64, torch.float16),
    (8192, 131_072, 256, torch.float32),
    (16, 1_048_576, 64, torch.float32),
    (1024, 16_384, 64, torch.float32),
]
Product = Callable[[Tensor, Tensor, Tensor], Tensor]
CANDIDATES: dict[str, Product] = {
    "apex": index_mul_2d,
    "in1[idx1]": lambda in1, in2, index: in1[index] * in2,
    "index_select": lambda in1, in2, index: in1.index_select(0, index) * in2,
    "embedding": lambda in1, in2, index: functional.embedding(index, in1) * in2,
}


def focal_row(anchors: int, classes: int, real_classes: int, dtype: torch.dtype) -> list[str]:
    x = (torch.randn(anchors, classes, device="cuda", dtype=dtype) - 4).requires_grad_()
    draws = torch.rand(anchors, device="cuda")
    targets = torch.where(draws < POSITIVE_SHARE, torch.randint(real_classes, (anchors,), device="cuda"), -1)
    targets.masked_fill_(draws > 1 - DROPPED_SHARE, -2)
    positives = torch.full((1,), anchors * POSITIVE_SHARE, device="cuda")

    def ours() -> Tensor:
        return focal_loss(x, targets, positives, real_classes, ALPHA, GAMMA)

    def eager() -> Tensor:
        logits = x[:, :real_classes].float()
        is_target = targets[:, None] == torch.arange(real_classes, device="cuda")
        entropy = functional.binary_cross_entropy_with_logits(logits, is_target.float(), reduction="none")
        weights = torch.where(is_target, -logits, logits).sigmoid() ** GAMMA * torch.where(is_target, ALPHA, 1 - ALPHA)
        return (weights * entropy * (targets != -2)[:, None]).sum() / positives

    floor = (3 * x.nbytes + 2 * targets.nbytes) / copy_bandwidth()
    both = device_time(training_step(ours, [x]))
    times = (floor, both, device_time(ours), device_time(training_step(eager, [x]), repeats=3))
    name = f"{anchors}×{classes} ({real_classes} real), {dtype_name(dtype)}"
    check_target(f"{name}: 80% of the floor", floor >= 0.8 * both)
    return [name, *(f"{time:.0f}" for time in times), f"{floor / both:.0%}"]


def product_row(table_rows: int, rows: int, width: int, dtype: torch.dtype, twice: bool = False) -> list[str]:
    in1, in2 = (torch.randn(n, width, device="cuda", dtype=dtype, requires_grad=True) for n in (table_rows, rows))
    index = torch.randint(table_rows, (rows,), device="cuda")
    cotangent = torch.randn_like(in2, requires_grad=True)

    def job(product: Product) -> Job:
        def step() -> object:
            grads = torch.autograd.grad(product(in1, in2, index), (in1, in2), cotangent, create_graph=twice)
            return torch.autograd.grad(grads, (in1, in2, cotangent), (in1, in2)) if twice else grads

        return step

    times = {name: device_time(job(product), repeats=5) for name, product in CANDIDATES.items()}
    fastest = min(times, key=times.__getitem__)
    name = f"{table_rows}, {rows}, {width}, {dtype_name(dtype)}{', with double backward' * twice}"
    check_target(f"{name}: no slower than torch", CANDIDATES[fastest] is index_mul_2d)
    return [name, *(f"{time:.0f}" for time in times.values()), fastest]


def focal() -> str:
    header = ["focal_loss", "Floor", "apex", "apex, forward only", "torch", "Share of floor"]
    return markdown_table(header, [focal_row(*case) for case in FOCAL])


def products() -> str:
    rows = [*(product_row(*case) for case in PRODUCTS), product_row(*PRODUCTS[0], twice=True)]
    return markdown_table(["index_mul_2d: M, N, K", *CANDIDATES, "Fastest"], rows)


if __name__ == "__main__":
    main("detection", "Focal loss and index_mul_2d", focal, products)
