"""A step inside a CUDA graph, and what changes between its replays."""

import copy

import pytest
import torch

from apex import amp
from apex._step.replay import Replay
from apex.contrib import optimizers as older
from apex.optimizers import FusedAdam, FusedLAMB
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


def captured(step, context=torch.enable_grad):
    graph = torch.cuda.CUDAGraph()
    with context(), torch.cuda.graph(graph):
        step()
    return graph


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
        groups = [{"params": params[:2]}, {"params": []}, {"params": params[2:]}]
        optimizer = entry.build(groups, **with_masters(entry, torch.float16))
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
    replay = Replay(optimizer)
    graph, key = captured(step, replay.capturing), replay.key()
    for event in ("", "overflow", "weights", "eager", "count", ""):
        factor.fill_(torch.inf if event == "overflow" else 1)
        for tensors, stepped, scheduler in ((params, optimizer, schedule), (copies, eager, eager_schedule)):
            scheduler.step()
            if event == "weights":
                torch.nn.init.constant_(tensors[5], 3)
            if event == "count" and "step" in stepped.param_groups[0]:
                stepped.param_groups[0]["step"] = 40
        if event == "eager":
            step()
        else:
            assert replay.key() == key
            replay.before()
            graph.replay()
            replay.after()
        eager_step()
        torch.testing.assert_close(params, copies)
    counts = [[int(group.get("step", 0)) for group in each.param_groups] for each in (optimizer, eager)]
    assert counts[0] == counts[1]


@pytest.mark.gpu
@pytest.mark.parametrize("is_guarded", [False, True])
@pytest.mark.parametrize("keeper", ["optimizer", "amp"])
def test_weights_loaded_after_a_capture_survive_its_replays(keeper, is_guarded):
    model, inputs = torch.nn.Linear(16, 4).cuda(), torch.randn(4, 16, device="cuda").half()
    if keeper == "amp":
        optimizer = FusedAdam(model.parameters(), capturable=not is_guarded)
        amp.initialize(model, optimizer, opt_level="O2", max_loss_scale=4, verbosity=0)
    else:
        optimizer = FusedAdam(model.half().parameters(), capturable=not is_guarded, master_weights=True)
        amp.initialize([], enabled=False)

    def step():
        optimizer.zero_grad()
        with amp.scale_loss(model(inputs).mean(), optimizer) as loss:
            loss.backward()
        optimizer.step()

    warmed(step)
    replay = Replay(optimizer) if is_guarded else None
    graph = captured(step, replay.capturing) if replay else captured(step)
    model.load_state_dict({name: torch.full_like(value, 2) for name, value in model.state_dict().items()})
    for _ in range(10):
        if replay:
            replay.before()
        graph.replay()
    assert model.bias.tolist() == pytest.approx([1.99] * 4, abs=1e-3)


@every_class
@pytest.mark.parametrize("steps_saved", [0, 2])
def test_a_checkpoint_loads_into_the_state_that_a_graph_holds(entry, steps_saved, device):
    options = with_masters(entry, torch.bfloat16) | ({} if entry in MIXED_LAMB else {"capturable": True})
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
    key = Replay(optimizer).key()
    optimizer.load_state_dict(copy.deepcopy(eager.state_dict()))
    assert Replay(optimizer).key() == key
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


@every_class
def test_a_held_step_reads_the_rate_and_count_that_were_pushed(entry, device):
    params = make_params(device)
    copies = clones(params)
    optimizer, eager = entry.build(params), entry.build(copies)
    replay = None
    for rate, count in [(0.05, 0), (0.02, 1), (0.01, 30)]:
        grads = random_grads(params)
        for group in (optimizer.param_groups[0], eager.param_groups[0]):
            group.update(lr=rate, **{"step": count} if "step" in group else {})
        take_step(eager, grads)
        if replay is None:
            take_step(optimizer, grads)
            replay = Replay(optimizer)
            continue
        with replay.capturing():
            optimizer.param_groups[0]["lr"] = 100.0  # as a graph would not, the step must not see it
            take_step(optimizer, grads)
    torch.testing.assert_close(params, copies)


def test_the_key_changes_with_what_a_graph_freezes():
    params = make_params("cpu")
    optimizer = FusedLAMB(params)
    take_step(optimizer, random_grads(params))
    replay, group = Replay(optimizer), optimizer.param_groups[0]
    keys = [replay.key()]
    group["lr"] = 0.5
    optimizer.step()
    assert replay.key() == keys[0]
    held = list(optimizer.state.values())
    for change in (
        lambda: group.update(betas=(0.5, 0.9)),
        lambda: setattr(optimizer, "max_grad_norm", 3.0),
        lambda: setattr(params[0], "data", params[0].data.clone()),
        lambda: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
        lambda: optimizer.add_param_group({"params": [torch.ones(1)]}),
    ):
        change()
        keys.append(replay.key())
    assert len(set(keys)) == 6
    del held
    kinds = FusedAdam, older.FusedAdam, torch.optim.Adam
    assert [Replay.serves(kind(params)) for kind in kinds] == [True, False, False]
