"""Whole training steps under apex.amp, beside torch's autocast with GradScaler and its fused AdamW. All in fp16."""

import copy
import gc
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from apex import amp
from apex.optimizers import FusedAdam
from benchmarks import measure

WAYS = ("torch", "O1", "O2")
ROUNDS = 3
# Skipped steps are cheaper, so every way starts from a scale that does not overflow.
SCALE, RATE = 256.0, 1e-5


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.path = nn.Sequential(
            *convolution(inputs, width, 1, 1),
            nn.ReLU(inplace=True),
            *convolution(width, width, 3, stride),
            nn.ReLU(inplace=True),
            *convolution(width, 4 * width, 1, 1),
        )
        self.shortcut = nn.Sequential(*(convolution(inputs, 4 * width, 1, stride) if inputs != 4 * width else ()))

    def forward(self, images: Tensor) -> Tensor:
        return self.path(images).add_(self.shortcut(images)).relu_()


def convolution(inputs: int, outputs: int, size: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]


def resnet50() -> nn.Module:
    layers, inputs = [*convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for width, count in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for index in range(count):
            layers.append(Bottleneck(inputs, width, 2 if index == 0 and width > 64 else 1))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query_key_value = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.projection = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = self.query_key_value(hidden).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.projection(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed_forward(hidden)


class GPT2(nn.Module):
    def __init__(self, vocabulary: int, context: int, width: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(vocabulary, width))
        self.positions = nn.Parameter(0.01 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)), nn.LayerNorm(width))

    def forward(self, tokens: Tensor) -> Tensor:
        return F.linear(self.blocks(F.embedding(tokens, self.tokens) + self.positions), self.tokens).flatten(0, 1)


class Case(NamedTuple):
    name: str
    model: nn.Module
    inputs: Tensor
    labels: Tensor


def image_case(batch: int, size: int) -> Case:
    model = resnet50().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    images = torch.randn(batch, 3, size, size).contiguous(memory_format=torch.channels_last)
    return Case(f"ResNet-50, batch {batch}", model, images, torch.randint(1000, (batch,)))


def text_case(name: str, batch: int, vocabulary: int, context: int, width: int, layers: int) -> Case:
    tokens, labels = torch.randint(vocabulary, (2, batch, context))
    return Case(f"{name}, {batch}×{context}", GPT2(vocabulary, context, width, layers), tokens, labels.flatten())


def training_step(case: Case, way: str) -> tuple[measure.Job, Callable[[], float]]:
    """A step on a fresh copy of the model, and a function that reads the loss scale."""
    model, device_type = copy.deepcopy(case.model), case.inputs.device.type

    def loss() -> Tensor:
        return F.cross_entropy(model(case.inputs).float(), case.labels)

    if way == "torch":
        amp.initialize(model, enabled=False)  # ends an earlier O1
        adamw = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)
        scaler = torch.amp.GradScaler(device_type, init_scale=SCALE)

        def torch_step() -> None:
            adamw.zero_grad()
            with torch.autocast(device_type, torch.float16):
                value = loss()
            scaler.scale(value).backward()
            scaler.step(adamw)
            scaler.update()

        return torch_step, scaler.get_scale

    optimizer = FusedAdam(model.parameters(), lr=RATE, weight_decay=0.01)
    amp.initialize(model, optimizer, opt_level=way, max_loss_scale=SCALE, verbosity=0)
    amp._amp_state.verbosity = 1  # the default, under which overflows are logged

    def amp_step() -> None:
        optimizer.zero_grad()
        with amp.scale_loss(loss(), optimizer) as scaled_loss:
            scaled_loss.backward()
        optimizer.step()

    return amp_step, amp._amp_state.loss_scalers[0].loss_scale


def time_and_peak(case: Case, way: str, calls: int) -> tuple[float, int]:
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step, read_scale = training_step(case, way)
    time = measure.wall_time(step, calls, repeats=1)
    if read_scale() != SCALE:
        raise RuntimeError(f"{case.name}, {way}: steps overflowed and were skipped; lower SCALE")
    return time, torch.cuda.max_memory_allocated() - before


def check_targets(name: str, times: list[float]) -> None:
    for way, time in zip(WAYS[1:], times[1:], strict=True):
        measure.check_target(f"{name}: {way} no slower than torch", time <= times[0])


def speed_row(case: Case, calls: int) -> list[str]:
    """The ways take turns, so that any drift of the clocks falls on all."""
    rounds = [[time_and_peak(case, way, calls) for way in WAYS] for _ in range(ROUNDS)]
    times = [statistics.median(time for time, _ in results) for results in zip(*rounds, strict=True)]
    check_targets(f"{case.name}, wall", times)
    return [f"{case.name}, wall", *cells_of(times), " / ".join(f"{peak / 2**30:.2f}" for _, peak in rounds[-1])]


def device_row(case: Case) -> list[str]:
    times = [measure.device_time(training_step(case, way)[0], repeats=3) for way in WAYS]
    check_targets(f"{case.name}, GPU time", times)
    return [f"{case.name}, GPU time", *cells_of(times), ""]


def cells_of(times: list[float]) -> list[str]:
    return [f"{times[0] / 1e3:.2f}", *(f"{time / 1e3:.2f} ({times[0] / time:.3f}×)" for time in times[1:])]


def memory_row(case: Case, way: str, steps: int) -> list[str]:
    step, _ = training_step(case, way)
    gc.collect()
    readings = []
    for count in (10, steps):
        for _ in range(count):
            step()
        readings.append(f"{torch.cuda.memory_allocated():,}")
    return [way, *readings]


def main() -> None:
    output = measure.output_folder(__doc__)
    with torch.device("cuda"):
        large = [image_case(128, 224), text_case("GPT-2 small", 8, 50257, 1024, 768, 12)]
        small = text_case("One narrow block", 4, 256, 64, 64, 1)
    speeds = [*(speed_row(case, calls=8) for case in large), *map(device_row, large)]
    memory = [memory_row(small, way, 1000) for way in WAYS[1:]]
    measure.publish(
        output,
        "amp",
        "Mixed-precision speed",
        "Speed-ups over torch in brackets.",
        measure.markdown_table(["Step, ms", *WAYS, f"Peak GiB, {' / '.join(WAYS)}"], speeds),
        measure.markdown_table(["Bytes allocated", "After 10 steps", "After 1,000 more"], memory),
    )


if __name__ == "__main__":
    main()
