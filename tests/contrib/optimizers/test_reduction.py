"""How gradients get from backward into the sharded optimizers, against one process on the whole batch."""

import contextlib
import gc
import os
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from apex.contrib.optimizers import DistributedFusedAdam, DistributedFusedLAMB
from tests.contrib.optimizers import support
from tests.contrib.optimizers.support import TINY_BUCKETS, twin_networks
from tests.processes import needs_deaths_noticed

RULE = {"lr": 0.05, "weight_decay": 0.1, "eps": 0.1}  # with this eps, a gradient's size matters
MODES = [{}, {"overlap_grad_sync": False}, {"contiguous_grad_buffer": True}]


def compare(forward, device=None, micro_batches=1, postponed=None, prepare=lambda network: None, **options):
    """`forward(network, batch, rank, step)` gives a rank's output."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    ours, whole = twin_networks(device)
    prepare(ours)
    prepare(whole)
    optimizer = DistributedFusedAdam(ours.parameters(), **RULE, **TINY_BUCKETS, **options)
    peer = torch.optim.AdamW(whole.parameters(), **RULE)
    for step in range(3):
        optimizer.zero_grad()
        for param in whole.parameters():
            param.grad = torch.zeros_like(param) if param.requires_grad else None
        for micro, batches in enumerate(torch.randn(micro_batches, ranks, 5, 6).to(device)):
            waits = postponed is not None and micro < micro_batches - 1
            with optimizer.no_sync(**postponed) if waits else contextlib.nullcontext():
                forward(ours, batches[rank], rank, step + micro).square().mean().backward()
            for other, batch in enumerate(batches):
                (forward(whole, batch, other, step + micro).square().mean() / ranks).backward()
            dist.all_reduce(torch.zeros(3, device=device))  # as for logging: it must not be taken for a bucket
        optimizer.step()
        peer.step()
    torch.testing.assert_close(list(ours.parameters()), list(whole.parameters()))


def skip_a_layer(network, batch, rank, step):
    for index, layer in enumerate(network):
        batch = batch if index == (rank + step) % len(network) else layer(batch)
    return batch


def checkpointed(network, batch, rank, step):
    """A shared layer's second gradient comes after its bucket has left on one rank, and before on the other."""
    batch = batch.clone().requires_grad_()
    for layer in [network[2], network[2], *network[3 + rank % 2 :]]:
        batch = checkpoint(layer, batch, use_reentrant=True)
    return batch


def tie_and_freeze(network):
    network[3].weight = network[0].weight
    network[1].requires_grad_(False)


def vary_the_graph(device):
    for options in MODES:
        compare(skip_a_layer, device, **options)
        compare(skip_a_layer, device, prepare=tie_and_freeze, **options)
        compare(checkpointed, device, **options)


def accumulate(device):
    for options in MODES:
        for postponed in (None, {}, {"greedy_grad_copy": True}):
            compare(skip_a_layer, device, 3, postponed, **options)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("check", [vary_the_graph, accumulate])
def test_unused_shared_frozen_and_accumulated_gradients(processes, device, check, ranks):
    processes.run(ranks, check, device)


def test_four_ranks_that_each_leave_out_another_layer(processes):
    processes.run(4, compare, skip_a_layer, micro_batches=2)


def watch_the_traffic():
    network, _ = twin_networks()
    optimizer, events = DistributedFusedAdam(network.parameters(), **TINY_BUCKETS), []
    batch = torch.randn(5, 6, requires_grad=True)
    with support.recording(events):
        with optimizer.no_sync():
            network(batch).sum().backward()
        assert all(param.grad is not None for param in network.parameters())
        with optimizer.no_sync(greedy_grad_copy=True):
            network(batch).sum().backward()
        assert all(param.grad is None for param in network.parameters())
        assert not events
        hidden = network[0](batch)
        hidden.register_hook(lambda _: events.append("first layer"))
        network[1:](hidden).sum().backward()
        sends = events.count("send")
        assert 2 <= events.index("first layer") < sends
        optimizer.step()
        assert events.count("send") == sends
        events.clear()
        for layer in network:
            batch = checkpoint(layer, batch, use_reentrant=True)
        batch.sum().backward()
        assert len(events) == sends


def test_buckets_leave_during_backward_and_only_once(processes):
    processes.run(2, watch_the_traffic)


def mean_gradient(optimizer):
    """With no momentum, the first moment is the last gradient."""
    optimizer.step()
    return optimizer.state_dict()["state"][0]["exp_avg"].tolist()


