"""Saving and resuming the sharded optimizers."""

import io

import pytest
import torch
import torch.distributed as dist

from apex.contrib.optimizers import DistributedFusedAdam, DistributedFusedLAMB
from tests.contrib.optimizers import support
from tests.contrib.optimizers.support import (
    BF16,
    F32,
    REMAINDERS,
    RULE,
    STORAGE,
    TINY_BUCKETS,
    awkward_params,
    backward,
    train,
)
from tests.optimizers.table import assert_equal, clones, make_params
from tests.processes import rank_device


def through_a_file(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def steps_on(optimizer, params, seed):
    """Every rank has the same gradient, exact under any division by a power of two."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(2):
        optimizer.zero_grad()
        grads = [torch.randint(-8, 9, param.shape, generator=generator, device="cpu") / 8 for param in params]
        backward(params, [grad.to(params[0].device) for grad in grads])
        optimizer.step()


def run_on(dtype, options, saved=None):
    """Two steps from the start or from a checkpoint, which need not come with the weights."""
    params = awkward_params(rank_device(), [dtype])
    before = clones(params)
    optimizer = DistributedFusedAdam(params, **RULE if saved is None else {}, **options)
    if saved is not None:
        optimizer.load_state_dict(saved)
        assert_equal(params, before)
        assert_equal(optimizer.state_dict(), saved | {"format": 2})
    steps_on(optimizer, params, 0 if saved is None else 1)
    first = through_a_file(optimizer.state_dict())
    if saved is None:
        steps_on(optimizer, params, 1)
    return first, clones(params), optimizer.state_dict()


@pytest.mark.parametrize(
    ("dtype", "options"), [(F32, [{}, TINY_BUCKETS, {}]), (BF16, [REMAINDERS, TINY_BUCKETS, REMAINDERS])]
)
def test_adam_saved_on_four_ranks_resumes_on_two_and_one(processes, dtype, options):
    results = processes.run(4, run_on, dtype, options[0])
    saved, weights, final = results[0]
    assert_equal(results[3], results[0])
    assert (saved["format"], saved["state"]["step"]) == (2, 2)
    assert [saved["state"][at]["exp_avg"].shape for at in range(len(weights))] == [each.shape for each in weights]
    del saved["format"]
    for ranks, own in [(2, options[1]), (1, options[2])]:
        for _, resumed_weights, resumed in processes.run(ranks, run_on, dtype, own, saved):
            assert_equal(resumed, final)
            # Remainders round a tie away from zero, and a cast to even.
            torch.testing.assert_close(resumed_weights, weights, rtol=0 if own == options[0] else 1e-2, atol=0)


def test_adam_saved_on_two_ranks_resumes_on_three_like_torch(processes):
    saved = processes.run(2, run_on, F32, {})[0][0]
    params = awkward_params(rank_device())
    optimizer = torch.optim.AdamW(params, **RULE, eps=1e-8)
    steps_on(optimizer, params, 0)
    steps_on(optimizer, params, 1)
    torch.testing.assert_close(processes.run(3, run_on, F32, {}, saved)[2][1], params, rtol=1e-5, atol=1e-5)


def resume_from_torch():
    params = awkward_params(rank_device())
    peer = torch.optim.AdamW(params, **RULE)
    steps_on(peer, params, 0)
    optimizer = DistributedFusedAdam(copies := clones(params))
    optimizer.load_state_dict(peer.state_dict())
    steps_on(peer, params, 1)
    steps_on(optimizer, copies, 1)
    torch.testing.assert_close(copies, params, rtol=1e-5, atol=1e-5)
    peer.state[params[0]]["step"] += 1
    with pytest.raises(ValueError, match=r"taken \[4, 5\] steps"):
        optimizer.load_state_dict(peer.state_dict())


def test_adam_resumes_from_torchs_checkpoint(processes):
    processes.run(2, resume_from_torch)


def resume_with_every_storage(device):
    for dtypes, options, _ in STORAGE:
        params = make_params(device, dtypes)
        optimizer = DistributedFusedAdam(params, **RULE, **options)
        train(optimizer, params, 1)
        copies, saved = clones(params), through_a_file(optimizer.state_dict())
        resumed = DistributedFusedAdam(copies, **options)
        resumed.load_state_dict(saved)
        for each, own in [(optimizer, params), (resumed, copies)]:
            torch.manual_seed(1)
            train(each, own, 1)
        tolerance = 1e-2 if options.get("with_scaled_states") else 0
        torch.testing.assert_close(copies, params, rtol=tolerance, atol=0)


def test_adam_resumes_with_every_kind_of_storage(processes, device):
    processes.run(2, resume_with_every_storage, device)


def refuse_other_checkpoints():
    params = [*make_params(rank_device(), shapes=[(3,), (4,)]), torch.ones(100_000)]
    optimizer = DistributedFusedAdam(params)
    steps_on(optimizer, params, 0)
    with pytest.warns(UserWarning, match="format 1"):
        saved = optimizer.state_dict(state_dict_format=1)
    state = saved["state"]
    for bad, text in [
        ({"gathered_states": []}, "format 1"),
        (saved | {"format": 3}, "format 3"),
        (saved | {"state": {0: state[0]}}, "step count"),
        (saved | {"param_groups": []}, "sizes"),
        (saved | {"state": state | {"step": 9, 1: state[0]}}, r"parameter 1 of group 0 has shape \(3,\)"),
        (saved | {"state": state | {1: {}}}, "parameter 1 of group 0 is missing"),
        (saved | {"state": state | {"step": 2.5}}, "whole number"),
        (saved | {"state": state | {7: state[0]}}, "parameter 7"),
        (saved | {"state": state | {1: state[1] | {"exp_avg_sq": -torch.ones(4)}}}, "exp_avg_sq of parameter 1 .* -1"),
        (saved | {"state": state | {1: state[1] | {"param": torch.full((4,), torch.nan)}}}, "holds nan"),
        (saved | {"state": state | {1: state[1] | {"exp_avg": torch.ones(4).long()}}}, "int64"),
        (saved | {"param_groups": [saved["param_groups"][0] | {"grad_averaging": True}]}, "another optimizer's"),
        (torch.optim.SGD(params).state_dict(), "step count"),
        (torch.optim.Adam(params, amsgrad=True).state_dict(), "amsgrad=True"),
        (torch.optim.Adam(params, weight_decay=0.1).state_dict(), "adam_w_mode=False"),
        ([saved], "is a list"),
    ]:
        with pytest.raises(ValueError, match=text):
            optimizer.load_state_dict(bad)
    assert_equal(optimizer.state_dict(), saved)
    optimizer.load_state_dict(saved)
    assert support.held_bytes(optimizer, params) < 1000  # the frozen parameter has no state


def test_adam_refuses_other_checkpoints_unchanged(processes):
    processes.run(2, refuse_other_checkpoints)


def resume_lamb(device):
    params = awkward_params(device, [F32, BF16])
    copies = clones(params)
    optimizer, resumed = (DistributedFusedLAMB(own, **RULE) for own in (params, copies))
    train(optimizer, params, 2)
    saved = through_a_file(optimizer.state_dict())
    resumed.load_state_dict(saved)
    for each, own in [(optimizer, params), (resumed, copies)]:
        torch.manual_seed(1)
        train(each, own, 2)
    assert_equal(copies, params)
    assert (saved["step"].tolist(), saved["step"].dtype) == ([2], torch.int32)
    return {key: value.cpu() if isinstance(value, torch.Tensor) else value for key, value in saved.items()}


def resume_lamb_while_frozen():
    def step(optimizer, params):
        # The last rank's shard never has a gradient, so only the first has moments to show for its training.
        sum((param[:2].float() ** 2).sum() for param in params).backward()
        optimizer.step()

    params = [torch.tensor([1, 2, 3, 4], dtype=dtype, requires_grad=True) for dtype in (F32, BF16)]
    optimizer = DistributedFusedLAMB(params, lr=0.1)
    step(optimizer, params)
    copies = [param.detach().clone() for param in params]
    resumed = DistributedFusedLAMB(copies, lr=0.1)
    for _ in range(2):
        resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    step(optimizer, params)
    step(resumed, [param.requires_grad_() for param in copies])
    assert_equal(*(each.state_dict() | {"layout": 0} for each in (resumed, optimizer)))
    assert_equal(copies, params)


def test_lamb_loads_the_state_of_parameters_that_are_frozen_for_now(processes):
    processes.run(2, resume_lamb_while_frozen)


def refuse_lamb_shards(shards, device):
    optimizer = DistributedFusedLAMB(awkward_params(device, [F32, BF16]))
    own = shards[dist.get_rank()]
    untagged = {key: value for key, value in own.items() if key != "layout"}
    for bad in [shards[1 - dist.get_rank()], untagged] + [own] * (dist.get_world_size() != 2):
        with pytest.raises(ValueError, match="layout"):
            optimizer.load_state_dict(bad)
    with pytest.raises(ValueError, match="layout"):
        DistributedFusedLAMB(awkward_params(device, [F32, BF16])[::-1]).load_state_dict(own)
    saved = optimizer.state_dict()
    for change, text in [
        ({"fp32_v": torch.zeros(1)}, "fp32_v has shape"),
        ({"fp32_v": saved["fp32_v"] - 1}, "fp32_v of parameter .* holds -1"),
        ({"fp32_p": saved["fp32_p"] + 1, "fp32_m": saved["fp32_m"] / 0}, "fp32_m of parameter .* holds nan"),
        ({"step": torch.tensor([-1])}, "whole number"),
    ]:
        with pytest.raises(ValueError, match=text):
            optimizer.load_state_dict(saved | change)
    assert_equal(optimizer.state_dict() | {"layout": 0}, saved | {"layout": 0})


def test_lamb_resumes_on_the_same_layout_and_no_other(processes, device):
    shards = processes.run(2, resume_lamb, device)
    assert shards[0].keys() == {"step", "fp32_p", "fp32_m", "fp32_v", "layout"}
    for ranks in (2, 1):
        processes.run(ranks, refuse_lamb_shards, shards, device)


def lamb_layout():
    return DistributedFusedLAMB(awkward_params(rank_device(), [F32, BF16])).state_dict()["layout"]


def test_lambs_layout_stays_that_of_earlier_releases(processes):
    assert processes.run(2, lamb_layout)[1] == "shard 1 of 2, parameters 538afb6580cc51bd"
