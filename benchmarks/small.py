"""The drop-in modules beside torch's own by the wall clock, from small sizes up to those that the GPU decides."""

import functools
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from apex import amp, optimizers
from apex.contrib.group_norm import GroupNorm
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from apex.transformer.functional import fused_apply_rotary_pos_emb_cached
from apex.transformer.functional.fused_softmax import scaled_masked_softmax
from benchmarks import amp as steps
from benchmarks import dense, measure, norms, rotary, softmax
from benchmarks.measure import Job

DEVICE = "cuda"
#: Targets: the most wall time, over torch's.
NORM, OTHER = 1.33, 1.05
TURNS, TURN_MICROSECONDS = 15, 4000


class Case(NamedTuple):
    name: str
    ours: Callable[[Tensor], Any]
    torchs: Callable[[Tensor], Any]
    input: Tensor
    target: float | None = None
    autocast: bool = False


def activation(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=dtype, requires_grad=True)


def norm_cases() -> Iterator[Case]:
    shapes = [(512, 768), (4096, 4096), (24576, 2048), (16384, 4096), (98304, 128), (262144, 128), (32768, 1023)]
    for kind, (ours, torchs, adding) in norms.KINDS.items():
        for rows, width in shapes:
            pair = (each(width, norms.EPS).to(DEVICE, torch.bfloat16) for each in (ours, torchs))
            yield Case(f"{kind} {rows}×{width}", next(pair), next(pair), activation(rows, width), NORM)
        x = activation(512, 768, dtype=torch.float32)
        # torch leaves the narrowing to the next layer.
        narrowed = Then(torchs(768, norms.EPS).to(DEVICE), Tensor.bfloat16)
        yield Case(f"{kind} 512×768, fp32 under autocast", ours(768).to(DEVICE), narrowed, x, NORM, autocast=True)
        layers = adding(768), norms.AddThenNorm(torchs(768, norms.EPS))
        pair = (WithResidual(layer).to(DEVICE, torch.bfloat16) for layer in layers)
        yield Case(f"add + {kind} 512×768", next(pair), next(pair), activation(512, 768), NORM)


