"""The norm layers as clients use them: their interface, and the rest of torch around them."""

import copy
import functools
import inspect
import io

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from apex import _native
from apex.contrib.layer_norm import FastLayerNorm
from apex.contrib.layer_norm.layer_norm import FastLayerNormFN
from apex.normalization import (
    FusedAddLayerNorm,
    FusedAddRMSNorm,
    FusedLayerNorm,
    FusedRMSNorm,
    MixedFusedLayerNorm,
    MixedFusedRMSNorm,
)
from apex.normalization import fused_layer_norm as fused
from tests.reference.norm import assert_near, reference_norm, results

WIDTH = 24


class WithResidual(torch.nn.Module):
    def __init__(self, kind, width):
        super().__init__()
        self.norm = kind(width)

    def forward(self, x):
        y, total = self.norm(x, x.flip(0))
        return y * total


LAYERS = {
    "layer": FusedLayerNorm,
    "rms": FusedRMSNorm,
    "plain layer": functools.partial(FusedLayerNorm, elementwise_affine=False),
    "efficient layer": functools.partial(MixedFusedLayerNorm, memory_efficient=True),
    "efficient rms": functools.partial(MixedFusedRMSNorm, memory_efficient=True),
    "fast": FastLayerNorm,
    "add layer": functools.partial(WithResidual, FusedAddLayerNorm),
    "add rms": functools.partial(WithResidual, FusedAddRMSNorm),
}
CLASSES = [FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm, MixedFusedRMSNorm, FastLayerNorm]


@pytest.fixture(params=LAYERS)
def layer(request, device):
    layer = LAYERS[request.param](WIDTH).to(device)
    for parameter in layer.parameters():
        torch.nn.init.uniform_(parameter, 0.5, 1.5)
    return layer


@pytest.fixture
def x(device):
    return torch.randn(5, 3, WIDTH, device=device, requires_grad=True)


def formula(layer):
    """The same layer in float64."""
    norm = getattr(layer, "norm", layer)
    centered = "RMS" not in type(norm).__name__

    def function(x):
        total = x if norm is layer else x + x.flip(0)
        y = reference_norm(total, norm.weight, norm.bias if centered else None, 1e-5, centered)
        return y if norm is layer else y * total

    return function


def assert_trains_like(layer, run, x):
    leaves = [x, *layer.parameters()]
    y, want = run(x), formula(layer)(x)
    dy = torch.randn_like(y)
    assert_near(y, want)
    for pair in zip(torch.autograd.grad(y, leaves, dy), torch.autograd.grad(want, leaves, dy.double()), strict=True):
        assert_near(*pair, slack=2)


@pytest.mark.kernels
def test_eager(layer, x):
    assert_trains_like(layer, layer, x)
    assert_trains_like(layer, layer, x[0, 0].detach().requires_grad_())
    assert layer(x)._base is None
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_near(layer(x), formula(layer)(x))


def test_compile_with_dynamic_shapes(layer, x):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_trains_like(layer, compiled, x)
    assert_trains_like(layer, compiled, x[:4, :2].detach().clone().requires_grad_())


@pytest.mark.gpu
def test_inductor_calls_the_kernels_and_copies_nothing():
    if not _native.serves(torch.device("cuda", 0)):
        pytest.skip("no CUDA kernels")
    layer, x = FusedLayerNorm(WIDTH).cuda(), torch.randn(9, WIDTH, device="cuda", requires_grad=True)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True)
    assert_trains_like(layer, compiled, x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.autograd.grad(compiled(x), x, x.detach())
    names = {event.name for event in profile.events()}
    assert {"apex::norm_forward", "apex::norm_backward"} <= names
    assert not [name for name in names if "triton" in name or "copy" in name or "clone" in name]


@pytest.mark.parametrize("strict", [False, True])
def test_export_at_another_batch_size(layer, x, strict):
    program = torch.export.export(layer, (x[:2].clone(),), dynamic_shapes=({0: torch.export.Dim("n")},), strict=strict)
    assert "apex" not in str([node.target for node in program.graph.nodes])
    assert_near(program.module()(x), formula(layer)(x))


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracing", [True, False], ids=["trace", "script"])
def test_torchscript_saves_and_loads(layer, x, tracing):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(layer, x[:2].detach()) if tracing else torch.jit.script(layer), file)
    file.seek(0)
    assert_near(torch.jit.load(file)(x), formula(layer)(x))


def test_symbolic_trace(layer, x):
    assert_trains_like(layer, torch.fx.symbolic_trace(layer), x)


def test_transforms(layer, x):
    x = x.detach()

    def both(transform):
        return transform(layer), transform(formula(layer))

    assert_near(*both(lambda f: torch.func.vmap(torch.func.grad(lambda x: f(x).sin().sum()))(x)), slack=4)
    assert_near(*both(lambda f: torch.autograd.functional.jacobian(f, x[0], vectorize=True)), slack=4)
    with forward_ad.dual_level():
        assert_near(*both(lambda f: forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent), slack=4)


