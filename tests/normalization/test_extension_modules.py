"""fused_layer_norm_cuda and fast_layer_norm."""

import fast_layer_norm
import fused_layer_norm_cuda as extension
import pytest
import torch

from tests.reference.norm import assert_near, reference_norm, results

pytestmark = pytest.mark.kernels

SHAPE, EPS = (24,), 1e-3


@pytest.fixture(params=[torch.float32, torch.float64], ids=str)
def tensors(request, device):
    x, dy = torch.randn(2, 6, 24, device=device, dtype=request.param)
    weight, bias = torch.rand(2, 24, device=device, dtype=request.param) + 0.5
    return x.requires_grad_(), weight, bias, dy


def assert_all_near(got, inputs, dy, centered):
    want = results(lambda *t: reference_norm(*t, EPS, centered), inputs, dy, torch.float64)
    for result, value in zip(got, want, strict=True):
        assert result.dtype == dy.dtype
        assert not result.requires_grad
        assert_near(result, value, slack=2)


@pytest.mark.parametrize("efficient", [False, True])
def test_layer_norm(tensors, efficient):
    x, weight, bias, dy = tensors
    y, mean, invvar = extension.forward_affine(x, SHAPE, weight, bias, EPS)
    assert_near(mean, x.double().mean(1))
    assert_near(invvar, (x.double().var(1, correction=0) + EPS).rsqrt())
    mean = None if efficient else mean
    grads = extension.backward_affine(dy, mean, invvar, y if efficient else x, SHAPE, weight, bias, EPS, efficient)
    assert_all_near([y, *grads], (x, weight, bias), dy, True)
    y = extension.forward(x, SHAPE, EPS)[0]
    dx = extension.backward(dy, mean, invvar, y if efficient else x, SHAPE, EPS, efficient)
    assert_all_near([y, dx], (x, None, None), dy, True)


@pytest.mark.parametrize("efficient", [False, True])
def test_rms_norm(tensors, efficient):
    x, weight, _, dy = tensors
    y, invvar = extension.rms_forward_affine(x, SHAPE, weight, EPS)
    grads = extension.rms_backward_affine(dy, invvar, y if efficient else x, SHAPE, weight, EPS, efficient)
    assert_all_near([y, *grads], (x, weight, None), dy, False)
    y, invvar = extension.rms_forward(x, SHAPE, EPS)
    dx = extension.rms_backward(dy, invvar, y if efficient else x, SHAPE, EPS, efficient)
    assert_all_near([y, dx], (x, None, None), dy, False)


@pytest.mark.parametrize("efficient", [False, True])
def test_fast_layer_norm(tensors, efficient):
    x, weight, bias, dy = tensors
    y, mean, rstd = fast_layer_norm.ln_fwd(x, weight, bias, EPS)
    arguments = (y, None, rstd, weight, bias, True) if efficient else (x, mean, rstd, weight)
    *grads, dweight_parts, dbias_parts = fast_layer_norm.ln_bwd(dy, *arguments)
    assert_all_near([y, *grads], (x, weight, bias), dy, True)
    assert_near(dweight_parts.sum(0), grads[1])
    assert_near(dbias_parts.sum(0), grads[2])


def test_mixed_forms_give_the_dtype_of_the_weight(device):
    x, weight = torch.randn(6, 24, device=device).half(), torch.rand(24, device=device)
    y, mean, invvar = extension.forward_affine_mixed_dtypes(x, SHAPE, weight, weight, EPS)
    assert_near(y, reference_norm(x, weight, weight, EPS, True), torch.float32)
    assert extension.backward_affine(y, mean, invvar, x, SHAPE, weight, weight, EPS)[0].dtype == torch.float16
    assert extension.rms_forward_affine_mixed_dtypes(x, SHAPE, weight, EPS)[0].dtype == torch.float32


def test_backward_names_what_does_not_fit(tensors):
    x, weight, _, dy = tensors
    _, mean, invvar = extension.forward(x, SHAPE, EPS)
    with pytest.raises(RuntimeError, match=r"\(5, 24\).*\(6, 24\)"):
        extension.backward(dy[:5], mean, invvar, x, SHAPE, EPS)
    with pytest.raises(RuntimeError, match=r"\(6,\), not \(5,\)"):
        extension.backward(dy, mean, invvar[:5], x, SHAPE, EPS)
    with pytest.raises(RuntimeError, match=r"mean, of shape \(6,\), not None"):
        extension.backward(dy, None, invvar, x, SHAPE, EPS)
    with pytest.raises(RuntimeError, match="needs `beta_`"):
        fast_layer_norm.ln_bwd(dy, x, None, invvar, weight, None, True)
