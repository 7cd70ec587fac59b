import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from apex.contrib.fmha import FMHAFun, _packed
from apex.contrib.fmha.fmha import FMHA
from tests.op_contract import Call, OpContract
from tests.reference import attention as reference
from tests.reference.closeness import DTYPES, assert_near, assert_near_both_ways, exact


@pytest.fixture(autouse=True)
def _flash_on_the_stand_in(request, monkeypatch):
    if "stand-in" in getattr(request.node, "callspec", SimpleNamespace(params={})).params.values():
        monkeypatch.setattr(_packed, "_has_flash", lambda device: True)


def layer(dropout=0.0, heads=2, hidden=16):
    return FMHA(SimpleNamespace(attention_probs_dropout_prob=dropout, num_attention_heads=heads, hidden_size=hidden))


def compare(lengths, spare, width, device, dtype, index_dtype=torch.int32):
    bounds = [0, *itertools.accumulate(lengths)]
    # Offset by one element, so that it is not aligned.
    qkv = torch.randn(1 + (bounds[-1] + spare) * 6 * width).to(device, dtype)[1:].view(-1, 3, 2, width)
    qkv[bounds[-1] :] = math.nan
    qkv.requires_grad_()
    torch.full_like(qkv, math.nan)  # freed at once, for the results to reuse
    got = FMHAFun.apply(
        qkv, torch.tensor(bounds, dtype=index_dtype, device=device), 0.5, max([9, *lengths]), False, False
    )
    assert got.dtype == dtype
    leaf = exact(qkv.nan_to_num())
    assert_near_both_ways(got, [qkv], reference.packed(leaf, bounds) + 0 * leaf.sum(), [leaf])


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("lengths", "spare", "width"),
    [([5, 0, 1, 9], 3, 64), ([513, 2], 0, 20), ([3, 4], 1, 264), ([0, 0], 2, 8), ([], 0, 8), ([1], 0, 1)],
)
def test_values_and_gradients(lengths, spare, width, dtype, device):
    compare(lengths, spare, width, device, dtype)


@given(st.lists(st.integers(0, 7), max_size=5), st.integers(0, 3), st.integers(1, 9))
def test_any_lengths(lengths, spare, width):
    torch.manual_seed(0)
    compare(lengths, spare, width, "cpu", torch.float64, torch.int64)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_dropout_has_one_mask_and_scale_both_ways(device, dtype):
    """With zero queries and one-hot values, the output is the matrix of attention weights."""
    eyes = torch.eye(32, device=device, dtype=dtype).repeat(2, 1)
    qkv = torch.stack([0 * eyes, eyes, eyes], 1)[:, :, None].requires_grad_()
    weights = FMHAFun.apply(qkv, torch.tensor([0, 32, 64], device=device), 0.25, 32, True, False)[:, 0]
    assert 0.15 < (weights == 0).float().mean() < 0.35
    assert_near(weights, (weights != 0) * (4 / 3 / 32))
    weights.backward(eyes)
    assert_near(qkv.grad[:, 2, 0].view(2, 32, 32), weights.view(2, 32, 32).mT)


def test_gradcheck_and_checkpointing():
    qkv = torch.randn(6, 3, 1, 2, dtype=torch.float64, requires_grad=True)

    def attention(qkv):
        return FMHAFun.apply(2 * qkv, torch.tensor([0, 2, 5]), 0.0, 3, True, False)

    assert torch.autograd.gradcheck(attention, qkv)
    (recomputed,) = torch.autograd.grad(checkpoint(attention, qkv, use_reentrant=False).sum(), qkv)
    torch.testing.assert_close(recomputed, torch.autograd.grad(attention(qkv).sum(), qkv)[0])


def test_module_under_autocast(device):
    module, qkv = layer(0.5), torch.randn(7, 48, device=device, requires_grad=True)
    with torch.autocast(device.type, torch.bfloat16):
        got = module(qkv, torch.tensor([0, 3, 7], device=device), 4, is_training=False)
    assert (got.dtype, module.h, module.d, list(module.parameters())) == (torch.bfloat16, 2, 8, [])
    leaf = exact(qkv)
    want = reference.packed(leaf.view(7, 3, 2, 8), [0, 3, 7]).flatten(1)
    assert_near_both_ways(got, [qkv], want, [leaf], torch.bfloat16)


def test_module_compiles_whole(device):
    qkv, bounds = torch.randn(8, 48, device=device).half().requires_grad_(), torch.tensor([0, 3, 7], device=device)
    compiled = torch.compile(layer(), fullgraph=True, backend="eager")
    leaf = exact(qkv)
    want = reference.packed(leaf.view(8, 3, 2, 8), [0, 3, 7]).flatten(1)
    assert_near_both_ways(compiled(qkv, bounds, 6), [qkv], want, [leaf])


def test_function_runs_inside_compiled_code():
    qkv = torch.randn(7, 3, 2, 8, requires_grad=True)
    compiled = torch.compile(
        lambda qkv: FMHAFun.apply(qkv, torch.tensor([0, 3, 7]), 0.0, 4, True, False), backend="aot_eager"
    )
    leaf = exact(qkv)
    assert_near_both_ways(compiled(qkv), [qkv], reference.packed(leaf, [0, 3, 7]), [leaf])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_never_waits_for_the_device(dtype):
    qkv = torch.randn(7, 48, device="cuda", dtype=dtype, requires_grad=True)
    bounds = torch.tensor([0, 3, 7], device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(0.1)(qkv, bounds, 4).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert qkv.grad.isfinite().all()


@pytest.mark.parametrize("bounds", [[1, 3], [0, 9], [0, 3, 2], [0, -1], [0, 5], [0, 4, 8], [], [[0, 2]], [0.0, 2.0]])
def test_bad_lengths_are_refused(bounds):
    with pytest.raises(RuntimeError, match="cu_seqlens"):
        FMHAFun.apply(torch.zeros(7, 3, 2, 8), torch.tensor(bounds), 0.0, 4, True, False)


def test_other_bad_arguments_are_named():
    with pytest.raises(AssertionError, match="multiple"):
        layer(heads=3)
    with pytest.raises(ValueError, match="p_dropout"):
        layer(1.0)(torch.zeros(2, 48), torch.tensor([0, 2]), 2)
    with pytest.raises(RuntimeError, match="qkv is"):
        FMHAFun.apply(torch.zeros(2, 2, 2, 8), torch.tensor([0, 2]), 0.0, 2, True, False)


@pytest.mark.kernels(skip_plain_cpu=True)  # float32 takes the portable form on any device
class TestContract(OpContract):
    node = "PackedAttention"
    launches = 0  # the kernels are torch's
    test_native_ops_refuse_any_operand_that_is_too_short = test_inductor_gives_the_kernels_own_results = None
    test_autocast_changes_nothing = None  # it computes in the autocast dtype
    test_keeps_at_most_one_activation = None  # it keeps its output too
    test_double_backward = test_float64_derivatives = None  # torch's fused attention has no second derivative

    def module(self, device, dtype=torch.float32):
        return Call(lambda qkv, bounds: _packed.packed_attention(qkv, bounds, 4, 0.0))

    def inputs(self, device, dtype=torch.float32, batch=2):
        return [torch.randn(3 * batch, 3, 2, 8, device=device, dtype=dtype), 3 * torch.arange(batch + 1, device=device)]
