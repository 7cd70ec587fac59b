import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from apex._ops import qk_rotary
from apex._ops.qk_rotary import Spec
from apex.functional import qk_norm_rotary_embedding, rotary_embedding
from tests.op_contract import KERNEL_DTYPES, NativeCalls, OpContract, error_of, misaligned
from tests.reference.rotary import rotate_heads

pytestmark = pytest.mark.kernels


def reference(q, k, cos, sin, q_weight, k_weight, spec):
    return rotate_heads(q, cos, sin, q_weight, spec), None if k is None else rotate_heads(k, cos, sin, k_weight, spec)


def run(function, q, k, cos, sin, q_weight, k_weight, spec):
    """The outputs, and then the gradients."""
    leaves = [x if x is None else x.detach().requires_grad_() for x in (q, k, q_weight, k_weight)]
    outputs = [y for y in function(*leaves[:2], cos, sin, *leaves[2:], spec) if y is not None]
    cotangents = [(torch.arange(y.numel(), device=y.device).view(y.shape) % 11 - 4).to(y.dtype) for y in outputs]
    return *outputs, *torch.autograd.grad(outputs, [x for x in leaves if x is not None], cotangents)


def sample(device, dtype, spec, channels, batch=2, positions=5, heads=(9, 3), table_batch=1, other=None):
    """As a projection leaves them: q and k are slices of one tensor, with a token's heads side by side."""
    q, k = torch.randn(batch, positions, sum(heads), channels).to(device, dtype).split(heads, 2)
    cos, sin = torch.randn(2, table_batch, positions, 1, spec.width).to(device, other or dtype)
    weights = [None if spec.eps is None else torch.randn(channels).to(device, other or dtype) for _ in range(2)]
    return [*(x.transpose(spec.heads_at, 2) for x in (q, k, cos, sin)), *weights]


def assert_matches_float64(tensors, spec):
    exact = run(reference, *(x if x is None else x.double() for x in tensors), spec)
    with NativeCalls() as native:
        ours = run(qk_rotary.rotate, *tensors, spec)
    assert len(native.calls) == 2
    for result, expected in zip(ours, exact, strict=True):
        assert result.shape == expected.shape
        assert error_of(result, expected) < max(0.6 * torch.finfo(result.dtype).eps * (1 + (result.dim() == 1)), 3e-6)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("eps", [None, 1e-2])
@pytest.mark.parametrize(
    ("channels", "width"), [(32, 32), (64, 16), (72, 72), (80, 80), (80, 20), (96, 96), (128, 128), (256, 64), (13, 6)]
)
def test_head_sizes(kernel_device, dtype, eps, channels, width):
    spec = Spec(width, eps=eps, offset=1.0)
    assert_matches_float64(sample(kernel_device, dtype, spec, channels), spec)


@pytest.mark.parametrize("eps", [None, 0.0])
@pytest.mark.parametrize("adjacent", [False, True])
@pytest.mark.parametrize("per_pair", [False, True])
@pytest.mark.parametrize("negated", [False, True])
@pytest.mark.parametrize(("dtype", "other"), [(torch.bfloat16, torch.float32), (torch.float32, torch.float16)])
def test_variants_aligned_or_not(kernel_device, eps, adjacent, per_pair, negated, dtype, other):
    spec = Spec(32, 1 + negated, adjacent, per_pair, negated, eps)
    tensors = sample(kernel_device, dtype, spec, 48, table_batch=2, other=other)
    assert_matches_float64(tensors, spec)
    assert_matches_float64([x if x is None else misaligned(x.contiguous()) for x in tensors], spec)


@pytest.mark.gpu
@pytest.mark.parametrize(("channels", "eps"), [(64, 1e-6), (72, 1e-6), (256, 1e-6), (520, None), (2048, None)])
def test_more_tokens_than_blocks(channels, eps):
    spec = Spec(channels, eps=eps)
    assert_matches_float64(sample("cuda", torch.bfloat16, spec, channels, 3, 701, (7, 10)), spec)


