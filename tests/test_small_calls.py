"""Small eager calls take torch's own operators: which calls, and that nothing else about them changes."""

import contextlib
import functools
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import apex
from apex._ops import dense, norm, small
from apex.contrib.layer_norm import FastLayerNorm
from apex.fused_dense import FusedDense, FusedDenseGeluDense
from apex.mlp import MLP
from apex.normalization import FusedAddRMSNorm, FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm
from apex.normalization import fused_layer_norm as fused
from apex.optimizers import FusedAdam
from tests.dense import test_dense
from tests.graphs.cpu_pool import graphs_on
from tests.graphs.runs import batches, counting, with_graphs
from tests.normalization import test_modules, test_values
from tests.normalization.test_modules import WithResidual, layer, x  # noqa: F401
from tests.op_contract import NativeCalls, node_names, run

pytestmark = pytest.mark.usefixtures("small_calls")

WIDTH = 8
LAYERS = {
    "layer": lambda: FusedLayerNorm(WIDTH),
    "rms": lambda: FusedRMSNorm(WIDTH),
    "mixed": lambda: MixedFusedLayerNorm(WIDTH).bfloat16(),
    "fast": lambda: FastLayerNorm(WIDTH),
    "add": lambda: WithResidual(FusedAddRMSNorm, WIDTH),
    "dense": lambda: FusedDense(WIDTH, WIDTH),
    "gelu": lambda: FusedDenseGeluDense(WIDTH, 16, WIDTH),
    "mlp": lambda: MLP([WIDTH, 16, WIDTH], activation="sigmoid"),
}


@pytest.fixture
def device(kernel_device, monkeypatch):
    plain = torch.layer_norm

    def as_on_a_gpu(x, shape, weight, bias, eps):  # noqa: F811
        """One dtype throughout, and sums in fp32."""
        assert all(each is None or each.dtype == x.dtype for each in (weight, bias))
        wide = [each.float() if each is not None and x.itemsize == 2 else each for each in (x, weight, bias)]
        return plain(wide[0], shape, *wide[1:], eps).to(x.dtype)

    if kernel_device.type == "cpu":
        monkeypatch.setattr(torch, "layer_norm", as_on_a_gpu)
    return kernel_device


@pytest.fixture(params=LAYERS)
def module(request, device):
    return LAYERS[request.param]().to(device)


def is_ours(y):
    return not node_names(y.grad_fn).isdisjoint({"NormBackward", "AddNormBackward", "DenseBackward"})


def rows(count, device, width=WIDTH, dtype=torch.float32):
    return torch.randn(count, width, device=device, dtype=dtype, requires_grad=True)


@pytest.fixture
def room(device, monkeypatch):
    """The rule's limit, brought down to a size that a test can pass."""
    count = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
    monkeypatch.setattr(norm, "_ELEMENTS_PER_MULTIPROCESSOR", 2**16 / count * 0.999)
    monkeypatch.setattr(dense, "_WORK_PER_MULTIPROCESSOR", 2**16 / count * 0.999)
    return 2**16


# Which calls


def test_a_small_call_launches_nothing_of_ours(module, device):
    with NativeCalls() as native:
        run(module, rows(5, device))
    assert not native.calls


