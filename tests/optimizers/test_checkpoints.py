"""Saving, loading and copying."""

import copy
import io
import pickle

import pytest
import torch

from apex.optimizers import FusedAdam, FusedNovoGrad, FusedSGD
from tests.optimizers.table import (
    assert_equal,
    clones,
    every_class,
    make_params,
    params_of,
    random_grads,
    take_step,
    with_masters,
)

MIXED = (torch.bfloat16, torch.float32, torch.float16)


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


@every_class
@pytest.mark.parametrize("feature", ["plain", "masters", "remainder", "stochastic", "clipping"])
def test_resuming_equals_never_stopping(entry, feature, device, backend):
    options = {
        "plain": {},
        "masters": with_masters(entry, torch.bfloat16),
        "remainder": {"bf16_mode": "remainder"},
        "stochastic": {"bf16_mode": "stochastic"},
        "clipping": {"max_grad_norm": 3.0},
    }[feature]
    params = make_params(device, MIXED)
    optimizer = entry.build([{"params": params[:2], "lr": 0.01}, {"params": params[2:]}], seed=5, **options)
    for _ in range(2):
        take_step(optimizer, random_grads(params))
    twins = clones(params)
    resumed = entry.build([{"params": twins[:2]}, {"params": twins[2:]}], **options)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    for _ in range(2):
        grads = random_grads(params)
        take_step(optimizer, grads)
        take_step(resumed, grads)
    assert_equal(twins, params)
    assert_equal(resumed.state_dict(), optimizer.state_dict())


@every_class
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
def test_a_copy_steps_like_the_original(entry, duplicate, device):
    params = make_params(device, MIXED)
    optimizer = entry.build(params, max_grad_norm=2.0, **with_masters(entry, torch.bfloat16))
    torch.optim.lr_scheduler.StepLR(optimizer, 1)  # it wraps `step`
    take_step(optimizer, random_grads(params))
    twin, grads = duplicate(optimizer), random_grads(params)
    take_step(optimizer, grads)
    take_step(twin, grads)
    assert_equal(params_of(twin), params)
    assert params_of(twin)[0] is not params[0]


@every_class
def test_a_fresh_optimizer_loads_its_own_state(entry, device):
    params = make_params(device)
    twins, grads, optimizer = clones(params), random_grads(params), entry.build(params)
    optimizer.load_state_dict(optimizer.state_dict())
    take_step(optimizer, grads)
    take_step(entry.build(twins), grads)
    assert_equal(params, twins)


def test_moments_of_a_half_parameter_stay_fp32(device):
    param = torch.ones(1, dtype=torch.float16, device=device)
    optimizer, resumed = FusedAdam([param]), FusedAdam([param])
    take_step(optimizer, [torch.full_like(param, 1e-3)])
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    moment = resumed.state[param]["exp_avg_sq"]
    assert (moment.dtype, moment.device) == (torch.float32, device)
    assert moment.item() == pytest.approx(1e-9, rel=1e-3)


def test_adam_goes_on_from_torchs_checkpoint(device):
    param = torch.ones(1, device=device)
    torchs, ours = torch.optim.Adam([param], lr=0.1), FusedAdam([param])
    for _ in range(2):
        take_step(torchs, [torch.ones_like(param)])
    ours.load_state_dict(through_a_file(torchs.state_dict()))
    take_step(ours, [torch.full_like(param, -2)])
    assert param.item() == pytest.approx(0.807565, abs=1e-6)


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_sgd_goes_on_from_torchs_checkpoint(momentum, device):
    params = make_params(device)
    torchs = torch.optim.SGD(params, lr=0.1, momentum=momentum, dampening=0.2)
    take_step(torchs, [None, *random_grads(params)[1:]])
    twins, grads = clones(params), random_grads(params)
    ours = FusedSGD(twins, lr=1.0)
    ours.load_state_dict(through_a_file(torchs.state_dict()))
    take_step(torchs, grads)
    take_step(ours, grads)
    torch.testing.assert_close(twins, params)


def test_checkpoints_that_would_train_differently():
    param = torch.ones(1)
    optimizer = FusedAdam([param], lr=0.5)
    for option in ("amsgrad", "maximize"):
        with pytest.raises(ValueError, match=f"{option}=True"):
            optimizer.load_state_dict(torch.optim.Adam([param], **{option: True}).state_dict())
    with pytest.raises(ValueError, match=r"sizes \[2\], and this optimizer's \[1\]"):
        optimizer.load_state_dict(FusedAdam([param, torch.ones(1)]).state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.5
    with pytest.warns(UserWarning, match="adam_w_mode=False"):
        optimizer.load_state_dict(torch.optim.Adam([param], weight_decay=0.1).state_dict())


@pytest.mark.parametrize("saved_capturable", [False, True])
@pytest.mark.parametrize("capturable", [False, True])
def test_count_and_rate_load_in_either_form(saved_capturable, capturable, device):
    params = make_params(device)
    saved, optimizer = FusedAdam(params, lr=0.25, capturable=saved_capturable), FusedAdam(params, capturable=capturable)
    take_step(saved, random_grads(params))
    optimizer.load_state_dict(through_a_file(saved.state_dict()))
    group = optimizer.param_groups[0]
    as_tensors = [torch.tensor(0.25, device=device), torch.ones(1, dtype=torch.int32, device=device)]
    assert_equal([group["lr"], group["step"]], as_tensors if capturable else [0.25, 1])


def test_novograd_reads_and_writes_norms_as_vectors_in_the_group(device):
    params = make_params(device, (torch.float32, torch.float16), [(2,), (3,), (4,), (5,)])
    optimizer = FusedNovoGrad(params)
    take_step(optimizer, [torch.ones_like(param) for param in params[:3]] + [None])
    saved = through_a_file(optimizer.state_dict())
    torch.testing.assert_close(
        saved["param_groups"][0]["exp_avg_sq"], [torch.tensor([3**0.5]), torch.tensor([2**0.5, 2])]
    )
    for state in saved["state"].values():
        del state["exp_avg_sq"]
    resumed = FusedNovoGrad(params)
    resumed.load_state_dict(saved)
    assert_equal(resumed.state_dict(), optimizer.state_dict())


def test_hooks_and_unknown_keys_pass_through_loading():
    param = torch.ones(2, dtype=torch.float16)
    optimizer, seen = FusedAdam([{"params": [param], "name": "head"}]), []
    take_step(optimizer, [torch.ones_like(param)])
    optimizer.state[param]["note"] = "kept"
    optimizer.state["global"] = {"epoch": 3}
    saved = through_a_file(optimizer.state_dict())
    resumed = FusedAdam([param])
    resumed.register_load_state_dict_pre_hook(lambda _, given: given["state"][0].update(note="edited"))
    resumed.register_load_state_dict_post_hook(lambda loaded: seen.append(loaded.state[param]["exp_avg"].dtype))
    resumed.load_state_dict(saved)
    assert seen == [torch.float32]
    assert (resumed.state[param]["note"], resumed.state["global"]) == ("edited", {"epoch": 3})
    assert resumed.param_groups[0]["name"] == "head"
