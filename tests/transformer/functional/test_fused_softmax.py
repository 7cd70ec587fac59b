import io

import generic_scaled_masked_softmax_cuda
import pytest
import scaled_masked_softmax_cuda
import scaled_softmax_cuda
import scaled_upper_triang_masked_softmax_cuda as causal_softmax_cuda
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex import _native
from apex.transformer.enums import AttnMaskType
from apex.transformer.functional.fused_softmax import (
    FusedScaleMaskSoftmax,
    GenericFusedScaleMaskSoftmax,
    scaled_masked_softmax,
    scaled_upper_triang_masked_softmax,
)
from tests.op_contract import Call, OpContract
from tests.reference.norm import DTYPES, LAYOUTS, Guarded, assert_near, error, misaligned, results

pytestmark = pytest.mark.kernels

SCALE = 0.7
all_dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)
KEYS = [1, 3, 8, 9, 20, 64, 127, 264, 513, 1028, 2048, 4096, 8193, 16377, 16379, 16384, 16385, 16388, 40000]


def reference(x, hidden=None, scale=SCALE):
    weights = (scale * x.double()).exp()
    if hidden is not None:
        weights = weights * (hidden == 0)
    total = weights.sum(-1, keepdim=True)
    return weights / torch.where(total == 0, 1, total)


def above_diagonal(x):
    return torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device).triu(1)


def sample(shape, dtype, device):
    return [torch.randn(shape, device=device).to(dtype) for _ in range(2)]


def check(function, x, hidden, dy):
    got = results(function, [x], dy)
    want = results(lambda x: reference(x, hidden), [x], dy, torch.float64)
    # dx = scale·y·(dy − Σ y·dy) starts from the rounded y, so it is as exact as the sum's terms, which may cancel.
    terms = SCALE * want[0] * (want[0] * dy.double().abs()).sum(-1, keepdim=True)
    for result, value, cancelled in zip(got, want, (0, terms), strict=True):
        assert result.dtype == x.dtype
        assert result.is_contiguous()
        assert_near(result, value, slack=4, terms=cancelled)
        assert hidden is None or not result.masked_select(hidden != 0).any()


def check_masked(x, mask, dy):
    check(lambda x: scaled_masked_softmax(x, mask, SCALE), x, mask, dy)


def causal(x):
    return scaled_upper_triang_masked_softmax(x, None, SCALE)


@all_dtypes
def test_every_length(device, dtype):
    for keys in KEYS if device.type == "cuda" else [3, 127, 16385]:
        x, dy = sample((2, 3, 5, keys), dtype, device)
        mask = torch.rand(2, 1, 5, keys, device=device) < 0.4
        mask[0, 0, 1] = True
        mask[1, 0, 2, :-1] = True
        check_masked(x, None, dy)
        check_masked(x, mask, dy)


@all_dtypes
def test_causal_at_every_length(device, dtype):
    for keys in KEYS[:11] if device.type == "cuda" else [1, 3, 127]:
        x, dy = sample((2, 1, keys, keys), dtype, device)
        check(causal, x, above_diagonal(x), dy)


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [16385, 16388, 16392])
def test_causal_rows_of_several_tiles(keys):
    x, dy = (torch.randn(1, 1, keys, keys, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    rows = [0, 7, 8, 5000, 8191, 8192, 9000, keys - 2, keys - 1]
    hidden = above_diagonal(x)[rows]
    want = results(lambda x: reference(x, hidden), [x[0, 0, rows]], dy[0, 0, rows], torch.float64)
    for result, value in zip(results(causal, [x], dy), want, strict=True):
        for pair in zip(result[0, 0, rows], value, strict=True):
            assert_near(*pair, slack=4)


@all_dtypes
@pytest.mark.parametrize("keys", [9, 20, 64])
def test_what_is_hidden_is_never_used(device, dtype, keys):
    x, dy = sample((2, 1, keys, keys), dtype, device)
    hidden = above_diagonal(x)
    y, dx = results(causal, [x], dy)
    x, dy = x.masked_fill(hidden, torch.nan), dy.masked_fill(hidden, torch.nan)
    assert torch.equal(causal_softmax_cuda.forward(x[:, 0], SCALE), y[:, 0])
    assert torch.equal(causal_softmax_cuda.backward(dy[:, 0], y[:, 0], SCALE), dx[:, 0])
    assert torch.equal(scaled_masked_softmax(x, hidden, SCALE), y)


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 9), st.sampled_from([2, 8, 12, 40, 77, 600])),
    broadcast=st.tuples(*[st.booleans()] * 4),
    mask_dtype=st.sampled_from([torch.bool, torch.uint8, torch.int64, torch.float32]),
    dtype=st.sampled_from([*DTYPES, torch.float64]),
)
def test_any_mask_that_broadcasts(device, shape, broadcast, mask_dtype, dtype):
    x, dy = sample(shape, dtype, device)
    sizes = [1 if shared else size for size, shared in zip(shape, broadcast, strict=True)]
    check_masked(x, (torch.randint(2, sizes, device=device) * 128).to(mask_dtype).squeeze(0), dy)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(device, layout):
    x, dy = sample((2, 3, 5, 16), torch.float16, device)
    mask, move = torch.rand(2, 1, 5, 16, device=device) < 0.4, LAYOUTS[layout]
    for arguments in [(move(x), mask, dy), (x, move(mask), dy), (x, mask, move(dy))]:
        check_masked(*arguments)