@pytest.mark.parametrize(
    ("width", "dtype", "counts_as"),
    [(1024, torch.float32, 1280), (64, torch.float32, 320), (1022, torch.float32, 2556), (1024, torch.float16, 5120)],
)
def test_the_limit_of_a_norm(device, room, width, dtype, counts_as):
    layer, least = FusedLayerNorm(width).to(device), -(-room // counts_as)  # noqa: F811
    assert [is_ours(layer(rows(count, device, width, dtype))) for count in (least - 1, least)] == [False, True]


def test_the_limit_of_dense_layers(device, room):
    for stack, least in (
        (FusedDense(WIDTH, 4), 2 * room / (4 * (WIDTH + 300))),
        (FusedDenseGeluDense(WIDTH, 2, 3), 3 * room / (2 * (WIDTH + 1300) + 3 * (2 + 300))),
        (MLP([WIDTH, 2]), 2 * room / (2 * (WIDTH + 1300))),
    ):
        assert [is_ours(stack.to(device)(rows(int(least) + more, device))) for more in (-1, 1)] == [False, True]


def test_grad_mode_changes_no_bit(module, device):
    inputs = rows(50, device)
    with torch.no_grad():
        quiet = module(inputs)
    assert torch.equal(module(inputs), quiet)


def test_what_keeps_the_kernels(device):
    inputs = rows(5, device)
    assert is_ours(FusedLayerNorm(WIDTH, memory_efficient=True).to(device)(inputs))
    with NativeCalls() as native:
        fused.FusedRMSNormFunction.apply(inputs, (WIDTH,), 1e-5)
    assert len(native.calls) == 1


@pytest.mark.parametrize("name", ["rms", "gelu"])
def test_the_compiler_gets_the_kernels(device, name):
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(LAYERS[name]().to(device), fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    with torch.no_grad():
        compiled(rows(5, device))
    assert "torch.ops.apex" in graphs[0].code


def test_the_variable_keeps_the_kernels():
    program = "from apex._ops import small; print(small.always_kernels)"
    environment = os.environ | {"APEX_ALWAYS_KERNELS": "1"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).strip() == "True"


# Graphs


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
def test_a_cuda_graph_gets_the_kernels(name):
    module, inputs, graph = LAYERS[name]().cuda(), rows(5, "cuda"), torch.cuda.CUDAGraph()
    eager = run(module, inputs)
    with torch.cuda.graph(graph), NativeCalls() as native:
        captured = run(module, inputs)
    graph.replay()
    assert native.calls
    with small.as_if_captured():
        torch.testing.assert_close(captured, run(module, inputs), rtol=0, atol=0)
    torch.testing.assert_close(captured, eager, rtol=0.02, atol=0.02)


class Net(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.reentrant = FusedDense(WIDTH, WIDTH), reentrant
        self.rest = nn.Sequential(*(LAYERS[name]() for name in ("layer", "gelu", "add", "mlp")))

    def forward(self, inputs):
        rest = (
            self.rest
            if self.reentrant is None
            else functools.partial(checkpoint, self.rest, use_reentrant=self.reentrant)
        )
        return rest(self.first(inputs)).square().mean()


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("entry", ["capture", "graphs=True"])
def test_replays_train_exactly_as_the_eager_calls_before_them(device, entry, reentrant):
    """The rate is zero, so every step has the same gradients."""
    model, (batch,) = Net(reentrant).to(device), batches(device, 1)
    optimizer = FusedAdam(model.parameters(), lr=0.0)

    def step(inputs):
        optimizer.zero_grad()
        loss = model(inputs)
        loss.backward()
        optimizer.step()
        return loss.detach()

    with graphs_on(device), counting("_replay") as replays:
        if entry == "capture":
            step = apex.capture(step)
        else:
            with_graphs(model)
        with NativeCalls() as native:
            first = [step(batch), *(param.grad.clone() for param in model.parameters())]
        for _ in range(6):
            torch.testing.assert_close([step(batch), *(p.grad for p in model.parameters())], first, rtol=0, atol=0)
    launched = {operator.name() for operator, _ in native.calls}
    assert replays
    assert "apex::bias_activation_backward" in launched
    assert ("apex::norm_backward" in launched) == (reentrant is None)
    assert not is_ours(FusedLayerNorm(WIDTH).to(device)(batch))


def test_a_checkpoint_is_recomputed_as_it_ran(module, device):
    for forward, backward in (
        (small.as_if_captured, contextlib.nullcontext),
        (contextlib.nullcontext, small.as_if_captured),
    ):
        inputs = rows(5, device)
        with forward():
            y = checkpoint(module, inputs, use_reentrant=False)
        with backward():
            (grad,) = torch.autograd.grad(y.sum(), inputs)
        assert torch.equal(grad, torch.autograd.grad(module(inputs).sum(), inputs)[0])


# Nothing else changes


@pytest.mark.parametrize("kind", [FusedLayerNorm, FusedRMSNorm])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_norm_under_autocast_keeps_its_input_and_no_copy(device, kind, dtype):
    inputs, kept = rows(50, device, dtype=dtype), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t)
    with torch.autocast(device.type, torch.bfloat16), hooks:
        y = kind(WIDTH).to(device, dtype)(inputs)
        assert torch.is_autocast_enabled(device.type)
    assert y.dtype == torch.bfloat16
    if inputs.is_cuda or (kind, dtype) == (FusedLayerNorm, torch.float32):  # a CPU's other norms make copies
        assert [t.data_ptr() for t in kept if t.numel() == inputs.numel()] == [inputs.data_ptr()]


def test_dense_layers_refuse_what_they_refuse_when_large(device):
    stack, inputs = FusedDense(WIDTH, 3).to(device), rows(4, device)
    for bad, changes, message in [
        (inputs[:, :5], {}, r"\[4, 5\] and \[3, 8\]"),
        (inputs.half(), {}, "under autocast"),
        (inputs, {"bias": stack.bias[:1]}, r"bias \[3\], not \[1\]"),
        (inputs.view(2, 2, -1).transpose(0, 1), {"bias": stack.bias.half()}, "under autocast"),
        (inputs, {"weight": stack.weight[0], "bias": None}, r"weight \[out, in\]"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            torch.func.functional_call(stack, changes, bad)


def test_a_fused_model_keeps_its_results(device):
    model, inputs = Net(None).to(device), rows(5, device)
    expected = run(model, inputs)
    torch.testing.assert_close(run(apex.fuse(model), inputs), expected)


def _again(module, names):
    """The kernels' own tests, on torch's operators."""
    globals().update({f"test_{name}": getattr(module, f"test_{name}") for name in names.split()})


_again(
    test_values,
    "any_shape every_pair_of_dtypes absent_and_unlike_parameters any_layout empty_input constant_rows_give_the_bias"
    " residual_in_every_pair_of_dtypes residual_with_one_result_unused",
)
_again(
    test_modules,
    "eager transforms double_backward activation_checkpointing rows_of_two_dimensions a_wrong_input_names_both_shapes"
    " fast_layer_norm_takes_a_row_of_several_dimensions",
)
_again(test_dense, "layouts any_sizes modules_follow_autocast bad_arguments")
