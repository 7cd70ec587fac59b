"""A stack of dense layers: torch's GEMMs, and our kernels for what csrc/dense/dense.h describes.

The op's tensors are x, and then each layer's weight and bias.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from apex import _torch
from apex._ops import backend, op
from apex._ops.backend import contiguous, without_autocast

_forward_kernel = op.kernel(
    "bias_activation_forward(Tensor product, Tensor? bias, int activation, Tensor(a!) output) -> ()"
)
_backward_kernel = op.kernel(
    "bias_activation_backward(Tensor grad_output, Tensor? bias, int activation, Tensor? saved,"
    " Tensor(a!)? grad_product, Tensor(b!)? partials, Tensor(c!)? grad_bias) -> ()"
)

NONE, RELU, SIGMOID, GELU = range(4)

# The bias's gradient is summed in slabs of rows: enough of them to fill a GPU, in a workspace that stays in its cache.
_ROWS_PER_SLAB, _MOST_SLABS, _MOST_PARTIALS = 32, 512, 1 << 19


class Spec(NamedTuple):
    activations: tuple[int, ...]  # one for each layer


def _why_not(spec: Spec, x: Tensor, *parameters: Any) -> str | None:
    if not any(spec.activations) and all(bias is None for bias in parameters[1::2]):
        return "there is neither a bias nor an activation to fuse"
    return backend.why_not_kernels(x, *parameters)


def portable(spec: Spec, x: Tensor, *parameters: Any) -> Tensor:
    _check(x, parameters)
    with without_autocast(x):
        for i, activation in enumerate(spec.activations):
            x = _portable_activation(functional.linear(x, parameters[2 * i], parameters[2 * i + 1]), activation)
    return x


def forward(spec: Spec, x: Tensor, *parameters: Any) -> tuple[Tensor, op.Saved]:
    """After the op's tensors, it saves each layer's output and then each one's product, where backward needs them."""
    _check(x, parameters)
    output, outputs, products = x, [], []
    with without_autocast(x):
        for i, activation in enumerate(spec.activations):
            output, product = _layer_forward(_as_matrix(output), parameters[2 * i], parameters[2 * i + 1], activation)
            outputs.append(output)
            products.append(product)
    if x.dim() != 2:
        # A Function's output that is a view may not be changed in place.
        output = output.view(*x.shape[:-1], output.shape[1]).detach()
    kept_output = output if spec.activations[-1] in (RELU, SIGMOID) else None
    return output, (x, *parameters, *outputs[:-1], kept_output, *products)


def backward(spec: Spec, saved: op.Saved, wanted: Sequence[bool], grad: Tensor) -> op.Gradients:
    count, x = len(spec.activations), saved[0]
    outputs, products = saved[-2 * count : -count], saved[-count:]
    grads: list[Tensor | None] = [None] * (1 + 2 * count)
    with without_autocast(x):
        grad = _as_matrix(grad)
        for i in reversed(range(count)):
            weight, bias, activation = saved[2 * i + 1], saved[2 * i + 2], spec.activations[i]
            kept = products[i] if activation == GELU else outputs[i]
            bias_dtype, kernel = grad.dtype if wanted[2 * i + 2] else None, backend.on_kernel(grad, bias, kept)
            grad, grads[2 * i + 2] = activation_backward(grad, bias, activation, kept, bias_dtype, kernel)
            if wanted[2 * i + 1]:
                grads[2 * i + 1] = grad.t().mm(_as_matrix(outputs[i - 1] if i else x))
            if not any(wanted[: 2 * i + 1]):
                return grads
            grad = grad.mm(weight)
    return grad.view(x.shape), *grads[1:]


def _layer_forward(x: Tensor, weight: Tensor, bias: Tensor | None, activation: int) -> tuple[Tensor, Tensor | None]:
    """The output, and the product without its bias if backward needs that."""
    if activation == NONE:
        return functional.linear(x, weight, bias), None
    if activation == RELU and bias is not None and x.shape[1] > 0:
        # cuBLASLt applies both in the GEMM's epilogue.
        return _torch.addmm_relu(bias, x, weight.t()), None
    product = x.mm(weight.t())
    output = activate(product, bias, activation, backend.on_kernel(product, bias))
    return output, product if activation == GELU else None


def activate(product: Tensor, bias: Tensor | None, activation: int, kernel: bool) -> Tensor:
    if not kernel:
        return _portable_activation(product if bias is None else product + bias, activation)
    output = torch.empty_like(product)
    _forward_kernel(product, contiguous(bias), activation, output)
    return output


def activation_backward(
    grad: Tensor, bias: Tensor | None, activation: int, kept: Any, bias_dtype: torch.dtype | None, kernel: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients of the product and, given a dtype, the bias. `kept` is GELU's product, or else the output."""
    wants_bias = bias_dtype is not None
    if activation == NONE and not wants_bias:
        return grad, None
    kept = None if activation == NONE else _as_matrix(kept)
    if not kernel:
        grad = _portable_slope(grad, bias, activation, kept)
        return grad, grad.sum(0, dtype=bias_dtype) if wants_bias else None

    grad = grad.contiguous()
    grad_product = None if activation == NONE else torch.empty_like(grad)
    partials = grad_bias = None
    if wants_bias:
        rows, columns = grad.shape
        slabs = 1 + min(rows // _ROWS_PER_SLAB, _MOST_SLABS - 1, _MOST_PARTIALS // (columns + 1))
        partials = grad.new_empty(slabs, columns, dtype=torch.float32)
        grad_bias = grad.new_empty(columns, dtype=bias_dtype)
    _backward_kernel(grad, contiguous(bias), activation, contiguous(kept), grad_product, partials, grad_bias)
    return grad if grad_product is None else grad_product, grad_bias


def _portable_activation(x: Tensor, activation: int) -> Tensor:
    if activation == GELU:
        return functional.gelu(x, approximate="tanh")
    return x.relu() if activation == RELU else x.sigmoid() if activation == SIGMOID else x


def _portable_slope(grad: Tensor, bias: Tensor | None, activation: int, kept: Any) -> Tensor:
    if activation == GELU:
        return torch.ops.aten.gelu_backward(grad, kept if bias is None else kept + bias, approximate="tanh")
    if activation == RELU:
        return grad.masked_fill(kept <= 0, 0)
    return torch.ops.aten.sigmoid_backward(grad, kept) if activation == SIGMOID else grad


def _check(x: Tensor, parameters: Sequence[Any]) -> None:
    if _torch.is_tracing():
        return
    features = x.shape[-1:]
    for index in range(len(parameters) // 2):
        weight, bias = parameters[2 * index], parameters[2 * index + 1]
        if weight.dim() != 2 or weight.shape[1:] != features:
            raise RuntimeError(
                f"dense layer {index} takes an input [..., in] and a weight [out, in], not "
                f"{[*x.shape[:-1], *features]} and {list(weight.shape)}"
            )
        features = weight.shape[:1]
        if bias is not None and bias.shape != features:
            raise RuntimeError(f"dense layer {index} takes a bias {list(features)}, not {list(bias.shape)}")
        for parameter in (weight, bias):
            if parameter is not None and (parameter.dtype != x.dtype or parameter.device != x.device):
                raise RuntimeError(
                    f"dense layer {index} has a {parameter.dtype} parameter on {parameter.device}, but the input is "
                    f"{x.dtype} on {x.device}; convert one of them, or call the module under autocast"
                )


def _as_matrix(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.dim() > 1 else x[None]


DENSE = op.Op(
    "Dense", portable=portable, forward=forward, backward=backward, why_not=_why_not, autocast=backend.cast_like_linear
)