@given(
    sizes=st.tuples(st.integers(0, 3), st.integers(0, 4), st.integers(1, 6), st.integers(0, 5), st.integers(4, 40)),
    share=st.floats(0, 1),
    options=st.tuples(st.integers(1, 2), st.booleans(), st.booleans(), st.booleans(), st.sampled_from([None, 0.1])),
    absent=st.sets(st.sampled_from([1, 4, 5])),
    order=st.permutations(range(4)),
    is_contiguous=st.booleans(),
)
def test_any_shape_and_order(kernel_device, sizes, share, options, absent, order, is_contiguous):
    batch, positions, *heads, channels = sizes
    spec = Spec(2 * int(share * (channels // 2)), *options, 0.5, is_contiguous)
    tensors = sample(kernel_device, torch.float32, spec, channels, batch, positions, heads)
    tensors[0] = torch.empty_permuted(tensors[0].shape, order, device=kernel_device).copy_(tensors[0])
    tensors = [None if i in absent or (i == 5 and 1 in absent) else x for i, x in enumerate(tensors)]
    exact = run(reference, *(x if x is None else x.double() for x in tensors), spec)
    for function in (qk_rotary.rotate, qk_rotary.portable):
        assert_close([x.double() for x in run(function, *tensors, spec)], exact, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("is_contiguous", [False, True])
def test_memory_orders(kernel_device, is_contiguous):
    spec = Spec(16, contiguous=is_contiguous)
    results = run(qk_rotary.rotate, *sample(kernel_device, torch.float32, spec, 16), spec)
    assert [x.is_contiguous() for x in results] == [is_contiguous] * 2 + [False] * 2
    assert [x.transpose(1, 2).is_contiguous() for x in results] == [not is_contiguous] * 2 + [True] * 2


@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize("create_graph", [False, True])
def test_one_output_unused(kernel_device, used, create_graph):
    spec = Spec(8, eps=1e-6)
    tensors = sample(kernel_device, torch.float32, spec, 16)
    leaves = [tensors[used].requires_grad_(), tensors[4 + used].requires_grad_()]
    ours, exact = (
        torch.autograd.grad(function(*tensors, spec)[used].sin().sum(), leaves, create_graph=create_graph)
        for function in (qk_rotary.rotate, reference)
    )
    assert_close(ours, exact, rtol=1e-4, atol=1e-4)


def test_learned_tables_get_their_gradient(kernel_device):
    q, k, cos, sin, *_ = sample(kernel_device, torch.float32, Spec(8), 8)
    cos.requires_grad_()
    ours, exact = rotary_embedding(q, k, cos[0, 0], sin[0, 0])[1], rotate_heads(k, cos, sin, None, Spec(8))
    assert_close(*(torch.autograd.grad(y.sum(), cos) for y in (ours, exact)))


@pytest.mark.parametrize("channels", [24, 512])
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("per_pair", [False, True])
def test_the_public_options(device, channels, layout, per_pair):
    spec = Spec(16, layout.index("h"), per_pair, per_pair, False, 0.1, 1.0)
    tensors = sample(device, torch.float32, spec, channels, table_batch=2)

    def public(q, k, cos, sin, q_weight, k_weight, spec):
        cos, sin = (table.squeeze(spec.heads_at)[..., : 8 if per_pair else 16] for table in (cos, sin))
        options = {"layout": layout, "rotary_dim": 16, "interleaved": per_pair}
        return qk_norm_rotary_embedding(q, k, cos, sin, q_weight, k_weight, eps=0.1, weight_offset=1, **options)

    assert_close(run(public, *tensors, spec), run(reference, *tensors, spec), rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layout": "sbhd"}, "layout is 'sbhd'"),
        ({"layout": "bshd"}, "Check the layout"),
        ({"rotary_dim": 7}, "7 of 8 channels"),
        ({"rotary_dim": 6}, "tables are 8 wide"),
        ({"query": torch.ones(3, 5, 8)}, "4-D query"),
        ({"key": torch.ones(2, 1, 5, 8).half()}, "number of heads"),
        ({"cos": torch.ones(6, 8), "sin": torch.ones(6, 8)}, r"must be \[5, n\]"),
        ({"sin": torch.ones(5, 8, device="meta")}, "move it to cpu"),
        ({"eps": -1}, "eps is -1"),
        ({"weight_offset": 1}, "no weight"),
        ({"key": None, "key_weight": torch.ones(8)}, "no key"),
        ({"query_weight": torch.ones(3, 8)}, r"must be \[8\]"),
    ],
)
def test_bad_arguments_are_named(change, message):
    heads, table = {"query": torch.ones(2, 3, 5, 8), "key": torch.ones(2, 1, 5, 8)}, torch.ones(5, 8)
    with pytest.raises((ValueError, RuntimeError), match=message):
        qk_norm_rotary_embedding(**heads | {"cos": table, "sin": table} | change)


class Heads(torch.nn.Module):
    def __init__(self, has_norm):
        super().__init__()
        torch.manual_seed(0)
        self.weights = torch.nn.ParameterList(torch.randn(16) for _ in range(2 * has_norm))
        self.register_buffer("tables", torch.randn(2, 4, 8))

    def forward(self, x):
        q, k, cos, sin = x[:, :3], x[:, 3:], self.tables[0], self.tables[1]
        if len(self.weights) == 0:
            return rotary_embedding(x, None, cos, sin)[0]
        return torch.cat(qk_norm_rotary_embedding(q, k, cos, sin, self.weights[0], self.weights[1]), 1)


class TestWithNorm(OpContract):
    node = "QkRotary"
    has_norm = True

    def module(self, device, dtype=torch.float32):
        return Heads(self.has_norm).to(device, dtype)

    def inputs(self, device, dtype=torch.float32, batch=2):
        return [torch.randn(batch, 5, 4, 16).to(device, dtype)]


class TestWithoutNorm(TestWithNorm):
    has_norm = False
