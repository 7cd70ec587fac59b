"""The older FusedAdam, FusedSGD, FusedLAMB and FP16_Optimizer."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex import optimizers
from apex.contrib.optimizers import FP16_Optimizer, FusedAdam, FusedLAMB, FusedSGD
from tests.optimizers.table import assert_equal, assert_follows, clones, make_params, random_grads, take_step
from tests.reference import optimizers as reference

ADAM = {"lr": 0.05, "eps": 0.01, "weight_decay": 0.1}
SGD = {"lr": 0.05, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}


class OlderAdam(reference.Reference):
    def update(self, p, g, state, lr, eps, weight_decay, bias_correction=True, eps_inside_sqrt=False):
        t = state["t"] = state.get("t", 0) + 1
        state["m"], state["v"] = 0.9 * state.get("m", 0) + 0.1 * g, 0.999 * state.get("v", 0) + 0.001 * g**2
        root = (state["v"] + eps).sqrt() if eps_inside_sqrt else state["v"].sqrt() + eps
        correction = (1 - 0.999**t) ** 0.5 / (1 - 0.9**t) if bias_correction else 1
        p -= lr * correction * (state["m"] / root + weight_decay * p)


CASES = [
    (FusedAdam, OlderAdam, ADAM),
    (FusedAdam, OlderAdam, ADAM | {"eps_inside_sqrt": True, "bias_correction": False, "max_grad_norm": 2.0}),
    (FusedSGD, reference.Sgd, SGD),
]
every_case = pytest.mark.parametrize(("kind", "model", "options"), CASES)


@every_case
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_steps_on_handed_gradients(device, backend, kind, model, options, dtype):
    params = make_params(device)
    outputs = [param.detach().to(dtype) for param in params]
    optimizer, model = kind(params, **options), model(params, **options)
    for step, arrange in enumerate([list, iter, lambda tensors: [tensors]]):
        grads = random_grads(outputs)
        if step == 1:
            grads[0] = None
        params[0].grad = torch.ones_like(params[0])  # not to be used
        optimizer.step(grads=arrange(grads), output_params=arrange(outputs), scale=8.0)
        model.step([None if grad is None else grad.double() / 8 for grad in grads])
    assert_equal(outputs, [param.to(dtype) for param in params])
    grads = random_grads(params)
    take_step(optimizer, grads)
    model.step(grads)
    assert_follows(params, model)


@given(present=st.lists(st.lists(st.booleans(), min_size=3, max_size=3), min_size=1, max_size=5))
def test_adam_counts_each_parameters_steps(present):
    params = make_params("cpu", shapes=[(3,), (), (2, 5)])
    optimizer, model = FusedAdam(params, **ADAM), OlderAdam(params, **ADAM)
    for flags in present:
        grads = [grad if flag else None for grad, flag in zip(random_grads(params), flags, strict=True)]
        take_step(optimizer, grads)
        model.step(grads)
        optimizer.load_state_dict(optimizer.state_dict())
    assert_follows(params, model)
    assert [optimizer.state[param].get("step", 0) for param in params] == list(map(sum, zip(*present, strict=True)))


@pytest.mark.parametrize("as_norm", [float, torch.tensor])
def test_adam_clips_each_group_by_its_handed_norm(device, as_norm):
    params = [torch.zeros(1, device=device) for _ in range(2)]
    optimizer = FusedAdam([{"params": [param]} for param in params], betas=(0.0, 0.0), max_grad_norm=1.0)
    optimizer.step(grads=[[param + 8] for param in params], scale=2.0, grad_norms=[as_norm(20.0), as_norm(1.0)])
    assert [optimizer.state[param]["exp_avg"].item() for param in params] == pytest.approx([0.4, 4.0])


@every_case
def test_bad_arguments_change_nothing_and_copies_step_alike(kind, model, options):
    params = make_params("cpu")
    optimizer, grads = kind(params, **options), random_grads(params)
    optimizer.step(grads=grads)
    twin = copy.deepcopy(optimizer)
    with pytest.raises(RuntimeError, match="a list per group"):
        optimizer.step(grads=grads[1:])
    with pytest.raises(RuntimeError, match="equally many elements"):
        optimizer.step(grads=grads, output_params=grads[::-1])
    with pytest.raises(ValueError, match="scale is 0"):
        optimizer.step(grads=grads, scale=0)
    optimizer.step(grads=grads)
    twin.step(grads=grads)
    assert_equal(params, twin.param_groups[0]["params"])


def test_lamb_is_the_core_class(device):
    params = make_params(device)
    copies, grads = clones(params), random_grads(params)
    take_step(FusedLAMB(params, weight_decay=0), grads)
    take_step(optimizers.FusedLAMB(copies, weight_decay=0, use_nvlamb=False), grads)
    assert_equal(params, copies)


def wrapped_step(optimizer, params, grads):
    optimizer.zero_grad()
    optimizer.backward(sum((p.float() * grad).sum() for p, grad in zip(params, grads, strict=True) if grad is not None))
    optimizer.step()


@every_case
def test_fp16_optimizer_keeps_masters_and_resumes(device, kind, model, options):
    params = make_params(device, [torch.float16, torch.float32])
    optimizer, model = FP16_Optimizer(kind(params, **options), static_loss_scale=8.0), model(params, **options)
    for _ in range(2):
        grads = [None, *(grad.round() for grad in random_grads(params[1:]))]
        wrapped_step(optimizer, params, grads)
        model.step(grads)
    masters = optimizer.fp32_groups[0]
    assert_follows(masters, model)
    assert_equal(params, [master.to(param) for master, param in zip(masters, params, strict=True)])
    assert optimizer.param_groups[0]["params"] is masters
    assert masters[1] is not params[1]
    copies = clones(params)
    resumed = FP16_Optimizer(kind(copies, **options), dynamic_loss_scale=True)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    wrapped_step(optimizer, params, grads)
    wrapped_step(resumed, copies, grads)
    assert_equal(resumed.state_dict(), optimizer.state_dict())


@pytest.mark.parametrize(("dynamic", "scales"), [(False, [4, 4, 4, 4]), (True, [16, 8, 8, 16])])
def test_fp16_optimizer_skips_an_overflow(device, capsys, dynamic, scales):
    weight = torch.ones(1, dtype=torch.float16, device=device, requires_grad=True)
    optimizer = FP16_Optimizer(FusedSGD([weight], lr=0.25), 4.0, dynamic, {"init_scale": 16, "scale_window": 2})
    history = []
    for grad in (1.0, torch.inf, 1.0, 1.0):
        wrapped_step(optimizer, [weight], [grad])
        history.append((weight.item(), optimizer.cur_scale))
    assert history == list(zip([0.75, 0.75, 0.5, 0.25], scales, strict=True))
    assert capsys.readouterr().out == "Grad overflow on iteration 1\n"


def test_fp16_optimizer_refuses_bad_input():
    params = make_params("cpu")
    with pytest.raises(TypeError, match="output_params"):
        FP16_Optimizer(torch.optim.Adam(params))
    with pytest.raises(ValueError, match="window"):
        FP16_Optimizer(FusedAdam(params), dynamic_loss_args={"window": 1})
    with pytest.raises(ValueError, match="shapes"):
        FP16_Optimizer(FusedAdam(params)).load_state_dict(FP16_Optimizer(FusedAdam(params[::-1])).state_dict())
