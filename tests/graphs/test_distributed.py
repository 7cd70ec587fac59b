"""Both entries under DistributedDataParallel. `pytest --nccl` runs these on NCCL ranks."""

import warnings

import pytest
import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard

import apex
from apex.optimizers import FusedAdam
from tests.graphs.cpu_pool import graphs_on
from tests.graphs.runs import batches, compare, network, with_graphs
from tests.processes import rank_device

WRAPPERS = {
    "plain": nn.parallel.DistributedDataParallel,
    "views": lambda model: nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True),
    "unused": lambda model: nn.parallel.DistributedDataParallel(model, find_unused_parameters=True),
    "apex": lambda model: apex.parallel.DistributedDataParallel(model),
}


def data(device, count):
    """The second rank has a short batch now and then, and runs it eagerly while the first replays."""
    rank = distributed.get_rank()
    with torch.device("cpu"):
        return [x * (1 + rank) for x in batches(device, count, [6] * 6 + [6 - 2 * rank])]


def train(wrapper, whole_step, accumulates):
    device = rank_device()

    def program(entry):
        model = network(device, dropout=0.2)
        if wrapper == "unused":
            model[2].spare = nn.Parameter(torch.ones(1, device=device))
        wrapped = WRAPPERS[wrapper](model if whole_step else entry(model))
        optimizer = FusedAdam(model.parameters(), lr=0.01)

        def train_step(x):
            if accumulates:
                with wrapped.no_sync():
                    wrapped(x * 2).square().mean().backward()
            loss = wrapped(x).square().mean()
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model[0].parameters(), 0.01)
            optimizer.step()
            optimizer.zero_grad()
            return loss, norm

        return list(map(entry(train_step) if whole_step else train_step, data(device, 9))), model.state_dict()

    with graphs_on(device), warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*runs without a CUDA graph")
        return compare(program, apex.capture if whole_step else with_graphs, replays=5)[1]["0.weight"].cpu()


@pytest.mark.parametrize(
    ("wrapper", "whole_step", "accumulates"),
    [
        *((name, whole_step, name == "plain") for name in ("plain", "views", "unused") for whole_step in (False, True)),
        ("apex", False, False),
    ],
)
def test_ranks_train_as_without_graphs(processes, wrapper, whole_step, accumulates):
    first, second = processes.run(2, train, wrapper, whole_step, accumulates)
    assert torch.equal(first, second)


def refused(case, whole_step):
    device = rank_device()

    def program(entry):
        model = network(device)[::2]
        if not whole_step:
            entry(model)
        if case == "FSDP":
            mesh = distributed.init_device_mesh(device, (2,))
            fully_shard(model[0], mesh=mesh)
            fully_shard(model, mesh=mesh)
        elif case == "apex.parallel":
            model = WRAPPERS["apex"](model)
        optimizer = FusedAdam(model.parameters())

        def train_step(x):
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            total = loss.detach()
            if case == "other ranks":
                distributed.all_reduce(total)
            return total

        return list(map(entry(train_step) if whole_step else train_step, data(device, 6)))

    with graphs_on(device), pytest.warns(UserWarning, match=case):
        compare(program, apex.capture if whole_step else with_graphs, replays=0)


@pytest.mark.parametrize(
    ("case", "whole_step"), [("FSDP", True), ("FSDP", False), ("other ranks", True), ("apex.parallel", True)]
)
def test_what_is_refused(processes, case, whole_step):
    processes.run(2, refused, case, whole_step)
