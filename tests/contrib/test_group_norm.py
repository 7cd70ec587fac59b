import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from apex.contrib.group_norm import GroupNorm
from tests.op_contract import KERNEL_DTYPES, OpContract, assert_as_exact_as_torch, error_of, misaligned

pytestmark = pytest.mark.kernels


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


LAYOUTS = [torch.Tensor.contiguous, channels_last]


def layer(groups, channels, device, dtype=torch.float32, act="silu", affine=True):
    module = GroupNorm(groups, channels, affine=affine, device=device, dtype=dtype, act=act)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    return module


def results(module, x, cotangent):
    x = x.detach().requires_grad_()
    y = module(x)
    return y, *torch.autograd.grad(y, [x, *module.parameters()], cotangent)


def torch_results(module, x, cotangent, dtype):
    leaves = [tensor.detach().to(dtype).contiguous().requires_grad_() for tensor in (x, *module.parameters())]
    y = F.group_norm(leaves[0], module.num_groups, *leaves[1:], eps=module.eps)
    y = F.silu(y) if module.act else y
    return y, *torch.autograd.grad(y, leaves, cotangent.to(dtype).contiguous())


def compare(module, x):
    cotangent = torch.randn_like(x)
    ours = results(module, x, cotangent)
    assert [tensor.dtype for tensor in ours] == [x.dtype, x.dtype, *(p.dtype for p in module.parameters())]
    torchs, exact = (torch_results(module, x, cotangent, dtype) for dtype in (x.dtype, torch.float64))
    for triple in zip(ours, torchs, exact, strict=True):
        assert_as_exact_as_torch(*triple)
    return ours


class TestContract(OpContract):
    node = "GroupNorm"

    def module(self, device, dtype=torch.float32):
        return layer(4, 24, device, dtype)

    def inputs(self, device, dtype=torch.float32, batch=2):
        return [channels_last(torch.randn(batch, 24, 6, 7, device=device, dtype=dtype))]


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("shape", "groups", "act"),
    [
        ((2, 320, 16, 16), 32, "silu"),
        ((3, 48, 9, 7), 16, None),
        ((2, 1288, 5, 8), 7, "Swish"),
        ((5, 131, 77), 1, "silu"),
        ((1, 40, 13, 16, 17), 40, ""),
        ((70, 96), 3, "silu"),
    ],
)
def test_matches_torch(device, dtype, layout, shape, groups, act):
    x = layout(torch.randn(shape, device=device, dtype=dtype))
    y = compare(layer(groups, shape[1], device, dtype, act), x)[0]
    assert y.stride()[1:] == x.stride()[1:]


