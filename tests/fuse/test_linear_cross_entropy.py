import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from apex._ops import cross_entropy
from apex.losses import linear_cross_entropy
from tests.op_contract import KERNEL_DTYPES, OpContract, assert_as_exact_as_torch, error_of

pytestmark = pytest.mark.kernels


def unfused(x, weight, target, bias=None, *, chunk_size=None, **options):
    logits = F.linear(x, weight, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    loss = F.cross_entropy(logits.flatten(0, -2), target.flatten(), **options)
    return loss.view(target.shape) if loss.dim() else loss


def sample(device="cpu", dtype=torch.float32, rows=(3, 13), width=24, classes=101):
    x, weight, bias = torch.randn(*rows, width), torch.randn(classes, width) / width**0.5, torch.randn(classes)
    target = torch.randint(classes, rows).masked_fill(torch.rand(rows) < 0.2, -100)
    return x.to(device, dtype), weight.to(device, dtype), target.to(device), bias.to(device, dtype)


def run(function, x, weight, target, bias=None, scale=1.0, **options):
    """The loss, and the gradients of x, the weight and any bias."""
    leaves = [tensor.detach().requires_grad_() for tensor in (x, weight, bias) if tensor is not None]
    loss = function(*leaves[:2], target, *leaves[2:], **options)
    cotangent = scale * torch.arange(1, loss.numel() + 1, device=x.device).view(loss.shape).cos()
    return loss.detach(), *torch.autograd.grad(loss, leaves, cotangent.to(loss.dtype))


def widened(tensors):
    return [tensor.double() if tensor.is_floating_point() else tensor for tensor in tensors]


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("classes", "chunk_size", "smoothing", "has_bias"),
    [(101, 16, 0.1, True), (104, 7, 0.0, False), (4099, None, 0.0, False)],
)
def test_is_as_exact_as_torch(device, dtype, reduction, classes, chunk_size, smoothing, has_bias):
    inputs = sample(device, dtype, classes=classes)[: 3 + has_bias]
    options = {"reduction": reduction, "label_smoothing": smoothing, "chunk_size": chunk_size}
    before = [tensor.clone() for tensor in inputs]
    ours, torchs = run(linear_cross_entropy, *inputs, **options), run(unfused, *inputs, **options)
    exact = run(unfused, *widened(inputs), **options)
    assert [each.dtype for each in ours] == [each.dtype for each in torchs]
    assert error_of(ours[0], exact[0]) < max(torch.finfo(dtype).eps, 1e-6)
    for results in list(zip(ours, torchs, exact, strict=True))[1:]:
        assert error_of(results[0], results[2]) < max(2 * error_of(*results[1:]), torch.finfo(dtype).eps, 2e-6)
    assert_close(list(inputs), before, rtol=0, atol=0)


