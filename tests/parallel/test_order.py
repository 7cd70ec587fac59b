"""Ranks must pair the right messages, whatever else uses their group and whichever way each takes through the model."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from apex.contrib.optimizers import DistributedFusedAdam
from apex.parallel import DistributedDataParallel, SyncBatchNorm
from tests.contrib.optimizers.support import TINY_BUCKETS, recording, twin_networks

RULE = {"lr": 0.05, "eps": 0.1}


class Sharded:
    def __init__(self, part, **options):
        self.optimizer = DistributedFusedAdam(part.parameters(), **RULE, **TINY_BUCKETS, **options)


class Wrapped:
    def __init__(self, part):
        self.wrapper = DistributedDataParallel(part, message_size=1)
        self.optimizer = torch.optim.Adam(part.parameters(), **RULE)


def compare(ours, whole, trainers, loss_of, whole_loss_of=None, steps=3):
    """`loss_of(network, batch, rank, step)` is a rank's loss."""
    peer = torch.optim.Adam(whole.parameters(), **RULE)
    for step in range(steps):
        batches = torch.randn(2, 5, 6)
        for network in (ours, whole):
            network.zero_grad()
            for param in network.parameters():
                param.grad = torch.zeros_like(param)
        loss_of(ours, batches[dist.get_rank()], dist.get_rank(), step).backward()
        if whole_loss_of:
            whole_loss_of(whole, batches, step).backward()
        else:
            (sum(loss_of(whole, batch, rank, step) for rank, batch in enumerate(batches)) / 2).backward()
        for trainer in trainers:
            trainer.optimizer.step()
        peer.step()
    assert_close(list(ours.parameters()), list(whole.parameters()))


def share_a_group(kinds):
    """The ranks reach the two halves in opposite orders, and each leaves out another layer."""

    def loss_of(network, batch, rank, step):
        for index in [each for each in (range(4), range(3, -1, -1))[rank] if each != (rank + step) % 4]:
            batch = network[index](batch)
        return batch.square().mean()

    ours, whole = twin_networks()
    compare(ours, whole, [kind(part) for kind, part in zip(kinds, (ours[:2], ours[2:]), strict=True)], loss_of, steps=4)


@pytest.mark.parametrize("kinds", [(Sharded, Sharded), (Wrapped, Wrapped), (Sharded, Wrapped), (Wrapped, Sharded)])
def test_two_on_one_group(processes, kinds):
    processes.run(2, share_a_group, kinds)


def reach_one_optimizer_each():
    ours, whole = twin_networks(layers=2)
    trainers = [Sharded(layer) for layer in ours]
    compare(ours, whole, trainers, lambda network, batch, rank, step: network[(rank + step) % 2](batch).square().mean())


def overlap_after_a_predecessor():
    first, second = twin_networks()
    old, new, events = Sharded(first), Sharded(second), []
    new.optimizer.step()
    new.optimizer.zero_grad()
    with recording(events):
        second(torch.ones(6)).sum().backward()
    assert events
    assert old.optimizer.grad_norm() == 0


def repeat_a_failed_backward():
    for kind in (Wrapped, Sharded):
        ours, whole = twin_networks()

        def loss_of(network, batch, rank, step, ours=ours):
            loss = network(batch).square().mean()
            if network is ours:
                failure = ours[step].weight.register_hook(lambda _: 1 / 0)
                with pytest.raises(ZeroDivisionError):
                    loss.backward(retain_graph=True)
                failure.remove()
                ours.zero_grad()
            return loss

        compare(ours, whole, [kind(ours)], loss_of)


def share_a_weight_on_one_rank():
    def loss_of(network, batch, rank, step):
        batch = batch.clone().requires_grad_()
        for layer in [*[network[3]] * rank, *network]:
            batch = checkpoint(layer, batch, use_reentrant=True)
        return batch.square().mean()

    for kind in (Wrapped, Sharded):
        dist.barrier()
        ours, whole = twin_networks()
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            compare(ours, whole, [kind(ours)], loss_of)


