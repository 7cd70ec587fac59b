import copy
import itertools
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from apex.fused_dense import DenseNoBiasFunc, FusedDense, FusedDenseFunc, FusedDenseGeluDense, FusedDenseGeluDenseFunc
from apex.mlp import MLP, MlpFunction, mlp_function
from tests.op_contract import KERNEL_DTYPES, NativeCalls, OpContract, error_of, misaligned, run
from tests.reference import dense as reference
from tests.reference.comparison import assert_matches, strided

pytestmark = pytest.mark.kernels

KINDS = ["dense", "gelu", "none", "relu", "sigmoid"]


def build(kind, sizes, bias=True):
    """The module, and its layers' activations."""
    if kind == "dense":
        return FusedDense(*sizes[:2], bias=bias), ["none"]
    if kind == "gelu":
        return FusedDenseGeluDense(*sizes[:3], bias=bias), ["gelu", "none"]
    return MLP(sizes, bias, kind), [kind] * (len(sizes) - 1)


def eighths(shape, device, dtype):
    """Values whose products and sums are exact in float32, so that ReLU's cut is never in doubt."""
    return (torch.randn(shape) * 3).round().div(8).to(device, dtype)


def check(kind, leading, sizes, bias, device, dtype, slack=3, **options):
    module, activations = build(kind, sizes, bias)
    names, shapes = zip(*((name, parameter.shape) for name, parameter in module.named_parameters()), strict=True)

    def ours(x, *parameters):
        return torch.func.functional_call(module, dict(zip(names, parameters, strict=True)), x)

    def exact(x, *parameters):
        weights, biases = (parameters[::2], parameters[1::2]) if bias else (parameters, [None] * len(parameters))
        return reference.stack(x, zip(weights, biases, activations, strict=True), dtype)

    inputs = [eighths(shape, device, dtype) for shape in ((*leading, sizes[0]), *shapes)]
    assert {result.dtype for result in assert_matches(ours, exact, inputs, slack, **options)} == {dtype}


@pytest.mark.parametrize("dtype", [*KERNEL_DTYPES, torch.float64])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_values(device, dtype, kind, bias):
    for leading, sizes in [((), (8, 16, 8)), ((3, 45), (7, 67, 5)), ((70,), (16, 264, 24)), ((0, 3), (8, 8, 8))]:
        check(kind, leading, sizes, bias, device, dtype)


@pytest.mark.parametrize("layout", [misaligned, strided])
@pytest.mark.parametrize("kind", KINDS)
def test_layouts(device, kind, layout):
    check(kind, (37,), (16, 24, 8), True, device, torch.float16, layout=layout)


@pytest.mark.parametrize("kind", ["dense", "sigmoid"])
@pytest.mark.parametrize(("rows", "columns"), [(17_000, 72), (20_000, 1), (130, 17_000)])
def test_more_tiles_than_slabs(device, kind, rows, columns):
    check(kind, (rows,), (2, columns), True, device, torch.float32, slack=20)


@given(st.sampled_from(KINDS), st.integers(0, 70), st.lists(st.integers(0, 40), min_size=3, max_size=4), st.booleans())
def test_any_sizes(device, kind, rows, sizes, bias):
    check(kind, (rows,), sizes, bias, device, torch.float32, slack=50)  # a lone sum may nearly cancel


def test_gelu_block_equals_torchs_layers(device):
    ours = FusedDenseGeluDense(128, 666, 128).to(device)
    theirs = nn.Sequential(nn.Linear(128, 666), nn.GELU("tanh"), nn.Linear(666, 128)).to(device)
    theirs.load_state_dict(dict(zip(theirs.state_dict(), ours.state_dict().values(), strict=True)))
    x = torch.randn(10, 500 if device.type == "cuda" else 20, 128, device=device, requires_grad=True)
    results = [(y := m(x), *torch.autograd.grad(y.sin().sum(), [x, *m.parameters()])) for m in (ours, theirs)]
    assert max(map(error_of, *results)) < 1e-5


def test_gelu_is_the_tanh_form(device):
    one, zero = torch.ones(1, 1, device=device), torch.zeros(1, device=device)
    assert FusedDenseGeluDenseFunc.apply(one, one, zero, one, zero).item() == pytest.approx(0.841192, abs=1e-6)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("kind", ["gelu", "sigmoid"])
