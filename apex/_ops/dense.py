"""A stack of dense layers: torch's GEMMs, and our kernels for what csrc/dense/dense.h describes.

`forward` and `backward` are the bodies of the public Functions, which differ only in how they list their layers.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from apex import _torch
from apex._ops import backend

_library = torch.library.Library("apex", "FRAGMENT")
_library.define("bias_activation_forward(Tensor product, Tensor? bias, int activation, Tensor(a!) output) -> ()")
_library.define(
    "bias_activation_backward(Tensor grad_output, Tensor? bias, int activation, Tensor? saved,"
    " Tensor(a!)? grad_product, Tensor(b!)? partials, Tensor(c!)? grad_bias) -> ()"
)
for _name in ("bias_activation_forward", "bias_activation_backward"):
    _library.impl(_name, lambda *args: None, "Meta")
    _library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
_forward_op = torch.ops.apex.bias_activation_forward.default
_backward_op = torch.ops.apex.bias_activation_backward.default

NONE, RELU, SIGMOID, GELU = range(4)

# The bias's gradient is summed in slabs of rows: enough of them to fill a GPU, in a workspace that stays in its cache.
_ROWS_PER_SLAB, _MOST_SLABS, _MOST_PARTIALS = 32, 512, 1 << 19


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    activation: int = NONE


def cast_for_autocast(x: Tensor, *parameters: Any) -> Sequence[Any]:
    """The arguments as ``nn.Linear`` would use them under the autocast of x's device."""
    if not _is_autocasting(x):
        return x, *parameters
    dtype = torch.get_autocast_dtype(x.device.type)
    return [
        tensor.to(dtype) if tensor is not None and tensor.is_floating_point() and tensor.itemsize < 8 else tensor
        for tensor in (x, *parameters)
    ]


def takes_kernels(x: Tensor, layers: Sequence[Layer]) -> bool:
    has_work = any(layer.bias is not None or layer.activation != NONE for layer in layers)
    return has_work and backend.on_kernel(x, *_parameters(layers))


def portable(x: Tensor, layers: Sequence[Layer]) -> Tensor:
    """The stack in torch's operators."""
    _check(x, layers)
    with without_autocast(x):
        for weight, bias, activation in layers:
            x = _portable_activation(functional.linear(x, weight, bias), activation)
    return x


def forward(ctx: Any, x: Tensor, layers: Sequence[Layer]) -> Tensor:
    _check(x, layers)
    inputs, products = [x], []
    with without_autocast(x):
        for layer in layers:
            output, product = _layer_forward(_as_matrix(inputs[-1]), layer)
            inputs.append(output)
            products.append(product)
    output = inputs.pop()
    if x.dim() != 2:
        # A Function's output that is a view may not be changed in place.
        output = output.view(*x.shape[:-1], output.shape[1]).detach()
    ctx.activations = [layer.activation for layer in layers]
    kept_output = output if layers[-1].activation in (RELU, SIGMOID) else None
    ctx.save_for_backward(*inputs, kept_output, *products, *_parameters(layers))
    return output


def backward(ctx: Any, grad: Tensor, wanted: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """The gradients of x and then of each layer's weight and bias, given in that order which are wanted."""
    saved, count = ctx.saved_tensors, len(ctx.activations)
    values, products, parameters = saved[: count + 1], saved[count + 1 : 2 * count + 1], saved[2 * count + 1 :]
    x = values[0]

    def layers_of(parameters: Sequence[Any]) -> list[Layer]:
        return [Layer(*layer) for layer in zip(parameters[::2], parameters[1::2], ctx.activations, strict=True)]

    with without_autocast(x):
        if not backend.backward_on_kernel(grad):
            return backend.portable_gradients(lambda x, *rest: portable(x, layers_of(rest)), (x, *parameters), grad)
        grads: list[Tensor | None] = [None] * (1 + 2 * count)
        grad = _as_matrix(grad)
        for i, layer in reversed(list(enumerate(layers_of(parameters)))):
            kept = products[i] if layer.activation == GELU else values[i + 1]
            bias_dtype, kernel = grad.dtype if wanted[2 * i + 2] else None, backend.on_kernel(grad, layer.bias, kept)
            grad, grads[2 * i + 2] = activation_backward(grad, layer.bias, layer.activation, kept, bias_dtype, kernel)
            if wanted[2 * i + 1]:
                grads[2 * i + 1] = grad.t().mm(_as_matrix(values[i]))
            if not any(wanted[: 2 * i + 1]):
                return tuple(grads)
            grad = grad.mm(layer.weight)
    return grad.view(x.shape), *grads[1:]


def _layer_forward(x: Tensor, layer: Layer) -> tuple[Tensor, Tensor | None]:
    """The output, and the product without its bias if backward needs that."""
    weight, bias, activation = layer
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
    _forward_op(product, _contiguous(bias), activation, output)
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
    _backward_op(grad, _contiguous(bias), activation, _contiguous(kept), grad_product, partials, grad_bias)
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


def _check(x: Tensor, layers: Sequence[Layer]) -> None:
    if torch.jit.is_tracing():
        return
    features = x.shape[-1:]
    for index, (weight, bias, _) in enumerate(layers):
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


def _is_autocasting(x: Tensor) -> bool:
    return (x.is_cuda or x.is_cpu) and torch.is_autocast_enabled(x.device.type)


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(x.device.type, enabled=False) if _is_autocasting(x) else contextlib.nullcontext()


def _parameters(layers: Sequence[Layer]) -> list[Tensor | None]:
    return [parameter for layer in layers for parameter in (layer.weight, layer.bias)]


def _as_matrix(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.dim() > 1 else x[None]


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
