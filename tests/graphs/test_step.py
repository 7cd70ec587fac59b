"""apex.capture trains exactly as the function does by itself."""

import copy
import dataclasses
import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

import apex
from apex._graphs import chooser
from apex.optimizers import FusedAdam, FusedLAMB, FusedSGD
from apex.parallel.LARC import LARC
from tests.graphs.runs import batches, compare, counting, network

OPTIMIZERS = {
    "FusedAdam": functools.partial(FusedAdam, lr=0.01),
    "capturable": functools.partial(FusedAdam, lr=0.01, capturable=True),
    "FusedLAMB": functools.partial(FusedLAMB, lr=0.01),
    "FusedSGD": functools.partial(FusedSGD, lr=0.01, momentum=0.9),
    "AdamW": functools.partial(torch.optim.AdamW, lr=0.01),
    "fused AdamW": functools.partial(torch.optim.AdamW, lr=0.01, fused=True),
    "LARC": lambda params: LARC(torch.optim.SGD(params, lr=0.01, weight_decay=0.1)),
}


def plain_step(model, optimizer):
    def train_step(x):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return train_step


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("inside", [False, True])
def test_schedules_and_dropout(device, name, inside):
    def program(capture):
        model = network(device, dropout=0.3)
        optimizer = OPTIMIZERS[name](model.parameters())
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12)  # it moves the momentum too

        @capture
        def step(x):
            loss = model(x).square().mean()
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            if inside:
                scheduler.step()
            optimizer.zero_grad()
            return {"loss": loss, "norm": norm}

        results = []
        for x in batches(device, 9):
            results.append(step(x))
            if not inside:
                scheduler.step()
            optimizer.param_groups[0]["weight_decay"] += 0.01
        return results, model.state_dict(), scheduler.last_epoch

    compare(program, replays=6, captures=1)


@pytest.mark.parametrize("name", ["FusedAdam", "AdamW", "fused AdamW"])
@pytest.mark.parametrize("clips", [False, True])
def test_loss_scaling_skips_and_recovers(device, name, clips):
    def program(capture):
        model = network(device)[::2]
        optimizer = OPTIMIZERS[name](model.parameters())
        scaler = torch.amp.GradScaler(device.type, init_scale=256.0, growth_interval=3)

        @capture
        def step(x, factor):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.float16):
                loss = model(x).float().square().mean()
            scaler.scale(loss * factor).backward()
            if clips:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()

        history = []
        for number, x in enumerate(batches(device, 10)):
            step(x, torch.tensor(1e30 if number in (1, 6) else 1.0, device=device))
            history.append((scaler.get_scale(), model[0].weight.detach().clone()))
        return history

    history = compare(program, replays=6, captures=1)
    assert history[6][0] == history[5][0] / 2
    assert torch.equal(history[6][1], history[5][1])
    assert not torch.equal(history[7][1], history[6][1])


@pytest.mark.parametrize("place", ["first", "before backward", "last", "outside"])
@pytest.mark.parametrize("how", ["optimizer", "model", "zeros", "by hand"])
def test_wherever_and_however_gradients_are_cleared(device, place, how):
    def program(capture):
        model = network(device)
        optimizer = FusedAdam(model.parameters(), max_grad_norm=0.1)

        def clear(now):
            if now == place and how == "by hand":
                for param in model.parameters():
                    param.grad = None
            elif now == place:
                (model if how == "model" else optimizer).zero_grad(set_to_none=how != "zeros")

        @capture
        def step(x):
            clear("first")
            loss = model(x).square().mean()
            clear("before backward")
            loss.backward()
            model[0].weight.grad *= 2
            optimizer.step()
            last = model[4].weight.grad.clone()
            clear("last")
            return loss, last, optimizer.grad_norm

        results = []
        for x in batches(device, 7):
            results += [step(x), copy.deepcopy([param.grad for param in model.parameters()])]
            clear("outside")
        return results, model.state_dict()

    compare(program, replays=4, captures=1)


