"""Attention, fused convolutions, sparsity and the legacy modules."""

import contextlib
import copy
import io
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional

from apex import RNN
from apex.contrib.conv_bias_relu import conv_bias_relu as convs
from apex.contrib.fmha.fmha import FMHA
from apex.contrib.multihead_attn import EncdecMultiheadAttn, SelfMultiheadAttn
from apex.contrib.sparsity import ASP, create_mask
from apex.pyprof import parse
from apex.reparameterization import apply_weight_norm
from benchmarks import measure
from benchmarks.amp import resnet50
from benchmarks.measure import check_target

Row = list[str]

DEVICE = "cuda"
WIDTH, HEADS, LENGTH, BATCH, DROPOUT = 1024, 16, 512, 32, 0.1
IMAGES = [(32, 256, 56, 3), (32, 1024, 14, 1)]  # batch, channels, side, filter size
NOISE = 1.02  # two runs of the same kernels differ by this much


def random_leaf(*shape: int, dtype: torch.dtype = torch.float16) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=dtype, requires_grad=True)


def step_time(forward: Callable[[], Tensor], leaves: Sequence[Tensor]) -> float:
    cotangent = torch.randn_like(forward())
    return measure.device_time(lambda: torch.autograd.grad(forward(), leaves, cotangent, allow_unused=True), 9)


def attention_speed() -> Iterator[Row]:
    peer = nn.MultiheadAttention(WIDTH, HEADS, DROPOUT)
    norm, project, join = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
    plain, normed = (SelfMultiheadAttn(WIDTH, HEADS, DROPOUT, True, flag) for flag in (False, True))
    crossed = EncdecMultiheadAttn(WIDTH, HEADS, DROPOUT, True)
    layers = nn.ModuleList([peer, norm, project, join, plain, normed, crossed]).to(DEVICE, torch.float16)
    fmha = FMHA(SimpleNamespace(attention_probs_dropout_prob=DROPOUT, num_attention_heads=HEADS, hidden_size=WIDTH))
    lengths = torch.linspace(LENGTH / 2, LENGTH, BATCH, device=DEVICE).int()
    padding = torch.arange(LENGTH, device=DEVICE) >= lengths[:, None]
    bounds = functional.pad(lengths.cumsum(0), (1, 0)).int()
    x, memory = random_leaf(LENGTH, BATCH, WIDTH), random_leaf(LENGTH, BATCH, WIDTH)
    packed = random_leaf(int(bounds[-1]), WIDTH)

    def theirs(query: Tensor, key: Tensor, mask: Tensor | None = None) -> Tensor:
        return peer(query, key, key, mask, need_weights=False)[0]

    cases: dict[str, tuple[Callable[[], Tensor], Callable[[], Tensor]]] = {
        "Self": (lambda: plain(x, x, x)[0], lambda: theirs(x, x)),
        "Self, padding mask": (lambda: plain(x, x, x, padding)[0], lambda: theirs(x, x, padding)),
        "Self, norm and add": (
            lambda: normed(x, x, x)[0],
            lambda: x + functional.dropout(theirs(y := norm(x), y), DROPOUT),
        ),
        "Encdec": (lambda: crossed(x, memory, memory)[0], lambda: theirs(x, memory)),
        "FMHA between two Linears; torch pads": (
            lambda: join(fmha(project(packed), bounds, LENGTH)),
            lambda: theirs(x, x, padding),
        ),
    }
    for name, forwards in cases.items():
        ours, torchs = (step_time(forward, [x, memory, packed, *layers.parameters()]) for forward in forwards)
        check_target(f"{name}: no slower than torch", ours <= NOISE * torchs)
        yield [name, f"{ours:.0f}", f"{torchs:.0f}"]


def attention_memory() -> Iterator[Row]:
    plain = SelfMultiheadAttn(WIDTH, HEADS, DROPOUT).to(DEVICE, torch.float16)
    fmha = FMHA(SimpleNamespace(attention_probs_dropout_prob=DROPOUT, num_attention_heads=HEADS, hidden_size=WIDTH))

    def padded(length: int) -> Tensor:
        return plain(random_leaf(length, 1, WIDTH), None, None, torch.rand(1, length, device=DEVICE) < 0.1)[0]

    def packed(length: int, dtype: torch.dtype = torch.float16) -> Tensor:
        return fmha(random_leaf(length, 3 * WIDTH, dtype=dtype), torch.tensor([0, length], device=DEVICE), length)

    def peak(forward: Callable[[int], Tensor], length: int) -> float:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        forward(length).sum().backward()
        return (torch.cuda.max_memory_allocated() - before) / 2**20

    cases: dict[str, Callable[[int], Tensor]] = {
        "Self, padding mask": padded,
        "FMHA": packed,
        "FMHA, fp32": lambda length: packed(length, torch.float32),
    }
    for name, forward in cases.items():
        short, long = (peak(forward, times * LENGTH) for times in (8, 32))
        check_target(f"{name}: memory is linear in length", long <= 4.4 * short)
        yield [name, f"{short:.0f}", f"{long:.0f}"]