def test_saturated_activations(device, dtype, kind):
    module, activations = build(kind, (1, 1, 1)[: 3 if kind == "gelu" else 2], bias=False)
    for parameter in module.to(device, dtype).parameters():
        nn.init.ones_(parameter)
    x = torch.tensor([-60000, -200, -20, 0, 20, 200, 60000]).to(device, dtype)[:, None]
    output, grad = run(module, x)
    assert_close(output, reference.ACTIVATIONS[activations[0]](x.double()).to(dtype))
    assert grad.isfinite().all()


@pytest.mark.parametrize("kind", KINDS)
def test_any_subset_of_gradients(device, kind):
    module, x = build(kind, (5, 8, 3))[0].to(device), torch.randn(6, 5, device=device, requires_grad=True)
    leaves = [x, *module.parameters()]
    expected = torch.autograd.grad(module(x).square().sum(), leaves)
    for subset in itertools.combinations(range(len(leaves)), 2):
        for index, leaf in enumerate(leaves):
            leaf.requires_grad_(index in subset)
        grads = torch.autograd.grad(module(x).square().sum(), [leaves[index] for index in subset])
        assert_close(grads, [expected[index] for index in subset])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", KINDS)
def test_modules_follow_autocast(device, kind, dtype):
    module, x = build(kind, (8, 16, 8))[0].to(device), torch.randn(4, 8, device=device)
    with torch.autocast(device.type, dtype):
        output, grad = run(module, x)
        assert copy.deepcopy(module).double()(x.double()).dtype == torch.float64
    expected, expected_grad = run(module.to(dtype), x.to(dtype))
    assert_close((output, grad), (expected, expected_grad.float()))


def test_functions_ignore_autocast(device):
    w, b, x = (torch.randn(shape, device=device) for shape in ((8, 8), (8,), (4, 8)))
    for function in (
        lambda x: DenseNoBiasFunc.apply(x, w),
        lambda x: FusedDenseFunc.apply(x, w, b),
        lambda x: FusedDenseGeluDenseFunc.apply(x, w, b, w, b),
        lambda x: MlpFunction.apply(1, 1, x, w, w, b, b),
    ):
        with torch.autocast(device.type, torch.bfloat16):
            output = function(x)
        assert_close(output, function(x), rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "bias"), [("dense", True), ("gelu", False), ("relu", True), ("sigmoid", False)])
def test_compiled_parameter_gradients(device, kind, bias):
    torch.compiler.reset()
    module, x = build(kind, (5, 8, 3), bias)[0].to(device), torch.randn(2, 3, 5, device=device)
    compiled, parameters = torch.compile(module, fullgraph=True, backend="aot_eager"), list(module.parameters())
    assert_close(*(torch.autograd.grad(call(x).square().sum(), parameters) for call in (compiled, module)))


def test_compiled_function_without_bias(device):
    weight, x = torch.randn(3, 5, device=device), torch.randn(4, 5, device=device)
    compiled = torch.compile(lambda x: DenseNoBiasFunc.apply(x, weight), fullgraph=True, backend="aot_eager")
    assert_close(run(compiled, x), run(lambda x: x @ weight.T, x))


def test_names_and_attributes():
    assert list(FusedDense(2, 3).state_dict()) == ["weight", "bias"]
    assert list(FusedDenseGeluDense(2, 3, 4).state_dict()) == ["weight1", "bias1", "weight2", "bias2"]
    plain = FusedDenseGeluDense(2, 3, 4, bias=False)
    assert (plain.in_features, plain.intermediate_features, plain.out_features) == (2, 3, 4)
    assert plain.bias1 is plain.bias2 is FusedDense(2, 3, bias=False).bias is None
    mlp = MLP([2, 3, 4], activation="sigmoid")
    assert list(mlp.state_dict()) == ["weight_0", "bias_0", "weight_1", "bias_1"]
    assert (mlp.mlp_sizes, mlp.num_layers, mlp.bias, mlp.activation) == ([2, 3, 4], 2, 1, 2)
    assert list(map(id, mlp.weights + mlp.biases)) == list(
        map(id, (mlp.weight_0, mlp.weight_1, mlp.bias_0, mlp.bias_1))
    )
    assert MLP([2, 3], bias=False).biases == []
    assert "activation='sigmoid'" in repr(mlp)