@pytest.mark.parametrize("inside", [False, True])
def test_accumulation(device, inside):
    def program(capture):
        model = network(device, dropout=0.2)
        optimizer = FusedAdam(model.parameters())

        @capture
        def step(parts, *, update):
            for x in parts:
                model(x).square().mean().backward()
            if not update:
                return None
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
            return norm

        data = batches(device, 21)
        parts = [[x, x * 2, x + 1] if inside else [x] for x in data]
        return [step(each, update=number % 3 == 2) for number, each in enumerate(parts)], model.state_dict()

    compare(program, replays=12)


def test_gradients_that_the_program_keeps_stay_as_they_were(device):
    def program(capture):
        model = network(device)
        optimizer = FusedAdam(model.parameters())
        step = capture(lambda x: model(x).square().mean().backward())
        kept = []
        for x in batches(device, 12):
            step(x)
            kept += [model[0].weight.grad, model[4].weight.grad.detach()[0]]
            optimizer.step()
            optimizer.zero_grad()
        return kept

    compare(program, replays=7, captures=2)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_two_models_and_optimizers(device, set_to_none):
    def program(capture):
        maker, critic = nn.Linear(8, 8).to(device), network(device)
        first, second = FusedAdam(maker.parameters()), FusedAdam(critic.parameters())

        @capture
        def step(x):
            fake = maker(torch.randn_like(x))
            (critic(x).mean() - critic(fake.detach()).mean()).backward()
            second.step()
            second.zero_grad(set_to_none)
            first.zero_grad(set_to_none)
            critic.requires_grad_(False)
            critic(fake).mean().backward()
            critic.requires_grad_(True)
            first.step()

        for x in batches(device, 7):
            step(x)
        return maker.state_dict(), critic.state_dict()

    compare(program, replays=4)


def replace_weight(model, optimizer):
    model[4].weight = nn.Parameter(model[4].weight.detach() * 0.5)
    optimizer.add_param_group({"params": [model[4].weight]})


def load_state(model, optimizer):
    saved = copy.deepcopy(optimizer.state_dict())
    for state in saved["state"].values():
        state["exp_avg"] *= -3
    optimizer.load_state_dict(saved)


def load_weights(model, optimizer, assign=False):
    model.load_state_dict({key: value * 2 for key, value in model.state_dict().items()}, assign=assign)


CHANGES = {
    "mode": lambda model, _: model.train(not model.training),
    "one layer's mode": lambda model, _: model[1].train(not model[1].training),
    "dropout": lambda model, _: setattr(model[3], "p", model[3].p / 2),
    "frozen": lambda model, _: model[0].requires_grad_(not model[0].weight.requires_grad),
    "parameter": replace_weight,
    "memory": lambda model, _: setattr(model[0].bias, "data", model[0].bias.data + 1),
    "buffer": lambda model, _: setattr(model[1], "running_mean", model[1].running_mean + 1),
    "layer": lambda model, _: model.__setitem__(2, nn.Sigmoid()),
    "hook": lambda model, _: model[2].register_forward_hook(lambda module, args, output: output * 0.5),
    "gradient hook": lambda model, _: model[4].bias.register_hook(lambda grad: -grad),
    "weights": load_weights,
    "assigned weights": functools.partial(load_weights, assign=True),
    "state": load_state,
}


def changing(device, events):
    def program(capture):
        model = network(device, dropout=0.4)
        optimizer = FusedAdam(model.parameters(), lr=0.01)
        step, losses = capture(plain_step(model, optimizer)), []
        for event, x in zip(events, batches(device, len(events)), strict=True):
            if event in CHANGES:
                CHANGES[event](model, optimizer)
            losses.append(step(x[:4] if event == "short" else x))
        return losses, model.state_dict()

    return program


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect(device, change):
    compare(changing(device, [None] * 5 + [change] + [None] * 4), replays=4)


@settings(max_examples=8)
@given(events=st.lists(st.tuples(st.sampled_from([*CHANGES, "short"]), st.integers(3, 5)), max_size=4))
def test_any_history_of_changes(device, events):
    history = [None] * 4 + [each for event, pause in events for each in (event, *[None] * pause)]
    compare(changing(device, history), replays=1)


