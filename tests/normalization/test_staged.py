"""The kernels that stride over rows, at shapes that take them many steps: ragged rows, and rows that blocks share."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex._ops import backend, norm_rows
from tests.reference.norm import DTYPES, Guarded, assert_near, reference_norm, results

pytestmark = pytest.mark.gpu

EPS = 1e-5
# Rows within a warp, across warps, of whole warps, and on both sides of the changes to 2, 8 and 16 blocks and beyond.
WIDTHS = [9, 65, 127, 197, 770, 1024, 1028, 2049, 4096, 9209, 9211, 9216, 16392, 32769, 65535, 65536]
WIDTHS += [131072, 147456, 147457]


@pytest.fixture(autouse=True)
def _needs_kernels():
    if not backend.on_kernel(torch.ones(1, device="cuda")):
        pytest.skip("no CUDA kernels")


def check(rows, width, dtype, y_dtype, centered, residual=False, from_output=False, blocks=300):
    """Both passes on guarded buffers, with room for the partial sums of so many `blocks`."""
    guard = Guarded()
    x, addend, dy, dsum = torch.randn(4, rows, width, device="cuda")
    x, dy = guard((x + 3).to(dtype)), guard(dy.to(y_dtype))
    addend, dsum, total = (guard(t.to(dtype)) if residual else None for t in (addend, dsum, x))
    weight = guard(torch.rand(width, device="cuda") + 0.5)
    bias = guard(torch.randn(width, device="cuda") / 4) if centered else None
    y, dx, dweight = map(guard.unwritten, (dy, x, weight))
    dbias = guard.unwritten(bias) if centered else None
    sizes = [(1 + centered) * rows, rows, 2 * (blocks * width + rows * (width // 1024)) + 4]
    stats, row_max, workspace = (guard.unwritten(weight.new_empty(size)) for size in sizes)

    torch.ops.apex.norm_forward(x, addend, weight, bias, y, total, stats, width, EPS, centered, 0.0, row_max)
    normalized = total if residual else x
    torch.ops.apex.norm_backward(
        dy, y if from_output else normalized, stats, weight, bias, dsum, dx, None, dweight, dbias, workspace,
        width, EPS, centered, from_output, 0.0,
    )  # fmt: skip

    guard.assert_intact()
    assert not residual or torch.equal(total, x + addend)
    assert torch.equal(row_max, y.abs().amax(1).float())
    want = results(lambda *t: reference_norm(*t, EPS, centered), (normalized, weight, bias), dy, torch.float64)
    if residual:
        want[1] += dsum
    for got, value in zip((y, dx, dweight, dbias), want, strict=False):
        assert_near(got, value, y_dtype if from_output else None, 4 if from_output else 1)


@pytest.mark.parametrize("width", WIDTHS)
def test_many_steps(width):
    rows = 7_000_000 // width + 3
    check(rows, width, torch.bfloat16, torch.bfloat16, True, residual=True)
    check(rows, width, torch.float16, torch.float16, width % 2 == 1, from_output=True)
    check(rows // 2, width, torch.float32, torch.bfloat16, False)


# Rows of five, six and ten threads, then rows whose threads hold more columns, in one block or several.
@pytest.mark.parametrize("width", [100, 127, 200, 257, 197, 770, 2560, 5120, 12288, 20004, 32769, 49152])
def test_widths_that_would_leave_threads_idle(width):
    rows = 20_000_000 // width + 3
    check(rows, width, torch.bfloat16, torch.bfloat16, True)
    check(rows, width, torch.float16, torch.float16, False, residual=width in (197, 5120, 20004))


@given(
    rows=st.integers(1, 300),
    width=st.integers(8, 300) | st.integers(300, 20000),
    dtype=st.sampled_from(DTYPES),
    flags=st.tuples(*[st.booleans()] * 3),
    blocks=st.sampled_from([1, 3, 8, 11, 300]),
)
def test_any_shape_in_any_workspace(rows, width, dtype, flags, blocks):
    check(rows, width, dtype, dtype, *flags, blocks)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [9, 197, 16385])
def test_a_bad_row_spoils_none_that_shares_a_vector_with_it(dtype, width):
    x, dy = torch.randn(2, 24, width, device="cuda").to(dtype)
    spec = norm_rows.Spec((width,), EPS, True, dtype, dtype, True)

    def passes():
        y, total, stats = norm_rows.forward(spec, x, dy, None, None)
        return y, total, norm_rows.backward(spec, dy, total, stats, None, None, False, x)[0]

    before = passes()
    x[1::3] = dy[1::3] = torch.nan
    for got, want in zip(passes(), before, strict=True):
        want[1::3] = torch.nan
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
