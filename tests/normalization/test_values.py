"""The norms' results and gradients against float64."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from apex import _native
from apex.normalization import fused_add_layer_norm, fused_add_rms_norm
from apex.normalization import fused_layer_norm as fused
from tests.reference.norm import DTYPES, LAYOUTS, Guarded, assert_near, error, reference_norm, results

pytestmark = pytest.mark.kernels

EPS = 1e-5
both_norms = pytest.mark.parametrize("centered", [True, False], ids=["layer", "rms"])
all_dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)

# Both sides of every change of layout: lanes, warps, pieces and tiles, for accesses of 8, 4 and 1 elements.
WIDTHS = [1, 4, 7, 8, 24, 33, 64, 100, 256, 264, 513, 768, 1024, 1028, 1032, 4096, 5120]
WIDTHS += [8191, 8193, 16380, 16384, 16388, 16392, 40000, 100_003]


def sample(rows, width, centered, dtype, device, weight_dtype=None):
    """(x, weight, bias) and dy. The weight has both signs and stays away from zero."""
    x, dy = (torch.randn(rows, width, device=device) for _ in range(2))
    weight = (torch.rand(width, device=device) + 0.5) * torch.randn(width, device=device).sign()
    bias = torch.randn(width, device=device).to(weight_dtype or dtype) / 4 if centered else None
    return ((2 * x + 0.5).to(dtype), weight.to(weight_dtype or dtype), bias), dy.to(dtype)


def ours(centered, memory_efficient=False, mixed=False):
    def function(x, weight, bias):
        if centered:
            form = fused.mixed_dtype_fused_layer_norm_affine if mixed else fused.fused_layer_norm_affine
            return form(x, weight, bias, x.shape[-1:], EPS, memory_efficient)
        form = fused.mixed_dtype_fused_rms_norm_affine if mixed else fused.fused_rms_norm_affine
        return form(x, weight, x.shape[-1:], EPS, memory_efficient)

    return function


def exact(centered, inputs, dy):
    return results(lambda *t: reference_norm(*t, EPS, centered), inputs, dy, torch.float64)


def check(centered, inputs, dy, memory_efficient=False, mixed=False):
    got = results(ours(centered, memory_efficient, mixed), inputs, dy)
    # Working from the output carries its rounding into the gradients; in a row of few elements, much of dx cancels.
    slack = (4 if memory_efficient else 1) * (1 if dy.shape[-1] > 4 else 50)
    for result, want in zip(got, exact(centered, inputs, dy.to(got[0].dtype)), strict=True):
        coarsest = max((result.dtype, got[0].dtype), key=lambda dtype: torch.finfo(dtype).eps)
        assert_near(result, want, coarsest if memory_efficient else None, slack)
    return got


@both_norms
@all_dtypes
@pytest.mark.parametrize("memory_efficient", [False, True])
def test_every_width(device, centered, dtype, memory_efficient):
    for width in WIDTHS if device.type == "cuda" else [7, 100, 8193]:
        if width > 1 or not (memory_efficient or dtype == torch.float32):
            check(centered, *sample(37, width, centered, dtype, device), memory_efficient)


@both_norms
@pytest.mark.parametrize(("rows", "width"), [(70_001, 24), (9001, 129), (5003, 768), (701, 8200), (301, 33_000)])
@pytest.mark.gpu
def test_more_rows_than_blocks(centered, rows, width):
    inputs, dy = sample(rows, width, centered, torch.bfloat16, "cuda", torch.float32)
    first = check(centered, inputs, dy)
    for again, result in zip(results(ours(centered), inputs, dy), first, strict=True):
        assert torch.equal(again, result)


@given(
    rows=st.integers(1, 70),
    width=st.integers(5, 700),
    multiple=st.sampled_from([1, 4, 8]),
    centered=st.booleans(),
    dtype=st.sampled_from([*DTYPES, torch.float64]),
    memory_efficient=st.booleans(),
)
def test_any_shape(device, rows, width, multiple, centered, dtype, memory_efficient):
    check(centered, *sample(rows, width * multiple, centered, dtype, device), memory_efficient)


@both_norms
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("memory_efficient", [False, True])
def test_every_pair_of_dtypes(device, centered, mixed, memory_efficient):
    for dtype, weight_dtype, width in itertools.product(DTYPES, DTYPES, [96, 100, 101]):
        inputs, dy = sample(9, width, centered, dtype, device, weight_dtype)
        y, dx, dweight, *_ = check(centered, inputs, dy, memory_efficient, mixed)
        assert y.dtype == (weight_dtype if mixed or dtype == torch.float32 else dtype)
        assert (dx.dtype, dweight.dtype) == (dtype, weight_dtype)


@pytest.mark.parametrize("memory_efficient", [False, True])
def test_absent_and_unlike_parameters(device, memory_efficient):
    (x, weight, bias), dy = sample(9, 40, True, torch.float32, device)
    for pair in [(None, None), (weight, None), (None, bias), (weight, bias.half())]:
        check(True, (x, *pair), dy, memory_efficient)
    check(False, (x, None, None), dy, memory_efficient)


@pytest.mark.parametrize("wanted", range(3))
def test_one_gradient_alone(device, wanted):
    inputs, dy = sample(9, 40, True, torch.float32, device)
    inputs[wanted].requires_grad_()
    ours(True)(*inputs).backward(dy)
    assert_near(inputs[wanted].grad, exact(True, inputs, dy)[1 + wanted])


@both_norms
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(device, centered, layout):
    inputs, dy = sample(9, 64, centered, torch.bfloat16, device)
    for moved in range(4 if centered else 3):
        tensors = [LAYOUTS[layout](t) if index == moved else t for index, t in enumerate([dy, *inputs])]
        assert check(centered, tensors[1:], tensors[0])[0].is_contiguous()


@both_norms
def test_gradient_of_stride_zero(device, centered):
    inputs, dy = sample(9, 64, centered, torch.float32, device)
    check(centered, inputs, dy[0, 0].expand(9, 64))


@both_norms
@pytest.mark.parametrize("shape", [(0, 8), (2, 0, 8), (3, 0)])
@pytest.mark.parametrize("memory_efficient", [False, True])
def test_empty_input(device, centered, shape, memory_efficient):
    x, weight = torch.empty(shape, device=device), torch.ones(shape[-1], device=device)
    y, dx, *grads = results(ours(centered, memory_efficient), (x, weight, weight if centered else None), x)
    assert y.shape == dx.shape == shape
    assert all(torch.equal(grad, torch.zeros_like(weight)) for grad in grads)


@both_norms
@all_dtypes
@pytest.mark.parametrize("mean", [0, 1000])
def test_error_is_within_twice_that_of_torch(device, centered, dtype, mean):
    def theirs(x, weight, bias):
        return (
            F.layer_norm(x, x.shape[-1:], weight, bias, EPS) if centered else F.rms_norm(x, x.shape[-1:], weight, EPS)
        )

    for rows, width in [(512, 128), (256, 1001), (128, 4096), (64, 70_000)][: None if device.type == "cuda" else 2]:
        (x, weight, bias), dy = sample(rows, width, centered, dtype, device)
        inputs = (x + mean, weight, bias)
        triples = (results(ours(centered), inputs, dy), results(theirs, inputs, dy), exact(centered, inputs, dy))
        for index, (got, peer, want) in enumerate(zip(*triples, strict=True)):
            assert error(got, want) <= 2 * error(peer, want), (width, index)


@pytest.mark.parametrize("start", [1, 10_000])
def test_known_row(device, start):
    y = fused.fused_layer_norm(torch.arange(4.0, device=device) + start, (4,), EPS)
    assert y.tolist() == pytest.approx([-1.341635, -0.447212, 0.447212, 1.341635], abs=1e-6)


@all_dtypes
def test_constant_rows_give_the_bias(device, dtype):
    for width in [1, 100, 4096]:
        (x, weight, bias), _ = sample(3, width, True, dtype, device)
        assert_near(ours(True)(torch.full_like(x, 3.0), weight, bias), bias.expand(3, width))


@both_norms
def test_a_bad_row_spoils_no_other(device, centered):
    (x, weight, bias), _ = sample(8, 16, centered, torch.float16, device)
    x[2, 3], x[5, 0] = torch.nan, torch.inf
    assert ours(centered)(x, weight, bias).isnan().any(1).nonzero().flatten().tolist() == [2, 5]


@both_norms
def test_memory_efficient_survives_a_zero_weight(device, centered):
    inputs, dy = sample(5, 32, centered, torch.float32, device)
    inputs[1][3] = 0
    assert all(t.isfinite().all() for t in results(ours(centered, memory_efficient=True), inputs, dy))


def add_norm(centered, x, residual, weight, bias):
    if centered:
        return fused_add_layer_norm(x, residual, weight, bias, x.shape[-1:], EPS)
    return fused_add_rms_norm(x, residual, weight, x.shape[-1:], EPS)


@both_norms
@pytest.mark.parametrize("width", [96, 100, 101, 20_000])
def test_residual_in_every_pair_of_dtypes(device, centered, width):
    for x_dtype, residual_dtype in itertools.product(DTYPES, DTYPES):
        (x, weight, bias), dy = sample(5, width, centered, x_dtype, device, torch.float32)
        residual = torch.randn_like(x, dtype=residual_dtype)
        leaves = [t.requires_grad_() for t in (x, residual, weight, bias) if t is not None]
        y, total = add_norm(centered, x, residual, weight, bias)
        assert torch.equal(total, x + residual)
        assert y.dtype == total.dtype == (x + residual).dtype
        dy, dtotal = dy.to(y.dtype), torch.randn_like(total)
        want_y, want_dx, *want_affine = exact(centered, (total, weight, bias), dy)
        got = [y, *torch.autograd.grad((y, total), leaves, (dy, dtotal))]
        for result, want in zip(got, [want_y, want_dx + dtotal, want_dx + dtotal, *want_affine], strict=True):
            assert_near(result, want)


@both_norms
@pytest.mark.parametrize("used", [0, 1])
def test_residual_with_one_result_unused(device, centered, used):
    (x, weight, bias), dy = sample(5, 40, centered, torch.float32, device)
    got = results(lambda x: add_norm(centered, x, x, weight, bias)[used], [x], dy)
    want = results(lambda x: (reference_norm(x + x, weight, bias, EPS, centered), x + x)[used], [x], dy, torch.float64)
    for pair in zip(got, want, strict=True):
        assert_near(*pair)


@pytest.fixture
def kernels():
    if not _native.serves(torch.device("cuda", 0)):
        pytest.skip("no CUDA kernels")
    return torch.ops.apex


@pytest.mark.gpu
@all_dtypes
def test_kernels_stay_inside_their_buffers(kernels, dtype):
    for width in WIDTHS[2:]:
        guard = Guarded()
        (x, weight, bias), dy = sample(5, width, True, dtype, "cuda")
        x, weight, bias, dy, zeros = map(guard, (x, weight, bias, dy, torch.zeros_like(x)))
        y, total, dx, dweight, dbias = map(guard.unwritten, (x, x, x, weight, bias))
        stats = guard.unwritten(torch.empty(2, 5, device="cuda"))
        workspace = guard.unwritten(torch.empty(4 * width + 10 * (width // 1024) + 4, device="cuda"))
        kernels.norm_forward(x, zeros, weight, bias, y, total, stats, width, EPS, True, 0.0)
        kernels.norm_backward(
            dy, total, stats, weight, bias, zeros, dx, None, dweight, dbias, workspace, width, EPS, True, False, 0.0
        )
        guard.assert_intact()
        for pair in zip((y, dx, dweight, dbias), exact(True, (x, weight, bias), dy), strict=True):
            assert_near(*pair)


@pytest.mark.gpu
def test_kernels_refuse_buffers_that_do_not_fit(kernels):
    x = torch.ones(4, 8, device="cuda")
    good = {"x": x, "addend": None, "weight": x[0], "bias": None, "y": x.clone(), "sum": None, "centered": False}
    good |= {"stats": x.new_empty(4), "width": 8, "eps": EPS, "offset": 0.0}
    bad = [{"y": x[:3]}, {"weight": x[0, :4]}, {"weight": x[0].cpu()}, {"stats": x.new_empty(4).half()}]
    for change in [*bad, {"x": x.T}, {"width": 0}, {"width": 7}, {"addend": x}, {"centered": True}]:
        with pytest.raises(RuntimeError, match="apex: "):
            kernels.norm_forward(**good | change)
    with pytest.raises(RuntimeError, match="workspace is too small"):
        kernels.norm_backward(
            x, x, good["stats"], x[0], None, None, x.clone(), None, x[0].clone(), None, x.new_empty(8),
            8, EPS, False, False, 0.0,
        )  # fmt: skip


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize("width", [4096, 4099, 40_000])
def test_past_two_to_the_32_elements(kernels, width):
    rows = 2**32 // width + 3
    (tail, weight, bias), _ = sample(3, width, True, torch.bfloat16, "cuda", torch.float32)
    x = tail.new_zeros(rows, width)
    x[-3:] = tail
    got = results(ours(True), (x, weight, bias), x)
    for result, want in zip(got, exact(True, (tail, weight, bias), tail), strict=True):
        assert_near(result[-3:] if result.dim() == 2 else result, want)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a second GPU")
def test_runs_on_the_device_of_its_input():
    check(True, *sample(5, 64, True, torch.float32, "cuda:1"))
