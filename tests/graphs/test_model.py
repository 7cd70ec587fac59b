"""A model with graphs, in a loop that knows nothing of them."""

import copy
import inspect
import io
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex._graphs import model as graphs
from apex.optimizers import FusedAdam
from tests.graphs.runs import batches, compare, network, with_graphs


class Net(nn.Module):
    def __init__(self, device, dropout=0.3):
        super().__init__()
        self.body, self.side = network(device, dropout), nn.Linear(4, 1).to(device)

    def forward(self, x, *, weight=1.0):
        y = self.body(x)
        return {"loss": y.square().mean() * weight, "y": y, "side": self.side(y), "best": y.argmax(-1)}


def loop(device, turn, count=9):
    def program(enable):
        model = enable(Net(device))
        optimizer, results = FusedAdam(model.parameters(), lr=0.01, weight_decay=0.1), []
        for number, x in enumerate(batches(device, count)):
            results.append(turn(model, x, number))
            results.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step()
            model.zero_grad()
        return results, model.state_dict()

    return program


def plain(model, x, number):
    result = model(x)
    result["loss"].backward()
    assert model.side.weight.grad is None
    return result


def accumulating(model, x, number):
    for part in (x, x * 2, x[:4]):
        (model(part)["loss"] / 3).backward()


def evaluating(model, x, number):
    plain(model, x, number)
    with torch.no_grad():
        result = model.eval()(x)
    model.train()
    return result


def two_forwards(model, x, number):
    first, second = model(x), model(x * 2)
    (first["loss"] - second["loss"]).backward()
    return first, second


def no_backward(model, x, number):
    model(x)
    return plain(model, x, number)


def backward_twice(model, x, number):
    loss = model(x)["loss"]
    loss.backward(retain_graph=True)
    (loss * 2).backward()


def another_result(model, x, number):
    result = model(x)
    (result["loss"] if number < 5 else result["side"].sum()).backward()


def second_derivative(model, x, number):
    (slope,) = torch.autograd.grad(model(x.requires_grad_())["loss"], x, create_graph=True)
    slope.square().sum().backward()


def input_gradient(model, x, number):
    model(x.requires_grad_() * 2)["loss"].backward()
    return x.grad


def parameter_as_argument(model, x, number):
    model(x, weight=model.body[4].bias)["loss"].sum().backward()


def returned_gradients(model, x, number):
    return torch.autograd.grad(model(x)["loss"], list(model.body.parameters()))


def changed_in_place(model, x, number):
    model(x)["y"].mul_(2).sum().backward()


def frozen_later(model, x, number):
    model.body[0].requires_grad_(number < 5)
    model(x, weight=2.0)["loss"].backward()


def under_autocast(model, x, number):
    with torch.autocast(x.device.type, torch.bfloat16):
        loss = model(x)["loss"]
    loss.backward()


TURNS = [plain, accumulating, evaluating, two_forwards, no_backward, backward_twice, another_result]
TURNS += [
    second_derivative,
    input_gradient,
    parameter_as_argument,
    returned_gradients,
    changed_in_place,
    frozen_later,
    under_autocast,
]


@pytest.mark.parametrize("turn", TURNS)
def test_it_trains_as_without(device, turn):
    tolerance = 1e-4 if turn in (second_derivative, two_forwards) else 0.0  # which add in another order
    compare(loop(device, turn), with_graphs, replays=3, tolerance=tolerance)


def test_checkpointed_whole_it_runs_eagerly(device):
    def turn(model, x, number):
        checkpoint(model, x, use_reentrant=False)["loss"].backward()

    compare(loop(device, turn), with_graphs, replays=0)


class Checkpointed(nn.Module):
    def __init__(self, reentrant, dropout):
        super().__init__()
        self.reentrant = reentrant
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Dropout(dropout), nn.Tanh()) for _ in range(3))

    def forward(self, x):
        x = self.layers[0](x)
        for layer in self.layers[1:]:
            x = checkpoint(layer, x, use_reentrant=self.reentrant)
        return x.square().mean()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("whole_step", [False, True])
def test_checkpointed_layers_draw_the_same_dropout_again(device, reentrant, whole_step):
    def program(entry):
        model = Checkpointed(reentrant, 0.5 if device.type == "cuda" else 0.0).to(device)  # the stand-in cannot rewind

        def step(x):
            model.zero_grad()
            model(x).backward()
            return [param.grad.clone() for param in model.parameters()]

        run = entry(step) if whole_step else entry(model) and step
        return [run(x) for x in batches(device, 7)]

    compare(program, replays=4) if whole_step else compare(program, with_graphs, replays=4)


def test_a_hook_keeps_being_called(device):
    seen = []

    def turn(model, x, number):
        if number == 5:
            model.body[0].register_forward_hook(lambda module, args, output: seen.append(output))
        plain(model, x, number)

    with pytest.warns(UserWarning, match="a Linear has a hook"):
        compare(loop(device, turn), with_graphs, replays=2)
    assert len(seen) == 2 * 4


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_graphs_and_weights_of_its_own(device, duplicate):
    def program(enable):
        model, results = enable(Net(device)), []
        for number, x in enumerate(batches(device, 10)):
            if number == 5:
                original, model = model, duplicate(model)
                nn.init.zeros_(original.body[0].weight)
            results.append(plain(model, x, number))
        return results, model.body[0].weight.grad if duplicate is copy.deepcopy else None

    compare(program, with_graphs, replays=4, captures=2)


def test_it_looks_the_same_and_can_be_undone():
    model = Net("cpu")
    signature, keys = inspect.signature(model.forward), list(model.state_dict())
    graphs.enable(model)
    graphs.enable(model)
    assert (type(model).__name__, type(model).__bases__) == ("Net", (Net,))
    assert (inspect.signature(model.forward), list(model.state_dict())) == (signature, keys)
    torch.save(model, io.BytesIO())
    plain(model, batches("cpu", 1)[0], 0)
    graphs.disable(model)
    assert type(model) is Net
