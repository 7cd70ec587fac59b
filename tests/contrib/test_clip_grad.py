import pytest
import torch

from apex.contrib.clip_grad import clip_grad_norm_
from tests.optimizers.table import assert_equal, make_params, no_host_sync, random_grads
from tests.reference.optimizers import assert_near


def with_grads(params):
    for param, grad in zip(params, random_grads(params), strict=True):
        param.grad = grad
    return params


@pytest.mark.parametrize("max_norm", [0.0, 1.0, 1e4])
@pytest.mark.parametrize("norm_type", [2, 1, torch.inf])
def test_equals_torch_in_float64(max_norm, norm_type, device, backend):
    dtypes = (torch.float32, torch.float16, torch.bfloat16) if norm_type == 2 else (torch.float32,)
    params = with_grads(make_params(device, dtypes, [(3, 5), (), (5000,), (7,)]))
    twins = [param.detach().double() for param in params]
    for twin, param in zip(twins, params, strict=True):
        twin.grad = param.grad.double()
    with no_host_sync(device):
        norm = clip_grad_norm_(iter([*params, torch.ones(1)]), max_norm, norm_type)
    assert (norm.shape, norm.dtype) == ((), torch.float32)
    assert_near(norm, torch.nn.utils.clip_grad_norm_(twins, max_norm, norm_type))
    for twin, param in zip(twins, params, strict=True):
        assert_near(param.grad, twin.grad)


def test_no_gradients():
    assert_equal(clip_grad_norm_(torch.ones(2), 1.0), torch.tensor(0.0))


def test_a_non_finite_norm(device, backend):
    params = with_grads(make_params(device, shapes=[(3,), (2,)]))
    params[1].grad[0] = torch.nan
    before = params[0].grad.clone()
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(params, 1.0, error_if_nonfinite=True)
    assert_equal(params[0].grad, before)
    assert clip_grad_norm_(params, 1.0).isnan()
    assert params[0].grad.isnan().all()


@pytest.mark.gpu
def test_devices_mix():
    params = [torch.zeros(1, device=place) for place in ("cuda", "cpu")]
    for param, value in zip(params, (3.0, 4.0), strict=True):
        param.grad = torch.full_like(param, value)
    assert clip_grad_norm_(params, 1.0).item() == 5
    assert [param.grad.item() for param in params] == pytest.approx([0.6, 0.8])