def convolution_speed(batch: int, channels: int, side: int, size: int) -> Iterator[Row]:
    x, weight = (
        random_leaf(*shape).detach().contiguous(memory_format=torch.channels_last).requires_grad_()
        for shape in ((batch, channels, side, side), (channels, channels, size, size))
    )
    bias, scale, pad = random_leaf(1, channels, 1, 1), random_leaf(1, channels, 1, 1).detach(), size // 2
    mask = (torch.rand_like(x) < 0.5).to(torch.int8)

    def conv() -> Tensor:
        return functional.conv2d(x, weight, bias.flatten(), 1, pad)

    cases: dict[str, tuple[Callable[[], Tensor], Callable[[], Tensor]]] = {
        "ConvBias": (lambda: convs.ConvBias(x, weight, bias, pad, 1), conv),
        "ConvBiasReLU": (lambda: convs.ConvBiasReLU(x, weight, bias, pad, 1), lambda: conv().relu_()),
        "ConvBiasMaskReLU": (
            lambda: convs.ConvBiasMaskReLU(x, weight, bias, mask, pad, 1),
            lambda: (conv() * mask).relu_(),
        ),
        "ConvFrozenScaleBiasReLU": (
            lambda: convs.ConvFrozenScaleBiasReLU(x, weight, scale, bias, pad, 1),
            lambda: (functional.conv2d(x, weight, None, 1, pad) * scale + bias.detach()).relu_(),
        ),
    }
    for name, forwards in cases.items():
        ours, torchs = (step_time(forward, [x, weight, bias]) for forward in forwards)
        with mock.patch.object(convs, "_FUSED_DTYPES", ()):
            unfused = step_time(forwards[0], [x, weight, bias])
        label = f"{name}, {batch}×{channels}×{side}×{side}, {size}×{size}"
        check_target(f"{label}: no slower than torch", ours <= NOISE * torchs)
        yield [label, f"{ours:.0f}", f"{unfused:.0f}", f"{torchs:.0f}"]


@torch.no_grad()
def sparsity() -> Iterator[Row]:
    model = resnet50().to(DEVICE)
    dense = copy.deepcopy(model)
    began = measure.now()
    with contextlib.redirect_stdout(io.StringIO()):
        ASP.prune_trained_model(model, torch.optim.SGD(model.parameters()))
    names = [name for name, layer in model.named_modules() if hasattr(layer, "__weight_mma_mask")]
    kept = sum(float(model.get_parameter(f"{name}.weight").abs().sum()) for name in names)
    seconds = (measure.now() - began) / 1e6
    ASP.reset()
    weights = [dense.get_parameter(f"{name}.weight") for name in names]
    gain = kept / sum(float((weight * create_mask(weight)).abs().sum()) for weight in weights) - 1
    result = f"{seconds:.1f} s; keeps {gain:.2%} more magnitude than unpermuted"
    check_target("ResNet-50 is pruned and permuted in under a minute", seconds < 60)
    yield ["Pruning and permuting ResNet-50, with random weights", result]

    weight = model.get_parameter(f"{names[-1]}.weight")[:512].half()
    x = random_leaf(128, weight.shape[1])
    name = "A pruned weight after `to_sparse_semi_structured`, beside the dense one"
    try:
        product = functional.linear(x, torch.sparse.to_sparse_semi_structured(weight))
    except RuntimeError as error:  # this torch or this card has no sparse products
        yield [name, f"not run: {str(error).splitlines()[0]}"]
    else:
        yield difference(name, product, x @ weight.T, 1e-2)


def difference(name: str, got: Tensor, want: Tensor, tolerance: float = 1e-9) -> Row:
    largest = float((got - want).abs().max())
    check_target(f"{name}: within {tolerance}", largest <= tolerance)
    return [name, f"largest difference {largest:.1e}"]


@torch.no_grad()
def legacy() -> Iterator[Row]:
    x = random_leaf(16, 8, 64, dtype=torch.float64)
    ours, theirs = (kind(64, 64, 2).to(x) for kind in (RNN.LSTM, nn.LSTM))
    for target, source in zip(ours.parameters(), theirs.parameters(), strict=True):
        target.copy_(source)
    yield difference("`RNN.LSTM` beside `nn.LSTM`, in float64", ours(x)[0], theirs(x)[0])

    linear = nn.Linear(64, 64).to(x)  # the peer runs on the CPU: torch's CUDA kernel is exact only to fp32
    normed, peer = apply_weight_norm(copy.deepcopy(linear)), nn.utils.parametrizations.weight_norm(linear.cpu())
    normed.get_parameter("weight_g").mul_(2)
    peer.get_parameter("parametrizations.weight.original0").mul_(2)
    yield difference("Weight norm beside torch's, in float64", normed(x).cpu(), peer(x.cpu()))

    with torch.profiler.profile(record_shapes=True) as profile:
        (x[0] @ x[1].T).cpu()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as printed:
        profile.export_chrome_trace(path := str(Path(folder, "trace.json")))
        parse.main([path])
    rows = [row for row in map(json.loads, printed.getvalue().splitlines()) if row.get("flops") and "kernel" in row]
    result = "; ".join("{op} of {params}: {sil} ns, {flops} FLOPs, {bytes} bytes".format(**row) for row in rows)
    check_target("pyprof traces a kernel", bool(rows))
    yield ["A kernel's shapes, time, FLOPs and bytes from `pyprof`", result or "no kernel traced"]


def main() -> None:
    output = measure.output_folder(__doc__)
    attention = f"Attention in fp16: {LENGTH} steps × {BATCH}, width {WIDTH}, {HEADS} heads, dropout {DROPOUT}"
    tables = [
        measure.markdown_table([attention, "apex, µs", "`nn.MultiheadAttention`, µs"], attention_speed()),
        measure.markdown_table(
            ["Peak memory of one sequence, MiB", f"{8 * LENGTH} steps", f"{32 * LENGTH} steps"],
            attention_memory(),
        ),
        measure.markdown_table(
            ["Convolutions in fp16", "apex, µs", "apex without cuDNN's fusion, µs", "torch, µs"],
            [row for image in IMAGES for row in convolution_speed(*image)],
        ),
        measure.markdown_table(["Job", "Result"], [*sparsity(), *legacy()]),
    ]
    caption = "Times are GPU time, forward + backward."
    measure.publish(output, "modules", "Attention, convolutions, sparsity and legacy modules", caption, *tables)


if __name__ == "__main__":
    main()
