import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from apex.contrib.focal_loss.focal_loss import FocalLoss, focal_loss
from tests.op_contract import KERNEL_DTYPES, Call, NativeCalls, OpContract, error_of, misaligned, run
from tests.reference.comparison import assert_matches, strided

pytestmark = pytest.mark.kernels


def reference(x, targets, positives, real_classes, alpha, gamma, smoothing=0.0):
    x, targets = x[targets != -2][:, :real_classes], targets[targets != -2]
    softplus = torch.logaddexp(x, torch.zeros_like(x))
    of_target = alpha * (-x).sigmoid() ** gamma * (softplus - x * (1 - smoothing / 2))
    of_others = (1 - alpha) * x.sigmoid() ** gamma * (softplus - x * smoothing / 2)
    return torch.where(targets[:, None] == torch.arange(real_classes), of_target, of_others).sum() / positives


def check(shape, real_classes, device, dtype, numbers=(0.25, 2.0, 0.1), index_type=torch.int64, **options):
    targets = torch.where(torch.rand(shape[:-1]) < 0.5, -1, torch.randint(-3, shape[-1], shape[:-1]))
    positives = torch.tensor([7.0], device=device)
    loss, grad = assert_matches(
        lambda x: focal_loss(x, targets.to(device, index_type), positives, real_classes, *numbers),
        lambda x: reference(x, targets, 7.0, real_classes, *numbers),
        [(torch.randn(shape) * 3).to(device, dtype)],
        **options,
    )
    assert (loss.dtype, grad.dtype) == (torch.promote_types(dtype, torch.float32), dtype)


@pytest.mark.parametrize("dtype", [*KERNEL_DTYPES, torch.float64])
@pytest.mark.parametrize(
    ("shape", "real_classes"),
    [
        ((3, 300, 80), 80),
        ((2, 77, 96), 91),
        ((301, 91), 91),
        ((1001, 9), 2),
        ((1500, 3), 3),
        ((5, 2051), 2000),
        ((8,), 8),
    ],
)
def test_values(device, dtype, shape, real_classes):
    check(shape, real_classes, device, dtype)


@pytest.mark.parametrize("numbers", [(0.25, 2.0), (0.9, 0.0, 0.0), (0.0, 0.5, 1.0), (1.0, 1.5, 0.3)])
def test_parameters(device, numbers):
    check((40, 16), 13, device, torch.float32, numbers, torch.int32)


@pytest.mark.parametrize("layout", [misaligned, strided])
def test_layouts(device, layout):
    check((150, 16), 13, device, torch.bfloat16, layout=layout)


@given(st.integers(0, 300), st.integers(1, 40), st.integers(0, 9), st.sampled_from([torch.float32, torch.bfloat16]))
def test_any_sizes(device, rows, classes, padding, dtype):
    check((rows, classes), max(classes - padding, 0), device, dtype, slack=2)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("logit", [-20.0, -8.0, -0.5, 0.0, 0.5, 8.0, 300.0])
def test_loss_is_exact_to_its_own_size(device, dtype, logit):
    x, targets = torch.full((2, 8), logit), torch.tensor([-1, -1])
    loss = focal_loss(x.to(device, dtype), targets.to(device), torch.ones(1, device=device), 8, 0.25, 2.0)
    assert loss.item() == pytest.approx(reference(x.double(), targets, 1, 8, 0.25, 2.0).item(), rel=5e-5, abs=0)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_extreme_logits(device, dtype):
    x = torch.tensor([[-24576, 24576] * 4] * 2, device=device, dtype=dtype, requires_grad=True)
    loss = focal_loss(x, torch.tensor([0, 1], device=device), torch.ones((), device=device), 8, 0.25, 0.5)
    assert loss.item() == pytest.approx(24576 * (0.25 + 7 * 0.75), rel=1e-6)
    expected = [[-0.25, 0.75] + [0, 0.75] * 3, [0, 0] + [0, 0.75] * 3]
    assert_close(torch.autograd.grad(loss, x)[0], x.new_tensor(expected))


def test_what_does_not_count_may_hold_anything(device):
    x, targets = torch.randn(3, 11, device=device), torch.tensor([1, -2, 10], device=device)
    rest = (targets, torch.ones(1, device=device), 9, 0.25, 2.0)
    expected = run(focal_loss, x, *rest)
    x[1], x[:, 9:] = torch.nan, torch.inf
    assert_close(run(focal_loss, x, *rest), expected, rtol=0, atol=0)
    assert not expected[1][1].any()
    assert not expected[1][:, 9:].any()
    x[0, 0] = torch.nan
    assert focal_loss(x, *rest).isnan()


