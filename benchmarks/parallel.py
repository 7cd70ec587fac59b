"""Times DistributedDataParallel and SyncBatchNorm beside torch's, with NCCL on one rank."""

import copy
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules._functions import SyncBatchNorm as TorchSyncFunction

from apex.parallel import DistributedDataParallel, SyncBatchNorm
from benchmarks.measure import Job, check_target, markdown_table, output_folder, publish, wall_time

TARGET = 1.05
# Width, layers and tokens. The first is bound by the GPU, the second by its gradients' size, the third by the host.
TRANSFORMERS = [(768, 12, 8192), (2048, 4, 512), (128, 12, 512)]
IMAGES = [(64, 256, 56, 56), (64, 1024, 14, 14), (2, 64, 16, 16)]


def in_turns(jobs: list[Job], calls: int) -> list[float]:
    """Each job's median wall time. Taking turns shares out any noise."""
    rounds = [[wall_time(job, calls, repeats=1) for job in jobs] for _ in range(3)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def row(name: str, times: list[float]) -> list[str]:
    """`times` ends with torch's and ours."""
    ratio = times[-1] / times[-2]
    check_target(f"{name}: at most {TARGET}× torch's time", ratio <= TARGET)
    return [name, *(f"{time:.0f}" for time in times), f"{ratio:.2f}"]


def training_pass(model: nn.Module, x: Tensor) -> Job:
    params = list(model.parameters())

    def job() -> None:
        for param in params:
            param.grad = None
        with torch.autocast(x.device.type, torch.bfloat16):
            loss = model(x).float().square().mean()
        loss.backward()

    return job


def data_parallel_rows(device: torch.device) -> Iterator[list[str]]:
    for width, layers, tokens in TRANSFORMERS:
        block = nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, batch_first=True, device=device)
        model = nn.Sequential(*(copy.deepcopy(block) for _ in range(layers)))
        x = torch.randn(tokens // 512, 512, width, device=device)
        wrappers = nn.parallel.DistributedDataParallel, DistributedDataParallel
        jobs = [training_pass(each, x) for each in (model, *(wrap(copy.deepcopy(model)) for wrap in wrappers))]
        size = sum(param.numel() for param in model.parameters())
        yield row(f"{size / 1e6:.0f}M parameters, {tokens} tokens", in_turns(jobs, calls=5))


# Either library's layer skips its collectives in a group of one, so both are made to run them.
class OurLayer(SyncBatchNorm):
    def _peers(self) -> Any:
        return dist.group.WORLD


class TorchLayer(nn.BatchNorm2d):
    def forward(self, x: Tensor) -> Tensor:
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        state = self.weight, self.bias, self.running_mean, self.running_var
        return TorchSyncFunction.apply(x, *state, self.eps, self.momentum, dist.group.WORLD, 1)


def both_passes(layer: nn.Module, x: Tensor) -> Job:
    leaves, cotangent = [x, *layer.parameters()], torch.randn_like(x)
    return lambda: torch.autograd.grad(layer(x), leaves, cotangent)


def batch_norm_rows(device: torch.device) -> Iterator[list[str]]:
    kinds: list[Callable[[int], nn.Module]] = [nn.BatchNorm2d, TorchLayer, OurLayer]
    for shape in IMAGES:
        for name, layout in (("contiguous", torch.contiguous_format), ("channels-last", torch.channels_last)):
            x = torch.randn(shape, device=device, dtype=torch.float16).contiguous(memory_format=layout)
            jobs = [both_passes(kind(shape[1]).to(device), x.requires_grad_()) for kind in kinds]
            yield row(f"{'×'.join(map(str, shape))}, {name}", in_turns(jobs, calls=30))


def sections(device: torch.device) -> list[str]:
    columns = ["torch", "apex", "apex / torch"]
    return [
        "Wall time of forward and backward, in µs. With one rank, every bucket is packed and every collective is"
        " called, but nothing crosses a link: these are the costs of the wrappers, not of a network.",
        "## DistributedDataParallel\n\nTransformer layers with fp32 weights under bf16 autocast, and default options.",
        markdown_table(["Model", "Unwrapped", *columns], data_parallel_rows(device)),
        "## SyncBatchNorm\n\nfp16 input and fp32 weights. Both layers are made to run their collectives.",
        markdown_table(["Input", "Local BatchNorm2d", *columns], batch_norm_rows(device)),
    ]


def main() -> None:
    folder, device = output_folder(__doc__), torch.device("cuda", 0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
    try:
        publish(folder, "parallel", "Data parallelism", *sections(device))
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
