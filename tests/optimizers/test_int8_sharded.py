"""Moments in 8 bits under FSDP2, with uneven and empty shards."""

import copy

import pytest
import torch
import torch.distributed as dist

from apex.optimizers import FusedAdam
from tests.optimizers.table import assert_equal
from tests.optimizers.test_int8_moments import KEYS, coded_adam, moments_of
from tests.optimizers.test_sharded import only_on, whole_of
from tests.processes import rank_device

LR = 0.01


def twin_networks():
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    whole = torch.nn.Sequential(torch.nn.Linear(20, 13), torch.nn.Linear(13, 1)).to(rank_device())
    return whole, fully_shard(copy.deepcopy(whole), mesh=dist.init_device_mesh(rank_device(), (dist.get_world_size(),)))


def train(model, optimizer, steps):
    for step in steps:
        batch = torch.randn(8, 20, generator=torch.Generator().manual_seed(step), device="cpu")
        model(batch.to(rank_device())).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def saved_moments(optimizer):
    return [state[key].full_tensor().float() for state in optimizer.state_dict()["state"].values() for key in KEYS]


def assert_coded_again(got, want):
    """Other blocks have other codes."""
    for moment, exact in zip(got, want, strict=True):
        assert (moment - exact).norm() <= 0.03 * exact.norm()


def follow_one_process(backend):
    whole, sharded = twin_networks()
    optimizer = coded_adam(sharded.parameters(), lr=LR, max_grad_norm=0.5)
    with only_on(backend, rank_device()):
        train(sharded, optimizer, range(5))
    train(whole, FusedAdam(whole.parameters(), lr=LR, max_grad_norm=0.5), range(5))
    torch.testing.assert_close(whole_of(sharded.parameters()), list(whole.parameters()), rtol=0, atol=LR / 4)
    weight = sharded[0].weight
    assert optimizer.state[weight]["exp_avg"].nbytes <= weight.to_local().numel() * 1.125 + 36


@pytest.mark.parametrize("backend", ["native", "portable"])
def test_it_follows_unsharded_fp32_moments(processes, backend):
    processes.run(2, follow_one_process, backend)


def load_whole_checkpoints():
    for kind in (coded_adam, FusedAdam):
        whole, sharded = twin_networks()
        train(whole, earlier := kind(whole.parameters(), lr=LR), range(3))
        optimizer = coded_adam(sharded.parameters())
        optimizer.load_state_dict(earlier.state_dict())
        exact = [moment for param in whole.parameters() for moment in moments_of(earlier, param)]
        assert_coded_again(saved_moments(optimizer), exact)
        train(sharded, optimizer, [3])
        usual = FusedAdam(sharded.parameters())
        usual.load_state_dict(optimizer.state_dict())
        assert_equal(saved_moments(usual), saved_moments(optimizer))
        train(sharded, usual, [4])


def refuse_a_pending_sum():
    from torch.distributed.tensor import DTensor, Partial, Replicate

    mesh = dist.init_device_mesh(rank_device(), (2,))
    weight = DTensor.from_local(torch.ones(5), mesh, [Replicate()]).requires_grad_()
    weight.grad = DTensor.from_local(torch.ones(5), mesh, [Partial()])
    with pytest.raises(RuntimeError, match=r"moment_dtype=torch\.int8 cannot round"):
        coded_adam([weight]).step()


@pytest.mark.parametrize("check", [load_whole_checkpoints, refuse_a_pending_sum])
def test_on_two_ranks(processes, check):
    processes.run(2, check)


def use_a_distributed_checkpoint(folder, resumes, is_flat):
    """Three steps and a save, or a load; then the moments, and the weights after three more steps."""
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

    model, options = twin_networks()[1], StateDictOptions(flatten_optimizer_state_dict=is_flat)
    optimizer = coded_adam(model.parameters(), lr=LR)
    if not resumes:
        train(model, optimizer, range(3))
    saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, options=options), strict=True))
    (checkpoint.load if resumes else checkpoint.save)(saved, checkpoint_id=folder)
    if resumes:
        parts = {"model_state_dict": saved["model"], "optim_state_dict": saved["optimizer"]}
        set_state_dict(model, optimizer, **parts, options=options)
    moments = saved_moments(optimizer)
    train(model, optimizer, range(3, 6))
    return moments, [weight.detach() for weight in whole_of(model.parameters())]


@pytest.mark.parametrize("is_flat", [False, True])
def test_a_distributed_checkpoint_resumes_exactly_and_reshards(processes, tmp_path, is_flat):
    pytest.importorskip("numpy", reason="torch.distributed.checkpoint needs it")
    unbroken, resumed, resharded = (
        processes.run(ranks, use_a_distributed_checkpoint, tmp_path, resumes, is_flat)[0]
        for ranks, resumes in [(2, False), (2, True), (3, True)]
    )
    assert_equal(resumed, unbroken)
    assert_coded_again(resharded[0], unbroken[0])
    torch.testing.assert_close(resharded[1], unbroken[1], rtol=0, atol=LR / 4)