@given(
    rows=st.lists(st.integers(0, 5), min_size=1, max_size=2),
    width=st.integers(1, 9),
    classes=st.integers(1, 70),
    chunk_size=st.none() | st.integers(1, 9),
    smoothing=st.sampled_from([0.0, 0.3, 1.0]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    ignore_index=st.sampled_from([-100, 0]),
)
def test_any_shape_matches_torch(rows, width, classes, chunk_size, smoothing, reduction, ignore_index):
    x, weight, target, bias = sample("cpu", torch.float64, rows, width, classes)
    inputs = (x, weight.t().contiguous().t(), target.clamp(min=ignore_index), bias)
    options = {
        "chunk_size": chunk_size,
        "label_smoothing": smoothing,
        "reduction": reduction,
        "ignore_index": ignore_index,
    }
    ours, exact = run(linear_cross_entropy, *inputs, **options), run(unfused, *inputs, **options)
    assert_close(ours[0], exact[0], equal_nan=True)
    assert_close(ours[1:], [grad.nan_to_num() for grad in exact[1:]])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_a_loss_scale(device, dtype):
    """Here most of the logits' gradients would underflow in fp16 if they were rounded before being scaled."""
    x, weight, target, _ = sample(device, rows=(64,), width=8, classes=50257)
    with torch.autocast(device.type, dtype):
        ours, torchs = (run(f, x, weight, target, scale=2.0**16) for f in (linear_cross_entropy, unfused))
    exact = run(unfused, *widened((x, weight, target)), scale=2.0**16)
    assert [each.dtype for each in ours] == [torch.float32] * 3
    assert_as_exact_as_torch(ours[1], torchs[1], exact[1])
    never_a_target = torch.ones(50257, dtype=torch.bool, device=device).index_fill(0, target.clamp(min=0), False)
    assert_as_exact_as_torch(*(results[2][never_a_target] for results in (ours, torchs, exact)))


@pytest.mark.parametrize("as_tensor", [False, True])
def test_micro_batches_add_up_to_the_whole(device, as_tensor):
    x, weight, target, _ = sample(device)
    count = int((target != -100).sum())
    count = torch.tensor(count) if as_tensor else count
    parts = [run(linear_cross_entropy, x[i], weight, target[i], num_items_in_batch=count) for i in range(3)]
    loss, _, grad_weight = run(unfused, x, weight, target)
    assert_close((sum(part[0] for part in parts), sum(part[2] for part in parts)), (loss, grad_weight))


@pytest.mark.parametrize("count", [None, 0])
def test_a_batch_without_targets_has_zero_gradients(device, count):
    x, weight, target, bias = sample(device)
    loss, *grads = run(linear_cross_entropy, x, weight, target.fill_(-100), bias, num_items_in_batch=count)
    assert loss.isnan()
    assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize("label", [-1, 101, 127, 2**40])
def test_a_target_that_is_no_class_has_a_nan_loss(device, label):
    x, weight, target, _ = sample(device, rows=(5,))
    target[2] = label
    assert run(linear_cross_entropy, x, weight, target, reduction="none")[0].isnan().tolist() == [0, 0, 1, 0, 0]


@pytest.mark.parametrize("trained", [0, 1, 3])
def test_frozen_tensors_and_a_second_backward(device, trained):
    inputs = sample(device)
    leaf = inputs[trained].requires_grad_()
    loss = linear_cross_entropy(*inputs, chunk_size=16)
    for scale in (3, 5):
        expected = torch.autograd.grad(scale * unfused(*inputs), leaf)
        assert_close(torch.autograd.grad(scale * loss, leaf, retain_graph=True), expected)
    with torch.no_grad():
        assert_close(linear_cross_entropy(*inputs, chunk_size=16), loss.detach())


def test_only_a_chunk_of_logits_exists(monkeypatch):
    sizes, replace = [], cross_entropy.replace_with_gradient

    def spy(spec, logits, *rest):
        sizes.append((len(logits), logits.stride(0), logits.untyped_storage().nbytes()))
        return replace(spec, logits, *rest)

    monkeypatch.setattr(cross_entropy, "replace_with_gradient", spy)
    run(linear_cross_entropy, *sample(rows=(9000,), width=2))
    assert sizes == [(rows, 128, 3072 * 128 * 4) for rows in (3072, 3072, 2856)]


@pytest.mark.gpu
def test_peak_memory_is_a_fraction_of_the_logits():
    inputs = sample("cuda", torch.bfloat16, rows=(16384,), width=64, classes=50257)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss = run(linear_cross_entropy, *inputs)[0]
    assert torch.cuda.max_memory_allocated() - before < 0.4 * 16384 * 50257 * 2
    assert math.log(50257) < loss < math.log(50257) + 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reduction": "max"}, "reduction is 'max'"),
        ({"label_smoothing": 1.5}, "label_smoothing is 1.5"),
        ({"chunk_size": 0}, "chunk_size is 0"),
        ({"num_items_in_batch": 3, "reduction": "sum"}, "needs reduction"),
        ({"num_items_in_batch": torch.ones(2)}, "one number"),
        ({"target": torch.zeros(3, 13)}, "integer classes"),
        ({"target": torch.zeros(39, dtype=torch.long)}, r"\[39\]"),
        ({"target": torch.zeros(3, 13, dtype=torch.long, device="meta")}, "move target"),
        ({"weight": torch.zeros(24, 101)}, r"\[24, 101\]"),
        ({"weight": torch.zeros(101, 24, dtype=torch.bfloat16)}, "one floating dtype"),
        ({"bias": torch.zeros(100)}, r"must be \[101\]"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = dict(zip(("input", "weight", "target", "bias"), sample(), strict=True))
    with pytest.raises((ValueError, RuntimeError), match=message):
        linear_cross_entropy(**arguments | change)


class Head(torch.nn.Module):
    def __init__(self, reduction):
        super().__init__()
        self.linear, self.reduction = torch.nn.Linear(8, 13), reduction

    def forward(self, x, target):
        return linear_cross_entropy(
            x, self.linear.weight, target, self.linear.bias, reduction=self.reduction, chunk_size=4
        )


class TestPerRow(OpContract):
    reduction = "none"
    # The GEMMs follow autocast, and the kernels run inside one op that is written in Python.
    test_autocast_changes_nothing = test_keeps_at_most_one_activation = None
    test_kernels_run_both_ways_and_pass_opcheck = test_native_ops_refuse_any_operand_that_is_too_short = None

    def module(self, device, dtype=torch.float32):
        torch.manual_seed(0)
        return Head(self.reduction).to(device, dtype)

    def inputs(self, device, dtype=torch.float32, batch=2):
        return torch.randn(batch, 3, 8).to(device, dtype), torch.randint(13, (batch, 3)).to(device)


class TestSum(TestPerRow):
    reduction = "sum"
    test_empty_batch = test_inductor_gives_the_kernels_own_results = None  # a sum has one element, in any order
