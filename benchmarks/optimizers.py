"""Times the optimizers and `amp_C` beside torch's fused paths and the memory floor; writes a table and a plot."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import amp_C
import torch
from torch import Tensor

from apex.optimizers import FusedAdagrad, FusedAdam, FusedLAMB, FusedNovoGrad, FusedSGD
from benchmarks import shapes
from benchmarks.measure import (
    Job,
    check_target,
    copy_bandwidth,
    device_time,
    markdown_table,
    output_folder,
    peak_bytes,
    publish,
    wall_time,
)

Clock = Callable[[Job], float]
Build = Callable[[list[Tensor]], Job]

DEVICE: Clock = functools.partial(device_time, repeats=9)
WALL: Clock = functools.partial(wall_time, calls=40)
SLOW_WALL: Clock = functools.partial(wall_time, calls=8, repeats=3)


class Case(NamedTuple):
    name: str
    shapes: shapes.Shapes
    #: The least memory traffic per parameter.
    traffic: float
    clock: Clock
    ours: Build
    peer: Build | None = None
    least_share: float | None = None
    least_speedup: float | None = None
    dtype: torch.dtype = torch.float32
    device: str = "cuda"


class Result(NamedTuple):
    case: Case
    floor: float | None
    ours: float
    peer: float | None
    extra_bytes: int | None


def stepping(kind: Callable[..., torch.optim.Optimizer], **options: Any) -> Build:
    return lambda params: kind(params, **{"lr": 1e-4, **options}).step


def grads_of(params: list[Tensor]) -> list[Tensor]:
    return [param.grad for param in params if param.grad is not None]


def guarded_adam(params: list[Tensor]) -> Job:
    optimizer = FusedAdam(params, lr=1e-4, weight_decay=0.01, max_grad_norm=1.0)
    optimizer.grad_scale = torch.ones((), device="cuda")  # type: ignore[attr-defined]
    return optimizer.step


def guarded_torch_adam(params: list[Tensor]) -> Job:
    """What GradScaler.unscale_, clip_grad_norm_ and GradScaler.step launch."""
    optimizer = torch.optim.AdamW(params, lr=1e-4, fused=True)
    found_inf, inverse_scale = torch.zeros((), device="cuda"), torch.ones((), device="cuda")
    optimizer.found_inf = found_inf  # type: ignore[attr-defined]

    def step() -> None:
        torch._amp_foreach_non_finite_check_and_unscale_(grads_of(params), found_inf, inverse_scale)
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()

    return step


def calling(
    function: Callable[..., object], lists: Callable[[list[Tensor]], list[list[Tensor]]], *args: object
) -> Build:
    return lambda params: functools.partial(
        function, 65536, torch.zeros(1, dtype=torch.int32, device="cuda"), lists(params), *args
    )


def adam_lists(params: list[Tensor]) -> list[list[Tensor]]:
    return [grads_of(params), params, *([torch.zeros_like(param) for param in params] for _ in range(2))]


def cases() -> Iterator[Case]:
    xl, bert, half = shapes.gpt2(1600, 48), shapes.bert_large(), torch.bfloat16
    adam, torch_adam = stepping(FusedAdam, weight_decay=0.01), stepping(torch.optim.AdamW, fused=True)
    sgd, torch_sgd = stepping(FusedSGD, momentum=0.9), stepping(torch.optim.SGD, momentum=0.9, fused=True)
    direct_adam = calling(amp_C.multi_tensor_adam, adam_lists, 1e-4, 0.9, 0.999, 1e-8, 1, 1, 1, 0.01)
    norm = calling(amp_C.multi_tensor_l2norm, lambda params: [grads_of(params)], False)
    scale = calling(amp_C.multi_tensor_scale, lambda params: [grads_of(params)] * 2, 0.999)

    def torch_norm(params: list[Tensor]) -> Job:
        return functools.partial(torch.nn.utils.get_total_norm, grads_of(params), foreach=True)

    def torch_scale(params: list[Tensor]) -> Job:
        return functools.partial(torch._foreach_mul_, grads_of(params), 0.999)

    yield Case("AdamW, GPT-2 XL", xl, 28, DEVICE, adam, torch_adam, 0.96)
    yield Case("multi_tensor_adam, GPT-2 XL", xl, 28, DEVICE, direct_adam, None, 0.96)
    yield Case("SGD with momentum, GPT-2 XL", xl, 20, DEVICE, sgd, torch_sgd, 0.96)
    yield Case("Unscale, clip and AdamW, GPT-2 XL, wall", xl, 32, SLOW_WALL, guarded_adam, guarded_torch_adam, 0.93)
    yield Case("multi_tensor_l2norm, GPT-2 XL", xl, 4, DEVICE, norm, torch_norm, 0.93)
    yield Case("multi_tensor_scale, GPT-2 XL", xl, 8, DEVICE, scale, torch_scale, 0.93)
    yield Case("LAMB, BERT-large", bert, 44, DEVICE, stepping(FusedLAMB), None, 0.90)
    yield Case("NovoGrad, BERT-large", bert, 24, DEVICE, stepping(FusedNovoGrad))
    yield Case("Adagrad, BERT-large", bert, 20, DEVICE, stepping(FusedAdagrad))
    yield Case(
        "AdamW, bf16 with remainders, GPT-2 XL", xl, 26, DEVICE, stepping(FusedAdam, bf16_mode="remainder"), dtype=half
    )
    yield Case(
        "AdamW, bf16 stochastic, GPT-2 XL", xl, 22, DEVICE, stepping(FusedAdam, bf16_mode="stochastic"), dtype=half
    )
    yield Case(
        "AdamW, bf16 with bf16 moments, GPT-2 XL",
        xl,
        14,
        DEVICE,
        stepping(FusedAdam, moment_dtype=half),
        torch_adam,
        dtype=half,
    )
    coded_adam = stepping(FusedAdam, moment_dtype=torch.int8)
    yield Case("AdamW, bf16 with int8 moments, GPT-2 XL", xl, 10.5, DEVICE, coded_adam, None, 0.80, dtype=half)
    yield Case("multi_tensor_l2norm, bf16, GPT-2 XL", xl, 2, DEVICE, norm, torch_norm, dtype=half)
    yield Case("AdamW, ResNet-50, wall", shapes.resnet50(), 28, WALL, adam, torch_adam, least_speedup=1.7)
    yield Case("AdamW, 2,000 × 4096, wall", [(4096,)] * 2000, 28, SLOW_WALL, adam, torch_adam, least_speedup=2.5)
    yield Case("AdamW, 20,000 × 4096, wall", [(4096,)] * 20000, 28, SLOW_WALL, adam)
    yield Case(
        "AdamW on the CPU, GPT-2 small, wall",
        shapes.gpt2(768, 12),
        28,
        SLOW_WALL,
        adam,
        torch_adam,
        least_speedup=1.0,
        device="cpu",
    )


def random_params(sizes: shapes.Shapes, dtype: torch.dtype, device: str) -> list[Tensor]:
    params = [torch.randn(shape, dtype=dtype, device=device) for shape in sizes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def measure(case: Case) -> Result:
    params = random_params(case.shapes, case.dtype, case.device)
    on_gpu = case.device == "cuda"
    job = case.ours(params)
    ours = case.clock(job)
    extra = peak_bytes(job) if on_gpu else None
    del job
    floor = case.traffic * sum(param.numel() for param in params) / copy_bandwidth() if on_gpu else None
    return Result(case, floor, ours, case.clock(case.peer(params)) if case.peer else None, extra)


def row_of(result: Result) -> list[str]:
    case, floor, ours, peer, extra = result

    def timed(time: float | None) -> str:
        return "" if time is None else f"{time:,.0f}" + (f" ({floor / time:.0%})" if floor else "")

    if case.least_share and floor:
        check_target(f"{case.name}: {case.least_share:.0%} of the floor", floor / ours >= case.least_share)
    if case.least_speedup and peer:
        check_target(f"{case.name}: {case.least_speedup}× torch", peer / ours >= case.least_speedup)
    speedup = f"{peer / ours:.2f}×" if peer else ""
    memory = "" if extra is None else f"{extra / 1000:.0f}"
    return [case.name, f"{floor:,.0f}" if floor else "", timed(ours), timed(peer), speedup, memory]


def plot(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    compared = [(result.case.name, result.peer / result.ours) for result in reversed(results) if result.peer]
    figure = Figure(figsize=(8, 0.36 * len(compared) + 1), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([name for name, _ in compared], [speedup for _, speedup in compared], color="#2a7f62")
    axes.bar_label(bars, fmt="%.2f×", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("speed relative to torch's fused or foreach form")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    output = output_folder(__doc__, needs_gpu=False)
    results = [measure(case) for case in cases() if case.device == "cpu" or torch.cuda.is_available()]
    header = ["Step", "Floor, µs", "apex, µs", "torch, µs", "Speed-up", "Scratch, kB"]
    note = f"fp32 unless named; shares of the floor in brackets; {torch.get_num_threads()} CPU threads."
    table = markdown_table(header, map(row_of, results))
    publish(output, "optimizers", "Optimizer speed", note, table, "![Speed relative to torch](optimizers.png)")
    plot(results, output / "optimizers.png")


if __name__ == "__main__":
    main()