def test_backward_twice_and_only_to_the_logits(device):
    x, positives = (torch.rand(shape, device=device, requires_grad=True) for shape in ((4, 8), (1,)))
    loss = FocalLoss.apply(x, torch.arange(4, device=device), positives, 8, 0.25, 2.0)
    loss.backward(retain_graph=True)
    once = x.grad.clone()
    loss.backward()
    assert_close(x.grad, 2 * once)
    assert positives.grad is None


def test_compiled_apply_without_smoothing(device):
    x, rest = torch.randn(4, 8, device=device), (torch.arange(4, device=device), torch.ones(1, device=device))
    compiled = torch.compile(lambda x: FocalLoss.apply(x, *rest, 8, 0.25, 2.0), fullgraph=True, backend="aot_eager")
    assert_close(run(compiled, x), run(focal_loss, x, *rest, 8, 0.25, 2.0))


def test_vmap_over_targets(device):
    x, targets = torch.randn(3, 4, 8, device=device), torch.randint(-2, 8, (3, 4), device=device)
    rest = (torch.ones(1, device=device), 8, 0.25, 2.0)
    assert_close(
        torch.vmap(lambda *sample: focal_loss(*sample, *rest))(x, targets).sum(), focal_loss(x, targets, *rest)
    )


def test_bad_arguments(device):
    x, targets, one = torch.zeros(4, 8, device=device), torch.arange(4, device=device), torch.ones(1, device=device)
    for arguments, message in [
        ((x, targets[:3], one, 8, 0.25, 2), r"not \[4, 8\] and \[3\]"),
        ((x, targets.float(), one, 8, 0.25, 2), "targets is torch.float32"),
        ((x.long(), targets, one, 8, 0.25, 2), "logits are torch.int64"),
        ((x, targets, one.repeat(2), 8, 0.25, 2), "one element"),
        ((x, targets, 3.0, 8, 0.25, 2), "pass a tensor"),
        ((x, targets, one, 9, 0.25, 2), "num_real_classes is 9"),
        ((x, targets, one, 8, 0.25, 2, 1.5), "label_smoothing is 1.5"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            focal_loss(*arguments)


def test_target_beyond_the_classes():
    with pytest.raises(RuntimeError, match=r"entry \[1\] is 8"):
        focal_loss(torch.zeros(2, 8), torch.tensor([0, 8]), torch.ones(1), 8, 0.25, 2)


@pytest.mark.gpu
@pytest.mark.huge
def test_more_than_two_billion_logits():
    rows, rest = 2**31 // 91 + 101, (91, 0.25, 2.0)
    x, targets = torch.randn(rows, 91, device="cuda", dtype=torch.bfloat16), torch.full((rows,), -2, device="cuda")
    counted = torch.cat([torch.arange(0, rows - 200, 100_003), torch.arange(rows - 200, rows)]).to("cuda")
    targets[counted] = torch.randint_like(counted, -1, 91)
    loss, grad = run(focal_loss, x, targets, torch.ones(1, device="cuda"), *rest)
    expected, expected_grad = run(reference, x[counted].double().cpu(), targets[counted].cpu(), 1, *rest)
    assert error_of(loss.cpu(), expected) < 5e-5
    assert error_of(grad[counted].cpu(), expected_grad) < 8e-3


class TestContract(OpContract):
    node = "FocalLoss"

    def module(self, device, dtype=torch.float32):
        positives = torch.tensor([150.0], device=device)  # keeps the loss away from π/2, where its sine is flat
        return Call(lambda x, targets: focal_loss(x, targets, positives.to(x.device), 21, 0.25, 1.5, 0.1))

    def inputs(self, device, dtype=torch.float32, batch=2):
        return [torch.randn(batch, 7, 24, device=device, dtype=dtype), torch.randint(-2, 24, (batch, 7), device=device)]

    def test_empty_batch(self, device):
        loss, grad = run(self.module(device), *self.inputs(device, batch=0))
        assert (loss.item(), grad.shape) == (0, (0, 7, 24))

    def test_native_ops_refuse_any_operand_that_is_too_short(self, kernel_device):
        with NativeCalls() as native:
            run(self.module(kernel_device), *self.inputs(kernel_device))
        for op, args in native.calls:
            for index in (0, 1, 2, 7, 8):
                with pytest.raises(RuntimeError, match="needs"):
                    op(*args[:index], args[index].flatten()[1:], *args[index + 1 :])
