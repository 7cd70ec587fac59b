import itertools

import fused_rotary_positional_embedding as extension
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from apex.transformer.functional import (
    fused_apply_rotary_pos_emb,
    fused_apply_rotary_pos_emb_2d,
    fused_apply_rotary_pos_emb_cached,
    fused_apply_rotary_pos_emb_thd,
)
from tests.op_contract import KERNEL_DTYPES, Call, OpContract, misaligned
from tests.reference.rotary import rotate

pytestmark = pytest.mark.kernels

DTYPES = [*KERNEL_DTYPES, torch.float64]


def angles(positions, width, device):
    return 100 * torch.randn(positions, 1, 1, width, device=device)


def by_angles(freqs):
    return lambda x: rotate(x, freqs[: len(x)].double().cos(), freqs[: len(x)].double().sin())


def compare(function, reference, x):
    """Forward and backward must be the float64 results, rounded once."""
    x, wide = x.detach().requires_grad_(), x.detach().double().requires_grad_()
    cotangent = torch.randn(x.shape, device=x.device, dtype=x.dtype)
    y, exact = function(x), reference(wide)
    (grad,), (exact_grad,) = torch.autograd.grad(y, x, cotangent), torch.autograd.grad(exact, wide, cotangent.double())
    assert y.dtype == x.dtype
    slack = 1e-14 if x.dtype == torch.float64 else 2e-6
    assert_close((y.double(), grad.double()), (exact, exact_grad), rtol=torch.finfo(x.dtype).eps / 2, atol=slack)
    return y, grad


class TestContract(OpContract):
    node = "Rotary"

    def module(self, device, dtype=torch.float32):
        return Call(lambda x, freqs: fused_apply_rotary_pos_emb(x, freqs, True))

    def inputs(self, device, dtype=torch.float32, batch=2):
        return [torch.randn(7, batch, 4, 24, device=device, dtype=dtype), angles(9, 16, device)]


class TestPackedContract(OpContract):
    node = "Rotary"

    def module(self, device, dtype=torch.float32):
        return Call(fused_apply_rotary_pos_emb_thd)

    def inputs(self, device, dtype=torch.float32, batch=2):
        starts = torch.arange(batch + 1, device=device, dtype=torch.int32) * 3
        return [torch.randn(3 * batch, 4, 16, device=device, dtype=dtype), starts, angles(5, 16, device)]


class TestImageContract(OpContract):
    node = "Rotary"

    def module(self, device, dtype=torch.float32):
        return Call(lambda x, tables: fused_apply_rotary_pos_emb_2d(x, 2, 3, *tables.unbind()))

    def inputs(self, device, dtype=torch.float32, batch=2):
        return [torch.randn(batch, 6, 4, 16, device=device, dtype=dtype), torch.randn(4, 1, 7, 1, 8, device=device)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("shape", "width"),
    [((33, 2, 5, 128), 128), ((9, 3, 47, 88), 32), ((300, 1, 1, 16), 16), ((5, 2, 3, 7), 6), ((3, 1, 2, 4400), 4320)],
)
def test_plain(device, dtype, transposed, shape, width):
    freqs = angles(shape[0] + 2, width, device)
    x = torch.randn(shape, device=device, dtype=dtype)
    y, _ = compare(lambda x: fused_apply_rotary_pos_emb(x, freqs, transposed), by_angles(freqs), x)
    assert (y.transpose(0, 1) if transposed else y).is_contiguous()


@given(
    shape=st.tuples(st.integers(1, 70), st.integers(1, 3), st.integers(1, 40)),
    pairs=st.sampled_from([0, 1, 3, 4, 8, 24, 64]),
    rest=st.sampled_from([0, 1, 4, 8, 24, 48]),
    dtype=st.sampled_from(KERNEL_DTYPES),
)
def test_any_shape(device, shape, pairs, rest, dtype):
    freqs, x = angles(shape[0], 2 * pairs, device), torch.randn(*shape, 2 * pairs + rest, device=device, dtype=dtype)
    compare(lambda x: fused_apply_rotary_pos_emb(x, freqs), by_angles(freqs), x)


