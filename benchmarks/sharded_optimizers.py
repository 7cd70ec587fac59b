"""Times the sharded optimizers on one rank beside the ordinary ones, and measures the state that a rank holds."""

import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from apex.contrib.optimizers import DistributedFusedAdam, DistributedFusedLAMB
from apex.optimizers import FusedAdam, FusedLAMB
from benchmarks import shapes
from benchmarks.measure import Job, check_target, device_time, markdown_table, output_folder, publish, wall_time

Build = Callable[[list[Tensor]], Optimizer]

DEVICE, BACKEND = "cuda", "nccl"
RULE: dict[str, Any] = {"lr": 1e-4, "weight_decay": 0.01}
MOST_TIME, MOST_STATE = 1.15, 1.05

ON_DEVICE = functools.partial(device_time, repeats=7)
WALL = functools.partial(wall_time, calls=8, repeats=5)


def backward_of(params: list[Tensor]) -> Job:
    """A backward pass that does little but hand over the gradients: an allocation and a kernel for each."""
    outputs = [param * 2 for param in params]
    return functools.partial(torch.autograd.backward, outputs, [torch.randn_like(p) for p in params], retain_graph=True)


def step_alone(optimizer: Optimizer, params: list[Tensor]) -> Job:
    backward_of(params)()
    return optimizer.step


def whole_cycle(optimizer: Optimizer, params: list[Tensor]) -> Job:
    backward = backward_of(params)

    def cycle() -> None:
        backward()
        optimizer.step()
        optimizer.zero_grad()

    return cycle


def step_on_given_gradients(optimizer: Optimizer, params: list[Tensor]) -> Job:
    """For LAMB, whose sharded step uses its gradients up."""
    grads = [param.detach().clone() for param in params]

    def step() -> None:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        optimizer.step()

    return step


class Case(NamedTuple):
    name: str
    shapes: shapes.Shapes
    ours: Build
    peer: Build
    clock: Callable[[Job], float] = ON_DEVICE
    job: Callable[[Optimizer, list[Tensor]], Job] = step_alone
    dtype: torch.dtype = torch.float32
    #: Whether the parameters of `ours` are DTensors.
    distributed: bool = False
    has_target: bool = True


def cases() -> Iterator[Case]:
    def build(kind: Any, **options: Any) -> Build:
        return functools.partial(kind, **RULE, **options)

    gpt, half = shapes.gpt2(1024, 24), torch.bfloat16
    adams = build(DistributedFusedAdam), build(FusedAdam)
    remainders = build(DistributedFusedAdam, store_params=False, store_param_remainders=True, param_sync_dtype=half)
    lambs = build(DistributedFusedLAMB, max_grad_norm=1.0), build(FusedLAMB)
    yield Case("Adam, GPT-2 medium", gpt, *adams)
    yield Case(
        "Adam, GPT-2 medium, bf16 with masters", gpt, adams[0], build(FusedAdam, master_weights=True), dtype=half
    )
    yield Case(
        "Adam, GPT-2 medium, bf16 with remainders", gpt, remainders, build(FusedAdam, bf16_mode="remainder"), dtype=half
    )
    yield Case("Adam, ResNet-50, wall", shapes.resnet50(), *adams, WALL)
    yield Case("Adam, 2,000 × 4096, wall", [(4096,)] * 2000, *adams, WALL)
    yield Case(
        "Backward's hand-over, Adam and zero_grad, GPT-2 medium, wall", gpt, *adams, WALL, whole_cycle, has_target=False
    )
    yield Case("LAMB, BERT-large", shapes.bert_large(), *lambs, job=step_on_given_gradients)
    on_dtensors = {"job": step_on_given_gradients, "distributed": True, "has_target": False}
    yield Case("FusedAdam on DTensors, GPT-2 medium, wall", gpt, adams[1], adams[1], WALL, **on_dtensors)  # type: ignore[arg-type]


def make_params(sizes: shapes.Shapes, dtype: torch.dtype, distributed: bool = False) -> list[Tensor]:
    params = [torch.randn(size, dtype=dtype, device=DEVICE) for size in sizes]
    if distributed:
        from torch.distributed.tensor import DTensor, Shard

        mesh = dist.init_device_mesh(DEVICE, (1,))
        params = [DTensor.from_local(param, mesh, [Shard(0)]) for param in params]
    return [param.requires_grad_() for param in params]


def time_row(case: Case) -> list[str]:
    def time_of(build: Build, distributed: bool) -> float:
        params = make_params(case.shapes, case.dtype, distributed)
        return case.clock(case.job(build(params), params))

    ours, peer = time_of(case.ours, case.distributed), time_of(case.peer, False)
    if case.has_target:
        check_target(f"{case.name}: at most {MOST_TIME}× the ordinary time", ours <= MOST_TIME * peer)
    return [case.name, f"{ours:,.0f}", f"{peer:,.0f}", f"{ours / peer:.2f}×"]


def state_bytes(ranks: int, sizes: shapes.Shapes) -> int:
    """What the allocator gives the first of `ranks` ranks. torch's fake back end stands in for the others."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    params = make_params(sizes, torch.bfloat16)
    optimizer = DistributedFusedAdam(params)
    gc.collect()
    before = requested_bytes()
    optimizer.init_params()
    dist.destroy_process_group()
    return requested_bytes() - before


def requested_bytes() -> int:
    return torch.cuda.memory_stats()["requested_bytes.all.current"]


def state_rows() -> Iterator[list[str]]:
    sizes = shapes.gpt2(1024, 24)
    whole = 12 * sum(torch.Size(size).numel() for size in sizes)
    for ranks in (1, 2, 4, 8, 64):
        held = state_bytes(ranks, sizes)
        ratio = held * ranks / whole
        check_target(f"{ranks} ranks: at most {MOST_STATE}× a rank's share of the state", ratio <= MOST_STATE)
        yield [str(ranks), f"{held / 1e6:,.1f}", f"{whole / ranks / 1e6:,.1f}", f"{ratio:.4f}×"]


def main() -> None:
    output = output_folder(__doc__)
    backend = BACKEND if dist.is_backend_available(BACKEND) else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    times = markdown_table(["Step", "Sharded, µs", "Ordinary, µs", "Ratio"], map(time_row, cases()))
    dist.destroy_process_group()
    state = markdown_table(["Ranks", "Held, MB", "1/N of the whole, MB", "Ratio"], state_rows())
    publish(
        output,
        "sharded_optimizers",
        "Sharded optimizers",
        "## Time on one rank",
        "Beside FusedAdam or FusedLAMB on plain tensors; fp32 unless named. One rank sends nothing.",
        times,
        "## State per rank",
        "DistributedFusedAdam on GPT-2 medium in bf16, with fp32 masters and moments: the bytes that the first rank"
        " asks of the allocator. The other ranks are torch's fake back end.",
        state,
    )


if __name__ == "__main__":
    main()
