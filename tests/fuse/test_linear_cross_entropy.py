import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from apex._ops import head_chunks, head_rows, ignored_rows
from apex.losses import linear_cross_entropy
from tests.op_contract import KERNEL_DTYPES, OpContract, assert_as_exact_as_torch, error_of

pytestmark = pytest.mark.kernels


def unfused(x, weight, target, bias=None, *, chunk_size=None, **options):
    return unfused_logits(F.linear(x, weight, bias).flatten(0, -2), target, **options)


def unfused_logits(logits, target, *, softcap=None, logit_scale=1, z_loss=0, **options):
    logits, labels = logit_scale * logits.to(torch.promote_types(logits.dtype, torch.float32)), target.flatten()
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    loss = F.cross_entropy(logits, labels, **options)
    if z_loss:
        counts, reduction = labels != options.get("ignore_index", -100), options.get("reduction", "mean")
        squares = z_loss * logits.logsumexp(1).square() * counts
        loss = loss + (squares if reduction == "none" else squares.sum() / (counts.sum() if reduction == "mean" else 1))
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
    ("classes", "has_bias", "options"),
    [
        (101, True, {"chunk_size": 16, "label_smoothing": 0.1}),
        (104, False, {"chunk_size": 7, "logit_scale": 5.0}),
        (4099, False, {}),
        (520, True, {"softcap": 2.0, "logit_scale": 1.5, "z_loss": 0.01, "label_smoothing": 0.1}),
        (33, False, {"z_loss": 0.5, "logit_scale": 0.125, "chunk_size": 20}),
    ],
)
def test_is_as_exact_as_torch(device, dtype, reduction, classes, has_bias, options):
    inputs, options = sample(device, dtype, classes=classes)[: 3 + has_bias], {**options, "reduction": reduction}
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
    logits=st.fixed_dictionaries(
        {}, optional={name: st.floats(0.1, 9) for name in ("softcap", "logit_scale", "z_loss")}
    ),
)
def test_any_shape_matches_torch(rows, width, classes, chunk_size, smoothing, reduction, ignore_index, logits):
    x, weight, target, bias = sample("cpu", torch.float64, rows, width, classes)
    inputs = (x, weight.t().contiguous().t(), target.clamp(min=ignore_index), bias)
    options = {
        "chunk_size": chunk_size,
        "label_smoothing": smoothing,
        "reduction": reduction,
        "ignore_index": ignore_index,
        **logits,
    }
    ours, exact = run(linear_cross_entropy, *inputs, **options), run(unfused, *inputs, **options)
    assert_close(ours[0], exact[0], equal_nan=True)
    assert_close(ours[1:], [grad.nan_to_num() for grad in exact[1:]])
    portable = torch.func.vmap(lambda x: linear_cross_entropy(x, *inputs[1:], **options))(x[None])[0]
    assert_close(portable, exact[0], equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("classes", [1, 7, 20000, 50257, 128256, 262147])
@pytest.mark.parametrize("softcap", [None, 3.0])
def test_rows_of_any_length(dtype, classes, softcap):
    """Some fit shared memory, and others do not. With an odd stride, every row is aligned in its own way."""
    whole = (4 * torch.randn(9, classes + 3, device="cuda")).to(dtype)
    products, margin = whole[:, :classes], whole[:, classes:].clone()
    labels, grads = torch.randint(classes, (9,), device="cuda"), torch.rand(9, device="cuda") * 1000
    labels[:3] = torch.tensor([0, classes - 1, -100])
    exact = products.double().requires_grad_()
    options = {"softcap": softcap, "logit_scale": 0.7, "z_loss": 0.01, "label_smoothing": 0.1, "reduction": "none"}
    expected = unfused_logits(exact, labels, **options)
    expected.backward(grads.double())
    losses = torch.empty_like(grads)
    head_rows.run(head_rows.Spec(0.1, -100, 0.7, softcap, 0.01), products, labels, grads, losses)
    assert_close(losses.double(), expected, rtol=1e-5, atol=1e-5)
    assert_close(products.double(), exact.grad, rtol=max(torch.finfo(dtype).eps, 1e-5), atol=3e-4)
    assert torch.equal(whole[:, classes:], margin)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"logit_scale": 3.0, "z_loss": 0.1}])
def test_autocast_with_a_loss_scale(device, dtype, options):
    """Here most of the logits' gradients would underflow in fp16 if they were rounded before being scaled."""
    x, weight, target, _ = sample(device, rows=(64,), width=8, classes=50257)
    with torch.autocast(device.type, dtype):
        ours, torchs = (run(f, x, weight, target, scale=2.0**16, **options) for f in (linear_cross_entropy, unfused))
    exact = run(unfused, *widened((x, weight, target)), scale=2.0**16, **options)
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
    sizes, run_rows = [], head_rows.run

    def spy(spec, logits, *rest):
        sizes.append((len(logits), logits.stride(0), logits.untyped_storage().nbytes()))
        return run_rows(spec, logits, *rest)

    monkeypatch.setattr(head_rows, "run", spy)
    x, weight, target, _ = sample(rows=(9000,), width=2)
    run(linear_cross_entropy, x, weight, target.clamp(min=0))
    assert sizes == [(rows, 128, 3072 * 128 * 4) for rows in (3072, 3072, 2856)]


