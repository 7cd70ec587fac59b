import math
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from apex._ops import head_chunks, head_statistics, ignored_rows
from apex.losses import linear_cross_entropy, linear_log_probs
from tests.graphs.cpu_pool import graphs_on
from tests.graphs.runs import compare
from tests.op_contract import KERNEL_DTYPES, NativeCalls, OpContract, error_of

pytestmark = pytest.mark.kernels

PAGE = Path(__file__).resolve().parents[2] / "docs/reference/log-probs.md"


def unfused(x, weight, target, bias=None, **options):
    return unfused_products(F.linear(x, weight, bias), target, **options)


def unfused_products(products, target, *, temperature=1, softcap=None, logit_scale=1, ignore_index=-100):
    logits = logit_scale * products.to(torch.promote_types(products.dtype, torch.float32))
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    log_p, counts = (logits / temperature).log_softmax(-1), target != ignore_index
    log_probs = log_p.gather(-1, (target * counts)[..., None])[..., 0]
    return log_probs * counts, -(log_p.exp() * log_p).sum(-1) * counts, products.argmax(-1).masked_fill(~counts, -1)


def sample(device="cpu", dtype=torch.float32, rows=(3, 13), width=24, classes=101):
    x, weight, bias = torch.randn(*rows, width), torch.randn(classes, width) / width**0.5, torch.randn(classes)
    target = torch.randint(classes, rows).masked_fill(torch.rand(rows) < 0.2, -100)
    return x.to(device, dtype), weight.to(device, dtype), target.to(device), bias.to(device, dtype)


def run(function, x, weight, target, bias=None, used=(0, 1), scale=1.0, **options):
    """The argmax, the other two results, and the gradients of x, the weight and any bias."""
    leaves = [tensor.detach().requires_grad_() for tensor in (x, weight, bias) if tensor is not None]
    *results, argmax = function(*leaves[:2], target, *leaves[2:], **options)
    cotangents = scale * torch.arange(2 * target.numel(), device=x.device).view(2, *target.shape).cos()
    grads = torch.autograd.grad([results[i] for i in used], leaves, [cotangents[i].to(results[i].dtype) for i in used])
    return argmax, *(each.detach() for each in results), *grads


def widened(tensors):
    return [tensor.double() if tensor.is_floating_point() else tensor for tensor in tensors]


def assert_as_exact(ours, torchs, exact, dtype):
    assert [(each.dtype, each.shape) for each in ours] == [(each.dtype, each.shape) for each in torchs]
    assert (ours[0] != torchs[0]).sum() <= 2  # another GEMM may round a close pair the other way
    for results in list(zip(ours, torchs, exact, strict=True))[1:]:
        assert error_of(results[0], results[2]) < max(2 * error_of(*results[1:]), torch.finfo(dtype).eps, 5e-6)


@pytest.fixture
def small_chunks(monkeypatch):
    """Of 128 rows or classes."""
    monkeypatch.setattr(head_chunks, "_MOST_ROWS", 128)
    monkeypatch.setattr(head_chunks, "_FEW_PRODUCTS", 0)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(
    ("rows", "classes", "has_bias", "options"),
    [
        ((3, 13), 101, True, {}),
        ((300,), 515, True, {"softcap": 2.0, "logit_scale": 1.5, "temperature": 0.7}),
        ((2, 20), 520, False, {"temperature": 0.25, "used": [0]}),
        ((400,), 133, True, {"logit_scale": 3.0, "used": [1]}),
        ((400,), 8, False, {"softcap": 30.0}),
    ],
)
def test_is_as_exact_as_torch(device, small_chunks, dtype, rows, classes, has_bias, options):
    inputs = sample(device, dtype, rows, classes=classes)[: 3 + has_bias]
    ours, torchs = run(linear_log_probs, *inputs, **options), run(unfused, *inputs, **options)
    assert_as_exact(ours, torchs, run(unfused, *widened(inputs), **options), dtype)