@dataclasses.dataclass
class Options:
    weight: float = 1.0
    step: int = 0


def test_variables_that_the_function_names(device):
    def program(capture):
        model, options, table = network(device), Options(), {"loss": {"shift": 0.0}}
        optimizer, x, power = FusedAdam(model.parameters()), batches(device, 1)[0], 2

        def loss_of(y, given):
            return (y + table["loss"]["shift"]).pow(power).mean() * given.weight

        @capture
        def step():
            loss = loss_of(model(x), options)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        losses = []
        for options.step in range(30):  # which the function does not name
            power, table["loss"]["shift"] = (4 if options.step > 5 else 2), float(options.step > 11)
            options.weight = 0.5 if options.step > 17 else 1.0
            x = x * 2 if options.step == 24 else x.add_(0.1)
            losses.append(step())
        return losses

    compare(program, replays=18)


TEMPERATURE = 1.0


class Cooling(nn.Module):
    offset = 0.0

    def forward(self, x):
        return self.cooled(x) + self.offset

    def cooled(self, x):
        return x / TEMPERATURE


def test_globals_and_class_attributes_that_a_module_reads(device, monkeypatch):
    def program(capture):
        step, results = capture(nn.Sequential(Cooling()).forward), []
        for number, x in enumerate(batches(device, 15)):
            monkeypatch.setitem(globals(), "TEMPERATURE", 1.0 if number < 5 else 0.5)
            monkeypatch.setattr(Cooling, "offset", float(number >= 10))
            results.append(step(x))
        return results

    compare(program, replays=9)


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    more: dict


def test_arguments_of_every_form(device):
    def program(capture):
        model, scale = network(device), nn.Parameter(torch.ones((), device=device))

        @capture
        def step(module, batch, *, weight):
            batch.more["y"][0].mul_(2)
            loss = (module(batch.x * batch.more["y"][0]) * scale * torch.tensor(3.0, device=device)).square().mean()
            (loss * weight).backward()
            return Batch(loss.detach(), {"rows": len(batch.x)})

        results = []
        for number, x in enumerate(batches(device, 16)):
            y = x + 1
            result = step(model, Batch(x.requires_grad_(), {"y": [y]}), weight=1 + number % 2)
            results.append((result.x, result.more, x.grad, y))
        return results, scale.grad, model[0].weight.grad

    compare(program, replays=8, captures=2)


def test_modes_that_take_turns_and_functions_as_arguments(device):
    def program(capture):
        model, factor, results = network(device, dropout=0.5), 1.0, []
        step = capture(lambda x, loss_of: loss_of(model(x.data.mul_(2))).detach())
        losses = [torch.sum, lambda y: y.mean() * factor]
        for number, x in enumerate(batches(device, 28)):
            model.train(number % 2 == 0)
            factor = 1.0 if number < 22 else 2.0
            results.append((step(x, losses[number >= 10]), x))
        return results

    compare(program, replays=12)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "compiled",
    [
        pytest.param("model", marks=pytest.mark.filterwarnings("error:.*runs without a CUDA graph")),
        pytest.param("step", marks=pytest.mark.filterwarnings("ignore:.*runs without a CUDA graph")),
    ],
)
def test_with_torch_compile(compiled):
    def program(capture):
        torch.compiler.reset()
        model = network("cuda")
        forward = torch.compile(model, backend="aot_eager") if compiled == "model" else model
        step = plain_step(forward, FusedAdam(model.parameters(), lr=0.01))
        step = capture(torch.compile(step, backend="aot_eager") if compiled == "step" else step)
        return [step(x) for x in batches("cuda", 8)], model.state_dict()

    compare(program, replays=4 if compiled == "model" else 0, tolerance=1e-5)


def test_one_tensor_given_twice_is_another_kind_of_call(device):
    def program(capture):
        step = capture(lambda a, b: a - b)
        return [step(x, x if number < 6 else x * 3) for number, x in enumerate(batches(device, 12))]

    compare(program, replays=5, captures=2)


