"""Master weights, and checkpoints."""

import io
import itertools

import pytest
import torch
from torch import nn

from apex import amp
from apex.optimizers import FusedAdam
from tests.amp.support import (
    OPTIMIZERS,
    Dot,
    assert_equal,
    backward,
    dot,
    grads,
    initialize,
    network,
    prepared,
    train,
    weights,
)

CPU = torch.device("cpu")


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


def test_masters_are_made_lazily_and_listed():
    model, optimizer = dot(CPU, "O2")
    stash = optimizer._amp_stash
    assert not stash.lazy_init_called
    assert next(amp.master_params(optimizer)) is model.weight
    model.weight.data.fill_(3)
    optimizer._lazy_init_maybe_master_weights()
    master = next(amp.master_params(optimizer))
    optimizer._amp_lazy_init()
    assert (stash.lazy_init_called, master.dtype, master.tolist()) == (True, torch.float32, [3, 3])
    for groups, flat, member in [
        (stash.fp16_groups, stash.all_fp16_params, model.weight),
        (stash.fp32_from_fp16_groups, stash.all_fp32_from_fp16_params, master),
        (stash.fp32_from_fp32_groups, stash.all_fp32_from_fp32_params, model.norm.weight),
    ]:
        assert [list(map(id, each)) for each in [*groups, flat]] == [[id(member)]] * 2
    master.data.fill_(5)
    optimizer._master_params_to_model_params()
    assert model.weight.tolist() == [5, 5]


@pytest.mark.parametrize("name", ["FusedSGD", "SGD"])
def test_masters_keep_updates_that_fp16_would_lose(device, name):
    model, optimizer = dot(device, "O2", *([torch.optim.SGD] if name == "SGD" else []))
    for _ in range(16):
        backward(model(2**-11, 0), optimizer)
        optimizer.step()
        model.zero_grad()
    assert model.weight.tolist() == [1 - 2**-10, 1]


@pytest.mark.parametrize(("set_to_none", "cleared"), [(True, None), (False, [0, 0])])
def test_zero_grad_clears_both_sides(set_to_none, cleared):
    model, optimizer = dot(CPU, "O2")
    backward(model(1, 2), optimizer)
    optimizer.zero_grad(set_to_none=set_to_none)
    assert grads(optimizer) == [cleared] * 2
    assert model.weight.grad is None if set_to_none else model.weight.grad.tolist() == cleared


@pytest.mark.parametrize("late", ["added", "unfrozen"])
def test_late_parameters_get_masters(late):
    model = Dot()
    model.weight.requires_grad_(late == "added")
    params = [model.norm.weight] if late == "added" else [model.weight, model.norm.weight]
    _, optimizer = initialize(model, torch.optim.SGD(params, lr=0.125), opt_level="O2", loss_scale=8)
    optimizer.zero_grad()
    if late == "added":
        optimizer.add_param_group({"params": model.weight})
    model.weight.requires_grad_()
    backward(model(1, 2), optimizer)
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": [model.weight]})
    optimizer.step()
    assert weights(model) == [[0.875, 0.75]] * 2
    assert [param.dtype for param in amp.master_params(optimizer)] == [torch.float32] * 2


@pytest.mark.parametrize("name", ["FusedSGD", "Adam"])
@pytest.mark.parametrize("way", ["assigned", "added"])
def test_parameters_put_back_in_the_groups_keep_their_masters(device, name, way):
    (model, optimizer), unbroken = prepared(device, "O2", name), prepared(device, "O2", name)
    train(model, optimizer, range(2))
    if way == "assigned":
        optimizer.param_groups[0]["params"] = list(model.parameters())
    else:
        optimizer.add_param_group(optimizer.param_groups.pop() | {"params": list(model.parameters())})
    train(model, optimizer, range(2, 4))
    train(*unbroken, range(4))
    assert_equal(list(amp.master_params(optimizer)), list(amp.master_params(unbroken[1])))
    assert_equal(model.state_dict(), unbroken[0].state_dict())


def test_weights_loaded_in_mid_run_reach_the_masters(device):
    model, optimizer = dot(device, "O2")
    optimizer.zero_grad()
    model.load_state_dict({"weight": torch.full((2,), 4.0)}, strict=False)
    backward(model(1, 2), optimizer)
    optimizer.step()
    assert model.weight.tolist() == [3.875, 3.75]


@pytest.mark.parametrize(("level", "dtype"), [("O2", torch.float32), ("O3", torch.float16)])
def test_earlier_state_follows_its_parameter(level, dtype):
    _, optimizer = prepared(CPU, level, "Adagrad")
    optimizer.zero_grad()
    assert len(optimizer.state) == 5
    assert_equal(optimizer.state[next(amp.master_params(optimizer))]["sum"], torch.full((16, 8), 0.1, dtype=dtype))