@given(
    samples=st.integers(1, 4),
    groups=st.integers(1, 9),
    group_size=st.sampled_from([1, 2, 3, 8, 10, 24, 72]),
    pixels=st.sampled_from([8, 13, 64, 200, 1031, 2056]),
    layout=st.sampled_from(LAYOUTS),
    dtype=st.sampled_from(KERNEL_DTYPES),
)
def test_any_shape(device, samples, groups, group_size, pixels, layout, dtype):
    x = layout(torch.randn(samples, groups * group_size, pixels, device=device, dtype=dtype))
    module, cotangent = layer(groups, groups * group_size, device), torch.randn(x.shape, device=device, dtype=dtype)
    exact = torch_results(module, x, cotangent, torch.float64)
    for ours, expected in zip(results(module, x, cotangent), exact, strict=True):
        assert error_of(ours, expected) < max(torch.finfo(ours.dtype).eps, 2e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("view", [misaligned, lambda x: x[:, :, ::2], lambda x: x[:1].expand_as(x), lambda x: x.mT])
def test_strided_and_misaligned(device, layout, view):
    compare(layer(8, 64, device), view(layout(torch.randn(3, 64, 8, 8, device=device))))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_mean_that_dwarfs_the_spread(device, layout):
    compare(layer(32, 128, device), layout(torch.randn(8, 128, 24, 24, device=device) + 1e4))
    y = GroupNorm(1, 2, device=device)(layout(torch.arange(10_000.0, 10_004, device=device).view(1, 2, 2)))
    assert y.flatten().tolist() == pytest.approx([-1.341635, -0.447212, 0.447212, 1.341635], abs=1e-3)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("parameter_dtype", [*KERNEL_DTYPES, torch.float64])
def test_parameters_of_another_dtype(device, dtype, parameter_dtype):
    module, x = (
        layer(2, 16, device, parameter_dtype),
        channels_last(torch.randn(2, 16, 5, 5, device=device, dtype=dtype)),
    )
    ours, exact = results(module, x, x), torch_results(module, x, x, torch.float64)
    assert [tensor.dtype for tensor in ours] == [dtype, dtype, parameter_dtype, parameter_dtype]
    for result, expected in zip(ours, exact, strict=True):
        assert error_of(result, expected) < max(torch.finfo(result.dtype).eps, 1e-5)


def test_absent_or_frozen_parameters(device):
    x = channels_last(torch.randn(2, 16, 9, 9, device=device))
    plain = layer(4, 16, device, affine=False)
    assert plain.weight is None
    assert plain.bias is None
    compare(plain, x)
    module = layer(4, 16, device)
    expected = results(module, x, x)[3]
    module.weight.requires_grad_(False)
    module(x).backward(x)
    assert module.weight.grad is None
    assert_close(module.bias.grad, expected)


def test_silu_saturates(device):
    module = GroupNorm(1, 8, device=device, act="silu")
    torch.nn.init.constant_(module.weight, 1000)
    x = channels_last(torch.randn(2, 8, 16, device=device, dtype=torch.bfloat16))
    for ours, exact in zip(results(module, x, x), torch_results(module, x, x, torch.float64), strict=True):
        assert error_of(ours, exact) < 0.01


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0)])
def test_empty_input_gives_zero_gradients(device, shape):
    x = torch.empty(shape, device=device)
    y, _, grad_weight, grad_bias = results(layer(2, 4, device), x, x)
    assert y.shape == shape
    assert grad_weight.tolist() == grad_bias.tolist() == [0] * 4


def test_one_value_in_a_group(device):
    module = layer(4, 4, device, act=None)
    assert_close(module(torch.randn(1, 4, device=device))[0], module.bias, atol=1e-3, rtol=0)


def test_builds_on_meta_and_loads_torchs_state():
    module = GroupNorm(2, 4, device="meta", act="SiLU").to_empty(device="cpu")
    module.reset_parameters()
    assert_close(copy.deepcopy(module).state_dict(), torch.nn.GroupNorm(2, 4).state_dict())
    assert repr(module) == "GroupNorm(2, 4, eps=1e-05, affine=True, act='silu')"


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize(("act", "affine"), [("silu", True), (None, False)])
def test_script(act, affine):
    module, x = layer(2, 4, "cpu", act=act, affine=affine), channels_last(torch.randn(2, 4, 3, 3))
    assert_close(torch.jit.script(module)(x), module(x), check_stride=True)


def test_errors(device):
    with pytest.raises(ValueError, match=r"\(3\) must divide num_channels \(8\)"):
        GroupNorm(3, 8)
    with pytest.raises(ValueError, match="'relu'"):
        GroupNorm(2, 8, act="relu")
    module = GroupNorm(2, 8, device=device)
    with pytest.raises(RuntimeError, match=r"\[N, 8, \.\.\.\], not torch.float32 \[2, 3, 8\]"):
        module(torch.ones(2, 3, 8, device=device))
    module.bias = torch.nn.Parameter(torch.ones(4, device=device))
    with pytest.raises(RuntimeError, match=r"bias is \[4\].*\[2, 8, 3\]"):
        module(torch.ones(2, 8, 3, device=device))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("shape", "groups"), [((1, 40, 1000, 1000), 1), ((70_000, 16, 8), 2), ((32, 320, 32, 32), 32)])
