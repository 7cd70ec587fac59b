"""Unscaling, clipping and skipping inside the step."""

import contextlib
import copy
import functools

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from apex.optimizers import FusedAdam, FusedMixedPrecisionLamb, FusedSGD
from tests.optimizers.table import (
    assert_equal,
    assert_follows,
    clones,
    every_class,
    make_params,
    no_host_sync,
    random_grads,
    set_grads,
    take_step,
)
from tests.reference.optimizers import assert_near


def poisoned(grads, value):
    grads = [grad.clone() for grad in grads]
    grads[-2].view(-1)[-1] = value
    return grads


@every_class
@pytest.mark.parametrize("limit", [0.5, 1e4])
def test_unscales_and_clips_without_touching_gradients(entry, limit, device, backend):
    params = make_params(device)
    optimizer = entry.build([{"params": params[:3]}, {"params": params[3:]}], max_grad_norm=limit)
    model = entry.build_reference(params, max_grad_norm=limit)
    optimizer.grad_scale = torch.tensor(1024.0, device=device)
    for _ in range(3):
        grads = random_grads(params)
        set_grads(optimizer, [grad * 1024 for grad in grads])
        with no_host_sync(device):
            optimizer.step()
        model.step(grads)
        assert_equal([param.grad for param in params], [grad * 1024 for grad in grads])
        assert_near(optimizer.grad_norm, torch.cat([grad.double().flatten() for grad in grads]).norm())
    assert_follows(params, model)


@every_class
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_skipped_step_is_as_if_never_taken(entry, value, device, backend):
    params = make_params(device, (torch.float32, torch.bfloat16))
    twins = clones(params)
    skipping, steady = (entry.build(tensors, max_grad_norm=5.0, bf16_mode="stochastic") for tensors in (params, twins))
    for _ in range(3):  # the first step is skipped too
        grads = random_grads(params)
        take_step(skipping, poisoned(grads, value))
        assert not skipping.grad_norm.isfinite()
        assert_equal(params, twins)
        take_step(skipping, grads)
        take_step(steady, grads)
    assert_equal(params, twins)
    assert_equal(skipping.state_dict()["state"], steady.state_dict()["state"])
    assert skipping.state_dict()["param_groups"][0]["step"] == 3


@every_class
def test_a_checkpoint_after_only_skipped_steps_resumes_as_new(entry, device, backend):
    params = make_params(device)
    twins, grads = clones(params), random_grads(params)
    skipping, resumed = entry.build(params, max_grad_norm=5.0), entry.build(params, max_grad_norm=5.0)
    take_step(skipping, poisoned(grads, torch.inf))
    resumed.load_state_dict(copy.deepcopy(skipping.state_dict()))
    take_step(resumed, grads)
    take_step(entry.build(twins, max_grad_norm=5.0), grads)
    assert_equal(params, twins)


@every_class
@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_needs_no_sync(entry, unscale_first, device, backend):
    params = make_params(device)
    optimizer, model = entry.build(params), entry.build_reference(params)
    scaler = torch.amp.GradScaler(device.type, init_scale=256.0)
    for overflows in (True, False, True, False):
        grads = random_grads(params)
        set_grads(optimizer, scaler.scale(poisoned(grads, torch.inf) if overflows else grads))
        with no_host_sync(device):
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        if not overflows:
            model.step(grads)
        assert_follows(params, model)
    assert scaler.get_scale() == 64
    if not optimizer.max_grad_norm:
        assert_equal([param.grad for param in params], grads)


def test_sgd_after_an_overflow_in_its_first_step(device, backend):
    param = torch.ones(1, device=device, requires_grad=True)
    optimizer, scaler, seen = FusedSGD([param], lr=0.1, momentum=0.9), torch.amp.GradScaler(device.type), []
    for grad in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(param.sum() * grad).backward()
        scaler.step(optimizer)
        scaler.update()
        seen.append(param.item())
    assert seen == pytest.approx([1, 0.9])


@pytest.mark.parametrize("kind", [FusedAdam, FusedMixedPrecisionLamb])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_a_scaler_passed_to_step(kind, unscale_first, device):
    params = make_params(device)
    twins, scaler = clones(params), torch.amp.GradScaler(device.type, init_scale=256.0)
    optimizer, grads = kind(params), random_grads(params)
    for given in (poisoned(grads, torch.nan), grads):
        set_grads(optimizer, scaler.scale(given))
        if unscale_first:
            scaler.unscale_(optimizer)
        optimizer.step(grad_scaler=scaler)
        scaler.update()
    take_step(kind(twins), grads)
    torch.testing.assert_close(params, twins)
    assert scaler.get_scale() == 128


