"""Each rank compares itself with a plain copy of the model that sees every rank's batch."""

import copy
import gc
import io
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from apex import amp
from apex.optimizers import FusedSGD
from apex.parallel import DistributedDataParallel, Reducer, convert_syncbn_model
from apex.parallel.distributed import flat_dist_call
from tests.processes import needs_deaths_noticed


class Stack(nn.Module):
    """Runs the layers that it is told to."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(4))

    def forward(self, x, route=range(4), checkpointed=False):
        for index in route:
            layer = self.layers[index]
            x = checkpoint(layer, x.requires_grad_(), use_reentrant=True) if checkpointed else layer(x).tanh()
        return x.square().mean()


def prepared(device=None, **options):
    """The wrapped model, a plain copy, and a batch for each rank."""
    plain = Stack().to(device)
    batches = torch.randn(dist.get_world_size(), 5, 3).to(device)
    return DistributedDataParallel(copy.deepcopy(plain), **options), plain, list(batches)


def mine(batches):
    return batches[dist.get_rank()]


def grads(model):
    return [param.grad for param in model.parameters()]


def backward_on_all(plain, batches, *args):
    for batch in batches:
        (plain(batch, *args) / len(batches)).backward()


def train_beside_one_process(device, options):
    def build(seed):
        torch.manual_seed(seed)
        layers = nn.Conv2d(2, 3, 2, bias=False), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 1)
        return nn.Sequential(*layers).to(device, torch.float64, memory_format=torch.channels_last)

    rank, world = dist.get_rank(), dist.get_world_size()
    wrapped, plain = DistributedDataParallel(convert_syncbn_model(build(rank)), **options), build(0)
    batches = torch.randn(3, 2 * world, 2, 3, 3, dtype=torch.float64).to(device)
    for model, rows in ((wrapped, slice(2 * rank, 2 * rank + 2)), (plain, slice(None))):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for step, batch in enumerate(batches):
            optimizer.zero_grad(set_to_none=step != 1)
            model(batch[rows]).square().mean().backward()
            optimizer.step()
    assert_close(wrapped.state_dict(), {f"module.{key}": value for key, value in plain.state_dict().items()})


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, {}),
        (4, {"message_size": 1}),
        (2, {"delay_allreduce": True, "allreduce_always_fp32": True}),
        (2, {"message_size": 10, "retain_allreduce_buffers": True, "gradient_predivide_factor": 3.0}),
    ],
)
def test_training_equals_one_process_on_the_whole_batch(processes, device, ranks, options):
    processes.run(ranks, train_beside_one_process, device, options)


def on_several_streams(device):
    wrapped, plain, batches = prepared(device, message_size=20)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        hidden = wrapped.module.layers[3](mine(batches)).tanh()
    torch.cuda.current_stream().wait_stream(side)
    wrapped(hidden, [0, 1, 2]).backward()
    backward_on_all(plain, batches, [3, 0, 1, 2])
    assert_close(grads(wrapped), grads(plain))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_gradients_from_several_streams(processes, backend):
    processes.run(2, on_several_streams, "cuda", backend=backend)


def reduced(values, device, dtype, **options):
    layer = nn.Linear(1, 1, bias=False).to(device, dtype)
    wrapped = DistributedDataParallel(layer, **options)
    wrapped(torch.tensor([mine(values)], device=device, dtype=dtype)).backward()
    assert layer.weight.grad.dtype == dtype
    return layer.weight.grad.item()


@pytest.mark.parametrize(
    ("dtype", "values", "options", "expected"),
    [
        (torch.bfloat16, [1, 5], {}, 3),
        (torch.float32, [1, 5], {"gradient_average": False}, 6),
        (torch.float32, [1, 5], {"gradient_average": False, "gradient_predivide_factor": 4}, 1.5),
        (torch.float16, [40000, 40000], {}, float("inf")),
        (torch.float16, [40000, 40000], {"gradient_predivide_factor": 2}, 40000),
        (torch.float16, [40000, 40000], {"allreduce_always_fp32": True}, 40000),
    ],
)
def test_arithmetic(processes, device, dtype, values, options, expected):
    assert processes.run(2, reduced, values, device, dtype, **options) == [expected] * 2


def follow_routes(device, options):
    """Every rank draws the routes of all. A layer may be left out by some ranks or by all, or used twice."""
    wrapped, plain, batches = prepared(device, **options)
    for step in range(12):
        routes = [torch.randint(4, (int(torch.randint(4, ())),)).tolist() for _ in batches]
        for model in (wrapped, plain) if step % 3 else ():
            model.zero_grad()
        wrapped(mine(batches).requires_grad_(), mine(routes)).backward()
        for batch, route in zip(batches, routes, strict=True):
            (plain(batch.requires_grad_(), route) / len(batches)).backward()
        assert_close(grads(wrapped), grads(plain))


@pytest.mark.parametrize(
    "options", [{"message_size": 1}, {"delay_allreduce": True}, {"message_size": 20, "retain_allreduce_buffers": True}]
)
def test_graphs_may_vary_by_rank_and_step(processes, device, options):
    processes.run(2, follow_routes, device, options)


def accumulates():
    wrapped, plain, batches = prepared()
    wrapped.disable_allreduce()
    wrapped(mine(batches)).backward()
    assert_close(grads(wrapped), list(torch.autograd.grad(plain(mine(batches)), list(plain.parameters()))))
    wrapped.enable_allreduce()
    wrapped(mine(batches), [1]).backward()
    backward_on_all(plain, batches)
    backward_on_all(plain, batches, [1])
    assert_close(grads(wrapped), grads(plain))


def reduces_every_backward():
    wrapped, plain, batches = prepared(message_size=1)
    loss = wrapped(mine(batches))
    loss.backward(retain_graph=True)
    loss.backward()
    wrapped.module(mine(batches)).backward()
    for _ in range(3):
        backward_on_all(plain, batches)
    assert_close(grads(wrapped), grads(plain))


def sums_once_under_reentrant_checkpoints():
    wrapped, plain, batches = prepared(message_size=1, gradient_average=False)
    wrapped(mine(batches), [0, 3, 1, 2, 3], True).backward()
    for batch in batches:
        plain(batch, [0, 3, 1, 2, 3], True).backward()
    assert_close(grads(wrapped), grads(plain))


def leaves_autograd_grad_local():
    wrapped, plain, batches = prepared()
    x = mine(batches).requires_grad_()
    with mock.patch.object(dist, "all_reduce", side_effect=AssertionError):
        assert_close(torch.autograd.grad(wrapped(x), x), torch.autograd.grad(plain(x), x))
        wrapped.requires_grad_(False)(x).backward()


def overlaps_backward():
    for delay, expected in ((False, 8), (True, 0)):
        wrapped, _, batches = prepared(message_size=1, delay_allreduce=delay)
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sent:
            x, early = mine(batches).requires_grad_(), []
            x.register_hook(lambda _, early=early, sent=sent: early.append(sent.call_count))
            wrapped(x).backward()
        assert sent.call_count == 8
        assert expected - 2 <= early[0] <= expected


def retains_flat_buffers():
    wrapped, _, batches = prepared(message_size=24, retain_allreduce_buffers=True)
    wrapped(mine(batches)).backward()
    assert [flat.shape for flat in wrapped.allreduce_buffers] == [(24,), (24,)]
    for flat in wrapped.allreduce_buffers:
        flat.fill_(7)
    assert all((grad == 7).all() for grad in grads(wrapped))


def follows_changes_to_the_model():
    plain, batches = Stack(), list(torch.randn(2, 5, 3, dtype=torch.float64))
    wrapped = DistributedDataParallel(copy.deepcopy(plain).requires_grad_(False))
    wrapped.requires_grad_()(mine(batches).float())
    wrapped.module.layers[1] = copy.deepcopy(plain.layers[1])
    for model in (wrapped.module, plain):
        model.double().layers[2].requires_grad_(False)
    wrapped(mine(batches)).backward()
    backward_on_all(plain, batches)
    assert_close(grads(wrapped), grads(plain))


def survives_a_failed_backward():
    wrapped, plain, batches = prepared(message_size=1)
    x = mine(batches).clone().requires_grad_()
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        wrapped(x).backward()
    wrapped.zero_grad()
    wrapped(mine(batches)).backward()
    backward_on_all(plain, batches)
    assert_close(grads(wrapped), grads(plain))


def can_be_copied_and_discarded():
    wrapped, plain, batches = prepared()
    backward_on_all(plain, batches)
    torch.save(wrapped, saved := io.BytesIO())
    for twin in (copy.deepcopy(wrapped), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)):
        twin(mine(batches)).backward()
        assert_close(grads(twin), grads(plain))
    inner = wrapped.module
    del wrapped
    gc.collect()
    with mock.patch.object(dist, "all_reduce", side_effect=AssertionError):
        inner(mine(batches)).backward()


def compiles():
    wrapped, plain, batches = prepared()
    torch.compile(wrapped, backend="aot_eager")(mine(batches)).backward()
    backward_on_all(plain, batches)
    assert_close(grads(wrapped), grads(plain))


def keeps_buffers_local():
    norm = nn.BatchNorm1d(1)
    norm.running_mean.fill_(dist.get_rank())
    DistributedDataParallel(norm).eval()(torch.ones(2, 1)).sum().backward()
    assert norm.running_mean.item() == dist.get_rank()


def refuses_what_it_cannot_reduce():
    with pytest.raises(RuntimeError, match="build the same model"):
        DistributedDataParallel(nn.Linear(2, 2 + dist.get_rank()))
    with pytest.raises(TypeError, match=r"weight is torch\.complex64"):
        DistributedDataParallel(nn.Linear(2, 2, dtype=torch.complex64))
    wrapped = DistributedDataParallel(nn.Embedding(3, 1, sparse=True))
    with pytest.raises(RuntimeError, match="sparse=False"):
        wrapped(torch.tensor([1])).sum().backward()


def reducer_averages_a_module():
    plain, batches, routes = Stack(), list(torch.randn(2, 5, 3)), [[0, 1], [1, 2]]
    torch.manual_seed(dist.get_rank())
    reducer = Reducer(model := Stack())
    assert_close(model.state_dict(), plain.state_dict())
    model(mine(batches), mine(routes)).backward()
    reducer.reduce()
    for batch, route in zip(batches, routes, strict=True):
        (plain(batch, route) / 2).backward()
    assert_close(grads(model), grads(plain))


def reducer_averages_tensors():
    def tensors(shift):
        return [torch.arange(6.0).view(2, 3).t() + shift, [torch.tensor(shift).half(), (torch.empty(0), None)]]

    reducer = Reducer(nested := tensors(2.0 * dist.get_rank()))
    assert_close(nested, tensors(2.0 * dist.get_rank()))
    reducer.reduce()
    assert_close(nested, tensors(1.0))


def flat_dist_call_passes_arguments():
    tensors = [torch.full((2,), dist.get_rank() + 1, dtype=dtype) for dtype in (torch.int64, torch.float32)]
    with pytest.raises(TypeError, match="cannot hold an average"):
        flat_dist_call(tensors, dist.all_reduce)
    flat_dist_call(tensors, dist.broadcast, (1,))
    assert [tensor.tolist() for tensor in tensors] == [[2, 2], [2, 2]]


@pytest.mark.parametrize(
    "case",
    [
        accumulates,
        reduces_every_backward,
        sums_once_under_reentrant_checkpoints,
        leaves_autograd_grad_local,
        overlaps_backward,
        retains_flat_buffers,
        follows_changes_to_the_model,
        survives_a_failed_backward,
        can_be_copied_and_discarded,
        compiles,
        keeps_buffers_local,
        refuses_what_it_cannot_reduce,
        reducer_averages_a_module,
        reducer_averages_tensors,
        flat_dist_call_passes_arguments,
    ],
)
def test_on_two_ranks(processes, case):
    processes.run(2, case)


def train_with_amp(device, level):
    """The weights after each step. Rank 1 alone overflows in the second."""
    torch.manual_seed(dist.get_rank())
    model = convert_syncbn_model(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))).to(device)
    optimizer = FusedSGD(model.parameters(), lr=0.1)
    history = []
    try:
        model, optimizer = amp.initialize(model, optimizer, opt_level=level, max_loss_scale=128.0, verbosity=0)
        model = DistributedDataParallel(model)
        for step in range(3):
            loss = model(torch.randn(6, 3, device=device)).float().square().mean()
            optimizer.zero_grad()
            with amp.scale_loss(loss * (1e30 if step == dist.get_rank() == 1 else 1), optimizer) as scaled:
                scaled.backward()
            optimizer.step()
            history.append(
                torch.cat([param.detach().float().flatten().cpu() for param in amp.master_params(optimizer)])
            )
    finally:
        amp.initialize(nn.Identity(), opt_level="O0", verbosity=0)  # ends O1's casts in this worker
    return torch.stack(history)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_overflow_on_one_rank_skips_the_step_on_all(processes, device, level):
    first, second = processes.run(2, train_with_amp, device, level)
    assert torch.equal(first, second)
    assert torch.equal(first[0], first[1])
    assert not torch.equal(first[1], first[2])


def outlive_the_last_rank():
    wrapped, _, batches = prepared()
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(1)
    with pytest.raises(RuntimeError):
        wrapped(mine(batches)).backward()
    return "raised"


@needs_deaths_noticed
def test_a_dead_rank_is_an_error(processes):
    assert processes.run(2, outlive_the_last_rank, backend="gloo", may_die=True) == ["raised", None]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, RuntimeError, "init_process_group"),
        ({"shared_param": True}, ValueError, "leave it out"),
        ({"message_size": [0]}, TypeError, "device_ids"),
        ({"gradient_predivide_factor": 0}, ValueError, "above 0"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        DistributedDataParallel(Stack(), **options)
