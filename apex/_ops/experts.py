"""A mixture of gated experts, around torch's grouped GEMM. csrc/experts/experts.h has the terms and the formulas.

The tensors are x [T, H]; each token's `chosen` experts and their `weights`, both [T, k]; `gate_up` [E, 2I, H], with
the gate first; and `down` [E, H, I]. A choice that names no expert adds nothing.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from apex import _native, _torch
from apex._ops import backend, gated, op

_GATE = "Tensor rows, Tensor weights, Tensor projected, int activation, Tensor(a!) product"
_sort = op.kernel("experts_sort(Tensor chosen, int count, Tensor(a!) rows, Tensor(b!) ends) -> ()")
_spread_kernel = op.kernel("experts_spread(Tensor rows, Tensor of_tokens, Tensor(a!) of_rows) -> ()")
_collect_kernel = op.kernel("experts_collect(Tensor rows, Tensor of_rows, Tensor(a!) of_tokens) -> ()")
_gate_forward = op.kernel(f"experts_gate_forward({_GATE}) -> ()")
_gate_backward = op.kernel(f"experts_gate_backward({_GATE}, Tensor(b!) grad_projected, Tensor(c!)? grad_weights) -> ()")
_clear_idle = op.kernel("experts_clear_idle(Tensor ends, Tensor(a!) grad) -> ()")

# The limits of torch's grouped GEMM.
_MOST_EXPERTS, _ALIGNMENT, _OLDEST_CARD = 1023, 16, (8, 0)


class Spec(NamedTuple):
    kind: int  # of activation
    is_transposed: bool = False  # each expert's matrices are [in, out]


def _portable(spec: Spec, x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """Every expert sees every token, so that no shape depends on data."""
    if not spec.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    is_chosen = chosen == torch.arange(gate_up.shape[0], device=x.device)[:, None, None]  # [E, T, k]
    shares = torch.where(is_chosen, weights, 0).sum(-1, keepdim=True)
    projected = torch.where(is_chosen.any(-1, keepdim=True), torch.einsum("th,ehi->eti", x, gate_up), 0)
    product = gated.portable(projected, None, gated.Spec(spec.kind)) * shares
    return torch.einsum("eti,eih->th", product.to(x.dtype), down)


def _grouped_eagerly(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return functional.grouped_mm(a, b, offs=ends)


def _fake_grouped(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return a.new_empty(*(ends.shape if b.dim() == 2 else ()), a.shape[0], b.shape[-1])


# The compiler does not know torch's operator in every dtype.
_grouped_opaquely = op.opaque(
    "grouped_product(Tensor a, Tensor b, Tensor ends) -> Tensor", _grouped_eagerly, _fake_grouped
)


def _grouped(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return (_grouped_opaquely if torch.compiler.is_compiling() else _grouped_eagerly)(a, b, ends)


def _spread(rows: Tensor, of_tokens: Tensor) -> Tensor:
    of_rows = of_tokens.new_empty(rows.numel(), of_tokens.shape[1])
    _spread_kernel(rows, of_tokens.contiguous(), of_rows)
    return of_rows


def _collect(rows: Tensor, of_rows: Tensor) -> Tensor:
    of_tokens = of_rows.new_empty(rows.shape[0], of_rows.shape[1])
    _collect_kernel(rows, of_rows, of_tokens)
    return of_tokens


def _weight_gradient(spec: Spec, inputs: Tensor, grad: Tensor, ends: Tensor) -> Tensor:
    result = _grouped(inputs.mT, grad, ends) if spec.is_transposed else _grouped(grad.mT, inputs, ends)
    _clear_idle(ends, result)
    return result


def _forward(
    spec: Spec, x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor
) -> tuple[Tensor, op.Saved]:
    count = gate_up.shape[0]
    rows = x.new_empty(chosen.shape, dtype=torch.int32)
    ends = rows.new_empty(count)
    _sort(chosen.long().contiguous(), count, rows, ends)
    projected = _grouped(_spread(rows, x), gate_up if spec.is_transposed else gate_up.mT, ends)
    product = projected.new_empty(projected.shape[0], projected.shape[1] // 2)
    _gate_forward(rows, weights.contiguous(), projected, spec.kind, product)
    output = _collect(rows, _grouped(product, down if spec.is_transposed else down.mT, ends))
    return output, (x, chosen, weights, gate_up, down, rows, ends, projected)


def _backward(spec: Spec, saved: op.Saved, wanted: Sequence[bool], grad: Tensor) -> op.Gradients:
    x, _, weights, gate_up, down, rows, ends, projected = saved
    wants_x, _, wants_weights, wants_gate_up, wants_down = wanted
    grad_x = grad_gate_up = grad_down = None

    grad = _spread(rows, grad)
    product = _grouped(grad, down.mT if spec.is_transposed else down, ends)  # its gradient, until the kernel has run
    grad_projected = torch.empty_like(projected)
    grad_weights = backend.new_contiguous(weights) if wants_weights else None
    _gate_backward(rows, weights.contiguous(), projected, spec.kind, product, grad_projected, grad_weights)
    if wants_down:
        grad_down = _weight_gradient(spec, product, grad, ends)
    del grad, product  # a step's memory peaks late in its backward

    if wants_x:
        grad_x = _collect(rows, _grouped(grad_projected, gate_up.mT if spec.is_transposed else gate_up, ends))
    if wants_gate_up:
        grad_gate_up = _weight_gradient(spec, _spread(rows, x), grad_projected, ends)
    return grad_x, None, grad_weights, grad_gate_up, grad_down


def why_not_matrices(
    spec: Spec, gate_up: Sequence[int], down: Sequence[int], dtype: torch.dtype, device: torch.device
) -> str | None:
    """Why the passes serve no call with matrices of these shapes."""
    if len(gate_up) != 3 or len(down) != 3:
        return "its weights are not a matrix for each expert"
    count, width, inner = (down[0], down[2], down[1]) if spec.is_transposed else down
    if tuple(gate_up) != ((count, width, 2 * inner) if spec.is_transposed else (count, 2 * inner, width)):
        return "the shapes of its weights do not fit each other"
    if dtype not in _native.KERNEL_DTYPES:
        return f"its weights are {dtype}"
    if not 0 < count <= _MOST_EXPERTS:
        return f"torch's grouped GEMM takes 1 to {_MOST_EXPERTS} experts"
    multiple = _ALIGNMENT // dtype.itemsize
    if width == 0 or inner == 0 or width % multiple != 0 or inner % multiple != 0:
        return f"torch's grouped GEMM needs widths that are multiples of {multiple}"
    return "torch's grouped GEMM needs compute capability 8.0" if _is_too_old(device) else None


@_torch.constant_result
def _is_too_old(device: torch.device) -> bool:
    return device.type == "cuda" and _capability(device) < _OLDEST_CARD


_capability = functools.cache(torch.cuda.get_device_capability)


def _why_not(spec: Spec, x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> str | None:
    reason = backend.why_not_kernels(x, chosen, weights, gate_up, down)
    if reason := reason or why_not_matrices(spec, gate_up.shape, down.shape, gate_up.dtype, x.device):
        return reason
    if not x.dtype == gate_up.dtype == down.dtype:
        return "the input and the weights differ in dtype"
    if chosen.dtype not in (torch.int64, torch.int32) or not weights.is_floating_point():
        return "the choices must be int64 or int32, and their weights floating"
    width = down.shape[2 if spec.is_transposed else 1]
    if chosen.dim() != 2 or weights.shape != chosen.shape or x.shape != (chosen.shape[0], width):
        return "the input, the choices and their weights must each have a row for each token"
    return "there is no token or no choice" if chosen.numel() == 0 else None


def _autocast(x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Sequence[Tensor]:
    x, gate_up, down = backend.cast_like_linear(x, gate_up, down)
    return x, chosen, weights, gate_up, down


EXPERTS = op.Op(
    "Experts", portable=_portable, forward=_forward, backward=_backward, why_not=_why_not, autocast=_autocast
)