@all_dtypes
@pytest.mark.parametrize("keys", [9, 66, 197])
def test_a_bad_row_spoils_none_that_shares_an_access_with_it(device, dtype, keys):
    x, dy = sample((1, 1, 24, keys), dtype, device)
    before = results(lambda x: scaled_masked_softmax(x, None, SCALE), [x], dy)
    x[:, :, 1::3] = dy[:, :, 1::3] = torch.nan
    for got, want in zip(results(lambda x: scaled_masked_softmax(x, None, SCALE), [x], dy), before, strict=True):
        want[:, :, 1::3] = torch.nan
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@all_dtypes
@pytest.mark.parametrize("keys", [9, 24, 197])
def test_mask_at_any_address(device, dtype, keys):
    x, dy = sample((2, 1, 9, keys), dtype, device)
    wider = torch.rand(2, 1, 9, keys + 5, device=device) < 0.4
    for start in range(4):
        check_masked(x, wider[..., start : start + keys], dy)
        check_masked(x, wider[:1, :, :1, start : start + keys], dy)


def test_mask_cut_from_a_wider_one(device):
    x, dy = sample((2, 3, 5, 16), torch.float16, device)
    check_masked(x, (torch.rand(1, 1, 21, 21, device=device) < 0.4)[..., :5, :16], dy)


@pytest.mark.parametrize("shape", [(0, 2, 3, 3), (2, 2, 0, 0)])
def test_empty_scores(device, shape):
    x, dy = sample(shape, torch.float16, device)
    check(causal, x, None, dy)
    check_masked(x, x > 0, dy)


def test_extreme_scores(device):
    x = torch.tensor([[6e4, 6e4], [-6e4, -6e4], [-torch.inf, -torch.inf], [-torch.inf, 1]], device=device).half()
    y = scaled_masked_softmax(x[None, None], None, torch.tensor([100.0]))
    assert y[0, 0].tolist() == [[0.5, 0.5], [0.5, 0.5], [0, 0], [0, 1]]
    assert scaled_masked_softmax(x[None, None] * torch.nan, None, 1.0).isnan().all()


@pytest.mark.parametrize("scale", [0.0, -2.0])
def test_scale_of_any_sign(device, scale):
    x, _ = sample((1, 2, 9, 9), torch.float32, device)
    assert_near(scaled_upper_triang_masked_softmax(x, None, scale), reference(x, above_diagonal(x), scale))


@all_dtypes
def test_error_is_within_twice_that_of_torch(device, dtype):
    for keys in [128, 1001, 40000]:
        x, dy = sample((1, 1, 32, keys), dtype, device)
        triples = (
            results(lambda x: scaled_masked_softmax(x, None, 2.0), [x], dy),
            results(lambda x: (2 * x).softmax(-1), [x], dy),
            results(lambda x: reference(x, scale=2.0), [x], dy, torch.float64),
        )
        for got, peer, want in zip(*triples, strict=True):
            assert error(got, want) <= 2 * error(peer, want), keys


def test_extension_modules_leave_their_arguments_alone(device):
    x, dy = sample((2, 3, 8, 8), torch.float32, device)
    mask, kept = x > 1, dy.clone()
    masked = [(module, (mask,), mask) for module in (scaled_masked_softmax_cuda, generic_scaled_masked_softmax_cuda)]
    for module, masks, hidden in [
        (scaled_softmax_cuda, (), None),
        (causal_softmax_cuda, (), above_diagonal(x)),
        *masked,
    ]:
        y = module.forward(x, *masks, torch.tensor([SCALE]))
        want = results(lambda x, hidden=hidden: reference(x, hidden), [x], dy, torch.float64)
        assert_near(y, want[0])
        assert_near(module.backward(dy, y, SCALE), want[1])
        assert torch.equal(dy, kept)