def test_initial_values():
    torch.manual_seed(1)
    ours = FusedDenseGeluDense(30, 20, 10)
    torch.manual_seed(1)
    assert_close(list(ours.parameters()), [*nn.Linear(30, 20).parameters(), *nn.Linear(20, 10).parameters()])
    mlp = MLP([100, 2000]).requires_grad_(False)
    assert mlp.weight_0.std().item() == pytest.approx(math.sqrt(2 / 2100), rel=0.02)
    assert mlp.bias_0.std().item() == pytest.approx(math.sqrt(1 / 2000), rel=0.1)


@pytest.mark.parametrize("kind", ["dense", "gelu", "relu"])
def test_deferred_initialisation_and_copies(kind):
    with torch.device("meta"):
        deferred = build(kind, (4, 6, 2))[0]
    torch.manual_seed(1)
    deferred.to_empty(device="cpu").reset_parameters()
    torch.manual_seed(1)
    fresh, x = build(kind, (4, 6, 2))[0], torch.randn(3, 4)
    for module in (deferred, copy.deepcopy(fresh), pickle.loads(pickle.dumps(fresh))):
        assert_close(module(x), fresh(x))


def test_bad_arguments(device):
    x, w, b = (torch.zeros(shape, device=device) for shape in ((4, 5), (3, 5), (3,)))
    for call, error, message in [
        (lambda: MLP([2, 3], activation="tanh"), TypeError, "'tanh'"),
        (lambda: MLP([2]), ValueError, r"\[2\]"),
        (lambda: mlp_function(1, 3, x, w, b), RuntimeError, "activation is 3"),
        (lambda: mlp_function(1, 1, x, w), RuntimeError, "as many biases"),
        (lambda: mlp_function(0, 1, x, w, w), RuntimeError, r"layer 1 .* \[4, 3\] and \[3, 5\]"),
        (lambda: FusedDenseFunc.apply(x, w, b[:1]), RuntimeError, r"bias \[3\], not \[1\]"),
        (lambda: FusedDenseFunc.apply(x.half(), w, b), RuntimeError, "under autocast"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize(("kind", "launches"), [("dense", 1), ("gelu", 3), ("none", 2), ("relu", 2), ("sigmoid", 4)])
def test_kernels_run(kernel_device, kind, launches):
    with NativeCalls() as native:
        run(build(kind, (8, 16, 8))[0].to(kernel_device), torch.randn(4, 8, device=kernel_device))
    assert len(native.calls) == launches


@pytest.mark.gpu
@pytest.mark.huge
def test_more_than_two_billion_activations():
    rows, module = 2**22 + 1, MLP([8, 512], activation="sigmoid").to("cuda", torch.bfloat16)
    x = torch.randn(rows, 8, device="cuda", dtype=torch.bfloat16)
    output, expected = module(x), module(x[-4:])
    cotangent = torch.zeros_like(output)
    cotangent[-4:] = 1
    assert_close(output[-4:], expected)
    grads = [
        torch.autograd.grad(y, module.bias_0, dy)[0] for y, dy in ((output, cotangent), (expected, cotangent[-4:]))
    ]
    assert error_of(*grads) < 1e-2


class TestContract(OpContract):
    node = "Dense"
    test_autocast_changes_nothing = None  # see test_modules_follow_autocast

    def module(self, device, dtype=torch.float32):
        module = FusedDenseGeluDense(24, 16, 8).to(device, dtype)
        module.bias2.requires_grad_(False)  # which leaves one kernel each way
        return module

    def inputs(self, device, dtype=torch.float32, batch=2):
        return [torch.randn(batch, 7, 24, device=device, dtype=dtype)]

    def test_keeps_at_most_one_activation(self, kernel_device):
        """Of each layer: its input, and GELU's."""
        module, (x,), saved = self.module(kernel_device), self.inputs(kernel_device, batch=500), []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.numel()), lambda _: None):
            module(x)
        assert sum(saved) == 500 * 7 * (24 + 16 + 16) + sum(parameter.numel() for parameter in module.parameters())

    @pytest.mark.gpu
    def test_inductor_gives_the_kernels_own_results(self):
        """Up to rounding: Inductor may lay out a GEMM differently."""
        torch.compiler.reset()
        module, inputs = self.module("cuda"), self.inputs("cuda")
        assert_close(run(torch.compile(module, fullgraph=True), *inputs), run(module, *inputs))
