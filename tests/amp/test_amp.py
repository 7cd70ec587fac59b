"""O1's casts: their reach, the decorators, and the registries."""

import multiprocessing
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex import amp
from apex.normalization import FusedLayerNorm
from tests.amp.support import assert_equal, backward, initialize, loss_of, network, prepared

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
CPU = torch.device("cpu")


def product_dtype(device):
    return (torch.ones(2, 2, device=device) @ torch.ones(2, 2, device=device)).dtype


def test_where_the_casts_are_on(device):
    original, seen = F.binary_cross_entropy, []
    model, optimizer = prepared(device, "O1", "Adam")
    optimizer.register_step_pre_hook(lambda *_: seen.append(product_dtype(device)))
    with amp.disable_casts():
        seen.append(product_dtype(device))
    with amp.scale_loss(loss_of(model), optimizer):
        seen.append(product_dtype(device))
    optimizer.step()
    assert (seen, product_dtype(device)) == ([F32] * 3, F16)
    assert product_dtype(CPU) == (F16 if device == CPU else F32)
    initialize(network(device), opt_level="O0")
    assert product_dtype(device) == F32
    assert F.binary_cross_entropy is original
    assert torch.is_autocast_cache_enabled()
    with torch.autocast(device.type, BF16), amp.disable_casts():
        assert product_dtype(device) == BF16


@pytest.mark.skipif(sys.platform == "win32", reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_casts_nothing():
    initialize(network(CPU))
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(torch.is_autocast_enabled("cpu")))
    child.start()
    child.join()
    assert (child.exitcode, torch.is_autocast_enabled("cpu")) == (0, True)


def test_a_cast_weight_is_never_stale(device):
    layer, inputs = nn.Linear(4, 4).to(device), torch.randn(3, 4, device=device)
    with torch.autocast(device.type, F16, cache_enabled=False):
        expected = torch.autograd.grad(layer(layer(inputs)).sum(), layer.weight)[0]
    _, optimizer = initialize(layer, torch.optim.SGD(layer.parameters(), lr=1), loss_scale=8)
    with torch.no_grad():
        layer(inputs)
    backward(layer(layer(inputs)).sum(), optimizer)
    assert_equal(layer.weight.grad, expected)
    layer.weight.data.zero_()
    assert_equal(layer(inputs), layer.bias.half().expand(3, 4))


def test_binary_cross_entropy_runs_in_fp32(device):
    initialize(network(device))
    loss = nn.BCELoss()(torch.full((2,), 0.5, dtype=F16, device=device), torch.ones(2, device=device))
    assert (loss.dtype, loss.item()) == (F32, pytest.approx(0.693147))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_binary_cross_entropy_can_still_be_scripted():
    class Loss(nn.BCELoss):  # TorchScript remembers the classes that it has compiled
        pass

    initialize(network("cpu"))
    with amp.disable_casts():
        assert torch.jit.script(Loss())(torch.full((2,), 0.5), torch.ones(2)).item() == pytest.approx(0.693147)


def dtypes_of(first, *, others):
    return [tensor.dtype for tensor in (first, *others)]


@pytest.mark.parametrize("half", [F16, BF16])
@pytest.mark.parametrize("kind", ["half", "float", "promote"])
def test_decorators_and_registries(device, kind, half):
    module = types.SimpleNamespace(function=dtypes_of)
    decorated = getattr(amp, f"{kind}_function")(dtypes_of)
    mixed = [torch.ones(1, dtype=dtype, device=device) for dtype in (half, F32, torch.int64)]
    assert decorated(mixed[0], others=mixed[1:]) == [half, F32, torch.int64]
    initialize(network(device), cast_model_type=BF16 if half == BF16 else None)
    amp.register_float_function(module, "function")
    getattr(amp, f"register_{kind}_function")(module, "function")
    for function in (decorated, module.function):
        assert function(mixed[0], others=mixed[1:]) == [half if kind == "half" else F32] * 2 + [torch.int64]
        assert function(mixed[0], others=()) == [F32 if kind == "float" else half]
        with amp.disable_casts():
            assert function(mixed[0], others=mixed[1:]) == [half, F32, torch.int64]
    with pytest.raises(ValueError, match="'absent'"):
        amp.register_half_function(module, "absent")


