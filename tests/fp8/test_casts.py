"""The casts against the float64 reference, bit for bit."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

from apex._ops import activation, fp8_casts, gated
from apex._ops.fp8_casts import E4M3, E5M2, Form
from tests.fp8.support import native_calls
from tests.op_contract import KERNEL_DTYPES, error_of, misaligned
from tests.reference.fp8 import quantised

pytestmark = pytest.mark.kernels
both_recipes = pytest.mark.parametrize("rowwise", [False, True], ids=["tensorwise", "rowwise"])
both_formats = pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=["e4m3", "e5m2"])


def values_of(cast):
    layouts = (cast.by_rows, cast.row_scales), (cast.by_columns, cast.column_scales)
    return [None if data is None else data.double() * scales.double() for data, scales in layouts]


def expected_of(matrix, form):
    layouts = (matrix, form.by_rows), (functional.pad(matrix.t(), (0, -len(matrix) % 16)), form.by_columns)
    return [quantised(each, form.rowwise, form.dtype) if is_made else None for each, is_made in layouts]


def assert_exact(cast, matrix, form):
    assert_close(values_of(cast), expected_of(matrix, form), rtol=0, atol=0, equal_nan=True)


def spread(rows, columns, device, dtype=torch.float32):
    """Rows and columns of very different sizes."""
    values = torch.randn(rows, columns) * (2 * torch.randn(rows, 1)).exp() * torch.randn(columns).exp()
    return values.clamp(-6e4, 6e4).to(device, dtype)


def test_any_sizes_and_forms(device):
    layouts = st.sampled_from([(True, True), (True, False), (False, True)])
    forms = st.builds(lambda *a: Form(*a[:2], *a[2]), st.booleans(), st.sampled_from([E4M3, E5M2]), layouts)
    sizes = st.lists(st.integers(1, 19).map(lambda size: 16 * size), min_size=1, max_size=3)

    @given(st.integers(1, 300), sizes, st.booleans(), st.sampled_from(KERNEL_DTYPES), forms)
    def check(other, sizes, stacked, dtype, form):
        shapes = [(size, other + -other % 16) if stacked else (other, size) for size in sizes]
        parts = [spread(*shape, device, dtype) for shape in shapes]
        cast = fp8_casts.cast(parts, form, stacked)
        assert_exact(cast, whole := torch.cat(parts, 0 if stacked else 1), form)
        other_form = form._replace(by_rows=not form.by_rows, by_columns=True)
        assert_exact(fp8_casts.cast(parts, other_form, stacked, cast.maxima), whole, other_form)

    check()


def kept_for(parts, rowwise, stacked=True):
    kept = fp8_casts.new_kept([part.shape for part in parts], parts[0].device, rowwise, stacked)
    return kept._replace(hash=kept.stamps.new_empty(1))


@both_recipes
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize("stacked", [False, True])
def test_a_kept_cast_is_made_again_exactly_when_the_matrix_changes(kernel_device, rowwise, dtype, stacked):
    parts = [spread(*((size, 144) if stacked else (144, size)), kernel_device, dtype) for size in (272, 16)]
    kept, form = kept_for(parts, rowwise, stacked), Form(rowwise, E4M3, True, True)
    first = parts[0]
    changes = [
        lambda: None,
        lambda: parts[1][-1, -1].neg_(),
        lambda: first[3, 1:4].neg_(),
        lambda: first.copy_(first.roll(1, 0)),
        lambda: first.copy_(first.roll(128, 1)),
        lambda: first[5, 5].fill_(torch.nan),
        first.zero_,
    ]
    for change in changes:
        change()
        assert_exact(fp8_casts.refresh(kept, parts, rowwise, stacked), torch.cat(parts, 0 if stacked else 1), form)
        layouts = [each.view(torch.uint8).fill_(1) for each in (kept.cast.by_rows, kept.cast.by_columns)]
        maxima = fp8_casts.refresh(kept, parts, rowwise, stacked).maxima
        fp8_casts.refresh(kept, parts, rowwise, stacked, maxima)
        assert all((each == 1).all() for each in layouts)


@pytest.mark.gpu
@both_recipes
def test_a_kept_cast_with_more_tiles_than_stamps(rowwise):
    matrix = spread(6160, 3088, "cuda", torch.bfloat16)
    kept = kept_for([matrix], rowwise)
    for _ in range(2):
        assert_exact(fp8_casts.refresh(kept, [matrix], rowwise, True), matrix, Form(rowwise, E4M3, True, True))
        matrix[-1, -1] *= -3


def test_a_compiled_cast_is_dense_with_and_without_padding(device):
    """The GPU's GEMM refuses any other layout, where a CPU's product would not notice."""
    torch.compiler.reset()
    form = Form(True, E4M3, True, True)
    compiled = torch.compile(lambda x: fp8_casts.cast([x], form), fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (69, 32):
        cast = compiled(x := spread(rows, 48, device))
        assert_exact(cast, x, form)
        assert cast.by_columns.is_contiguous()


@both_recipes
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("shape", [(1, 16), (128, 128), (129, 144), (383, 400)])
def test_edges_of_tiles(device, rowwise, dtype, shape):
    x, form = spread(*shape, device, dtype), Form(rowwise, E4M3, True, True)
    assert_exact(fp8_casts.cast([x], form), x, form)


@both_recipes
@both_formats
def test_every_finite_bf16(device, rowwise, dtype):
    x = torch.arange(1 << 16, device=device).short().view(torch.bfloat16).nan_to_num(0, 0, 0).view(16, -1)
    form = Form(rowwise, dtype, True, True)
    assert_exact(fp8_casts.cast([x], form), x, form)


@both_recipes
@pytest.mark.parametrize("size", [0.0, 1e-42, 1e-30, 448.0, 448.001, 3e38])
def test_extremes_stay_finite(device, rowwise, size):
    x, form = spread(20, 32, device), Form(rowwise, E4M3, True, True)
    x = x / x.abs().max() * size
    cast = fp8_casts.cast([x], form)
    assert_exact(cast, x, form)
    assert all(each.isfinite().all() for each in values_of(cast))


@both_recipes
@both_formats
@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
def test_inf_and_nan_stay_visible(device, rowwise, dtype, bad):
    x, form = spread(150, 160, device, torch.bfloat16), Form(rowwise, dtype, True, True)
    x[140, 7] = bad
    cast = fp8_casts.cast([x], form)
    assert_exact(cast, x, form)
    assert values_of(cast)[0][140].isnan().all()


def test_layouts_of_the_input(device):
    x, form = spread(24, 64, device, torch.bfloat16), Form(True, E4M3, True, True)
    for each in (misaligned(x), x.t().contiguous().t(), x[:, 16:48], x[:1].expand(5, -1), x.view(2, 3, 4, 64)):
        assert_exact(fp8_casts.cast([each], form), each.flatten(0, -2), form)


@pytest.mark.parametrize("rows", [1, 1025, 9000])
def test_given_the_rows_maxima(device, rows):
    x, form = spread(rows, 16, device), Form(False, E4M3, True, True)
    assert_exact(fp8_casts.cast([x], form, row_maxima=x.abs().amax(1)), x, form)
    x[-1, 0] = torch.nan
    assert fp8_casts.cast([x], form, row_maxima=x.abs().amax(1)).row_scales.isnan().all()


@both_recipes
@pytest.mark.parametrize(
    ("dtype", "kind", "is_halved", "gate_last", "shape"),
    [
        (torch.bfloat16, activation.SILU, False, False, (259, 272)),
        (torch.bfloat16, activation.GELU_TANH, False, True, (128, 128)),
        (torch.float16, activation.GELU_ERF, True, False, (37, 144)),
        (torch.float32, activation.SILU, True, True, (130, 48)),
        (torch.float32, activation.RELU, False, False, (64, 16)),
        (torch.float16, activation.SIGMOID, False, False, (33, 80)),
        (torch.bfloat16, activation.SILU, True, False, (2, 33008)),
    ],
)
def test_gated(kernel_device, rowwise, dtype, kind, is_halved, gate_last, shape):
    gate, up, grad = (
        torch.randn(shape, device=kernel_device).to(dtype),
        *(spread(*shape, kernel_device, dtype) for _ in "ab"),
    )
    wide = [each.double().requires_grad_() for each in (gate, up)]
    product = activation.portable(wide[0], kind) * wide[1]
    order = slice(None, None, -1 if gate_last else 1)
    gradients = torch.cat(torch.autograd.grad(product, wide, grad.double())[order], 1)
    inputs = (torch.cat([gate, up][order], 1), None) if is_halved else (gate, up)
    spec = gated.Spec(kind, gate_last)
    forward = fp8_casts.cast_gated(*inputs, spec, not rowwise)
    casts = [(forward, product, Form(True, E4M3, True, False))]
    for by_columns, wants_product in ((True, True), (False, True), (True, False)):
        form = Form(rowwise, E4M3 if rowwise else E5M2, True, by_columns)
        grads, again = fp8_casts.cast_gated_gradients(grad, *inputs, spec, form, forward.maxima, wants_product)
        casts += [(grads, gradients, form), (again, product, Form(rowwise, E4M3, False, wants_product))]
    for cast, exact, form in casts:
        maximum = exact.abs().max().detach()
        for ours, expected in zip(values_of(cast), expected_of(exact.detach(), form), strict=True):
            assert (ours is None) == (expected is None)
            if ours is not None:
                # fp32 may fall on the other side of a tie, and a bound in the maximum's place coarsens tiny values.
                assert ((ours - expected).abs() > 1e-6 * maximum).double().mean() < 5e-3
                assert error_of(ours, expected) < 0.01
    if not rowwise:
        assert 0.999 < grads.maxima / gradients.abs().max() < 1000


@both_recipes
@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_gated_keeps_inf_and_nan_visible(kernel_device, rowwise, place, bad):
    gate, up, grad = tensors = torch.randn(3, 150, 160, device=kernel_device).bfloat16()
    tensors[place, 140, 7] = bad
    spec, form = gated.Spec(activation.SILU), Form(rowwise, E5M2, True, True)
    forward = fp8_casts.cast_gated(gate, up, spec, not rowwise)
    grads, _ = fp8_casts.cast_gated_gradients(grad, gate, up, spec, form, forward.maxima, True)
    assert values_of(forward)[0].isnan().any() == (place < 2)
    assert all(each.isnan().any() for each in values_of(grads))


def test_native_ops_refuse_operands_that_do_not_fit(kernel_device):
    x, spec, form = torch.randn(32, 32, device=kernel_device), gated.Spec(activation.SILU), Form(True, E4M3, True, True)

    def job():
        fp8_casts.cast([x, x, x], form)
        fp8_casts.cast([x], form._replace(rowwise=False), row_maxima=x.abs().amax(1))
        fp8_casts.refresh(kept_for([x], True), [x], True, True)
        bounds = fp8_casts.cast_gated(x, x, spec, True).maxima
        fp8_casts.cast_gated_gradients(x, x, x, spec, form, None, True)
        fp8_casts.cast_gated_gradients(x, x, x, spec, form._replace(rowwise=False), bounds, True)

    for name, args in native_calls(job):
        for at, arg in enumerate(args):
            if isinstance(arg, torch.Tensor):
                with pytest.raises(RuntimeError):
                    getattr(torch.ops.apex, name)(*args[:at], arg[1:], *args[at + 1 :])


@pytest.mark.gpu
@pytest.mark.huge
def test_more_than_two_billion_elements():
    x = torch.randn(1 << 10, 1 << 14, device="cuda", dtype=torch.bfloat16).repeat(129, 1)
    cast = fp8_casts.cast([x], form := Form(True, E4M3, True, True))
    tail = cast._replace(
        by_rows=cast.by_rows[-1024:], row_scales=cast.row_scales[-1024:], by_columns=cast.by_columns[:, -1024:]
    )
    assert_exact(tail, x[:1024], form)
