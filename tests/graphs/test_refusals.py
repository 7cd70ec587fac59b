"""What cannot be captured gives one message, and trains as if apex.capture were not there."""

import functools
import itertools
import queue
import random
import types
import warnings
from pathlib import Path

import numpy
import pytest
import torch

import apex
from apex.fp16_utils import FP16_Optimizer
from apex.optimizers import FusedAdam
from tests.graphs.runs import batches, compare, network


def set_rate(c):
    c.optimizer.param_groups[0]["lr"] = 0.01


def count(c):
    c.counter.steps += 1


def zero_by_hand(c):
    for param in c.model.parameters():
        if param.grad is not None:
            param.grad = param.grad * 0


def reads_only_under_capture(c):
    return c.loss.item() if torch.cuda.is_current_stream_capturing() else None


CASES = {
    "item": (lambda c: c.loss.item(), r"test_refusals.py:\d+ \(`.*c.loss.item\(\).*read it outside the step"),
    "branch": (lambda c: c.loss if c.loss > 0 else None, r"test_refusals.py:\d+ .*reads a tensor's value"),
    "print": (lambda c: f"{c.loss}", r"test_refusals.py:\d+ .*reads a tensor's value"),
    "mask": (lambda c: c.x[c.x > 0].sum(), r"test_refusals.py:\d+ .*depends on data; keep the shape fixed"),
    "unforeseen": (
        lambda c: torch.repeat_interleave((c.x[0] > 0).long()).sum(),
        r"(repeat_interleave|cpu_pool.py).*failed under capture.*fixed shapes",
    ),
    "late": (reads_only_under_capture, r"test_refusals.py:\d+ .*reads a tensor's value"),
    "closure": (lambda c: c.optimizer.step(lambda: None), r"test_refusals.py:\d+ .*closure"),
    "saved method": (lambda c: c.saved_step(), r"test_refusals.py:\d+ .*saved method"),
    "rate": (set_rate, "sets an optimizer's rate.*outside the step"),
    "counter": (count, r"changes `.*steps`, and Python does not replay"),
    "random": (lambda c: c.loss.detach() * random.random(), "random numbers on the CPU"),
    "float": (lambda c: c.optimizer.param_groups[0]["lr"], "returns a Python float"),
    "new memory": (lambda c: setattr(c.x, "data", c.x + 1), r"test_refusals.py:\d+ .*other memory"),
    "new gradient": (zero_by_hand, r"test_refusals.py:\d+ .*replaces a gradient"),
}


def assert_one_message(program, message, replays=0):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compare(program, replays=replays)
    (said,) = [each for each in caught if "apex.capture" in str(each.message)]
    assert Path(said.filename).parent == Path(__file__).parent
    with pytest.warns(UserWarning, match=message):
        warnings.warn(said.message, stacklevel=1)


def assert_graphs_still_work(device):
    def program(capture):
        model = network(device, dropout=0.5)
        step = capture(lambda x: model(x).detach())
        return [step(x) for x in batches(device, 6)]

    compare(program, replays=3)


@pytest.mark.parametrize("case", CASES)
def test_after_the_optimizer_has_stepped(device, case):
    extra, message = CASES[case]

    def program(capture):
        random.seed(0)
        model, counter = network(device, dropout=0.2), types.SimpleNamespace(steps=0)
        optimizer = FusedAdam(model.parameters(), lr=0.01)
        saved_step = optimizer.step

        @capture
        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            given = {"model": model, "optimizer": optimizer, "counter": counter, "saved_step": saved_step}
            return extra(types.SimpleNamespace(x=x, loss=loss, **given)), counter.steps

        results = [step(x) for x in batches(device, 8)]
        return [each for each in results if not isinstance(each[0], str)], model.state_dict()

    assert_one_message(program, message)
    assert_graphs_still_work(device)


@pytest.mark.parametrize(
    "make",
    [
        lambda: random.Random(0).random,
        lambda: functools.partial(lambda generator: generator.random(), random.Random(0)),
        lambda: functools.partial(lambda generator: generator.random(), numpy.random.default_rng(0)),
        lambda: functools.partial(lambda numbers: next(numbers), itertools.count()),
    ],
)
def test_numbers_from_a_source_on_the_host(device, make):
    def program(capture):
        source = make()
        return list(map(capture(lambda x: x * source()), batches(device, 12)))

    assert_one_message(program, "`source`")


def test_a_batch_that_is_fetched_inside_is_not_lost(device):
    def program(capture):
        model, source = network(device), queue.SimpleQueue()
        for x in batches(device, 8):
            source.put(x)
        step = capture(lambda: model(source.get()).detach())
        return [step() for _ in range(8)]

    assert_one_message(program, "pass that as an argument", replays=1)