def test_a_subclass_with_its_own_step_gets_unscaled_gradients(device):
    class Plain(FusedAdam):
        def step(self, closure=None, grad_scaler=None):
            self.seen = self.param_groups[0]["params"][0].grad.item()

    param = torch.ones(1, device=device, requires_grad=True)
    optimizer, scaler = Plain([param]), torch.amp.GradScaler(device.type)
    scaler.scale(param.sum() * 3).backward()
    scaler.step(optimizer)
    assert optimizer.seen == 3


def test_huge_scaled_gradients_do_not_overflow_the_norm(device, backend):
    param = torch.zeros(4, device=device)
    optimizer = FusedSGD([param], lr=1.0, max_grad_norm=torch.inf)
    optimizer.grad_scale = 2.0**80
    take_step(optimizer, [torch.full_like(param, 2.0**80)])
    assert optimizer.grad_norm == 2
    assert param.tolist() == [-1] * 4


def test_an_assigned_count_is_honoured_once_it_lives_on_the_device(device, backend):
    params = make_params(device)
    optimizer = FusedAdam(params, max_grad_norm=1.0)
    take_step(optimizer, random_grads(params))
    assert optimizer.param_groups[0]["step"].device == device
    optimizer.param_groups[0]["step"] = 41
    optimizer.step()
    count = optimizer.state_dict()["param_groups"][0]["step"]
    assert (count, type(count)) == (42, int)


def test_sgd_divides_by_its_most_recent_scale_once(device, backend):
    param = torch.zeros(1, device=device)
    optimizer = FusedSGD([param], lr=1.0)
    optimizer.most_recent_scale, optimizer.scale_set_by_backward = 4.0, True
    for _ in range(2):
        take_step(optimizer, [torch.ones_like(param)])
    assert param.item() == -1.25
    assert not optimizer.scale_set_by_backward


def test_a_forwarding_wrapper_is_not_handed_the_scale(device):
    param = torch.ones(1, device=device, requires_grad=True)
    scaler = torch.amp.GradScaler(device.type)
    scaler.scale(param.sum()).backward()
    scaler.step(Forwarding(FusedSGD([param], lr=0.1)))
    assert param.item() == pytest.approx(0.9)


def test_only_torchs_own_scaler_hands_over_the_scale(device):
    class Vetoing(torch.amp.GradScaler):
        def _maybe_opt_step(self, *args, **kwargs):
            return None

    param = torch.ones(1, device=device, requires_grad=True)
    optimizer = FusedAdam([param])
    for scaler, count in [(Vetoing(device.type), None), (torch.amp.GradScaler(device.type), 1)]:
        scaler.scale(param.sum()).backward()
        scaler.step(optimizer)
        assert optimizer.param_groups[0].get("step") == count
    assert not optimizer._step_supports_amp_scaling  # what a trainer asks before it clips
    assert FusedAdam([param], capturable=True)._step_supports_amp_scaling


def test_an_expanded_gradient_cannot_be_unscaled_in_place(device, backend):
    param = torch.ones(4, device=device)
    optimizer, param.grad = FusedSGD([param], lr=0.1), torch.ones(1, device=device).expand(4)
    optimizer.grad_scale = 2.0
    with pytest.raises(RuntimeError, match="gradient of parameter 0 of group 0 is an expanded view"):
        optimizer.step()
    assert param.tolist() == [1] * 4
    assert copy.deepcopy(optimizer).grad_scale == 2


@every_class
def test_an_empty_group_needs_no_sync(entry, device):
    params = make_params(device)
    options = {} if entry.kind is FusedMixedPrecisionLamb else {"capturable": True}
    optimizer = entry.build([{"params": []}, {"params": params}], max_grad_norm=1.0, **options)
    set_grads(optimizer, random_grads(params))
    with no_host_sync(device):
        optimizer.step()
    assert all(group["step"].device == device for group in optimizer.param_groups if "step" in group)
    assert optimizer.grad_norm > 1


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


