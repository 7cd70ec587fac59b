"""A stack of dense layers: torch's GEMMs, and our kernels for what csrc/dense/dense.h describes.

The op's tensors are x, and then each layer's weight and bias.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from apex import _torch
from apex._ops import backend, dense_passes, op
from apex._ops.activation import KEEPS_OUTPUT, NONE, RELU
from apex._ops.activation import portable as portable_activation
from apex._ops.backend import PLAIN_TYPES, without_autocast
from apex._ops.small import takes_torch
from apex._torch import is_tracing

# Work is counted in multiply-adds. In torch's layers, moving a result and activating it take as long as so many:
_RESULT, _ACTIVATION = 300, 1000
#: What a multiprocessor does while the host enters our node, or runs a layer of it.
_WORK_PER_MULTIPROCESSOR = 450e6


class Spec(NamedTuple):
    activations: tuple[int, ...]  # one for each layer


def run(spec: Spec, x: Tensor, *parameters: Any) -> Tensor:
    """`DENSE`, or for a small call torch's layers. It is terse because a microsecond is 4% of a small layer."""
    if is_dynamo_compiling() or type(x) not in PLAIN_TYPES or not backend.is_on_gpu(x) or is_tracing():
        return DENSE(spec, x, *parameters)
    activations, at, features, work = spec[0], 0, 0, 0
    for activation in activations:
        weight, bias = parameters[at], parameters[at + 1]
        shape = weight.shape
        # torch would broadcast or promote these. It refuses all else that `_check` does.
        if len(shape) != 2 or (bias is not None and (bias.shape != (shape[0],) or bias.dtype is not weight.dtype)):
            return DENSE(spec, x, *parameters)
        outs, ins = shape
        at, features = at + 2, features or ins
        work += outs * (ins + (_RESULT + _ACTIVATION if activation else _RESULT))
    load = features and x.numel() / features * work / (len(activations) + 1) / _WORK_PER_MULTIPROCESSOR
    if not load or not takes_torch(x, load):
        return DENSE(spec, x, *parameters)
    try:
        if at == 2 and not activation:
            return functional.linear(x, weight, bias)
        y = x
        for at, activation in enumerate(activations):
            y = portable_activation(functional.linear(y, parameters[2 * at], parameters[2 * at + 1]), activation)
    except RuntimeError:
        x, *cast = backend.cast_like_linear(x, *parameters)
        _check(x, cast)
        raise
    return y


def _why_not(spec: Spec, x: Tensor, *parameters: Any) -> str | None:
    if not any(spec.activations) and all(bias is None for bias in parameters[1::2]):
        return "there is neither a bias nor an activation to fuse"
    return backend.why_not_kernels(x, *parameters)


def portable(spec: Spec, x: Tensor, *parameters: Any) -> Tensor:
    _check(x, parameters)
    with without_autocast(x):
        for i, activation in enumerate(spec.activations):
            x = portable_activation(functional.linear(x, parameters[2 * i], parameters[2 * i + 1]), activation)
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
    kept_output = output if spec.activations[-1] in KEEPS_OUTPUT else None
    return output, (x, *parameters, *outputs[:-1], kept_output, *products)


def backward(spec: Spec, saved: op.Saved, wanted: Sequence[bool], grad: Tensor) -> op.Gradients:
    count, x = len(spec.activations), saved[0]
    outputs, products = saved[-2 * count : -count], saved[-count:]
    grads: list[Tensor | None] = [None] * (1 + 2 * count)
    with without_autocast(x):
        grad = _as_matrix(grad)
        for i in reversed(range(count)):
            weight, bias, activation = saved[2 * i + 1], saved[2 * i + 2], spec.activations[i]
            kept = _as_matrix(outputs[i]) if activation in KEEPS_OUTPUT else products[i]
            bias_dtype, is_ours = grad.dtype if wanted[2 * i + 2] else None, i < count - 1
            grad, grads[2 * i + 2] = dense_passes.backward(
                grad, grad.dtype, bias_dtype, activation, kept, bias, overwrite=is_ours
            )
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
    return dense_passes.activate(product, bias, activation), None if activation in KEEPS_OUTPUT else product


def _check(x: Tensor, parameters: Sequence[Any]) -> None:
    if is_tracing():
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
