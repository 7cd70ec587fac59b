"""`scale_loss` and the step after it: gradients, overflows, masters, and the older handle."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from apex import amp
from apex.amp import _gradients
from apex.optimizers import FusedAdam, FusedSGD
from tests.amp.support import (
    OPTIMIZERS,
    Dot,
    assert_equal,
    backward,
    dot,
    grads,
    initialize,
    loss_of,
    prepared,
    train,
    weights,
)

CPU, INF = torch.device("cpu"), torch.inf
both_levels = pytest.mark.parametrize("level", ["O1", "O2"])
both_kinds = pytest.mark.parametrize("kind", [FusedSGD, torch.optim.SGD])


@both_kinds
@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3"])
def test_gradients_are_unscaled_on_exit(device, backend, level, kind):
    model, optimizer = dot(device, level, kind, loss_scale=None if level == "O0" else 64)
    with amp.scale_loss(model(3, 4), optimizer) as scaled_loss:
        assert scaled_loss.item() == 14 * (1 if level == "O0" else 64)
        scaled_loss.backward()
    assert grads(optimizer) == [[3, 4], [3, 4]]
    assert model.weight.grad.tolist() == ([192, 256] if level == "O2" else [3, 4])
    nn.utils.clip_grad_value_(amp.master_params(optimizer), 2)
    optimizer.step()
    assert weights(model) == [[0.75, 0.75]] * 2


@both_levels
@both_kinds
@given(passes=st.lists(st.tuples(st.integers(-8, 8), st.integers(0, 1), st.booleans()), min_size=1, max_size=5))
def test_accumulation_across_losses_scales_and_delays(device, level, kind, passes):
    model, optimizer = dot(device, level, kind, num_losses=2)
    for scaler, scale in zip(amp._amp_state.loss_scalers, (4, 64), strict=True):
        scaler._loss_scale, scaler._scale_seq_len = scale, 1
    for value, loss_id, delay in passes:
        backward(model(value, 1), optimizer, loss_id=loss_id, delay_unscale=delay)
        assert optimizer._amp_stash.params_have_scaled_gradients == delay
    optimizer.step()
    assert weights(model) == [[1 - sum(each[0] for each in passes) / 8, 1 - len(passes) / 8]] * 2


def on_read(model, optimizer):
    assert model.norm.weight.grad.tolist() == [1, 2]


def clip_the_model(model, optimizer):
    model.weight.grad.data.clamp_(-1, 1)


def add_a_hook(model, optimizer):
    optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(amp.master_params(optimizer), 1))


def copy_everything(model, optimizer):
    assert copy.deepcopy(model.norm.weight.grad).tolist() == [1, 2]
    assert type(pickle.loads(pickle.dumps(optimizer.param_groups))[0]["params"][0]) is nn.Parameter


MEDDLING = {
    "nothing": (lambda model, optimizer: None, [1, 2], [1, 2]),
    "read": (on_read, [1, 2], [1, 2]),
    "clip the model": (clip_the_model, [1, 2], [1, 2]),
    "drop the model's": (lambda model, optimizer: model.zero_grad(), [1, 2], [0, 0]),
    "zero the model's": (lambda model, optimizer: model.zero_grad(set_to_none=False), [1, 2], [0, 0]),
    "zero all": (lambda model, optimizer: optimizer.zero_grad(), [0, 0], [0, 0]),
    "drop a master's": (lambda _, optimizer: setattr(next(amp.master_params(optimizer)), "grad", None), [0, 0], [1, 2]),
    "plain backward": (lambda model, optimizer: model(4, 4).backward(), [1, 2], [5, 6]),
    "hook": (add_a_hook, [1, 1], [1, 1]),
    "copy": (copy_everything, [1, 2], [1, 2]),
}


@both_kinds
@pytest.mark.parametrize("action", MEDDLING)
def test_nothing_before_the_step_can_tell_that_unscaling_waits_for_it(device, kind, action):
    meddle, *expected = MEDDLING[action]
    model, optimizer = dot(device, "O2", kind)
    backward(model(1, 2), optimizer)
    meddle(model, optimizer)
    optimizer.step()
    assert weights(model) == [[1 - value / 8 for value in gradient] for gradient in expected]
    assert grads(optimizer) == [None, expected[1] if any(expected[1]) or action == "zero the model's" else None]
    assert {type(param) for param in amp.master_params(optimizer)} == {nn.Parameter}


@pytest.mark.usefixtures("flag_on_device")
@pytest.mark.parametrize("name", ["FusedAdam", "FusedSGD", "FusedLAMB"])
def test_the_fused_step_needs_no_master_gradients_and_gives_the_same_bits(device, backend, monkeypatch, name):
    model, optimizer = prepared(device, "O2", name)
    optimizer.register_step_pre_hook(lambda *_: grads(optimizer) and None)
    expected = train(model, optimizer, range(5), overflows=[2]), list(amp.master_params(optimizer))
    model, optimizer = prepared(device, "O2", name)
    monkeypatch.setattr(_gradients, "assign", None)
    assert_equal((train(model, optimizer, range(5), overflows=[2]), list(amp.master_params(optimizer))), expected)
    assert_equal(model[0].weight, expected[1][0].half())


@both_kinds
def test_a_second_step_finds_no_master_gradient(device, kind):
    model, optimizer = dot(device, "O2", kind)
    backward(model(1, 2), optimizer)
    optimizer.step()
    optimizer.step()
    assert weights(model) == [[0.875, 0.75], [0.75, 0.5]]
    assert model.weight.grad.tolist() == [1024, 2048]


@both_levels
@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_overflow_leaves_no_trace(request, device, level, name, on_device):
    if on_device:
        request.getfixturevalue("flag_on_device")

    def run(steps):
        model, optimizer = prepared(device, level, name, min_loss_scale=1024)
        train(model, optimizer, steps, overflows=[8, 9])
        saved = optimizer.state_dict()
        return list(model.parameters()), saved["state"], [group.get("step") for group in saved["param_groups"]]

    assert_equal(run([8, 0, 9, 1]), run([0, 1]))


@both_levels
@both_kinds
@pytest.mark.parametrize("bad", [INF, -INF, torch.nan])
def test_a_skip_outlasts_later_passes_and_is_logged(device, backend, capsys, level, kind, bad):
    model, optimizer = dot(device, level, kind, verbosity=1, num_losses=2, max_loss_scale=2**16)
    capsys.readouterr()
    backward(model(0.25, bad), optimizer, loss_id=1)
    backward(model(0.25, 0.25), optimizer, loss_id=1)
    assert optimizer._amp_stash.already_patched
    assert optimizer.step() is None
    assert weights(model) == [[1, 1]] * 2
    assert amp.state_dict()["loss_scaler1"] == {"loss_scale": 32768.0, "unskipped": 1}
    line = "Gradient overflow.  Skipping step, loss scaler 1 reducing loss scale to 32768.0\n"
    assert capsys.readouterr().out == line
    model.zero_grad()
    backward(model(0.25, 0.25), optimizer, loss_id=1)
    optimizer.step()
    assert weights(model) == [[0.96875, 0.96875]] * 2


def test_a_static_scale_never_skips(device):
    model, optimizer = dot(device, "O2", loss_scale=2)
    backward(model(1, INF), optimizer)
    optimizer.step()
    assert model.weight[0] == 0.875
    assert not model.weight[1].isfinite()


@both_levels
def test_endless_nan_losses_leave_the_weights_and_a_usable_scale(device, level):
    model, optimizer = dot(device, level, FusedAdam)
    for _ in range(1100 if device == CPU else 150):
        optimizer.zero_grad()
        backward(model(1, torch.nan), optimizer)
        optimizer.step()
    assert weights(model) == [[1, 1]] * 2
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] == 2.0**-126


@both_kinds
def test_the_caller_may_take_over_the_overflow_check(device, kind):
    model, optimizer = dot(device, "O2", kind)
    backward(model(1, INF), optimizer, delay_overflow_check=True)
    scaler = amp._amp_state.loss_scalers[0]
    assert (scaler.loss_scale(), optimizer._amp_stash.already_patched) == (1024, False)
    assert grads(optimizer) == [[1, INF]] * 2
    assert scaler.update_scale() is True
    assert scaler.loss_scale() == 512


@both_levels
@both_kinds
def test_a_failed_pass_keeps_the_earlier_gradients(level, kind):
    model, optimizer = dot(CPU, level, kind)
    backward(model(1, 2), optimizer)

    def fail():
        with amp.scale_loss(model(4, 4), optimizer) as scaled_loss:
            scaled_loss.backward()
            raise MemoryError

    with pytest.raises(MemoryError):
        fail()
    backward(model(1, 1), optimizer)
    assert grads(optimizer) == [[2, 3]] * 2


@both_levels
def test_zero_grad_inside_the_block(level):
    model, optimizer = dot(CPU, level)
    backward(model(1, 2), optimizer)
    with amp.scale_loss(model(3, 4), optimizer) as scaled_loss:
        optimizer.zero_grad()
        scaled_loss.backward()
    assert grads(optimizer) == [[3, 4]] * 2


@both_levels
def test_optimizers_that_share_a_loss_and_a_parameter(device, level):
    model = Dot().to(device)
    optimizers = [FusedSGD([model.weight, model.norm.weight], lr=0.125), torch.optim.SGD([model.norm.weight], lr=0.125)]
    initialize(model, optimizers, opt_level=level, max_loss_scale=1024)
    for first in (INF, 1):
        model.zero_grad()
        backward(model(first, 2), optimizers)
        for optimizer in optimizers:
            optimizer.step()
    assert weights(model) == [[0.875, 0.75], [0.75, 0.5]]


@both_levels
def test_sparse_gradients(device, level):
    model = nn.Embedding(3, 1, sparse=True).to(device)
    _, optimizer = initialize(model, torch.optim.SparseAdam(model.parameters()), opt_level=level, max_loss_scale=1024)
    indices = torch.tensor([1, 1], device=device)
    for total in (2, 4):
        backward(model(indices).sum(), optimizer)
        grad = next(amp.master_params(optimizer)).grad
        assert (grad.is_sparse, grad.to_dense().flatten().tolist()) == (True, [0, total, 0])
    assert not optimizer._amp_stash.already_patched
    backward(model(indices).sum() * INF, optimizer)
    assert optimizer._amp_stash.already_patched


@pytest.mark.filterwarnings("ignore:.*create_graph")
def test_complex_and_differentiable_gradients():
    model = nn.ParameterList([torch.tensor([1 + 2j]), torch.tensor([3.0])])
    _, optimizer = initialize(model, torch.optim.SGD(model.parameters(), lr=1))
    with amp.scale_loss(model[0].abs().square().sum() + model[1].pow(3).sum(), optimizer) as scaled_loss:
        scaled_loss.backward(create_graph=True)
    assert model[0].grad.item() == pytest.approx(2 + 4j)
    assert torch.autograd.grad(model[1].grad, model[1])[0].item() == 18
    model.zero_grad()


@pytest.mark.parametrize("name", ["FusedAdam", "Adam"])
def test_a_closure_that_overflows_skips_its_step(device, name):
    model, optimizer = prepared(device, "O1", name)

    def closure():
        optimizer.zero_grad()
        backward(loss_of(model) * factor, optimizer)
        return "loss"

    for factor in (INF, 1):
        before = model[0].weight.clone()
        assert optimizer.step(closure) == "loss"
        assert model[0].weight.equal(before) == (factor == INF)
    with pytest.raises(RuntimeError, match="call the closure yourself"):
        prepared(device, "O2", name)[1].step(closure=closure)


@pytest.mark.filterwarnings("error")
@both_levels
@both_kinds
@pytest.mark.parametrize("scheduler_first", [False, True])
def test_schedulers(level, kind, scheduler_first):
    model = Dot()
    optimizer = kind([model.weight, model.norm.weight], lr=0.25)
    if not scheduler_first:
        initialize(model, optimizer, opt_level=level, max_loss_scale=1024)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    if scheduler_first:
        initialize(model, optimizer, opt_level=level, max_loss_scale=1024)
    for first in (INF, 1):
        model.zero_grad()
        backward(model(first, 2), optimizer)
        optimizer.step()
        scheduler.step()
    assert weights(model) == [[0.875, 0.75]] * 2


def test_the_old_handle(device):
    handle, model = amp.init(loss_scale=8), Dot().to(device)
    optimizer = torch.optim.SGD([model.weight], lr=0.125)
    with handle.scale_loss(model(1, 2), optimizer) as scaled_loss:
        assert (scaled_loss.item(), handle.is_active()) == (48, False)
        scaled_loss.backward()
    assert grads(optimizer) == [[1, 2]]
    assert handle.is_active()
    handle._deactivate()
    assert (handle.is_active(), torch.is_autocast_enabled(device.type)) == (False, False)


@pytest.mark.parametrize("enabled", [True, False])
def test_the_old_wrapper_has_a_scaler_for_each_loss(device, enabled):
    model = Dot().to(device)
    optimizer = amp.init(enabled).wrap_optimizer(torch.optim.SGD([model.weight], lr=0.125), num_loss=2)
    scales = []
    for second in (INF if enabled else 0, 2):
        optimizer.zero_grad()
        for loss in (model(1, 0), model(0, second)):
            with optimizer.scale_loss(loss) as scaled_loss:
                scales.append((scaled_loss / loss).item())
                scaled_loss.backward()
        optimizer.step()
    assert scales[2:] == ([65536, 32768] if enabled else [1, 1])
    assert model.weight.tolist() == [0.875 if enabled else 0.75, 0.75]
    assert copy.deepcopy(optimizer).param_groups[0]["lr"] == 0.125