@pytest.mark.parametrize("options", [{}, {"capturable": True}, {"max_grad_norm": 100.0}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("how", ["pre-hook", "post-hook", "global hook", "wrapped step", "wrapper"])
def test_code_around_the_step_sees_unscaled_gradients_and_no_overflow(how, dtype, options, device):
    param, seen = torch.zeros(2, dtype=dtype, device=device, requires_grad=True), []
    optimizer = stepped = FusedSGD([param], lr=1.0, master_weights=True, **options)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    scaler, inner = torch.amp.GradScaler(device.type, init_scale=2.0**15), optimizer.step

    def look(*_):
        seen.append(param.grad[0].item())
        param.grad[0] /= 2

    registers = {
        "pre-hook": optimizer.register_step_pre_hook,
        "post-hook": optimizer.register_step_post_hook,
        "global hook": register_optimizer_step_pre_hook,
    }
    if how not in registers:
        stepped = Forwarding(optimizer) if how == "wrapper" else optimizer
        stepped.step = functools.wraps(inner)(lambda: look() or inner())
    with registers[how](look) if how in registers else contextlib.nullcontext():
        for factor in (1.0, torch.inf):
            optimizer.zero_grad()
            scaler.scale((param * torch.tensor([factor, 2.0**-28], device=device)).sum()).backward()
            scaler.step(stepped)
            scaler.update()
    # A capturable optimizer does not wait to learn of an overflow for a hook's sake.
    assert seen == ([1, torch.inf] if how in registers and "capturable" in options else [1])
    assert optimizer.state[param].get("master_param", param).tolist() == [-1 if how == "post-hook" else -0.5, -(2**-28)]
    assert scaler.get_scale() == 2**14


@every_class
def test_accelerate_learns_of_a_skipped_step(entry):
    accelerate = pytest.importorskip("accelerate")
    accelerate.Accelerator(cpu=True)
    param, scaler, skipped = torch.ones(3, requires_grad=True), torch.amp.GradScaler("cpu"), []
    optimizer = accelerate.optimizer.AcceleratedOptimizer(entry.build([param]), scaler=scaler)
    for factor in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(param.sum() * factor).backward()
        optimizer.step()
        skipped.append(optimizer.step_was_skipped)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert skipped == [True, False]


def test_a_scale_that_a_wrapper_keeps_is_an_error(device):
    param, scaler = torch.ones(1, device=device, requires_grad=True), torch.amp.GradScaler(device.type)
    wrapper = Forwarding(FusedSGD([param], lr=0.25))
    wrapper._step_supports_amp_scaling = True
    scaler.scale(param.sum()).backward()
    with pytest.raises(RuntimeError, match=r"gave its scale to Forwarding.*unscale_"):
        scaler.step(wrapper)
    assert param.item() == 1
    scaler.unscale_(wrapper)
    scaler.step(wrapper)
    assert param.item() == 0.75


def test_a_scaler_that_unscales_in_its_own_way_is_heard_by_a_capturable_optimizer(device):
    class Agreeing(torch.amp.GradScaler):
        def unscale_(self, optimizer):
            param.grad *= torch.inf  # as if another rank had overflowed
            super().unscale_(optimizer)

    param, scaler = torch.ones(1, device=device, requires_grad=True), Agreeing(device.type)
    scaler.scale(param.sum()).backward()
    scaler.step(FusedAdam([param], capturable=True))
    assert param.item() == 1


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop")
@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_capturable_subclass_unscales_exactly_once(is_hooked, device):
    class Clipping(FusedSGD):
        def step(self):
            torch.nn.utils.clip_grad_value_(param, 2)
            super().step()

    class Unscaling(FusedSGD):
        def step(self, grad_scaler=None):
            param.detach().sub_(param.grad / (grad_scaler.get_scale() if grad_scaler else 1))

    for kind in (Clipping, Unscaling):
        param, scaler = torch.zeros(1, device=device, requires_grad=True), torch.amp.GradScaler(device.type)
        optimizer = kind([param], lr=1.0, capturable=True)
        if is_hooked:
            optimizer.register_step_pre_hook(lambda *_: None)
        scaler.scale(param.sum()).backward()
        scaler.step(optimizer)
        assert param.item() == -1


@every_class
def test_a_lone_parameters_first_step_can_be_skipped(entry, device, backend):
    param = torch.ones(2, device=device)
    take_step(entry.build([param], max_grad_norm=1.0), [param * torch.inf])
    assert param.tolist() == [1, 1]