@pytest.mark.kernels
def test_double_backward(layer, x):
    leaves = [x, *list(layer.parameters())[:1]]

    def second(function):
        grads = torch.autograd.grad(function(x).sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)

    for pair in zip(second(layer), second(formula(layer)), strict=True):
        assert_near(*pair, slack=20)


@pytest.mark.parametrize("memory_efficient", [False, True])
def test_known_second_derivative(device, memory_efficient):
    x = torch.tensor([1.0, 2, 4], device=device, requires_grad=True)
    y = FusedLayerNorm(3, memory_efficient=memory_efficient).to(device)(x)
    (first,) = torch.autograd.grad(y[0], x, create_graph=True)
    (second,) = torch.autograd.grad(first.square().sum(), x)
    assert second.tolist() == pytest.approx([0.209911, -0.131195, -0.078716], abs=2e-6)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(layer, x, reentrant):
    checkpoint(layer, x, use_reentrant=reentrant).sin().sum().backward()
    assert_near(x.grad, torch.autograd.grad(formula(layer)(x).sin().sum(), x)[0], slack=4)


@pytest.mark.parametrize("kind", CLASSES)
@pytest.mark.parametrize("memory_efficient", [False, True])
@pytest.mark.kernels
def test_backward_keeps_one_activation(device, kind, memory_efficient):
    layer = kind(WIDTH, memory_efficient=memory_efficient).to(device, torch.bfloat16)
    x, kept = torch.randn(100, WIDTH, device=device, dtype=torch.bfloat16, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        y = layer(x)
    assert [t.data_ptr() for t in kept if t.numel() > 2 * len(x)] == [(y if memory_efficient else x).data_ptr()]


@pytest.mark.gpu
def test_cuda_graph_on_a_side_stream():
    layer, x = FusedLayerNorm(WIDTH).cuda(), torch.randn(300, WIDTH, device="cuda")
    dy, graph = torch.randn_like(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = results(layer, [x], dy)
    x.normal_()
    graph.replay()
    assert all(torch.equal(*pair) for pair in zip(captured, results(layer, [x], dy), strict=True))


@pytest.mark.parametrize("kind", CLASSES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_narrows_only_the_result(kernel_device, kind, dtype):
    layer, x = kind(WIDTH).to(kernel_device), (torch.randn(9, WIDTH, device=kernel_device) + 300).requires_grad_()
    torch.compiler.reset()
    compiled = [torch.compile(layer, fullgraph=True, backend="aot_eager")] if x.is_cuda or kind is FusedRMSNorm else []
    for run in (layer, *compiled):
        with torch.autocast(kernel_device.type, dtype):
            y = run(x)
        assert y.dtype == dtype
        assert_near(y, formula(layer)(x))
        assert torch.autograd.grad(y.sum(), x)[0].dtype == torch.float32


@pytest.mark.gpu
def test_opcheck():
    if not _native.serves(torch.device("cuda", 0)):
        pytest.skip("no CUDA kernels")
    shapes = [(5, 8)] * 6 + [(8,)] * 4 + [(2, 5), (100,)]
    x, addend, y, total, dy, dx, weight, bias, dweight, dbias, stats, workspace = (
        torch.rand(shape, device="cuda") for shape in shapes
    )
    torch.library.opcheck(
        torch.ops.apex.norm_forward.default, (x, addend, weight, bias, y, total, stats, 8, 1e-5, True, 0.0)
    )
    torch.library.opcheck(
        torch.ops.apex.norm_backward.default,
        (dy, x, stats, weight, bias, addend, dx, None, dweight, dbias, workspace, 8, 1e-5, True, False, 0.0),
    )


@pytest.mark.parametrize("kind", CLASSES)
def test_deferred_initialisation(kind):
    with torch.device("meta"):
        layer = kind(WIDTH)
        layer(torch.empty(2, WIDTH, requires_grad=True)).sum().backward()
    layer.to_empty(device="cpu").reset_parameters()
    torch.testing.assert_close(copy.deepcopy(layer).state_dict(), kind(WIDTH).state_dict())
    assert layer.weight.tolist() == [1] * WIDTH
    assert not isinstance(layer, (torch.nn.LayerNorm, torch.nn.RMSNorm))


@pytest.mark.parametrize("kind", CLASSES)
def test_constructor_calls_reset_parameters(kind):
    class Zeroed(kind):
        def reset_parameters(self):
            torch.nn.init.zeros_(self.weight)

    assert Zeroed(3).weight.tolist() == [0, 0, 0]


def test_attributes():
    layer = FusedLayerNorm([2, 3], eps=0.5, elementwise_affine=False)
    assert (layer.weight, layer.bias, layer.eps, layer.normalized_shape) == (None, None, 0.5, torch.Size([2, 3]))
    assert not hasattr(FusedRMSNorm(3), "bias")
    assert FastLayerNorm(3, 0.5).epsilon == 0.5
    assert repr(FusedRMSNorm(3)) == "FusedRMSNorm(torch.Size([3]), eps=1e-05, elementwise_affine=True)"


@pytest.mark.parametrize("kind", [FusedLayerNorm, FusedRMSNorm])
@pytest.mark.kernels
def test_rows_of_two_dimensions(device, kind):
    layer, x = kind((3, 5)).to(device), torch.randn(2, 3, 5, device=device)
    dy = torch.randn_like(x)
    want = results(lambda x: reference_norm(x, None, None, 1e-5, kind is FusedLayerNorm, dims=2), [x], dy)
    layer(x.requires_grad_()).backward(dy)
    assert_near(x.grad, want[1])
    assert_near(layer.weight.grad, (want[0] * dy).sum(0))


def test_fast_layer_norm_takes_a_row_of_several_dimensions(device):
    layer, x = FastLayerNorm(15).to(device), torch.randn(2, 3, 5, device=device, requires_grad=True)
    y = layer(x)
    y.sum().backward()
    assert_near(y, reference_norm(x, None, None, 1e-5, True, dims=2))
    assert layer.bias.grad.tolist() == [2] * 15


@pytest.mark.parametrize("kind", [FusedRMSNorm, MixedFusedRMSNorm])
def test_fp32_input_to_a_half_layer_gives_half(device, kind):
    layer, x = kind(2).to(device, torch.float16), torch.tensor([3.0, 4], device=device)
    for y in (layer(x), torch.jit.script(layer)(x), fused.manual_rms_norm(x, (2,), layer.weight, 1e-5)):
        assert torch.equal(y.cpu(), torch.tensor([0.848528, 1.131370]).half())


@pytest.mark.parametrize("kind", [MixedFusedLayerNorm, MixedFusedRMSNorm])
def test_mixed_layers_always_have_parameters(kind):
    with pytest.warns(UserWarning, match="elementwise_affine"):
        assert kind(3, elementwise_affine=True, unknown=1).weight is not None
    with pytest.warns(UserWarning, match="elementwise_affine"), pytest.raises(RuntimeError, match="use Fused"):
        kind(3, elementwise_affine=False)


FUNCTIONS = [  # with the parameters that each takes
    (fused.FusedLayerNormFunction, 0),
    (fused.FusedLayerNormAffineFunction, 2),
    (fused.FusedLayerNormAffineMixedDtypesFunction, 2),
    (fused.FusedRMSNormFunction, 0),
    (fused.FusedRMSNormAffineFunction, 1),
    (fused.FusedRMSNormAffineMixedDtypesFunction, 1),
    (FastLayerNormFN, 2),
]


@pytest.mark.parametrize(("function", "count"), FUNCTIONS)
@pytest.mark.parametrize("flag", [(), (True,)])
@pytest.mark.kernels
def test_functions_apply_with_or_without_memory_efficient(x, function, count, flag):
    assert "memory_efficient" in inspect.getfullargspec(function.forward).args
    inputs, dy = [x, *(torch.rand_like(x[0, 0]) + 0.5 for _ in range(count))], torch.randn_like(x)
    settings = (1e-5, *flag) if function is FastLayerNormFN else ((WIDTH,), 1e-5, *flag)
    centered = "RMS" not in function.__name__
    want = results(lambda *t: reference_norm(*(*t, None, None)[:3], 1e-5, centered), inputs, dy, torch.float64)

    def apply(*tensors):
        return function.apply(*tensors, *settings)

    torch.compiler.reset()
    for run in (apply, torch.compile(apply, fullgraph=True, backend="eager")):
        for pair in zip(results(run, inputs, dy), want, strict=True):
            assert_near(*pair, slack=2)


@pytest.mark.parametrize("kind", CLASSES)
def test_a_wrong_input_names_both_shapes(device, kind):
    with pytest.raises(RuntimeError, match=r"\(2, 8\).*\(4,\)"):
        kind(4).to(device)(torch.ones(2, 8, device=device))
    with pytest.raises(RuntimeError, match=r"floating-point input, not torch\.int64"):
        kind(4)(torch.ones(4, dtype=torch.int64))


def test_other_wrong_shapes_are_named():
    x, four, five = torch.ones(2, 4), torch.ones(4), torch.ones(5)
    with pytest.raises(RuntimeError, match=r"weight's shape \(5,\).*\(4,\)"):
        fused.fused_rms_norm_affine(x, five, (4,))
    with pytest.raises(RuntimeError, match=r"bias's shape \(5,\).*\(4,\)"):
        fused.fused_layer_norm_affine(x, four, five, (4,))
    with pytest.raises(RuntimeError, match=r"bias's shape \(5,\).*\(4,\)"):
        FastLayerNormFN.apply(x, four, five, 1e-5)
    with pytest.raises(RuntimeError, match=r"residual's shape \(4,\).*\(2, 4\)"):
        FusedAddRMSNorm(4)(x, four)
