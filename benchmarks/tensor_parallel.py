"""What the tensor-parallel layers cost on one NCCL rank, where they have nothing to send, beside torch's own."""

import statistics
from collections.abc import Callable, Iterator

import fused_weight_gradient_mlp_cuda
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from apex.transformer import parallel_state, tensor_parallel
from benchmarks.measure import Job, check_target, device_time, markdown_table, output_folder, publish, wall_time

DEVICE, DTYPE = "cuda", torch.bfloat16
PRODUCTS = [(2048, 1024, 4096), (8192, 4096, 4096), (4096, 16384, 4096)]  # tokens, inputs, outputs
LOGITS = (4096, 50304)
ALLOWED_RATIO = 1.05


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


def side_by_side(clock: Callable[[Job], float], ours: Job, theirs: Job) -> tuple[float, float]:
    """In alternation, since a GPU slows down as GEMMs heat it."""
    times: dict[Job, list[float]] = {ours: [], theirs: []}
    for job in (ours, theirs, theirs, ours, ours, theirs):
        times[job].append(clock(job))
    return statistics.median(times[ours]), statistics.median(times[theirs])


def extra_megabytes(job: Job) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    job()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def linear_row(kind: type[nn.Module], tokens: int, inputs: int, outputs: int) -> list[str]:
    layer, peer = kind(inputs, outputs, params_dtype=DTYPE), nn.Linear(inputs, outputs, device=DEVICE, dtype=DTYPE)
    peer.load_state_dict(layer.state_dict())  # a GEMM's speed depends on its data
    x, dy = random(tokens // 4, 4, inputs).requires_grad_(), random(tokens // 4, 4, outputs)
    ours, theirs = side_by_side(
        lambda job: wall_time(job, calls=20, repeats=5),
        lambda: torch.autograd.grad(layer(x)[0], [x, *layer.parameters()], dy),
        lambda: torch.autograd.grad(peer(x), [x, *peer.parameters()], dy),
    )
    name, ratio = f"{kind.__name__}, {tokens}×{inputs}→{outputs}", ours / theirs
    check_target(f"{name}: at most {ALLOWED_RATIO}× torch's time", ratio <= ALLOWED_RATIO)
    return [name, f"{ours:.0f}", f"{theirs:.0f}", f"{ratio:.3f}"]


def time_and_memory(ours: Job, theirs: Job) -> list[str]:
    times = side_by_side(lambda job: device_time(job, repeats=5), ours, theirs)
    return [*(f"{time:.0f}" for time in times), *(f"{extra_megabytes(job):.0f}" for job in (ours, theirs))]


def weight_gradient_row(tokens: int, inputs: int, outputs: int) -> list[str]:
    x, dy, total = random(tokens, inputs), random(tokens, outputs), torch.zeros(outputs, inputs, device=DEVICE)

    def fused() -> None:
        fused_weight_gradient_mlp_cuda.wgrad_gemm_accum_fp32(x, dy, total)

    cells = time_and_memory(fused, lambda: total.add_(dy.t() @ x))
    name = f"{tokens}×{inputs}→{outputs}"
    check_target(f"weight gradient, {name}: no temporary", extra_megabytes(fused) == 0)
    return [name, *cells]


def cross_entropy_row(tokens: int, classes: int) -> list[str]:
    logits, target = random(tokens, classes).requires_grad_(), torch.randint(classes, (tokens,), device=DEVICE)
    cells = time_and_memory(
        lambda: torch.autograd.grad(tensor_parallel.vocab_parallel_cross_entropy(logits, target).sum(), logits),
        lambda: torch.autograd.grad(F.cross_entropy(logits.float(), target, reduction="sum"), logits),
    )
    return [f"{tokens}×{classes}", *cells]


def sections() -> Iterator[str]:
    yield "bfloat16, with NCCL on one rank."
    kinds = tensor_parallel.ColumnParallelLinear, tensor_parallel.RowParallelLinear
    yield markdown_table(
        ["Forward + backward, wall clock", "apex, µs", "nn.Linear, µs", "Ratio"],
        [linear_row(kind, *sizes) for kind in kinds for sizes in PRODUCTS],
    )
    columns = ["apex, µs", "torch, µs", "apex, extra MiB", "torch, extra MiB"]
    yield markdown_table(
        ["Weight gradient into fp32, against `total.add_(dy.t() @ x)`", *columns],
        [weight_gradient_row(*sizes) for sizes in PRODUCTS],
    )
    yield markdown_table(
        ["Vocabulary-parallel cross-entropy, forward + backward", *columns], [cross_entropy_row(*LOGITS)]
    )


def main() -> None:
    output = output_folder(__doc__)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    publish(output, "tensor_parallel", "Tensor-parallel layers", *sections())
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