@given(
    rows=st.lists(st.integers(0, 5), max_size=2),
    width=st.integers(1, 9),
    classes=st.integers(1, 70),
    ignore_index=st.sampled_from([-100, 0]),
    used=st.sampled_from([[0], [1], [0, 1]]),
    logits=st.fixed_dictionaries(
        {}, optional={name: st.floats(0.1, 9) for name in ("softcap", "logit_scale", "temperature")}
    ),
)
def test_any_shape_matches_torch(rows, width, classes, ignore_index, used, logits):
    x, weight, target, bias = sample("cpu", torch.float64, rows, width, classes)
    inputs = (x, weight.t().contiguous().t(), target.clamp(min=ignore_index), bias)
    options = {"ignore_index": ignore_index, **logits}
    exact = run(unfused, *inputs, used=used, **options)
    assert_close(run(linear_log_probs, *inputs, used=used, **options), exact)
    portable = torch.func.vmap(lambda x: linear_log_probs(x, *inputs[1:], **options))(x[None])
    assert_close([each[0] for each in portable], [*exact[1:3], exact[0]])


def test_results_are_named_and_agree_with_the_loss(device):
    x, weight, target, bias = sample(device)
    target = target.int().t().contiguous().t()
    result = linear_log_probs(x.requires_grad_(), weight, target, bias, softcap=3.0)
    assert_close(result.log_probs, -linear_cross_entropy(x, weight, target, bias, softcap=3.0, reduction="none"))
    assert [each.requires_grad for each in (result.log_probs, result.entropy, result.argmax)] == [True, True, False]
    assert [each[target == -100].unique().tolist() for each in result] == [[0], [0], [-1]]


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("classes", [1, 7, 1000, 50257, 262147])
@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.gpu
def test_rows_of_any_length(dtype, classes, softcap):
    """With an odd stride, every row is aligned in its own way. Backward takes the row in two parts."""
    whole = (4 * torch.randn(9, (classes + 2) | 1, device="cuda")).to(dtype)
    products, margin = whole[:, :classes], whole[:, classes:].clone()
    products[3], products[4, -1], products[5, [classes // 2, -1]] = 1, 40, 40
    labels, grads = torch.randint(classes, (9,), device="cuda"), torch.rand(2, 9, device="cuda") * 100
    labels[:4] = torch.tensor([0, classes - 1, -100, classes // 3])
    exact = products.double().requires_grad_()
    *expected, top = unfused_products(exact, labels, softcap=softcap, logit_scale=0.7)
    torch.autograd.backward(expected, list(grads.double()))

    spec, statistics, argmax = head_statistics.Spec(-100, 0.7, softcap), grads.new_empty(9, 4), torch.empty_like(labels)
    head_statistics.forward(spec, products, labels, statistics, argmax)
    assert_close(statistics[:, :2].double(), torch.stack(expected, 1), rtol=2e-5, atol=2e-5)
    assert torch.equal(argmax, top)
    for start, stop in ((0, classes // 3), (classes // 3, classes)):
        if start < stop:
            head_statistics.backward(spec, products[:, start:stop], labels, start, statistics, *grads)
    assert_close(products.double(), exact.grad, rtol=max(torch.finfo(dtype).eps, 1e-4), atol=5e-4)
    assert torch.equal(whole[:, classes:], margin)


def test_argmax_is_the_first_of_the_largest_products(device):
    """Under this cap, all but the first have one logit in fp32."""
    x, weight = torch.ones(1, 1, device=device), torch.tensor([0.0, 100, 300, 200, 300], device=device)[:, None]
    assert linear_log_probs(x, weight, torch.zeros(1, dtype=torch.long, device=device), softcap=1.0).argmax == 2


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("is_infinite", [False, True])
def test_classes_that_the_bias_rules_out(device, dtype, is_infinite):
    x, weight, target, bias = sample(device, dtype, classes=200)
    inputs = (x, weight[:50], target.clamp(max=49), bias[:50])
    bias[50:] = -math.inf if is_infinite else torch.finfo(dtype).min / 2
    ours = run(linear_log_probs, x, weight, inputs[2], bias)
    assert not ours[4][50:].any()
    assert not ours[5][50:].any()
    ours = (*ours[:4], ours[4][:50], ours[5][:50])
    assert_as_exact(ours, run(unfused, *inputs), run(unfused, *widened(inputs)), dtype)


def test_a_differentiable_gradient_with_classes_ruled_out(device):
    x, weight, target, bias = sample(device)
    bias[50:] = -math.inf
    loss = 100 * sum(linear_log_probs(x.requires_grad_(), weight, target.clamp(max=49), bias)[:2]).sum()
    (grad,) = torch.autograd.grad(loss, x, create_graph=True)
    assert error_of(grad, torch.autograd.grad(loss, x)[0]) < 1e-5


def test_large_logits_lose_nothing(device):
    x, weight, target, _ = sample(device, width=1)
    x, weight, bias = x.sign(), weight.mul(8).round() / 8, weight.new_full((101,), 2.0**20)  # all sums are exact
    ours, exact = run(linear_log_probs, x, weight, target, bias), run(unfused, *widened((x, weight, target, bias)))
    assert_close(ours, exact, check_dtype=False, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("label", [0, 1])
def test_backward_bears_products_that_are_rounded_otherwise(device, label):
    spec, labels = head_statistics.Spec(-100, 1.0, None), torch.tensor([label], device=device)
    products = torch.tensor([[16384.0, 0]], dtype=torch.bfloat16, device=device)
    statistics, ones = torch.empty(1, 4, device=device), torch.ones(1, device=device)
    head_statistics.forward(spec, products, labels, statistics, torch.empty_like(labels))
    products[0, 0] += 128 if label else -128
    head_statistics.backward(spec, products, labels, 0, statistics, ones, ones)
    assert products.tolist() == [[-label, label]]


@pytest.mark.parametrize("label", [-1, 101, 127, 2**40, -(2**63)])
def test_a_target_that_is_no_class_has_a_nan_log_probability(device, label):
    x, weight, target, _ = sample(device, rows=(5,))
    expected = run(linear_log_probs, x, weight, target.clamp_(min=0), used=[1])
    target[2] = label
    argmax, log_probs, *rest = run(linear_log_probs, x, weight, target, used=[1])
    assert log_probs.isnan().tolist() == [0, 0, 1, 0, 0]
    assert_close([argmax, *rest], [expected[0], *expected[2:]])


def test_nan_stays_in_its_row(device):
    x, weight, target, _ = sample(device, rows=(20,))
    x[1], target[1] = math.nan, 7
    argmax, *rest = run(linear_log_probs, x, weight, target, softcap=5.0)[:4]
    assert [each.isnan().view(20, -1).any(1).nonzero().tolist() for each in rest] == [[[1]]] * 3
    assert 0 <= argmax[1] < 101


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("classes", [24, 1001])
def test_autocast_with_a_loss_scale(device, small_chunks, dtype, classes):
    inputs = sample(device, rows=(200,), classes=classes)
    with torch.autocast(device.type, dtype):
        ours, torchs = (run(function, *inputs, scale=256.0) for function in (linear_log_probs, unfused))
    assert_as_exact(ours, torchs, run(unfused, *widened(inputs), scale=256.0), dtype)


@pytest.mark.parametrize("trained", [0, 1, 3])
def test_frozen_tensors_changed_results_and_a_second_backward(device, trained):
    inputs = sample(device)
    leaf = inputs[trained].requires_grad_()
    log_probs, entropy, argmax = linear_log_probs(*inputs)
    loss, _ = (log_probs.mul_(2) + entropy.mul_(2)).sum(), argmax.zero_()
    expected = torch.autograd.grad(2 * sum(unfused(*inputs)[:2]).sum(), leaf)
    for create_graph in (False, False, True):
        grads = torch.autograd.grad(loss, leaf, retain_graph=True, create_graph=create_graph)
        assert_close(grads, expected, rtol=1e-4, atol=1e-4)


@pytest.fixture
def gemms(monkeypatch):
    """Each gradient GEMM's rows, inner size, columns and resulting dtype. Any head is large enough to skip rows."""
    calls, add_product = [], head_chunks.add_product

    def spy(total, a, b, beta):
        calls.append((*a.shape, b.shape[1], total.dtype))
        add_product(total, a, b, beta)

    monkeypatch.setattr(head_chunks, "add_product", spy)
    monkeypatch.setattr(ignored_rows, "_LEAST_WORK", 0)
    monkeypatch.setattr(ignored_rows, "_history", {})
    return calls


@pytest.mark.parametrize(
    ("rows", "classes", "of_input", "of_weight"),
    [
        (40, 256, (40, 128, 24, torch.float32), (128, 40, 24, torch.bfloat16)),
        (256, 40, (128, 40, 24, torch.bfloat16), (40, 128, 24, torch.float32)),
    ],
)
def test_only_the_smaller_gradient_is_summed_and_that_in_fp32(
    device, small_chunks, gemms, rows, classes, of_input, of_weight
):
    x, weight, target, _ = sample(device, torch.bfloat16, (rows,), classes=classes)
    run(linear_log_probs, x, weight, target.clamp(min=0))
    assert gemms == [of_input, of_weight] * 2


def test_a_frozen_weight_costs_no_gemm(device, gemms):
    x, weight, target, _ = sample(device, classes=104)
    linear_log_probs(x.requires_grad_(), weight, target.clamp(min=0)).log_probs.sum().backward()
    assert gemms == [(39, 104, 24, torch.float32)]


@pytest.mark.parametrize("counted", [0, 1, 200])
def test_ignored_rows_cost_no_gemm(device, gemms, counted):
    x, weight, target, bias = sample(device, rows=(512,), classes=304)
    inputs = (x, weight, target.clamp(min=0).masked_fill(torch.randperm(512, device=device) >= counted, -100), bias)
    ours, exact = run(linear_log_probs, *inputs), run(unfused, *widened(inputs))
    assert_close(ours, exact, check_dtype=False, rtol=1e-4, atol=1e-4)
    assert counted <= sum(rows for rows, *_ in gemms[::2]) < counted + 128


def test_a_captured_step_serves_any_number_of_ignored_rows(device, gemms, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: False)  # so that graphs skip rows

    def program(capture):
        head = torch.nn.Linear(24, 101).to(device)
        optimizer = torch.optim.SGD(head.parameters(), lr=1e-3)

        @capture
        def step(x, target):
            result = linear_log_probs(x, head.weight, target, head.bias)
            (-result.log_probs - 0.1 * result.entropy).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            return result.log_probs, result.entropy

        results = []
        for counted in (20, 30, 40, 50, 60, 500, 0, 128, 129):
            x, _, target, _ = sample(device, rows=(512,))
            results.append(step(x, target.masked_fill(torch.arange(512, device=device) >= counted, -100)))
        return results, head.state_dict()

    with graphs_on(device):
        compare(program, replays=4, tolerance=1e-4)


@pytest.mark.gpu
def test_peak_memory_is_a_fraction_of_the_logits():
    x, weight, target, _ = sample("cuda", torch.bfloat16, rows=(16384,), width=64, classes=50257)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    entropy = run(linear_log_probs, x, weight, target.clamp(min=0))[2]
    assert torch.cuda.max_memory_allocated() - before < 0.3 * 16384 * 50257 * 2
    assert abs(entropy.mean() - (math.log(50257) - 0.5)) < 0.05  # of standard normal logits


def test_the_operators_describe_their_results(kernel_device):
    with NativeCalls() as native:
        run(linear_log_probs, *sample(kernel_device, torch.bfloat16))
    assert len(native.calls) == 2
    for op, args in native.calls:
        torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))


def test_the_kernels_refuse_operands_that_would_take_them_out_of_bounds(kernel_device):
    products, statistics = torch.zeros(3, 5, device=kernel_device), torch.zeros(3, 4, device=kernel_device)
    labels, grads = torch.zeros(3, dtype=torch.long, device=kernel_device), torch.zeros(3, device=kernel_device)
    for op, args in [
        (torch.ops.apex.head_statistics, [products, labels, -100, 1.0, None, statistics, labels.clone()]),
        (torch.ops.apex.head_statistics_backward, [products, labels, -100, 1.0, None, 0, statistics, grads, grads]),
    ]:
        op(*args)
        faults = [(i, arg[1:]) for i, arg in enumerate(args) if isinstance(arg, torch.Tensor)]
        for i, wrong in [*faults, (0, products[:, :0]), (0, products[:1].expand(3, 5)), (1, labels.int())]:
            with pytest.raises(RuntimeError, match="needs"):
                op(*args[:i], wrong, *args[i + 1 :])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"temperature": 0}, "temperature is 0"),
        ({"temperature": math.nan}, "temperature is nan"),
        ({"temperature": torch.ones(())}, "temperature is a tensor"),
        ({"softcap": -1}, "softcap is -1"),
        ({"logit_scale": math.inf}, "logit_scale is inf"),
        ({"target": torch.zeros(3, 13)}, "integer classes"),
        ({"target": torch.zeros(3, 12, dtype=torch.long)}, r"\[3, 12\]"),
        ({"weight": torch.zeros(101, 24, dtype=torch.bfloat16)}, "one floating dtype"),
        ({"bias": torch.zeros(100)}, r"must be \[101\]"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = dict(zip(("input", "weight", "target", "bias"), sample(), strict=True))
    with pytest.raises((ValueError, TypeError, RuntimeError), match=f"^linear_log_probs.*{message}"):
        linear_log_probs(**arguments | change)


@pytest.mark.skipif(not PAGE.exists(), reason="the tests were copied out of the checkout")
class TestManual:
    """The page's own lines, against each loss written out sequence by sequence on the whole logits."""

    @pytest.fixture
    def page(self):
        names = {}
        for block in re.findall(r"^```python\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL):
            exec(block, names)
        return names

    @pytest.fixture
    def batch(self, device):
        x, weight, target, _ = sample(device, rows=(4, 9), classes=11)
        return x.requires_grad_(), weight.requires_grad_(), target

    @staticmethod
    def sequences(x, weight, target, temperature=1):
        """For each, the distributions of its counted tokens, those tokens, and their places."""
        for logits, tokens in zip(x.double() @ weight.double().t() / temperature, target, strict=True):
            yield torch.distributions.Categorical(logits=logits[tokens != -100]), tokens[tokens != -100], tokens != -100

    @staticmethod
    def nearby(x, weight, target, **options):
        with torch.no_grad():
            return linear_log_probs(x + 0.3 * torch.randn_like(x), weight, target, **options).log_probs

    @staticmethod
    def assert_same_loss(ours, exact, batch):
        assert_close(ours, exact.float())
        assert_close(torch.autograd.grad(ours, batch[:2]), torch.autograd.grad(exact, batch[:2]))

    def test_token_accuracy(self, page, batch):
        x, weight, target = batch
        logits = x.double() @ weight.double().t()
        target[0] = logits[0].argmax(1)
        loss, accuracy = page["loss_and_accuracy"](*batch)
        self.assert_same_loss(loss, F.cross_entropy(logits.flatten(0, 1), target.flatten()), batch)
        assert_close(accuracy, (logits.argmax(2) == target)[target != -100].float().mean())

    def test_dpo(self, page, batch):
        reference = self.nearby(*batch)
        rewards = [
            0.5 * (policy.log_prob(tokens).sum() - reference[i, places].sum())
            for i, (policy, tokens, places) in enumerate(self.sequences(*batch))
        ]
        exact = sum((rewards[i + 2] - rewards[i]).exp().log1p() for i in range(2)) / 2
        self.assert_same_loss(page["dpo_loss"](*batch, reference, beta=0.5), exact, batch)

    def test_grpo(self, page, batch):
        old, reference = (self.nearby(*batch, temperature=0.7) for _ in range(2))
        advantages, losses = [1.0, -0.5, 0.25, -2.0], []
        for i, (policy, tokens, places) in enumerate(self.sequences(*batch, 0.7)):
            p = policy.log_prob(tokens).exp()
            ratio, odds = p / old[i, places].exp(), reference[i, places].exp() / p
            clipped = ratio.clamp(max=1.2) if advantages[i] > 0 else ratio.clamp(min=0.8)
            losses.append(0.04 * (odds - odds.log() - 1) - advantages[i] * clipped - 0.1 * policy.entropy())
        ours = page["grpo_loss"](*batch, old, reference, old.new_tensor(advantages), temperature=0.7, bonus=0.1)
        self.assert_same_loss(ours, torch.cat(losses).mean(), batch)


class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 13)

    def forward(self, x, target):
        weight, bias = self.linear.weight, self.linear.bias
        result = linear_log_probs(x, weight, target, bias, temperature=0.8, softcap=2.0, logit_scale=1.5)
        return torch.stack([result.log_probs, result.entropy, result.argmax.to(result.entropy.dtype)], -1)


class TestContract(OpContract):
    node = "LinearLogProbs"
    # The GEMMs follow autocast, and the kernels run inside operators that are written in Python. Both are tested above.
    test_autocast_changes_nothing = test_keeps_at_most_one_activation = None
    test_kernels_run_both_ways_and_pass_opcheck = test_native_ops_refuse_any_operand_that_is_too_short = None

    def module(self, device, dtype=torch.float32):
        torch.manual_seed(0)
        return Head().to(device, dtype)

    def inputs(self, device, dtype=torch.float32, batch=2):
        return torch.randn(batch, 3, 8).to(device, dtype), torch.randint(13, (batch, 3)).to(device)

    def test_keeps_its_operands_and_four_numbers_a_row(self, device):
        module, (x, target), saved = self.module(device), self.inputs(device), []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape), lambda _: None):
            module(x, target)
        assert saved == [(6, 8), (13, 8), (13,), (6,), (6, 4)]
