import torch
from torch.nn.functional import gelu

from apex._ops.dense import GELU, NONE, RELU, SIGMOID
from tests.stand_ins.operands import check, read, require, stand_in, write

_ACTIVATIONS = {
    NONE: torch.clone,
    RELU: torch.relu,
    SIGMOID: torch.sigmoid,
    GELU: lambda x: gelu(x, approximate="tanh"),
}


def _check_problem(matrix, bias, activation):
    require(matrix.dim() == 2, "a 2-D first operand")
    require(activation in _ACTIVATIONS, "a known activation")
    check(matrix.numel(), matrix=matrix)
    check(matrix.shape[1], matrix.dtype, bias=bias)


def _biased(product, bias):
    return product if bias is None else product + read(bias, -1)


@stand_in
def bias_activation_forward(product, bias, activation, output):
    _check_problem(product, bias, activation)
    check(product.numel(), product.dtype, output=output)
    write(output, _ACTIVATIONS[activation](_biased(read(product), bias)))


@stand_in
def bias_activation_backward(grad_output, bias, activation, saved, grad_product, partials, grad_bias):
    _check_problem(grad_output, bias, activation)
    grad, columns = read(grad_output), grad_output.shape[1]
    if activation != NONE:
        require(saved is not None and grad_product is not None, "saved and grad_product for an activation")
        check(grad.numel(), grad_output.dtype, saved=saved, grad_product=grad_product)
        saved = read(saved, *grad.shape)
        if activation == GELU:
            grad = torch.ops.aten.gelu_backward(grad, _biased(saved, bias), approximate="tanh")
        else:
            grad = grad.masked_fill(saved <= 0, 0) if activation == RELU else grad * saved * (1 - saved)
        write(grad_product, grad)
    if grad_bias is not None:
        require(partials is not None and partials.dim() == 2 and len(partials) > 0, "partials [slabs, columns]")
        check(len(partials) * columns, torch.float32, partials=partials)
        check(columns, grad_bias=grad_bias)
        write(grad_bias, grad.sum(0))
