"""A step inside a CUDA graph, and what changes between its replays."""

import copy

import pytest
import torch

from apex import amp
from apex.contrib import optimizers as older
from apex.optimizers import FusedAdam
from tests.optimizers.table import (
    MIXED_LAMB,
    assert_equal,
    clones,
    every_class,
    make_params,
    random_grads,
    set_grads,
    take_step,
    with_masters,
)


def captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph


def capturable(entry, dtype):
    return with_masters(entry, dtype) | ({} if entry in MIXED_LAMB else {"capturable": True})


def addresses_of(optimizer):
    return {value.data_ptr() for state in optimizer.state.values() for value in state.values()}


def warmed(step):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)


@pytest.mark.gpu
@every_class
@pytest.mark.parametrize("is_hooked", [False, True])
def test_replays_equal_eager_steps_through_schedules_overflows_and_loads(entry, is_hooked):
    factor = torch.ones((), device="cuda")

    def start(params):
        groups = [{"params": params[:2]}, {"params": params[2:]}]
        optimizer = entry.build(groups, **capturable(entry, torch.float16))
        scaler, schedule = torch.amp.GradScaler(init_scale=4.0), torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        if is_hooked:
            optimizer.register_step_pre_hook(lambda *_: torch.nn.utils.clip_grad_value_(params[0], 0.5))

        def step():
            optimizer.zero_grad()
            scaler.scale(sum(param.float().square().sum() for param in params) * factor).backward()
            scaler.step(optimizer)
            scaler.update()

        return optimizer, schedule, step

    params = make_params("cuda", (torch.float32, torch.float32, torch.float16))
    copies = clones(params)
    (optimizer, schedule, step), (eager, eager_schedule, eager_step) = start(params), start(copies)
    warmed(step)
    eager_step()
    graph = captured(step)
    for event in ("", "overflow", "weights", "eager", ""):
        factor.fill_(torch.inf if event == "overflow" else 1)
        for tensors, scheduler in ((params, schedule), (copies, eager_schedule)):
            scheduler.step()
            if event == "weights":
                torch.nn.init.constant_(tensors[5], 3)
        (step if event == "eager" else graph.replay)()
        eager_step()
        torch.testing.assert_close(params, copies)
    counts = [[int(group.get("step", 0)) for group in each.param_groups] for each in (optimizer, eager)]
    assert counts[0] == counts[1]


@pytest.mark.gpu
@pytest.mark.parametrize("keeper", ["optimizer", "amp"])
def test_weights_loaded_after_a_capture_survive_its_replays(keeper):
    model, inputs = torch.nn.Linear(16, 4).cuda(), torch.randn(4, 16, device="cuda").half()
    if keeper == "amp":
        optimizer = FusedAdam(model.parameters(), capturable=True)
        amp.initialize(model, optimizer, opt_level="O2", max_loss_scale=4, verbosity=0)
    else:
        optimizer = FusedAdam(model.half().parameters(), capturable=True, master_weights=True)
        amp.initialize([], enabled=False)

    def step():
        optimizer.zero_grad()
        with amp.scale_loss(model(inputs).mean(), optimizer) as loss:
            loss.backward()
        optimizer.step()

    warmed(step)
    graph = captured(step)
    model.load_state_dict({name: torch.full_like(value, 2) for name, value in model.state_dict().items()})
    for _ in range(10):
        graph.replay()
    assert model.bias.tolist() == pytest.approx([1.99] * 4, abs=1e-3)


@every_class
@pytest.mark.parametrize("steps_saved", [0, 2])
def test_a_checkpoint_loads_into_the_state_that_a_graph_holds(entry, steps_saved, device):
    options = capturable(entry, torch.bfloat16)
    params = make_params(device, (torch.bfloat16, torch.float32))
    copies, grads = clones(params), random_grads(params)
    optimizer, eager = (entry.build(tensors, max_grad_norm=9.0, **options) for tensors in (params, copies))
    set_grads(optimizer, grads)
    if device.type == "cuda":
        warmed(optimizer.step)
        step = captured(optimizer.step).replay
    else:
        optimizer.step()
        optimizer._was_captured, step = True, optimizer.step
    eager.param_groups[0]["lr"].fill_(0.01)
    for _ in range(steps_saved):
        take_step(eager, random_grads(params))
    addresses = addresses_of(optimizer)
    optimizer.load_state_dict(copy.deepcopy(eager.state_dict()))
    assert addresses_of(optimizer) == addresses
    for param, other in zip(params, copies, strict=True):
        param.detach().copy_(other.detach())
    step()
    take_step(eager, grads)
    assert_equal(params, copies)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_the_older_adam_refuses_a_capture():
    params = make_params("cuda")
    optimizer = older.FusedAdam(params)
    take_step(optimizer, random_grads(params))
    with pytest.raises(RuntimeError, match=r"use apex\.optimizers\.FusedAdam"):
        captured(optimizer.step)
