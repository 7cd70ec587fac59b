import itertools

import pytest
import torch
from torch.testing import assert_close

from apex._ops import activation, dense_passes
from tests.op_contract import KERNEL_DTYPES, error_of, misaligned
from tests.reference.dense import ACTIVATIONS

NAMES = dict(enumerate(["none", "relu", "sigmoid", "gelu", "exact gelu", "silu"]))


def assert_rounded_once(result, exact, dtype):
    assert (result.shape, result.dtype) == (exact.shape, dtype)
    assert error_of(result, exact) < max(torch.finfo(dtype).eps, 2e-6)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("kind", NAMES)
@pytest.mark.parametrize("shape", [(3, 67, 264), (5, 33)])
def test_activations_with_a_wide_bias(kernel_device, dtype, kind, shape):
    product, grad = torch.randn(2, *shape, device=kernel_device).to(dtype)
    bias = torch.randn(shape[-1], device=kernel_device)
    leaves = [product.double().requires_grad_(), bias.double().requires_grad_()]
    exact = ACTIVATIONS[NAMES[kind]](leaves[0] + leaves[1])
    output = dense_passes.activate(product, bias, kind)
    assert_rounded_once(output, exact, dtype)
    kept = output if kind in activation.KEEPS_OUTPUT else product
    grads = dense_passes.backward(grad, dtype, dtype, kind, kept, bias)
    for result, expected in zip(grads, torch.autograd.grad(exact, leaves, grad.double()), strict=True):
        assert_rounded_once(result, expected, dtype)
    in_place = dense_passes.backward(grad, dtype, dtype, kind, kept, bias, overwrite=True)
    assert in_place[0].data_ptr() == grad.data_ptr()
    assert_close(in_place, grads, rtol=0, atol=0)


@pytest.mark.parametrize(("given", "dtype"), list(itertools.product(KERNEL_DTYPES, repeat=2)))
@pytest.mark.parametrize(("shape", "layout"), [((700, 136), torch.clone), ((9, 8), misaligned), ((0, 8), torch.clone)])
@pytest.mark.parametrize("is_masked", [False, True])
def test_backward_undoes_a_dropout_and_converts(kernel_device, given, dtype, shape, layout, is_masked):
    grad = layout(torch.randn(shape, device=kernel_device).to(given))
    mask, before = torch.rand(shape, device=kernel_device) < 0.7 if is_masked else None, grad.clone()
    exact = grad.double() * mask * 1.25 if is_masked else grad.double()
    result, grad_bias = dense_passes.backward(grad, dtype, torch.float32, mask=mask, scale=1.25)
    assert_rounded_once(result, exact, dtype)
    assert_rounded_once(grad_bias, exact.sum(0), torch.float32)
    assert torch.equal(grad, before)
    assert (result is grad) == (given == dtype and not is_masked)


def test_an_activation_under_a_dropout(kernel_device):
    grad, product = torch.randn(2, 40, 16, device=kernel_device)
    mask, product = grad.roll(1) > 0, product.half()
    result, _ = dense_passes.backward(grad, torch.half, None, activation.SILU, product, mask=mask, scale=2.0)
    assert_rounded_once(result, torch.ops.aten.silu_backward(2 * mask * grad.double(), product.double()), torch.half)


@pytest.mark.parametrize(
    ("size", "layout"), [(4100, torch.clone), (4101, torch.clone), (8, misaligned), (0, torch.clone)]
)
def test_sums_and_multiples_of_any_dtypes(kernel_device, size, layout):
    factor = torch.tensor(0.3, device=kernel_device)
    for *dtypes, dtype in itertools.product(KERNEL_DTYPES, repeat=3):
        first, second = (layout(torch.randn(size, device=kernel_device).to(each)) for each in dtypes)
        assert_rounded_once(dense_passes.add(first, second, dtype), first.double() + second.double(), dtype)
        assert_rounded_once(dense_passes.multiply(first, factor, dtype), first.double() * factor, dtype)