@pytest.mark.parametrize(
    "view",
    [
        misaligned,
        lambda x: x.transpose(0, 1),
        lambda x: x[..., 32:],
        lambda x: x[..., ::2],
        lambda x: x[:1].expand_as(x),
    ],
)
def test_strided_and_misaligned(device, view):
    freqs, x = angles(6, 64, device)[..., ::2], torch.randn(6, 5, 3, 64, device=device, dtype=torch.bfloat16)
    assert compare(lambda x: fused_apply_rotary_pos_emb(x, freqs), by_angles(freqs), view(x))[0].is_contiguous()


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(
    ("cos_dtype", "sin_dtype"), [*zip(DTYPES, DTYPES, strict=True), (torch.float32, torch.float16)]
)
def test_cached(device, dtype, cos_dtype, sin_dtype):
    cos, sin = (
        torch.rand(9, 1, 1, 32, device=device, dtype=each, requires_grad=True) for each in (cos_dtype, sin_dtype)
    )
    x = torch.randn(9, 2, 3, 48, device=device, dtype=dtype)
    compare(
        lambda x: fused_apply_rotary_pos_emb_cached(x, cos, sin), lambda x: rotate(x, cos.double(), sin.double()), x
    )
    assert not fused_apply_rotary_pos_emb_cached(x, cos, sin).requires_grad


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("bounds", [[0, 3, 3, 4, 30, 30, 41], [0, 0, 20], [0]])
def test_packed(device, dtype, index_dtype, bounds):
    freqs, starts = angles(26, 32, device), torch.tensor(bounds, device=device, dtype=index_dtype)

    def reference(x):
        sequences = [by_angles(freqs)(x[start:end, None])[:, 0] for start, end in itertools.pairwise(bounds)]
        return torch.cat([*sequences, x[bounds[-1] :]])

    x = torch.randn(41, 3, 40, device=device, dtype=dtype)
    compare(lambda x: fused_apply_rotary_pos_emb_thd(x, starts, freqs), reference, x)


def test_packed_tokens_beyond_the_table_or_the_sequences(device):
    x = torch.randn(6, 2, 16, device=device)
    x[5, :, 0] = torch.inf
    y = fused_apply_rotary_pos_emb_thd(x, torch.tensor([0, 4], device=device), angles(2, 8, device))
    assert y[:2].isfinite().all()
    assert y[2:4, :, :8].isnan().all()
    assert torch.equal(y[4:], x[4:])
    for nonsense in ([5, 2, 9], [-(2**63), 2**62], [0, 2**40, 1, 2**62]):
        y = fused_apply_rotary_pos_emb_thd(x, torch.tensor(nonsense, device=device), angles(2, 8, device))
        assert torch.equal(y[..., 8:], x[..., 8:])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("channels", [12, 64])
def test_images(device, dtype, channels):
    half = channels // 2
    cos_h, sin_h = torch.rand(2, 1, 4, 1, half, device=device, dtype=dtype)
    cos_w, sin_w = torch.rand(2, 1, 5, 1, half, device=device)

    def reference(x):
        x = x.unflatten(1, (3, 5))
        by_row = rotate(x[..., :half], cos_h[:, :3, None].double(), sin_h[:, :3, None].double())
        return torch.cat([by_row, rotate(x[..., half:], cos_w.double(), sin_w.double())], -1).flatten(1, 2)

    x = torch.randn(2, 15, 3, channels, device=device, dtype=dtype)
    y, _ = compare(lambda x: fused_apply_rotary_pos_emb_2d(x, 3, 5, cos_h, sin_h, cos_w, sin_w), reference, x)
    assert y.is_contiguous()