class Then(nn.Module):
    def __init__(self, layer: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(self.layer(x))


class WithResidual(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.layer(x, x)


def dense_cases() -> Iterator[Case]:
    small = [
        ("FusedDense", 512, (768, 768), torch.bfloat16),
        ("FusedDenseGeluDense", 512, (768, 3072, 768), torch.bfloat16),
        ("MLP sigmoid", 512, (512, 512, 256, 128), torch.bfloat16),
    ]
    for kind, rows, sizes, dtype in (*small, *dense.CASES):
        ours, torchs = (module.to(DEVICE, dtype) for module in dense.modules(kind, sizes))
        yield Case(
            dense.name_of(kind, rows, sizes, dtype), ours, torchs, activation(rows, sizes[0], dtype=dtype), OTHER
        )


def other_cases() -> Iterator[Case]:
    mask = torch.rand(4, 1, 128, 128, device=DEVICE) < 0.1
    ours = functools.partial(scaled_masked_softmax, mask=mask, scale=softmax.SCALE)
    torchs = functools.partial(softmax.torch_softmax, mask=mask)
    yield Case("Scaled, masked softmax 4×12×128×128", ours, torchs, activation(4, 12, 128, 128))
    labels = torch.randint(1000, (512,), device=DEVICE)
    for smoothing in (0.0, 0.1):
        yield Case(
            f"Cross-entropy 512×1000, smoothing {smoothing}",
            lambda x, share=smoothing: SoftmaxCrossEntropyLoss.apply(x, labels, share, -100),  # type: ignore[misc]
            lambda x, share=smoothing: F.cross_entropy(x.float(), labels, reduction="none", label_smoothing=share),  # type: ignore[misc]
            activation(512, 1000),
        )
    for act in (None, "silu"):
        plain = nn.GroupNorm(32, 320)
        layers = GroupNorm(32, 320, act=act), nn.Sequential(plain, nn.SiLU()) if act else plain
        pair = (layer.to(DEVICE, torch.bfloat16) for layer in layers)
        yield Case(
            f"GroupNorm{' + SiLU' if act else ''} 2×320×32×32", next(pair), next(pair), activation(2, 320, 32, 32)
        )
    angles = torch.rand(128, 1, 1, 32, device=DEVICE).repeat(1, 1, 1, 2)
    cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()
    yield Case(
        "Rotary embedding 128×4×12×64",
        lambda x: fused_apply_rotary_pos_emb_cached(x, cos, sin),
        lambda x: rotary.rotate(x, cos, sin),
        activation(128, 4, 12, 64),
    )


def compared(
    name: str, turn_of_ours: Callable[[], float], turn_of_torch: Callable[[], float], most: float | None
) -> str:
    """The two take many short turns, since the host's speed drifts by more than a target allows."""
    turns = [(turn_of_ours(), turn_of_torch()) for _ in range(TURNS)]
    ratio = statistics.median(ours / torchs for ours, torchs in turns)
    if most:
        measure.check_target(f"{name}: within {most} times torch's", ratio <= most)
    ours, torchs = map(statistics.median, zip(*turns, strict=True))
    return f"{ours:.0f} / {torchs:.0f} ({ratio:.2f}×)"


def turn_of(job: Job) -> Callable[[], float]:
    calls = max(10, round(TURN_MICROSECONDS / measure.wall_time(job, calls=3, repeats=1)))
    return lambda: measure.wall_time(job, calls, repeats=1)


def jobs_of(function: Callable[[Tensor], Any], x: Tensor) -> tuple[Job, Job]:
    """Forward as in training, and forward + backward."""
    leaves = [x, *(function.parameters() if isinstance(function, nn.Module) else ())]
    output = function(x)
    cotangents = [torch.rand_like(each) for each in (output if isinstance(output, tuple) else [output])]
    return lambda: function(x), lambda: torch.autograd.grad(function(x), leaves, cotangents)


def layer_row(case: Case) -> list[str]:
    with torch.autocast(DEVICE, torch.bfloat16, enabled=case.autocast):
        jobs = zip(
            ("forward", "with backward"), jobs_of(case.ours, case.input), jobs_of(case.torchs, case.input), strict=True
        )
        cells = [
            compared(f"{case.name}, {name}", turn_of(ours), turn_of(torchs), case.target) for name, ours, torchs in jobs
        ]
    return [case.name, *cells]


def small_model() -> steps.Case:
    with torch.device(DEVICE):
        return steps.text_case("One narrow block", 4, 256, 64, 64, 1)


def optimizer_rows() -> Iterator[list[str]]:
    pairs: dict[str, Sequence[Callable[[Iterable[Tensor]], Any]]] = {
        "FusedAdam": (optimizers.FusedAdam, functools.partial(torch.optim.AdamW, fused=True)),
        "FusedSGD": [
            functools.partial(kind, lr=1e-3, momentum=0.9)
            for kind in (optimizers.FusedSGD, functools.partial(torch.optim.SGD, fused=True))
        ],
        "FusedAdagrad": (optimizers.FusedAdagrad, torch.optim.Adagrad),
    }
    params = list(small_model().model.parameters())
    for param in params:
        param.grad = torch.randn_like(param)
    for name, kinds in pairs.items():
        ours, torchs = (turn_of(kind(params).step) for kind in kinds)
        yield [f"{name}, {len(params)} small tensors", compared(name, ours, torchs, OTHER)]


def amp_rows() -> Iterator[list[str]]:
    case = small_model()

    def turn(way: str) -> float:
        step, _ = steps.training_step(case, way)  # only the latest `initialize` holds
        return measure.wall_time(step, calls=10, repeats=1)

    for way in steps.WAYS[1:]:
        name = f"amp {way}, {case.name.lower()}"
        yield [
            name,
            compared(
                name, functools.partial(turn, way), functools.partial(turn, "torch"), OTHER if way == "O1" else None
            ),
        ]
    amp.initialize([], enabled=False)


def main() -> None:
    output = measure.output_folder(__doc__)
    layers = [layer_row(case) for cases in (norm_cases, dense_cases, other_cases) for case in cases()]
    measure.publish(
        output,
        "small",
        "By the wall clock",
        "Wall times in µs, apex / torch, with their ratio in brackets; bf16 unless named. [Small calls](../reference/"
        "back-ends.md#small-calls) take torch's own operators.",
        measure.markdown_table(["Layer", "Forward", "Forward + backward"], layers),
        "The peers of the steps are torch's fused optimizers, where it has one, and autocast with GradScaler.",
        measure.markdown_table(["Step", "Time"], [*optimizer_rows(), *amp_rows()]),
    )


if __name__ == "__main__":
    main()