@pytest.mark.usefixtures("flag_on_device")
@pytest.mark.parametrize("model_first", [True, False])
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_resumed_run_equals_an_unbroken_one(device, level, name, model_first):
    model, optimizer = prepared(device, level, name)
    train(model, optimizer, range(3), overflows=[1])
    saved = through_a_file([model.state_dict(), optimizer.state_dict(), amp.state_dict()])
    expected = train(model, optimizer, range(3, 6)), list(amp.master_params(optimizer)), amp.state_dict()
    model, optimizer = prepared(device, level, name, seed=1)
    for owner, state in list(zip([model, optimizer, amp], saved, strict=True))[:: 1 if model_first else -1]:
        owner.load_state_dict(state)
    assert_equal((train(model, optimizer, range(3, 6)), list(amp.master_params(optimizer)), amp.state_dict()), expected)


@pytest.mark.parametrize("name", ["FusedAdam", "Adam"])
def test_checkpoints_pass_to_and_from_plain_optimizers(name):
    model, optimizer = prepared(CPU, "O2", name)
    train(model, optimizer, range(2))
    plain = OPTIMIZERS[name](network(CPU).parameters())
    plain.load_state_dict(through_a_file(optimizer.state_dict()))
    resumed_model, resumed = prepared(CPU, "O2", name, seed=1)
    resumed.load_state_dict(plain.state_dict())
    resumed_model.load_state_dict(model.state_dict())
    resumed.zero_grad()
    assert_equal(resumed.state_dict()["state"], optimizer.state_dict()["state"])
    assert_equal(list(amp.master_params(resumed)), [param.float() for param in model.parameters()])


def test_another_models_masters_are_refused():
    model, optimizer = prepared(CPU, "O2")
    train(model, optimizer, [0])
    saved = optimizer.state_dict()
    saved["amp_master_params"][0] = torch.ones(1)
    with pytest.raises(ValueError, match=r"shape \(1,\) in place of \(16, 8\)"):
        optimizer.load_state_dict(saved)


@pytest.mark.parametrize("kind", [FusedAdam, torch.optim.Adam, torch.optim.SGD])
def test_a_checkpoint_loads_whichever_layers_are_frozen(kind):
    def start(frozen):
        model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3)))
        for index in frozen:
            model[index].requires_grad_(False)
        return initialize(model, kind(model.parameters(), lr=1e-3), opt_level="O2", loss_scale=8)

    def step(model, optimizer):
        optimizer.zero_grad()
        backward(model(torch.ones(1, 2)).sum(), optimizer)
        optimizer.step()
        return [param.detach().clone() for param in amp.master_params(optimizer)]

    for then, now, has_places in itertools.product([(), (0,)], [(), (0,), (1, 2)], [True, False]):
        if then and kind is torch.optim.SGD and not has_places:  # without state, nothing says which had masters
            continue
        model, optimizer = start(then)
        step(model, optimizer)
        saved = through_a_file([model.state_dict(), optimizer.state_dict()])
        if not has_places:  # as release 1.0.0 saved
            saved[1].pop("master_places", None)
        resumed = start(now)
        for owner, state in zip(resumed, saved, strict=True):
            owner.load_state_dict(state)
        assert_equal(step(resumed[0].requires_grad_(), resumed[1]), step(model.requires_grad_(), optimizer))


@pytest.mark.parametrize(
    "scaler", [{"loss_scale": 2.0}, {"loss_scale": 0, "unskipped": 0}, {"loss_scale": 2, "unskipped": -1}]
)
def test_a_damaged_scaler_checkpoint_changes_nothing(scaler):
    dot(CPU, "O2", num_losses=2)
    before = amp.state_dict()
    with pytest.raises(ValueError, match="loss_scaler1"):
        amp.load_state_dict({"loss_scaler0": {"loss_scale": 4.0, "unskipped": 3}, "loss_scaler1": scaler})
    assert amp.state_dict() == before


def test_tied_weights_stay_tied_in_the_checkpoint():
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
    model[1].weight = model[0].weight
    earlier = initialize(model, opt_level="O2").state_dict()
    nn.init.ones_(model[0].weight)
    saved = through_a_file(model.state_dict())
    assert saved["0.weight"].data_ptr() == saved["1.weight"].data_ptr()
    assert saved["1.weight"].tolist() == [[1, 1]] * 3 != earlier["1.weight"].tolist()


def test_weights_tied_by_their_memory_stay_tied_or_are_refused():
    encoder, decoder = models = [nn.Linear(2, 3), nn.Linear(3, 2)]
    decoder.weight = nn.Parameter(encoder.weight.t())
    with pytest.raises(RuntimeError, match="one Parameter in both places"):
        initialize(models, torch.optim.SGD([encoder.weight, decoder.weight]), opt_level="O2")
    assert encoder.weight.dtype == torch.float32
    decoder.requires_grad_(False)
    _, optimizer = initialize(models, torch.optim.SGD([encoder.weight], lr=1), opt_level="O2", loss_scale=1)
    backward(decoder(encoder(torch.ones(2))).sum(), optimizer)
    optimizer.step()
    assert_equal(decoder.weight, encoder.weight.t())