def test_a_large_angle_stays_float32(device):
    x = torch.tensor([1, 0], device=device, dtype=torch.bfloat16).view(1, 1, 1, 2)
    with torch.autocast(device.type, torch.bfloat16):
        y = fused_apply_rotary_pos_emb(x, torch.full((1, 1, 1, 2), 100_001.0, device=device))
    assert torch.equal(y.flatten().cpu(), torch.tensor([-0.570039, -0.821618]).bfloat16())


def test_extension_module(device):
    x, freqs = torch.randn(6, 6, 3, 16, device=device), angles(6, 8, device)
    cached, starts = (freqs.cos(), freqs.sin()), torch.tensor([0, 2, 6], device=device)
    image_tables = torch.randn(4, 1, 3, 1, 8, device=device)
    for suffix, function, operand, rest in [
        ("", fused_apply_rotary_pos_emb, x, (freqs, True)),
        ("_cached", fused_apply_rotary_pos_emb_cached, x, (*cached, False)),
        ("_thd", fused_apply_rotary_pos_emb_thd, x[0], (starts, freqs)),
        (
            "_2d",
            lambda x, *tables: fused_apply_rotary_pos_emb_2d(x.flatten(1, 2), 2, 3, *tables),
            x.unflatten(1, (2, 3)),
            image_tables,
        ),
    ]:
        y = function(operand.requires_grad_(), *rest)
        (grad,) = torch.autograd.grad(y, operand, operand.view_as(y))
        assert_close(getattr(extension, f"forward{suffix}")(operand, *rest), y, check_stride=True)
        assert_close(getattr(extension, f"backward{suffix}")(operand, *rest), grad.reshape(y.shape))
    assert extension.backward(x, freqs, True).transpose(0, 1).is_contiguous()


def test_errors(device):
    x, freqs, table = torch.ones(6, 6, 3, 8, device=device), angles(6, 8, device), torch.ones(1, 3, 1, 4, device=device)
    for wrong in (freqs[:5], freqs[..., :7], angles(6, 10, device), freqs.expand(6, 6, 1, 8), freqs[:, 0]):
        with pytest.raises(RuntimeError, match=rf"\{list(wrong.shape)} does not fit the input \[6, 6, 3, 8\]"):
            fused_apply_rotary_pos_emb(x, wrong)
    with pytest.raises(RuntimeError, match=r"\[s, b, h, d\], not torch.float32 \[6, 3, 8\]"):
        fused_apply_rotary_pos_emb(x[0], freqs)
    with pytest.raises(RuntimeError, match="move the table"):
        fused_apply_rotary_pos_emb(x, freqs.to("meta"))
    with pytest.raises(AssertionError, match="same shape"):
        fused_apply_rotary_pos_emb_cached(x, freqs, freqs[..., :4])
    with pytest.raises(RuntimeError, match="cu_seqlens"):
        fused_apply_rotary_pos_emb_thd(x[0], torch.zeros(2, device=device), freqs)
    with pytest.raises(AssertionError, match="2×2 tokens"):
        fused_apply_rotary_pos_emb_2d(x, 2, 2, *[table] * 4)
    with pytest.raises(RuntimeError, match="at least 6"):
        fused_apply_rotary_pos_emb_2d(x, 1, 6, *[table] * 4)
    with pytest.raises(RuntimeError, match="half the channels"):
        fused_apply_rotary_pos_emb_2d(x, 2, 3, *[table[..., :2]] * 4)


@pytest.mark.gpu
@pytest.mark.huge
def test_past_2_to_the_31_elements():
    x, freqs = torch.randn(2**17 + 3, 2, 64, 128, device="cuda", dtype=torch.bfloat16), angles(2**17 + 3, 128, "cuda")
    for function in (extension.forward, extension.backward):
        assert torch.equal(function(x, freqs, True)[-4:], function(x[-4:].clone(), freqs[-4:], False))
