import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from apex import RNN
from apex.RNN.RNNBackend import RNNCell, stackedRNN
from tests.reference.closeness import DTYPES, assert_near, assert_near_both_ways, exact

TORCH_LAYERS = {
    "LSTM": nn.LSTM,
    "GRU": nn.GRU,
    "Tanh": nn.RNN,
    "ReLU": lambda *args, **kwargs: nn.RNN(*args, nonlinearity="relu", **kwargs),
}
KINDS = [*TORCH_LAYERS, "mLSTM"]


def torch_twin(kind, stack):
    """torch's layer in float64, and its parameters in the stack's order."""
    first = stack.rnns[0]
    options = {"proj_size": first.output_size} if first.output_size != first.hidden_size else {}
    twin = TORCH_LAYERS[kind](
        first.input_size, first.hidden_size, len(stack.rnns), bias=first.bias, batch_first=stack.batch_first, **options
    ).double()
    state = {}
    for name, param in stack.named_parameters():
        _, layer, short = name.split(".")
        state[f"{'weight' if short[0] == 'w' else 'bias'}_{short[2:].replace('ho', 'hr')}_l{layer}"] = param
    twin.load_state_dict(state)
    return twin, [getattr(twin, name) for name in state]


def compare(kind, stack, x):
    twin, params = torch_twin(kind, stack)
    leaf = exact(x)
    (got, states), (want, exact_states) = stack(x), twin(leaf)
    for state, exact_state in zip(states, exact_states if kind == "LSTM" else [exact_states], strict=True):
        assert_near(state, exact_state, floor=1)
    assert_near_both_ways(got, [x, *stack.parameters()], want, [leaf, *params])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("kind", "output_size"), [*((kind, None) for kind in TORCH_LAYERS), ("LSTM", 3)])
def test_equals_torch(kind, output_size, dtype, device):
    stack = getattr(RNN, kind)(4, 5, 2, output_size=output_size).to(device, dtype)
    compare(kind, stack, torch.randn(3, 2, 4).to(device, dtype).requires_grad_())


@given(st.sampled_from(list(TORCH_LAYERS)), *[st.integers(1, 3)] * 5, st.booleans(), st.booleans())
def test_equals_torch_at_any_size(kind, inputs, width, layers, first, second, bias, batch_first):
    torch.manual_seed(0)
    stack = getattr(RNN, kind)(inputs, width, layers, bias, batch_first).double()
    compare(kind, stack, torch.randn(first, second, inputs, dtype=torch.float64, requires_grad=True))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [5, 3])
def test_multiplicative_lstm(width, dtype, device):
    stack = RNN.mLSTM(4, 5, 1, output_size=width).to(device, dtype)
    x = torch.randn(3, 2, 4).to(device, dtype).requires_grad_()
    leaf, p = exact(x), {name: exact(param) for name, param in stack.rnns[0].named_parameters()}
    h, c, outputs = leaf.new_zeros(2, width), 0, []
    for frame in leaf:
        m = (frame @ p["w_mih"].T) * (h @ p["w_mhh"].T)
        i, f, g, o = (frame @ p["w_ih"].T + p["b_ih"] + m @ p["w_hh"].T + p["b_hh"]).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        h = h @ p["w_ho"].T if width != 5 else h
        outputs.append(h)
    assert_near_both_ways(stack(x)[0], [x, *stack.parameters()], torch.stack(outputs), [leaf, *p.values()])


@pytest.mark.parametrize(("kind", "activation"), [("ReLU", torch.relu), ("Tanh", torch.tanh)])
def test_elman_network_with_a_projection(kind, activation, device):
    stack, x = getattr(RNN, kind)(4, 5, 1, output_size=3).to(device), torch.randn(3, 2, 4, device=device)
    p = {name: exact(param) for name, param in stack.rnns[0].named_parameters()}
    outputs = [torch.zeros(2, 3, dtype=torch.float64)]
    for frame in exact(x):
        outputs.append(
            activation(frame @ p["w_ih"].T + p["b_ih"] + outputs[-1] @ p["w_hh"].T + p["b_hh"]) @ p["w_ho"].T
        )
    assert_near_both_ways(stack(x)[0], list(stack.parameters()), torch.stack(outputs[1:]), list(p.values()))


