import io
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex.amp.scaler import LossScaler
from apex.fp16_utils import FP16_Optimizer, convert_network, network_to_half
from tests.amp.support import OPTIMIZERS, Dot, assert_equal, grads, loss_of, network, weights

CPU = torch.device("cpu")


def wrapped(optimizer, **schedule):
    return FP16_Optimizer(optimizer, 1, True, {"init_scale": 64, **schedule}, verbose=False)


def dot(device, kind=torch.optim.SGD, **schedule):
    model = convert_network(Dot().to(device), torch.float16)
    return model, wrapped(kind([model.weight, model.norm.weight], lr=0.125), **schedule)


@given(passes=st.lists(st.tuples(st.integers(-4, 4), st.booleans()), min_size=1, max_size=4))
def test_accumulation_and_repeated_updates_while_the_scale_grows(device, passes):
    model, optimizer = dot(device, scale_window=1)
    for value, update in passes:
        optimizer.backward(model(value, 1), update_master_grads=update)
    for _ in range(2):
        optimizer.update_master_grads()
        assert grads(optimizer) == [[sum(value for value, _ in passes), len(passes)]] * 2


def test_the_callers_own_backward_pass(device):
    model, optimizer = dot(device)
    for _ in range(2):
        model.zero_grad(set_to_none=False)
        (model(1, 2) * optimizer.loss_scale).backward()
        optimizer.update_master_grads()
        optimizer.step()
    assert weights(model) == [[0.75, 0.5]] * 2


def test_overflow_then_a_clipped_step(device, capsys):
    model, optimizer = dot(device)
    optimizer.backward(model(1, torch.inf))
    assert (optimizer.overflow, optimizer.clip_master_grads(1), optimizer.inspect_master_grad_data()) == (
        True,
        -1,
        None,
    )
    optimizer.step()
    assert capsys.readouterr().out == "Gradient overflow.  Skipping step, reducing loss scale to 32.0\n"
    optimizer.zero_grad()
    assert model.weight.grad.tolist() == [0, 0]
    optimizer.backward(model(2, 2))
    assert [grad.tolist() for grad in optimizer.inspect_master_grad_data()[0]] == [[2, 2]] * 2
    assert optimizer.clip_master_grads(2).item() == pytest.approx(4)
    optimizer.step()
    assert weights(model) == [pytest.approx([0.875, 0.875])] * 2
    optimizer.zero_grad(set_grads_to_None=True)
    assert [*grads(optimizer), model.weight.grad] == [None] * 3


def test_a_closure_sees_fresh_weights_and_is_rerun_on_overflow(device):
    model, optimizer = dot(device, lambda params, lr: torch.optim.LBFGS(params), init_scale=2**16)

    def closure():
        optimizer.zero_grad()
        loss = (model.weight.float() - target).square().sum()
        optimizer.backward(loss)
        return loss

    target = 3
    optimizer.step(closure)
    assert (model.weight.tolist(), optimizer.loss_scale) == ([3, 3], 2**13)
    target = torch.nan
    with pytest.raises(RuntimeError, match="inf or NaN in the loss"):
        optimizer.step(closure)


def test_its_attributes(capsys):
    model = convert_network(Dot(), torch.bfloat16)
    inner = torch.optim.SGD([model.weight, model.norm.weight], lr=1)
    optimizer = FP16_Optimizer(inner, static_loss_scale=4)
    assert "1 16-bit parameters" in capsys.readouterr().out
    assert (optimizer.param_groups is inner.param_groups, optimizer.state is inner.state) == (True, True)
    assert optimizer.all_fp16_params[0] is model.weight
    assert optimizer.fp32_from_fp16_groups[0][0] is inner.param_groups[0]["params"][0]
    optimizer.loss_scale = 16
    optimizer.backward(model(1, 2))
    assert model.weight.grad.tolist() == [16, 32]
    with pytest.raises(RuntimeError, match="state_dict"):
        pickle.dumps(optimizer)


@pytest.mark.parametrize("name", ["FusedAdam", "Adam"])
def test_a_resumed_run_equals_an_unbroken_one(device, name):
    def start(seed):
        model = network_to_half(network(device, seed))
        return model, wrapped(OPTIMIZERS[name](model.parameters()), scale_window=2, scale_factor=4)

    def train(model, optimizer, steps):
        for index in steps:
            optimizer.zero_grad()
            optimizer.backward(loss_of(model, index))
            optimizer.step()
        return list(model.parameters()), optimizer.all_fp32_from_fp16_params, optimizer.loss_scale

    model, optimizer = start(0)
    train(model, optimizer, range(3))
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    expected = train(model, optimizer, range(3, 6))
    resumed = start(1)
    for owner, saved in zip(resumed, torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True), strict=True):
        owner.load_state_dict(saved)
    assert_equal(train(*resumed, range(3, 6)), expected)
    assert expected[2] == 4096


def test_upstreams_pickled_scaler_loads():
    scaler = LossScaler.__new__(LossScaler)
    fields = {"dynamic": True, "_loss_scale": 8.0, "_max_loss_scale": 2.0**24, "_min_loss_scale": None}
    fields |= {"_scale_seq_len": 5, "_unskipped": 4, "_has_overflow": False}
    scaler.__setstate__(fields | {"_overflow_buf": torch.zeros(1, dtype=torch.int32)})
    assert (scaler.update_scale(), scaler.loss_scale()) == (False, 16)
