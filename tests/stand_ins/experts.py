import torch

import apex._ops.experts  # noqa: F401
from tests.stand_ins.activation import slope, value
from tests.stand_ins.operands import check, read, require, stand_in, write


def _routed(rows):
    """The pairs that have a row, and those rows."""
    require(rows.dim() == 2, "rows as a matrix")
    check(rows.numel(), torch.int32, rows=rows)
    pairs = ((rows >= 0) & (rows < rows.numel())).flatten().nonzero()[:, 0]
    return pairs, rows.flatten()[pairs].long()


def _check_ends(ends, count):
    require(count > 0, "at least one expert")
    check(count, torch.int32, ends=ends)


def _check_transfer(rows, of_tokens, of_rows):
    require(of_tokens.dim() == 2 and len(of_tokens) == len(rows), "a matrix with a row for each token")
    require(of_rows.shape == (rows.numel(), of_tokens.shape[1]), "a matrix as wide, with a row for each pair")
    check(of_tokens.numel(), of_tokens=of_tokens)
    check(of_rows.numel(), of_tokens.dtype, of_rows=of_rows)


def _gate(rows, weights, projected, product):
    """The pairs that have a row; their rows, weights, gates and values; and the product as a matrix."""
    pairs, used = _routed(rows)
    is_halved = projected.dim() == 2 and len(projected) == rows.numel() and projected.shape[1] % 2 == 0
    require(is_halved, "a row of two halves for each pair")
    check(rows.numel(), weights=weights)
    check(projected.numel(), projected=projected)
    check(projected.numel() // 2, projected.dtype, product=product)
    gate, up = read(projected[used]).tensor_split(2, 1)
    return pairs, used, read(weights).flatten()[pairs, None], gate, up, product.view(len(projected), gate.shape[1])


@stand_in
def experts_sort(chosen, count, rows, ends):
    _routed(rows)
    check(rows.numel(), torch.int64, chosen=chosen)
    _check_ends(ends, count)
    keys = chosen.flatten().where((chosen.flatten() >= 0) & (chosen.flatten() < count), count)
    write(rows, keys.argsort(stable=True).argsort().where(keys < count, -1))
    write(ends, keys.bincount(minlength=count + 1).cumsum(0)[:count])


@stand_in
def experts_spread(rows, of_tokens, of_rows):
    pairs, used = _routed(rows)
    _check_transfer(rows, of_tokens, of_rows)
    of_rows[used] = of_tokens[pairs // rows.shape[1]]


@stand_in
def experts_collect(rows, of_rows, of_tokens):
    pairs, used = _routed(rows)
    _check_transfer(rows, of_tokens, of_rows)
    sums = torch.zeros_like(of_tokens, dtype=torch.float64)
    write(of_tokens, sums.index_add(0, pairs // rows.shape[1], read(of_rows[used])))


@stand_in
def experts_gate_forward(rows, weights, projected, activation, product):
    _, used, weight, gate, up, product = _gate(rows, weights, projected, product)
    product[used] = (weight * value(activation, gate) * up).to(product.dtype)


@stand_in(updates=["product"])
def experts_gate_backward(rows, weights, projected, activation, product, grad_projected, grad_weights):
    pairs, used, weight, gate, up, product = _gate(rows, weights, projected, product)
    check(projected.numel(), projected.dtype, grad_projected=grad_projected)
    check(rows.numel(), grad_weights=grad_weights)
    grad, activated = read(product[used]), value(activation, gate)
    halves = weight * grad * up * slope(activation, gate), weight * grad * activated
    grad_projected.view(projected.shape)[used] = torch.cat(halves, 1).to(projected.dtype)
    write(grad_weights, grad.new_zeros(rows.numel()).index_copy(0, pairs, (grad * activated * up).sum(1)))
    product[used] = (weight * activated * up).to(product.dtype)


@stand_in(updates=["grad"])
def experts_clear_idle(ends, grad):
    require(grad.dim() == 3, "a matrix for each expert")
    _check_ends(ends, len(grad))
    check(grad.numel(), grad=grad)
    grad[ends.diff(prepend=ends.new_zeros(1)) == 0] = 0
