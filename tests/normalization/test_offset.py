"""A norm whose gain is an offset plus its weight, as Gemma's is."""

import pytest
import torch
from torch.nn import functional

from apex._ops import backend, norm
from tests.op_contract import error_of


@pytest.mark.kernels
@pytest.mark.parametrize("width", [33, 1152, 40000])
@pytest.mark.parametrize(("centered", "from_output"), [(False, False), (True, False), (False, True)])
def test_a_small_16_bit_weight_is_not_lost_in_the_offset(device, width, centered, from_output):
    x, grad = torch.randn(2, 5, width, device=device)
    leaves = [x.requires_grad_(), (torch.randn(width, device=device) / 500).bfloat16().requires_grad_()]
    kernel = backend.on_kernel(x)
    spec = norm.Spec((width,), 1e-6, centered, x.dtype, x.dtype, kernel, from_output=from_output, offset=1.0)
    function = functional.layer_norm if centered else functional.rms_norm
    exact = function(x.double(), (width,), 1 + leaves[1].double(), eps=1e-6)
    expected = torch.autograd.grad(exact, leaves, grad.double())
    for y in (norm.NORM(spec, *leaves, None), norm.NORM.portable(spec, *leaves, None)):
        dx, dweight = torch.autograd.grad(y, leaves, grad)
        assert max(error_of(y, exact), error_of(dx, expected[0].double())) < 1e-6
        assert error_of(dweight, expected[1].double()) < 2e-3


@pytest.mark.kernels
def test_without_a_weight_there_is_no_offset(device):
    x, bias = torch.randn(3, 8, device=device), torch.randn(8, device=device)
    spec = norm.Spec((8,), 1e-6, True, x.dtype, x.dtype, backend.on_kernel(x), offset=1.0)
    assert error_of(norm.NORM(spec, x, None, bias), functional.layer_norm(x, (8,), None, bias, 1e-6).double()) < 1e-6