def begin_to_share_a_weight_later():
    def loss_of(network, batch, rank, step):
        batch = batch.clone().requires_grad_()
        for layer in [*[network[3]] * step, *network]:
            batch = checkpoint(layer, batch, use_reentrant=True)
        return batch.square().mean()

    for kind in (Wrapped, Sharded):
        ours, whole = twin_networks()
        with pytest.warns(RuntimeWarning, match="use_reentrant=False"):
            compare(ours, whole, [kind(ours)], loss_of)


def write_to_the_buffer_unseen():
    for writer in (dist.all_reduce, lambda view: view.data.mul_(1 + 2 * dist.get_rank())):
        weight = torch.zeros(1024, requires_grad=True)
        optimizer = DistributedFusedAdam([weight], contiguous_grad_buffer=True)
        for _ in range(4):
            optimizer.zero_grad()
            weight.sum().backward()
            writer(optimizer.grad_buffer_view(weight))
            assert optimizer.grad_norm().item() == pytest.approx(64)
            optimizer.step()


def add_a_gradient_on_one_rank():
    weight = torch.zeros(4, requires_grad=True)
    optimizer = DistributedFusedAdam([weight])
    for _ in range(4):
        optimizer.zero_grad()
        weight.sum().backward()
        if dist.get_rank() == 0:
            weight.grad = torch.full_like(weight, 2)
        assert optimizer.grad_norm().item() == pytest.approx(4)
        optimizer.step()


@pytest.mark.parametrize(
    "case",
    [
        reach_one_optimizer_each,
        overlap_after_a_predecessor,
        repeat_a_failed_backward,
        share_a_weight_on_one_rank,
        begin_to_share_a_weight_later,
        write_to_the_buffer_unseen,
        add_a_gradient_on_one_rank,
    ],
)
def test_on_two_ranks(processes, case):
    processes.run(2, case)


def begin_to_write_unseen_later():
    weight = torch.zeros(4, requires_grad=True)
    optimizer = DistributedFusedAdam([weight], contiguous_grad_buffer=True)
    view = optimizer.grad_buffer_view(weight)
    for _ in range(3):
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()
    view.data.neg_()
    with pytest.raises(RuntimeError, match="no_sync"):
        optimizer.step()


def test_an_unseen_write_that_begins_later_is_an_error(processes):
    processes.run(2, begin_to_write_unseen_later, backend="gloo")  # on a GPU the error ends the process


def normalize_across_ranks(kind, norm, device):
    """One rank leaves out the last layer, so its buckets would leave after the norm's own message."""
    with torch.device(device):
        linears = [nn.Linear(6, 6, bias=False) for _ in range(2)]
        ours = nn.Sequential(linears[0], norm(6), linears[1])
        whole = nn.Sequential(copy.deepcopy(linears[0]), nn.BatchNorm1d(6), copy.deepcopy(linears[1]))

        def head(network, hidden, rank, step):
            return (network[2](hidden) if (rank + step) % 2 else hidden).sin().mean()

        def whole_loss_of(network, batches, step):
            hidden = network[:2](batches.flatten(0, 1)).chunk(2)
            return sum(head(network, own, rank, step) for rank, own in enumerate(hidden)) / 2

        compare(ours, whole, [kind(ours)], lambda net, batch, *more: head(net, net[:2](batch), *more), whole_loss_of)


@pytest.mark.parametrize("kind", [Wrapped, Sharded])
@pytest.mark.parametrize("norm", [SyncBatchNorm, nn.SyncBatchNorm])
def test_a_norm_that_communicates_during_backward(processes, device, kind, norm):
    if norm is nn.SyncBatchNorm and device.type == "cpu":
        pytest.skip("torch's layer needs a GPU")
    processes.run(2, normalize_across_ranks, kind, norm, device)