def test_registered_methods_keep_their_binding():
    class Owner:
        def method(self, tensor):
            return tensor.dtype, product_dtype(CPU)

        @staticmethod
        def static(tensor):
            return tensor.dtype

    initialize(network(CPU))
    amp.register_float_function(Owner, "method")
    amp.register_half_function(Owner, "static")
    assert (Owner().method(torch.ones(1).half()), Owner().static(torch.ones(1))) == ((F32, F32), F16)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_activation_checkpointing(device, level, reentrant):
    model, optimizer = prepared(device, level)
    square = amp.float_function(lambda tensor: tensor.T @ tensor)
    inputs, results = torch.randn(4, 8, device=device, requires_grad=True), []
    for run in (
        lambda function: function(inputs),
        lambda function: checkpoint(function, inputs, use_reentrant=reentrant),
    ):
        optimizer.zero_grad()
        backward(run(lambda tensor: square(model(tensor))).sum(), optimizer)
        results.append([param.grad for param in amp.master_params(optimizer)])
    assert_equal(*results)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.first, self.layer = nn.Linear(8, 8), kind(8, 8)

    def forward(self, inputs):
        inputs = self.first(inputs)
        if isinstance(self.layer, nn.RNNBase):
            return self.layer(nn.utils.rnn.pack_padded_sequence(inputs, [3, 2]))[0].data + self.layer(inputs)[0].mean()
        result = self.layer(inputs[0])
        return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize("half", [F16, BF16])
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize(
    "kind", [nn.RNN, nn.LSTM, nn.GRU, nn.RNNCell, nn.LSTMCell, nn.GRUCell, lambda width, _: FusedLayerNorm(width)]
)
def test_layers_stay_near_fp32(device, level, kind, half):
    model, inputs = Recurrent(kind).to(device), torch.randn(3, 2, 8, device=device)
    for param in model.parameters():
        param.data = param.data.clone()  # no longer one flat buffer
    expected = model(inputs)
    expected = expected, torch.autograd.grad(expected.sin().mean(), model.first.weight)[0]
    options = {"opt_level": level, "loss_scale": 64, "cast_model_type": BF16 if half == BF16 else None}
    _, optimizer = initialize(model, torch.optim.SGD(model.parameters(), lr=1), **options)
    result = model(inputs).float()
    backward(result.sin().mean(), optimizer)
    tolerance = 8 * torch.finfo(half).eps
    actual = result, next(amp.master_params(optimizer)).grad
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_compiled_model_has_one_graph(level):
    model, _ = prepared(CPU, level)
    product = amp.float_function(torch.mm)
    model.register_forward_hook(lambda module, inputs, output: product(output.T, output))
    inputs = torch.randn(4, 8)
    assert_equal(torch.compile(model, backend="eager", fullgraph=True)(inputs), model(inputs))


@pytest.mark.parametrize("clip", [False, True])
def test_a_compiled_loop_equals_the_eager_one(clip):
    results = []
    for wrap in (lambda function: function, torch.compile(backend="eager")):
        model, optimizer = prepared(CPU, "O2")

        def update(model=model, optimizer=optimizer):
            if clip:
                nn.utils.clip_grad_value_(amp.master_params(optimizer), 0.01)
            optimizer.step()

        for index in range(3):
            optimizer.zero_grad()
            wrap(backward)(loss_of(model, index), optimizer)
            wrap(update)()
        results.append(list(amp.master_params(optimizer)))
    assert_equal(*results)


def test_an_o2_model_exports():
    model, inputs = initialize(network(CPU), opt_level="O2").eval(), torch.randn(4, 8)
    assert_equal(torch.export.export(model, (inputs,)).module()(inputs), model(inputs))


@pytest.mark.parametrize("owner", [torch, torch.Tensor])
def test_a_registration_replaces_nothing_unless_o1_is_on(owner):
    original, half = owner.sigmoid, torch.ones(1).half()
    amp.register_float_function(owner, "sigmoid")
    for level in ("O2", "O1", "O1", "O0"):
        initialize(network(CPU), opt_level=level)
        assert (owner.sigmoid is original, owner.sigmoid(half).dtype) == (
            (False, F32) if level == "O1" else (True, F16)
        )


def test_edits_of_the_lists_take_effect_at_o1(device, monkeypatch):
    functional, functions, methods = (
        amp.lists.functional_overrides,
        amp.lists.torch_overrides,
        amp.lists.tensor_overrides,
    )
    for lists in (functional, functions, methods):
        for name in ("FP16_FUNCS", "FP32_FUNCS"):
            monkeypatch.setattr(lists, name, list(getattr(lists, name)))
    functional.FP32_FUNCS.remove("softmax")
    functional.FP16_FUNCS.append("softmax")
    functions.FP16_FUNCS.remove("mm")
    methods.FP32_FUNCS += ["tanh", "absent"]
    monkeypatch.setattr(functional, "BANNED_FUNCS", [("relu", "not in 16 bits")])
    original, full = F.softmax, torch.ones(2, 2, device=device)
    with pytest.warns(UserWarning, match="'absent', which torch lacks"):
        initialize(network(device))
    results = nn.Softmax(0)(full), torch.mm(full, full), full.half().tanh(), torch.matmul(full, full)
    assert [result.dtype for result in results] == [F16, F32, F32, F16]
    with pytest.raises(NotImplementedError, match="not in 16 bits"):
        F.relu(full.half())
    initialize(network(device), opt_level="O2")
    assert (F.softmax, "tanh" in vars(torch.Tensor)) == (original, False)