@pytest.fixture
def gemms(monkeypatch):
    """The rows, inner size and columns of each GEMM that adds to a gradient. Any head is large enough to skip rows."""
    sizes, add_product = [], head_chunks.add_product

    def spy(total, a, b, beta):
        sizes.append((*a.shape, b.shape[1]))
        add_product(total, a, b, beta)

    monkeypatch.setattr(head_chunks, "add_product", spy)
    monkeypatch.setattr(ignored_rows, "_LEAST_WORK", 0)
    monkeypatch.setattr(ignored_rows, "_history", {})
    return sizes


def masked(device, counted, dtype=torch.float32):
    x, weight, target, bias = sample(device, dtype, rows=(512,), classes=104)
    return x, weight, target.clamp(min=0).masked_fill(torch.randperm(512, device=device) >= counted, -100), bias


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("counted", [0, 1, 128, 200])
def test_ignored_rows_cost_no_gemm(device, gemms, reduction, counted):
    inputs = masked(device, counted)
    options = {"reduction": reduction, "z_loss": 0.1, "chunk_size": 100}
    ours, exact = run(linear_cross_entropy, *inputs, **options), run(unfused, *widened(inputs), **options)
    assert_close(ours[0], exact[0].float(), equal_nan=True)
    assert_close(ours[1:], [grad.nan_to_num().float() for grad in exact[1:]])
    assert counted <= sum(rows for rows, _, _ in gemms[::2]) < counted + 128


def test_a_traced_graph_serves_any_number_of_ignored_rows(device, gemms):
    x, weight, target, _ = masked(device, 10)
    traced = make_fx(lambda target: linear_cross_entropy(x, weight, target))(target)
    assert_close(traced(target.clamp_(min=0)), unfused(x, weight, target))


def test_a_frozen_weight_costs_no_gemm(device, gemms):
    x, weight, target, _ = masked(device, 512)
    linear_cross_entropy(x.requires_grad_(), weight, target).backward()
    assert gemms == [(512, 104, 24)]


def test_ordinary_batches_do_not_wait_for_their_count(kernel_device, gemms, monkeypatch):
    started, waits, start, wait = [], [], ignored_rows.Count.__init__, ignored_rows.Count.wait
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: False)
    monkeypatch.setattr(ignored_rows.Count, "__init__", lambda self, *args: started.append(self) or start(self, *args))
    monkeypatch.setattr(ignored_rows.Count, "wait", lambda self: waits.append(self is started[-1]) or wait(self))
    steps = []
    for counted in (510, 510, 510, 100, 100, 510, 100):
        waits.clear()
        inputs = masked(kernel_device, counted)
        assert_close(run(linear_cross_entropy, *inputs), run(unfused, *inputs))
        steps.append((any(waits), gemms[-2][0]))
    assert steps == [(True, 512), (False, 512), (False, 512), (False, 512), (True, 128), (True, 512), (True, 128)]


@pytest.mark.gpu
def test_a_captured_step_serves_any_number_of_ignored_rows(gemms):
    inputs, graph = masked("cuda", 10), torch.cuda.CUDAGraph()
    run(linear_cross_entropy, *inputs)
    with torch.cuda.graph(graph):
        captured = run(linear_cross_entropy, *inputs)
    inputs[2].clamp_(min=0)
    graph.replay()
    assert_close(captured, run(unfused, *inputs))


@pytest.mark.parametrize(("chunk_size", "dtype"), [(None, torch.bfloat16), (8, torch.float32)])
def test_the_weights_gradient_is_summed_in_fp32_unless_there_is_one_chunk(device, chunk_size, dtype):
    x, weight, target, _ = sample(device, torch.bfloat16, classes=104)
    loss = linear_cross_entropy(x, weight.requires_grad_(), target, chunk_size=chunk_size)
    assert [each.dtype for each in loss.grad_fn.saved_tensors[4:] if each.shape == weight.shape] == [dtype]


def test_a_divisor_gets_its_gradient():
    x, weight, target, _ = sample()
    items = torch.tensor([7.0], requires_grad=True)
    linear_cross_entropy(x, weight, target, num_items_in_batch=items).backward()
    assert_close(items.grad[0], -unfused(x, weight, target, reduction="sum") / 49)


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
        ({"softcap": 0}, "softcap is 0"),
        ({"logit_scale": -1}, "logit_scale is -1"),
        ({"logit_scale": torch.ones(())}, "pass a number"),
        ({"z_loss": math.nan}, "z_loss is nan"),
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
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        linear_cross_entropy(**arguments | change)


class Head(torch.nn.Module):
    def __init__(self, reduction):
        super().__init__()
        self.linear, self.reduction = torch.nn.Linear(8, 13), reduction

    def forward(self, x, target):
        return linear_cross_entropy(
            x, self.linear.weight, target, self.linear.bias, reduction=self.reduction, chunk_size=4, softcap=2.0,
            logit_scale=1.5, z_loss=0.1,
        )  # fmt: skip


class TestPerRow(OpContract):
    node = "LinearCrossEntropy"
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


class TestMean(TestSum):
    reduction = "mean"
