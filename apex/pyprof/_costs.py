"""FLOPs and least memory traffic of torch's operators, from the shapes that a trace records.

A multiply-add is 2 FLOPs. Traffic is each operand read once and each result written once. Activations and norms count a
nominal figure per element.
"""

import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_DTYPES = {
    "float": torch.float32,
    "double": torch.float64,
    "c10::Half": torch.float16,
    "c10::BFloat16": torch.bfloat16,
    "long int": torch.int64,
    "long": torch.int64,
    "__int64": torch.int64,
    "int": torch.int32,
    "short int": torch.int16,
    "short": torch.int16,
    "signed char": torch.int8,
    "unsigned char": torch.uint8,
    "bool": torch.bool,
}


class Argument(NamedTuple):
    shape: list[int]
    dtype: torch.dtype | None  # None for all but tensors
    text: str  # the value of a number or a list of them

    @property
    def size(self) -> int:
        return math.prod(self.shape) if self.dtype else 0

    @property
    def value(self) -> Any:
        return json.loads(self.text.lower())


class Cost(NamedTuple):
    flops: int
    bytes: int


Formula = Callable[[list[Argument]], Cost]


def arguments_of(recorded: dict[str, Any]) -> list[Argument]:
    """From a trace event's "args"; empty unless the profiler recorded shapes."""
    shapes, types = recorded.get("Input Dims", []), recorded.get("Input type", [])
    texts = recorded.get("Concrete Inputs") or [""] * len(shapes)
    return [Argument(shape, _DTYPES.get(kind), text) for shape, kind, text in zip(shapes, types, texts, strict=False)]


def describe(arguments: list[Argument]) -> str:
    tensors = (each for each in arguments if each.dtype)
    return ", ".join(f"{str(each.dtype).removeprefix('torch.')}[{','.join(map(str, each.shape))}]" for each in tensors)


def _cost(flops: int, read: list[Argument], written: int) -> Cost:
    """Results are taken to have the dtype of the largest operand."""
    sizes = [(each.size, each.dtype.itemsize) for each in read if each.dtype]
    return Cost(flops, sum(count * itemsize for count, itemsize in sizes) + written * max(sizes)[1])


def _product(first: int) -> Formula:
    def formula(arguments: list[Argument]) -> Cost:
        left, right = arguments[first].shape, arguments[first + 1].shape
        results = math.prod(left[:-1]) * (right[-1] if len(right) > 1 else 1)
        return _cost(2 * results * left[-1], arguments, results)

    return formula


def _convolution(arguments: list[Argument]) -> Cost:
    x, weight = arguments[0].shape, arguments[1].shape
    dims = len(x) - 2
    stride, padding, dilation, extra = ((arguments[index].value * dims)[:dims] for index in (3, 4, 5, 7))
    transposed, groups = arguments[6].value, arguments[8].value
    results = x[0] * (weight[1] * groups if transposed else weight[0])
    for size, kernel, step, pad, gap, more in zip(x[2:], weight[2:], stride, padding, dilation, extra, strict=True):
        span = gap * (kernel - 1) + 1
        results *= (size - 1) * step - 2 * pad + span + more if transposed else (size + 2 * pad - span) // step + 1
    return _cost(2 * (arguments[0].size if transposed else results) * math.prod(weight[1:]), arguments, results)


def _convolution_backward(arguments: list[Argument]) -> Cost:
    grad, x, weight = arguments[:3]
    wants_x, wants_weight, wants_bias = arguments[10].value
    forward = 2 * (x.size if arguments[7].value else grad.size) * math.prod(weight.shape[1:])
    written = wants_x * x.size + wants_weight * weight.size + wants_bias * grad.shape[1]
    return _cost((wants_x + wants_weight) * forward, arguments, written)


def _attention(backward: bool) -> Formula:
    """Two products forward. Backward has four, and forms the scores again."""

    def formula(arguments: list[Argument]) -> Cost:
        query, key, value = arguments[backward : backward + 3]
        rows, depth, width = math.prod(query.shape[:-1]), query.shape[-1], value.shape[-1]
        flops = 2 * rows * key.shape[-2] * (3 * depth + 2 * width if backward else depth + width)
        return _cost(flops, arguments, query.size + key.size + value.size if backward else rows * width)

    return formula


def _elementwise(flops: int) -> Formula:
    def formula(arguments: list[Argument]) -> Cost:
        results = torch.broadcast_shapes(*(each.shape for each in arguments if each.dtype)).numel()
        return _cost(flops * results, arguments, results)

    return formula


def _like_first(flops: int) -> Formula:
    return lambda arguments: _cost(flops * arguments[0].size, arguments, arguments[0].size)


def _reduction(arguments: list[Argument]) -> Cost:
    x = arguments[0]
    dims = arguments[1].value if len(arguments) > 2 and arguments[1].text else []
    reduced = {dim % max(len(x.shape), 1) for dim in dims} or set(range(len(x.shape)))
    return _cost(x.size, [x], math.prod(size for dim, size in enumerate(x.shape) if dim not in reduced))


def _fill(arguments: list[Argument]) -> Cost:
    return _cost(0, arguments[:1], 0)


def _table(*rows: tuple[Formula, str]) -> dict[str, Formula]:
    return {f"aten::{name}": formula for formula, names in rows for name in names.split()}


_FUSED_ATTENTION = [
    f"_scaled_dot_product_{kind}"
    for kind in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
]
#: An operator that calls one of these is shown as its parts.
HEAVY = _table(
    (_product(0), "mm bmm mv dot"),
    (_product(1), "addmm addmm_ _addmm_activation baddbmm baddbmm_ addmv addmv_"),
    (_convolution, "convolution"),
    (_convolution_backward, "convolution_backward"),
    (_attention(False), " ".join(_FUSED_ATTENTION)),
    (_attention(True), " ".join(f"{name}_backward" for name in _FUSED_ATTENTION)),
)
_LIGHT = _table(
    (_elementwise(1), "add sub mul div neg abs pow sqrt rsqrt exp log relu clamp clamp_min maximum minimum where"),
    (_elementwise(1), "masked_fill threshold_backward sigmoid tanh eq ne lt le gt ge"),
    (_elementwise(3), "addcmul addcdiv lerp sigmoid_backward tanh_backward silu"),
    (_elementwise(8), "gelu gelu_backward silu_backward"),
    (_like_first(0), "clone"),
    (_like_first(5), "softmax log_softmax _softmax _log_softmax _softmax_backward_data _log_softmax_backward_data"),
    (_like_first(8), "layer_norm batch_norm group_norm native_layer_norm native_batch_norm native_group_norm"),
    (_like_first(12), "native_layer_norm_backward native_batch_norm_backward native_group_norm_backward"),
    (_reduction, "sum mean"),
    (_fill, "fill zero"),
    (lambda arguments: _cost(0, arguments[:2], 0), "copy"),
    (lambda arguments: Cost(0, 0), "t transpose permute view expand squeeze unsqueeze select slice detach as_strided"),
    (lambda arguments: Cost(0, 0), "_unsafe_view empty empty_like empty_strided unbind split chunk"),
)


def cost_of(name: str, arguments: list[Argument]) -> Cost | None:
    """None if there is no formula for the operator, or the trace lacks what the formula needs."""
    formula = HEAVY.get(name) or _LIGHT.get(name.removesuffix("_"))
    try:
        return formula(arguments) if formula else None
    except (IndexError, ValueError, TypeError, RuntimeError):
        return None