def clamp(x, other):
    with torch.no_grad():
        x.clamp_(-0.5, 0.5)
    return other.sum()


@pytest.mark.parametrize(
    ("use", "is_trained", "message"),
    [
        (clamp, True, "an optimizer updates one of its arguments"),
        (clamp, False, "an argument that shares memory"),
        (lambda x, _: torch.nn.utils.clip_grad_norm_([x], 0.01), False, r"test_refusals.py:\d+ .*argument's `.grad`"),
    ],
)
def test_an_argument_that_is_reached_in_two_ways(device, use, is_trained, message):
    def program(capture):
        latent = torch.ones(6, 8, device=device, requires_grad=True)
        optimizer = FusedAdam([latent if is_trained else torch.ones(1, device=device)], lr=0.1)

        @capture
        def step(given, x):
            (given - x).square().sum().backward()
            optimizer.step()
            return use(given, latent.detach())

        return [step(latent, x) for x in batches(device, 7)], latent, latent.grad

    assert_one_message(program, message)


def test_a_variable_that_always_changes(device):
    def program(capture):
        model, x = network(device), None
        step, results = capture(lambda: model(x).detach()), []
        for x in batches(device, 14):  # noqa: B007
            results.append(step())
        return results

    assert_one_message(program, "`x` keeps changing")


def test_a_scheduled_rate_that_the_step_reads_itself(device):
    def program(capture):
        optimizer = FusedAdam(network(device).parameters())
        step, results = capture(lambda x: x * optimizer.param_groups[0]["lr"]), []
        for x in batches(device, 12):
            optimizer.param_groups[0]["lr"] *= 2
            results.append(step(x))
        return results

    assert_one_message(program, "lr.* keeps changing")


def test_a_result_that_is_differentiated_outside(device):
    def program(capture):
        model = network(device)
        step = capture(lambda x: model(x).square().mean())
        for x in batches(device, 6):
            step(x).backward()
        return model[0].weight.grad

    assert_one_message(program, "graphs=True")


def test_a_gradient_from_an_earlier_call(device):
    def program(capture):
        model = network(device)

        @capture
        def step(x):
            if model[0].weight.grad is not None:
                model[0].weight.grad.mul_(0.5)
            model(x).square().mean().backward()

        for x in batches(device, 7):
            step(x)
        return model[0].weight.grad, model.state_dict()

    assert_one_message(program, "zero_grad")


def test_a_backward_that_cannot_be_seen(device):
    def program(capture):
        model = network(device)

        @capture
        def step(x):
            loss = model(x).square().mean()
            with torch._C.DisableTorchFunction():
                loss.backward()

        for x in batches(device, 6):
            step(x)
        return model[0].weight.grad

    assert_one_message(program, "out of sight")


def test_an_argument_that_is_changed(device):
    def program(capture):
        step = capture(lambda batch: batch.pop("x") * 2)
        given = [{"x": x} for x in batches(device, 6)]
        return [step(batch) for batch in given], given

    assert_one_message(program, "change a copy")


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["argument", "result", "layer drop", "seed"])
def test_what_only_a_gpu_shows(case):
    def program(capture):
        model = network("cuda")

        @capture
        def step(x):
            if case == "seed":
                torch.manual_seed(1)
            y = model(x.cuda()).detach()
            return y.cpu() if case == "result" else -y if case == "layer drop" and torch.rand([]) < 0.5 else y

        return [step(x) for x in batches("cpu" if case == "argument" else "cuda", 7)]

    assert_one_message(
        program, {"argument": "before the call", "result": "outside", "layer drop": "random", "seed": "seeds"}[case]
    )


def test_the_steps_own_error_is_raised_and_graphs_go_on(device):
    model, failing = network(device), []

    @apex.capture
    def step(x):
        y = model(x).detach()
        if failing:
            failing.append(None)
            raise KeyError("mine")
        return y

    for number, x in enumerate(batches(device, 7)):
        if number in (2, 4):  # while watched, then under capture
            failing.append(None)
            with pytest.raises(KeyError, match="mine"):
                step(x)
            failing.clear()
        else:
            torch.testing.assert_close(step(x), model(x))


def test_fp16_optimizer_is_named(device):
    def program(capture):
        model = torch.nn.Linear(8, 4).to(device, torch.float16)
        optimizer = FP16_Optimizer(FusedAdam(model.parameters()), verbose=False)

        @capture
        def step(x):
            optimizer.backward(loss := model(x.half()).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return [step(x) for x in batches(device, 6)]

    with pytest.warns(UserWarning, match="FP16_Optimizer decides on the host.*GradScaler"):
        compare(program, replays=0)
