import torch

import apex._ops.dense_passes  # noqa: F401
from apex._ops.activation import NONE, RELU, SIGMOID
from tests.stand_ins.activation import slope, value
from tests.stand_ins.operands import check, read, require, stand_in, write


def _matrix(rows, bias):
    require(rows.dim() > 0, "a first operand with columns")
    check(rows.numel(), rows=rows)
    check(rows.shape[-1], bias=bias)
    return read(rows, rows.shape[:-1].numel(), rows.shape[-1]).clone()


def _biased(product, bias):
    return product if bias is None else product + read(bias, bias.numel())


@stand_in
def bias_activation_forward(product, bias, activation, output):
    check(product.numel(), product.dtype, output=output)
    write(output, value(activation, _biased(_matrix(product, bias), bias)))


@stand_in(updates=["grad_product"])
def bias_activation_backward(grad_output, bias, activation, saved, mask, scale, grad_product, partials, grad_bias):
    source = grad_product if grad_output is None else grad_output
    require(source is not None, "a gradient")
    grad = _matrix(source, bias)
    check(grad.numel(), grad_product=grad_product)
    if activation != NONE:
        require(saved is not None and grad_product is not None and mask is None, "saved, grad_product and no mask")
        check(grad.numel(), source.dtype, saved=saved, grad_product=grad_product)
        saved = read(saved, *grad.shape)
        if activation == RELU:
            grad = grad.masked_fill(saved <= 0, 0)
        else:
            grad = grad * (saved * (1 - saved) if activation == SIGMOID else slope(activation, _biased(saved, bias)))
    if mask is not None:
        require(grad_product is not None, "grad_product for a mask")
        check(grad.numel(), torch.bool, mask=mask)
        grad = grad * read(mask, *grad.shape) * scale
    write(grad_product, grad)
    if grad_bias is not None:
        require(partials is not None and partials.dim() == 2 and len(partials) > 0, "partials [slabs, columns]")
        check(len(partials) * grad.shape[1], torch.float32, partials=partials)
        check(grad.shape[1], grad_bias=grad_bias)
        write(grad_bias, grad.sum(0))


@stand_in
def scaled_sum(first, second, factor, output):
    check(first.numel(), first=first, second=second, output=output)
    check(1, torch.float32, factor=factor)
    total = read(first).flatten() if second is None else read(first).flatten() + read(second).flatten()
    write(output, total if factor is None else total * read(factor, 1))