def test_long_groups_and_many_samples(layout, shape, groups):
    compare(layer(groups, shape[1], "cuda"), layout(torch.randn(shape, device="cuda") + 3))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("shape", "groups", "act"),
    [
        pytest.param((900, 256, 2, 4), 256, "silu", id="many groups in a block"),
        pytest.param((2, 320, 61, 72), 32, "silu", id="a cluster holds a group"),
        pytest.param((1, 512, 150, 232), 32, "silu", id="a cluster reads part again"),
        pytest.param((1, 512, 150, 232), 32, None, id="the same without SiLU"),
        pytest.param((21, 320, 61, 72), 32, "silu", id="several waves of clusters"),
        pytest.param((2, 48, 250, 264), 1, "silu", id="too few groups for clusters"),
        pytest.param((3, 2400, 12, 20), 2, "silu", id="too many channels for clusters"),
    ],
)
def test_groups_of_every_size(dtype, layout, shape, groups, act):
    """Each channel has its own mean and spread, so that no sum can pass for another."""
    x = torch.randn(shape, device="cuda") * (torch.rand(*shape[:2], 1, 1, device="cuda") + 0.5)
    x += torch.randn(*shape[:2], 1, 1, device="cuda")
    compare(layer(groups, shape[1], "cuda", dtype, act), layout(x.to(dtype)))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_clusters_repeat_bit_for_bit_in_a_graph(layout):
    module = layer(32, 320, "cuda")
    x, cotangent = (layout(torch.randn(4, 320, 96, 96, device="cuda", dtype=torch.bfloat16)) for _ in range(2))
    expected = [result.detach() for result in results(module, x, cotangent)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = [result.detach() for result in results(module, x, cotangent)]
    for _ in range(10):
        graph.replay()
        assert_close(replayed, expected, atol=0, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_nan_stays_in_its_group(layout):
    x = layout(torch.randn(2, 320, 64, 64, device="cuda", dtype=torch.bfloat16))
    x[1, 13, 40, 7] = torch.nan
    expected = torch.zeros_like(x, dtype=torch.bool)
    expected[1, 10:20] = True
    for result in results(layer(32, 320, "cuda"), x, torch.ones_like(x))[:2]:
        assert torch.equal(result.isnan(), expected)


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize("layout", LAYOUTS)
def test_clusters_past_2_to_the_31_elements(layout):
    module, samples = layer(4, 32, "cuda"), 2**14 + 1
    x, cotangent = torch.randn(2, 1, 32, 4096, device="cuda", dtype=torch.bfloat16)
    ours = results(module, *(layout(small.expand(samples, -1, -1)) for small in (x, cotangent)))
    exact = torch_results(module, x, cotangent, torch.float64)
    for result, expected in zip(ours[:2], exact[:2], strict=True):
        assert error_of(result[[0, -1]], expected.expand(2, -1, -1)) < 0.008
    for result, expected in zip(ours[2:], exact[2:], strict=True):
        assert error_of(result, expected * samples) < 1e-4


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize("layout", LAYOUTS)
def test_past_2_to_the_31_elements(layout):
    """Repeating a sample's pixels changes no statistic, so a small input gives the answer."""
    module, repeats = layer(4, 32, "cuda"), 2**16 + 1
    x, cotangent = torch.randn(2, 2, 32, 1, 512, device="cuda", dtype=torch.bfloat16)
    ours = results(module, *(layout(small.expand(-1, -1, repeats, -1)) for small in (x, cotangent)))
    exact = torch_results(module, x, cotangent, torch.float64)
    for result, expected in zip(ours[:2], exact[:2], strict=True):
        assert error_of(result[:, :, [0, -1]], expected.expand(-1, -1, 2, -1)) < 0.004
    for result, expected in zip(ours[2:], exact[2:], strict=True):
        assert error_of(result, expected * repeats) < 1e-4