def give_gradients_by_hand():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    weight = torch.zeros(2, requires_grad=True)
    optimizer = DistributedFusedAdam([weight], betas=(0.0, 0.0))
    given = torch.tensor([1.0, 2.0]) * ranks
    if rank == 0:  # the others have none at all
        weight.grad = given
    optimizer.grad_sync()
    given.zero_()
    assert mean_gradient(optimizer) == [1, 2]
    weight.grad = torch.ones(2).to_sparse()
    assert mean_gradient(optimizer) == [2, 3]
    optimizer.zero_grad()
    assert mean_gradient(optimizer) == [0, 0]

    weight = torch.zeros(2, dtype=torch.bfloat16, requires_grad=True)
    optimizer = DistributedFusedAdam([weight], betas=(0.0, 0.0), contiguous_grad_buffer=True)
    main_grad = optimizer.grad_buffer_view(weight)
    for _ in range(2):
        optimizer.zero_grad()
        assert weight.grad is None
        main_grad += 1
        weight.sum().backward()
        main_grad += 2**-10
        assert mean_gradient(optimizer) == [2 + 2**-10] * 2

    weight = torch.zeros(2)
    optimizer = DistributedFusedAdam([weight], betas=(0.0, 0.0), contiguous_grad_buffer=True)
    weight.grad = torch.ones(2)
    assert mean_gradient(optimizer) == [1, 1]
    weight.requires_grad_()
    optimizer.zero_grad()
    assert weight.grad is optimizer.grad_buffer_view(weight)
    (3 * weight).sum().backward()
    assert weight.grad is None
    assert mean_gradient(optimizer) == [3, 3]


@pytest.mark.parametrize("ranks", [1, 2])
def test_gradients_given_by_hand_or_through_the_buffer(processes, ranks):
    processes.run(ranks, give_gradients_by_hand)


def change_a_borrowed_gradient():
    weight, grad = torch.zeros(2, requires_grad=True), torch.ones(2)
    optimizer = DistributedFusedAdam([weight], betas=(0.0, 0.0))
    weight.grad = grad
    optimizer.step()
    weight.grad = grad.mul_(3)
    with pytest.raises(RuntimeError, match="zero_grad"):
        optimizer.step()
    optimizer.zero_grad()
    weight.grad = grad.fill_(3)
    assert mean_gradient(optimizer) == [3, 3]


def test_one_rank_notices_that_an_accumulated_tensor_has_changed(processes):
    processes.run(1, change_a_borrowed_gradient)


def replace_the_optimizer():
    weight = torch.zeros(2, requires_grad=True)
    old, new = (DistributedFusedAdam([weight], betas=(0.0, 0.0)) for _ in range(2))
    weight.sum().backward()
    with pytest.raises(RuntimeError, match="a newer DistributedFusedAdam"):
        old.step()
    assert mean_gradient(new) == [1, 1]
    alive = weakref.ref(new)
    del new
    gc.collect()
    weight.sum().backward()
    assert alive() is None
    assert weight.grad.tolist() == mean_gradient(old) == [1, 1]


def test_the_newest_optimizer_gets_the_gradients_while_it_lives(processes):
    processes.run(2, replace_the_optimizer)


def recover_from_a_failed_backward():
    network, _ = twin_networks()
    optimizer = DistributedFusedAdam(network.parameters(), **TINY_BUCKETS)
    batch = torch.randn(5, 6)
    network(batch).sum().backward()
    want = optimizer.grad_norm()
    hidden = network[:2](batch)
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        network[2:](hidden).sum().backward()
    optimizer.zero_grad()
    network(batch).sum().backward()
    assert optimizer.grad_norm() == want


def test_zero_grad_recovers_from_a_failed_backward(processes):
    processes.run(2, recover_from_a_failed_backward)


def outlive_a_rank():
    networks = twin_networks()
    optimizers = DistributedFusedAdam(networks[0].parameters()), DistributedFusedLAMB(networks[1].parameters())
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(1)
    for network, optimizer in zip(networks, optimizers, strict=True):
        with pytest.raises(RuntimeError):
            optimizer.step(network(torch.randn(5, 6)).sum().backward)
    return "raised"


@needs_deaths_noticed
def test_a_dead_rank_is_an_error(processes):
    assert processes.run(2, outlive_a_rank, backend="gloo", may_die=True, timeout=60) == ["raised", None]


@pytest.mark.parametrize("kind", [DistributedFusedAdam, DistributedFusedLAMB])
def test_a_missing_process_group_is_an_error(kind):
    with pytest.raises(RuntimeError, match="init_process_group"):
        kind([torch.ones(1, requires_grad=True)])
