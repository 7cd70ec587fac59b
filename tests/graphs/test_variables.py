"""Wherever a program keeps a number that its step reads, a change to it takes effect."""

import collections
import copy
import dataclasses
import logging
import os
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn

from apex.optimizers import FusedSGD
from tests.graphs.runs import batches, compare, network, with_graphs


@dataclasses.dataclass(slots=True, eq=False)
class Slots:
    value: float = 1.0


class Defaults:
    value = 1.0

    def read(self):
        return self.value


class Reader(nn.Module):
    def __init__(self, held, read):
        super().__init__()
        self.held, self.read = held, read

    def forward(self, x):
        return x * self.read(self.held)


def assign(held):
    held.value = 2.0


def put(held):
    held[0] = 2.0


def with_value(held):
    held.value = 1.0
    return held


def library_property():
    handler = logging.Handler()
    handler.name = "a"
    return handler


def optimizer():
    return FusedSGD([{"params": [torch.ones(1)], "value": 1.0}], lr=0.1)


# How to make it, read it and change it.
PLACES = {
    "list": (lambda: [1.0], lambda held: held[0], put),
    "deque": (lambda: collections.deque([1.0]), lambda held: held[-1], lambda held: held.append(2.0)),
    "set": (set, len, lambda held: held.add("a")),
    "array": (lambda: numpy.ones(2), lambda held: float(held[0]), put),
    "mapping": (lambda: collections.UserDict(a=1.0), lambda held: held["a"], lambda held: held.update(a=2.0)),
    "nested": (lambda: {"a": SimpleNamespace(b=[1.0])}, lambda held: held["a"].b[0], lambda held: put(held["a"].b)),
    "slot": (Slots, lambda held: held.value, assign),
    "new attribute": (SimpleNamespace, lambda held: getattr(held, "value", 1.0), assign),
    "class's default": (Defaults, lambda held: held.read(), assign),
    "function's attribute": (lambda: with_value(lambda: None), lambda held: held.value, assign),
    "library's property": (library_property, lambda held: len(held.name), lambda held: held.set_name("bb")),
    "optimizer's attribute": (lambda: with_value(optimizer()), lambda held: held.value, assign),
    "group's own key": (
        optimizer,
        lambda held: held.param_groups[0]["value"],
        lambda held: held.param_groups[0].update(value=2.0),
    ),
}


def through_closure(capture, held, read):
    def step(x):
        terms = []
        terms.append(x * read(held))
        return terms

    return capture(step)


def through_hook(capture, held, read):
    (module := nn.Identity()).register_forward_hook(lambda module, args, x: x * read(held))
    return capture(lambda x: module(x))


WAYS = {
    "closure": through_closure,
    "default": lambda capture, held, read: capture(lambda x, held=held: x * read(held)),
    "module": lambda capture, held, read: capture(Reader(held, read).forward),
    "hook": through_hook,
}


def changing(device, step, change):
    results = []
    for number, x in enumerate(batches(device, 10)):
        if number == 5:
            change()
        results.append(step(x))
    return results


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("place", PLACES)
def test_a_number(device, place, way):
    make, read, change = PLACES[place]

    def program(capture):
        held = make()
        return changing(device, WAYS[way](capture, held, read), lambda: change(held))

    compare(program, replays=4)


def test_objects_and_functions_inside_arguments(device):
    def program(capture):
        first, second = Slots(), Slots()
        step = capture(lambda x, given: x * given["first"].value + given["read"]())
        given = {"first": first, "read": lambda: second.value}
        return [changing(device, lambda x: step(x, given), lambda held=held: assign(held)) for held in (first, second)]

    compare(program, replays=12)


def test_the_environment(device, monkeypatch):
    def program(capture):
        monkeypatch.setenv("FACTOR", "1")
        step = capture(lambda x: x * int(os.environ["FACTOR"]))
        return changing(device, step, lambda: monkeypatch.setenv("FACTOR", "2"))

    compare(program, replays=4)


@pytest.mark.parametrize("change", ["group", "state"])
def test_tensors_that_are_found_through_the_optimizer(device, change):
    def program(capture):
        model = network(device)
        trainer = FusedSGD(model[0].parameters(), lr=0.1, momentum=0.9)

        @capture
        def step(x):
            model.zero_grad()
            model(x).square().mean().backward()
            nn.utils.clip_grad_norm_([param for group in trainer.param_groups for param in group["params"]], 0.01)
            trainer.step()
            return trainer.state[model[0].weight]["momentum_buffer"].norm()

        changes = {
            "group": lambda: trainer.add_param_group({"params": model[4].parameters()}),
            "state": lambda: trainer.load_state_dict(copy.deepcopy(trainer.state_dict())),
        }
        return changing(device, step, changes[change]), model.state_dict()

    compare(program, replays=4)


def test_parameters_as_arguments(device):
    def program(capture):
        model = network(device)
        trainer = FusedSGD(params := list(model.parameters()), lr=0.1)

        @capture
        def step(x, given):
            trainer.zero_grad()
            model(x).square().mean().backward()
            nn.utils.clip_grad_norm_(given, 0.01)
            trainer.step()
            given[0].detach().clamp_(-0.2, 0.2)

        for x in batches(device, 6):
            step(x, params)
        return model.state_dict()

    compare(program, replays=3)


def test_a_tensor_that_says_when_to_clear_gradients(device):
    def program(capture):
        model = network(device)

        @capture
        def step(x, is_first):
            if is_first:
                model.zero_grad()
            model(x).square().mean().backward()

        grads = []
        for number, x in enumerate(batches(device, 12)):
            step(x, torch.tensor(number % 2 == 0, device=device))
            grads.append(model[0].weight.grad.clone())
        return grads

    compare(program, replays=4)


def test_a_log_stops_growing_and_does_not_stand_in_the_way(device):
    def program(capture):
        log = []
        step = capture(lambda x: log.append(x) or x * 2)
        results = list(map(step, batches(device, 7)))
        lengths.append(len(log))
        return results

    lengths = []
    compare(program, replays=4)
    assert lengths == [7, 4]


def test_a_loss_that_a_model_leaves_in_a_list_is_not_lost(device):
    def program(entry):
        losses = []
        model = entry(nn.Sequential(network(device), Reader(None, lambda _: 1.0)))
        model[1].forward = lambda x: losses.append(x.abs().mean()) or x
        for x in batches(device, 12):
            (model(x).square().mean() + losses.pop()).backward()
        return [param.grad for param in model.parameters()]

    with pytest.warns(UserWarning, match="`losses`"):
        compare(program, with_graphs, replays=0)