def test_a_question_about_the_inputs_chooses_the_graph(device):
    def program(capture):
        model = network(device)

        @capture
        def step(x, mask):
            y = model(x)
            loss = (y if mask.bool().all() else y * mask[:, None]).square().mean()
            loss.backward()
            return loss

        masks = [(torch.arange(6, device=device) >= number % 3).long() for number in range(14)]
        return list(map(step, batches(device, 14), masks)), model.state_dict(), model[0].weight.grad

    compare(program, replays=8, captures=2)


def test_autocast_around_the_call(device):
    def program(capture):
        model = network(device)[::2]
        step, losses = capture(plain_step(model, FusedAdam(model.parameters(), lr=0.1))), []
        for number, x in enumerate(batches(device, 14)):
            with torch.autocast(device.type, torch.bfloat16, enabled=number < 7):
                losses.append(step(x))
        return losses

    compare(program, replays=7, captures=2)


def test_evaluation_in_inference_mode(device):
    def program(capture):
        model = network(device).eval()
        step = capture(lambda x: model(x).argmax(-1))
        with torch.inference_mode():
            results = [step(x) for x in batches(device, 6)]
        return results + [step(x) for x in batches(device, 6)]

    compare(program, replays=6)


def test_master_weights_follow_a_parameter_that_the_step_changes(device):
    def program(capture):
        model = network(device)[::2].bfloat16()
        train_step = plain_step(model, FusedAdam(model.parameters(), lr=0.1, master_weights=True))

        @capture
        def step(x):
            loss = train_step(x)
            with torch.no_grad():
                model[0].weight.mul_(0.5)
            return loss

        return [step(x.bfloat16()) for x in batches(device, 8)]

    compare(program, replays=5)


def run_lengths(device, rows, count):
    def program(capture):
        model = nn.Linear(8, 2).to(device)
        return list(map(capture(plain_step(model, FusedAdam(model.parameters()))), batches(device, count, rows)))

    return program


def test_lengths_that_always_differ_are_neither_watched_nor_captured(device):
    with counting("_watch") as watched:
        compare(run_lengths(device, range(1, 71), 150), replays=0, captures=0)
    assert not watched


def test_each_frequent_length_gets_a_graph_up_to_the_limit(device, monkeypatch):
    compare(run_lengths(device, [5, 3, 9], 24), replays=12)
    monkeypatch.setattr(chooser, "LIMIT", 2)
    compare(run_lengths(device, [9, 5, 3], 30), replays=12, captures=2)


def test_graphs_that_go_out_of_use_are_freed(device):
    with counting("release") as released:
        compare(run_lengths(device, [3] * 5 + list(range(4, 4 + 60)), 65), replays=2)
        early = len(released)
        compare(run_lengths(device, [3] * 5 + list(range(4, 4 + 70)), 75), replays=2)
    assert len(released) == 2 * early + 1


def test_nothing_stays_patched(device):
    model = network(device)
    optimizer = FusedAdam(model.parameters())
    owners = nn.Module, torch.amp.GradScaler, lr_scheduler.LRScheduler, torch.cuda
    before = [dict(vars(owner)) for owner in owners]
    list(map(apex.capture(plain_step(model, optimizer)), batches(device, 5)))
    for owner, attributes in zip(owners, before, strict=True):
        assert all(vars(owner)[name] is value for name, value in attributes.items() if callable(value))
    assert not {"step", "zero_grad"} & set(vars(optimizer))


def test_without_a_gpu_it_just_runs(recwarn):
    model, calls = network("cpu"), []
    step = apex.capture(lambda x: calls.append(model(x).sum().item()))
    for x in batches("cpu", 8):
        step(x)
    assert len(calls) == 8
    assert not recwarn


@pytest.mark.parametrize(("wrong", "cure"), [(nn.Identity(), "graphs=True"), (3, "without calling it")])
def test_it_takes_a_function(wrong, cure):
    with pytest.raises(TypeError, match=cure):
        apex.capture(wrong)
