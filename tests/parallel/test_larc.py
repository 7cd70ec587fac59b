import copy
import pickle

import pytest
import torch

from apex.optimizers import FusedSGD
from apex.parallel.LARC import LARC
from tests.optimizers.table import (
    assert_equal,
    make_params,
    no_host_sync,
    params_of,
    random_grads,
    set_grads,
    take_step,
)
from tests.reference.optimizers import assert_near


@pytest.mark.parametrize("inner", [FusedSGD, torch.optim.SGD])
@pytest.mark.parametrize("clip", [False, True])
def test_follows_the_formula(inner, clip, device, backend):
    params = make_params(device)
    grads = random_grads(params)
    params[0].data.zero_()
    grads[3].zero_()
    grads[4] *= 1e-3  # so that its rate is clipped
    want = []
    for param, grad in zip(params, grads, strict=True):
        p, g = param.detach().double(), grad.double()
        if p.norm() and g.norm():
            rate = 0.02 * p.norm() / (g.norm() + 0.1 * p.norm() + 1e-8)
            g = (min(rate / 0.1, 1) if clip else rate) * (g + 0.1 * p)
        want.append(p - 0.1 * g)
    optimizer = LARC(inner(params, lr=0.1, weight_decay=0.1), clip=clip)
    set_grads(optimizer, grads)
    with no_host_sync(device):
        optimizer.step()
    for param, wanted in zip(params, want, strict=True):
        assert_near(param, wanted)
    assert optimizer.param_groups[0]["weight_decay"] == 0.1


def test_passes_as_an_optimizer():
    param = torch.ones(2, requires_grad=True)
    optimizer = LARC(FusedSGD([param], lr=0.5, momentum=0.9))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert optimizer.step(lambda: param.sum().backward() or "loss") == "loss"
    scheduler.step()
    assert optimizer.optim.param_groups[0]["lr"] == pytest.approx(0.05)
    assert optimizer.state is optimizer.optim.state
    assert repr(optimizer) == repr(optimizer.optim)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.add_param_group({"params": [torch.ones(1)]})
    optimizer.param_groups = optimizer.param_groups[::-1]
    assert optimizer.optim.param_groups[1]["params"][0] is param
    optimizer.zero_grad(set_to_none=False)
    assert param.grad.tolist() == [0, 0]


def test_under_a_grad_scaler(device):
    param = torch.tensor([3.0, 4.0], device=device, requires_grad=True)
    optimizer, scaler = LARC(FusedSGD([param], lr=1.0), clip=False), torch.amp.GradScaler(device.type)
    scaler.scale(param[0]).backward()
    scaler.step(optimizer)
    assert param.tolist() == pytest.approx([2.9, 4])


def test_weight_decay_comes_back_after_an_error():
    optimizer = LARC(torch.optim.SGD([torch.ones(1)], weight_decay=0.1))
    optimizer.register_step_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        optimizer.step()
    assert optimizer.param_groups[0]["weight_decay"] == 0.1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
def test_a_copy_steps_like_the_original(duplicate):
    params = make_params("cpu")
    optimizer = LARC(FusedSGD(params, lr=0.1, momentum=0.9), trust_coefficient=0.1, clip=False)
    take_step(optimizer, random_grads(params))
    twin, grads = duplicate(optimizer), random_grads(params)
    take_step(optimizer, grads)
    take_step(twin, grads)
    assert_equal(params_of(twin), params)


def test_a_parameter_listed_twice_is_rescaled_once():
    param = torch.full((4,), 2.0, requires_grad=True)
    param.grad, optimizer = torch.ones(4), torch.optim.SGD([param], lr=0.0, weight_decay=1.0)
    optimizer.param_groups[0]["params"].append(param)
    LARC(optimizer, clip=False).step()
    assert param.grad.tolist() == pytest.approx([0.02 * 4 / (2 + 4) * (1 + 2)] * 4)


@pytest.mark.parametrize("on_inner", [False, True])
@pytest.mark.parametrize("scale", [64.0, torch.tensor([64.0])])
def test_scaling_by_hand(on_inner, scale, device):
    plain = LARC(FusedSGD(make_params(device), lr=0.1, weight_decay=0.1))
    scaled, grads = copy.deepcopy(plain), random_grads(params_of(plain))
    owner = scaled.optim if on_inner else scaled
    owner.grad_scale = scale.to(device) if isinstance(scale, torch.Tensor) else scale
    take_step(plain, grads)
    for owner.found_inf in (1.0, 0.0):
        take_step(scaled, [grad * 64 for grad in grads])
    torch.testing.assert_close(params_of(scaled), params_of(plain))
    del owner.grad_scale
    assert not hasattr(scaled, "grad_scale")


def test_assignments_reach_the_inner_optimizer():
    optimizer, state = LARC(FusedSGD(make_params("cpu"), lr=0.1)), {}
    optimizer.state, optimizer.max_grad_norm = state, 2.0
    assert optimizer.optim.state is state
    assert optimizer.optim.max_grad_norm == 2