def test_batch_per_block():
    answers = {1: 256, 2: 128, 3: 64, 16: 16, 17: 8, 128: 8, 129: 4, 100_000: 4}
    for ask in (scaled_masked_softmax_cuda.get_batch_per_block, FusedScaleMaskSoftmax.get_batch_per_block):
        assert {keys: ask(7, keys, 2, 3) for keys in answers} == answers


def test_wrong_shapes_are_named(device):
    x = torch.ones(2, 1, 3, 4, device=device)
    with pytest.raises(RuntimeError, match=r"\(2, 1, 3, 5\).*\(2, 1, 3, 4\)"):
        scaled_masked_softmax(x, torch.ones(2, 1, 3, 5, device=device), 1.0)
    with pytest.raises(RuntimeError, match=r"\(1, 1, 3, 4\).*\(2, 1, 3, 4\)"):
        scaled_softmax_cuda.backward(x[:1], x, 1.0)
    with pytest.raises(RuntimeError, match=r"as many queries as keys, not \(2, 3, 4\)"):
        causal_softmax_cuda.forward(x[:, 0], 1.0)
    with pytest.raises(AssertionError, match=r"\(2, 1, 3, 4\)"):
        causal(x)


def fill(scores, mask):
    return scores.masked_fill_(mask, -10000.0)


def layer_for(kind, fusion=True, half=True, mask_func=fill):
    return FusedScaleMaskSoftmax(False, half, kind, fusion, mask_func, True, SCALE)


@pytest.mark.parametrize("kind", AttnMaskType)
@pytest.mark.parametrize("fusion", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_layer_agrees_on_both_paths(device, kind, fusion, dtype):
    layer = layer_for(kind, fusion, dtype == torch.bfloat16)
    x, dy = sample((2, 3, 9, 9), dtype, device)
    hidden = above_diagonal(x)
    assert layer.is_kernel_available(hidden, *x.shape) == (fusion and dtype == torch.bfloat16)
    check(lambda x: layer(x, hidden), x, hidden, dy)
    check(lambda x: layer(x, None), x, hidden if kind == AttnMaskType.causal else None, dy)


@pytest.mark.parametrize(("queries", "keys"), [(2, 5), (5, 2)])
def test_last_causal_query_sees_every_key(device, queries, keys):
    x, dy = sample((1, 2, queries, keys), torch.bfloat16, device)
    hidden = torch.ones(queries, keys, device=device).triu(keys - queries + 1)
    check(lambda x: layer_for(AttnMaskType.causal)(x, None), x, hidden, dy)


def test_mask_func_decides_what_a_float_mask_means():
    x, mask = sample((1, 2, 3, 4), torch.float32, "cpu")
    kept = x.clone()
    y = GenericFusedScaleMaskSoftmax(False, False, True, torch.Tensor.add_, False, None)(x, mask)
    assert_near(y, reference(kept + mask, scale=1))
    assert torch.equal(x, kept)


def test_layer_options():
    with pytest.raises(RuntimeError, match="both set"):
        FusedScaleMaskSoftmax(True, True, AttnMaskType.causal, True, fill, True, None)
    with pytest.raises(RuntimeError, match="needs softmax_in_fp32"):
        FusedScaleMaskSoftmax(True, False, AttnMaskType.causal, True, fill, False, 2.0)
    with pytest.raises(ValueError, match="'causal'"):
        layer_for("causal")
    with pytest.raises(AssertionError, match=r"\(3, 3\)"):
        layer_for(AttnMaskType.causal)(torch.ones(3, 3), None)
    for fusion in (True, False):
        generic = GenericFusedScaleMaskSoftmax(False, False, fusion, fill, True, None)
        assert generic.is_kernel_available(None, 1, 1, 3, 5) == fusion


@pytest.mark.parametrize("kind", AttnMaskType)
def test_compile_export_and_trace(device, kind):
    layer = layer_for(kind)
    x, dy = sample((3, 2, 8, 8), torch.bfloat16, device)
    hidden = above_diagonal(x)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    exported = torch.export.export(layer, (x, hidden)).module()
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(layer, (x[:1], hidden)), file)
    file.seek(0)
    for run in (compiled, exported, torch.jit.load(file)):
        check(lambda x, run=run: run(x, hidden), x, hidden, dy)