@pytest.mark.parametrize("kind", KINDS)
def test_gradcheck(kind):
    model = getattr(RNN, kind)(2, 2, 2, bidirectional=True).double()

    def run(x):
        model.reset_hidden(1)
        return model(x)[0]

    assert torch.autograd.gradcheck(run, torch.randn(2, 1, 2, dtype=torch.float64, requires_grad=True))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", KINDS)
def test_autocast(kind, dtype, device):
    model, x = getattr(RNN, kind)(4, 5, 2).to(device), torch.randn(3, 2, 4, device=device)
    want = copy.deepcopy(model)(x)[0]
    with torch.autocast(device.type, dtype):
        got = model(x)[0]
    got.sum().backward()
    assert_near(got, want, dtype)


@pytest.mark.parametrize("kind", KINDS)
def test_state_persists_and_is_copied(kind):
    model, x = getattr(RNN, kind)(4, 5, 2), torch.randn(6, 2, 4, requires_grad=True)
    with pytest.raises(RuntimeError, match="no state"):
        model.detach_hidden()
    keys, whole = list(model.state_dict()), model(x)[0]
    model.init_inference(2)
    model(x[:3])
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        rest = twin(x[3:])[0]
        torch.testing.assert_close(rest, whole[3:])
    assert torch.autograd.grad(rest.sum(), x)[0][:3].any()
    model.detach_hidden()
    assert not torch.autograd.grad(model(x[3:])[0].sum(), x)[0][:3].any()
    assert model.double()(x.double())[0].dtype == torch.float64
    torch.testing.assert_close(model.float()(x[:, :1])[0], whole[:, :1])  # a new batch size starts afresh
    assert list(model.state_dict()) == keys


def test_bidirectional_is_two_independent_stacks():
    model, x = RNN.LSTM(4, 5, 2, bidirectional=True, output_size=3).double(), torch.randn(6, 2, 4).double()
    (ahead, last), (behind, first) = torch_twin("LSTM", model.fwd)[0](x), torch_twin("LSTM", model.bckwrd)[0](x.flip(0))
    output, hidden = model(x)
    torch.testing.assert_close(output, torch.cat([ahead, behind.flip(0)], 2))
    torch.testing.assert_close(hidden, [torch.cat(pair, 2) for pair in zip(last, first, strict=True)])
    model.reset_hidden(2)
    h, c = model(x, collect_hidden=True)[1]
    torch.testing.assert_close(torch.stack(h)[:, -1], output)
    assert [each.shape for each in c] == [(2, 2, 10)] * 6
    state = model.state_dict()
    assert torch.equal(state["bckwrd.rnns.1.w_ho"], state["rnns.1.rnns.1.w_ho"])
    assert not torch.equal(state["fwd.rnns.0.w_ih"], state["bckwrd.rnns.0.w_ih"])


def test_dropout_acts_between_layers_in_training():
    model, x = RNN.Tanh(4, 5, 2, bias=False, dropout=1.0), torch.randn(3, 2, 4)
    output, (h,) = model(x)
    assert h[0].all()
    assert not output.any()
    assert model.eval()(x)[0].all()


def test_own_cells_of_several_widths():
    def cell(input, hidden, w_ih, w_hh, b_ih=None, b_hh=None):
        return hidden + input @ w_ih.T

    first, second = RNNCell(1, 2, 3, cell, 1), RNNCell(1, 3, 4, cell, 1)
    x = torch.randn(5, 1, 2)
    output, (states,) = stackedRNN([first, second], 2)(x)
    torch.testing.assert_close(output, ((x @ first.w_ih.T).cumsum(0) @ second.w_ih.T).cumsum(0))
    assert [state.shape for state in states] == [(1, 3), (1, 4)]


def test_deferred_initialisation_and_no_time_steps():
    with torch.device("meta"):
        model = RNN.mLSTM(16, 64, 2, bidirectional=True, output_size=32)
    model.to_empty(device="cpu").reset_parameters()
    assert all(0.11 < param.abs().max() <= 0.125 for param in model.parameters())
    assert model(torch.zeros(0, 3, 16))[0].shape == (0, 3, 64)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="output_size=3"):
        RNN.GRU(4, 5, 1, output_size=3)
    with pytest.raises(ValueError, match="num_layers 0"):
        RNN.LSTM(4, 5, 0)
    for shape in [(2, 4), (3, 2, 7)]:
        with pytest.raises(RuntimeError, match="input is"):
            RNN.LSTM(4, 5, 1)(torch.zeros(shape))