def test_second_derivatives_and_transforms(device):
    x, dy = sample((2, 1, 5, 5), torch.float32, device)
    mask = above_diagonal(x)
    mask[2] = True

    def second(function):
        leaf = x.clone().requires_grad_()
        (first,) = torch.autograd.grad((function(leaf) * dy).sum(), leaf, create_graph=True)
        return torch.autograd.grad(first.square().sum(), leaf)[0]

    for function, hidden in [(causal, above_diagonal(x)), (lambda x: scaled_masked_softmax(x, mask, SCALE), mask)]:

        def formula(x, hidden=hidden):
            return reference(x, hidden)

        assert_near(second(function), second(formula), slack=4)
        assert_near(torch.func.jacrev(function)(x), torch.func.jacrev(formula)(x), slack=4)
    assert causal(x.to("meta")).is_meta


@pytest.fixture
def kernels():
    if not _native.serves(torch.device("cuda", 0)):
        pytest.skip("no CUDA kernels")
    return torch.ops.apex


def test_autocast_narrows_the_scores(kernel_device):
    x, _ = sample((2, 3, 8, 8), torch.float32, kernel_device)
    with torch.autocast(kernel_device.type, torch.bfloat16):
        y = causal(x)
    assert torch.equal(y, causal(x.bfloat16()))


@pytest.mark.gpu
def test_autocast_and_cuda_graph():
    x, dy = sample((2, 3, 40, 40), torch.float32, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.autocast("cuda", torch.bfloat16):
        results(causal, [x], dy)
        with torch.cuda.graph(graph):
            y, dx = results(causal, [x], dy)
        x.normal_()
        graph.replay()
        assert (y.dtype, dx.dtype) == (torch.bfloat16, torch.float32)
        assert all(torch.equal(*pair) for pair in zip((y, dx), results(causal, [x], dy), strict=True))


@pytest.mark.gpu
def test_opcheck(kernels):
    x, dy = (t.clone() for t in sample((2, 3, 8, 8), torch.float16, "cuda"))
    torch.library.opcheck(kernels.softmax_forward.default, (x, x > 0, torch.zeros_like(x), SCALE, False))
    torch.library.opcheck(kernels.softmax_backward.default, (dy, x, torch.zeros_like(x), SCALE, True))


@pytest.mark.gpu
@all_dtypes
def test_kernels_stay_inside_their_buffers(kernels, dtype):
    for keys in KEYS:
        guard = Guarded()
        x, dy = map(guard, sample((1, 1, 5, keys), dtype, "cuda"))
        y, dx = guard.unwritten(x), guard.unwritten(x)
        kernels.softmax_forward(x, None, y, SCALE, False)
        kernels.softmax_backward(dy, y, dx, SCALE, False)
        guard.assert_intact()
        for pair in zip((y, dx), results(reference, [x], dy, torch.float64), strict=True):
            assert_near(*pair, slack=4)


@pytest.mark.gpu
def test_kernels_refuse_buffers_that_do_not_fit(kernels):
    x = torch.ones(2, 1, 4, 4, device="cuda")
    mask, y = x > 0, misaligned(x)
    masks = [mask[..., :3], mask[:, :, :3], mask[0], mask.mT, mask.cpu(), x]
    for arguments in [(x, None, y[:1]), (x, None, y.half()), (x.mT, None, y), *[(x, bad, y) for bad in masks]]:
        with pytest.raises(RuntimeError, match="apex: "):
            kernels.softmax_forward(*arguments, 1.0, False)


@pytest.mark.gpu
@pytest.mark.huge
def test_past_two_to_the_32_elements(kernels):
    x = torch.zeros(1025, 1, 2048, 2048, device="cuda", dtype=torch.bfloat16)
    tail = x[-1:].normal_()
    want = results(lambda x: reference(x, above_diagonal(x)), [tail], tail, torch.float64)
    for result, value in zip(results(causal, [x], x), want, strict=True):
        assert_near(result[-1:], value, slack=8)


class TestContract(OpContract):
    node = "Softmax"
    test_autocast_changes_nothing = None  # see test_autocast_narrows_the_scores
    test_output_may_be_changed_in_place = None  # backward reads it

    def module(self, device, dtype=torch.float32):
        return Call(lambda x, mask: scaled_masked_softmax(x, mask, SCALE))

    def inputs(self, device, dtype=torch.float32, batch=2):
        return [
            torch.randn(batch, 3, 4, 9, device=device, dtype=dtype),
            torch.rand(batch, 1, 4, 9, device=device) < 0.3,
        ]
