import math

import pytest
import torch
import torch.nn.functional as F
import xentropy_cuda
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from tests.op_contract import KERNEL_DTYPES, Call, OpContract, assert_as_exact_as_torch, misaligned, run

pytestmark = pytest.mark.kernels

loss = SoftmaxCrossEntropyLoss.apply


def torch_loss(logits, labels, smoothing, padding):
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(wide, labels, reduction="none", label_smoothing=smoothing, ignore_index=padding)


def compare(logits, smoothing, padding=-100):
    rows, classes = logits.shape
    labels = torch.randint(classes, (rows,), device=logits.device)
    labels[:2] = torch.tensor([0, classes - 1])[:rows]
    labels[3::5] = padding
    rest = (labels, smoothing, padding)
    ours, torchs, exact = (
        run(loss, logits, *rest),
        run(torch_loss, logits, *rest),
        run(torch_loss, logits.double(), *rest),
    )
    assert (ours[0].dtype, ours[1].dtype) == (torch.float32, logits.dtype)
    for results in zip(ours, torchs, exact, strict=True):
        assert_as_exact_as_torch(*results)


class TestContract(OpContract):
    node = "SoftmaxCrossEntropyLoss"

    def module(self, device, dtype=torch.float32):
        return Call(lambda logits, labels: loss(logits, labels, 0.1, 3))

    def inputs(self, device, dtype=torch.float32, batch=2):
        return [torch.randn(batch, 137, device=device, dtype=dtype), torch.arange(2, batch + 2, device=device) % 137]


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("shape", [(301, 2), (130, 37), (65, 1000), (33, 4099), (17, 50257)])
def test_matches_torch(device, dtype, smoothing, shape):
    compare(3 * torch.randn(shape, device=device, dtype=dtype), smoothing)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(70_000, 10), (1100, 50257), (20, 1_000_003)])
def test_many_rows_or_classes(shape):
    compare(torch.randn(shape, device="cuda", dtype=torch.bfloat16), 0.1)


@given(
    rows=st.integers(30, 70), classes=st.integers(2, 3000), dtype=st.sampled_from(KERNEL_DTYPES), cut=st.integers(0, 9)
)
def test_any_slice(device, rows, classes, dtype, cut):
    compare(torch.randn(rows, classes + 2 * cut, device=device, dtype=dtype)[:, cut : cut + classes], 0.2, padding=1)


@pytest.mark.parametrize("layout", [misaligned, lambda x: x.t().contiguous().t(), lambda x: x[:1].expand_as(x)])
def test_layouts(device, layout):
    compare(layout(torch.randn(40, 512, device=device, dtype=torch.float16)), 0.1)


@pytest.mark.parametrize("offset", [1e4, -1e4])
def test_logits_far_from_zero(device, offset):
    compare(torch.randn(64, 3001, device=device) + offset, 0.1)


def test_known_values(device):
    logits = torch.tensor([[1.0, 2, 3]], device=device, dtype=torch.bfloat16, requires_grad=True)
    losses = loss(logits, torch.tensor([2], device=device), 0.1, 0, True)
    losses.backward()
    assert losses.item() == pytest.approx(0.507606, abs=1e-6)
    assert torch.equal(logits.grad.cpu(), torch.tensor([[0.056697, 0.211395, -0.268092]]).bfloat16())


def test_one_class(device):
    losses, grads = run(
        loss, torch.randn(3, 1, device=device), torch.zeros(3, dtype=torch.long, device=device), 0.0, -1
    )
    assert not losses.any()
    assert not grads.any()


def test_class_zero_is_padding_by_default_whatever_its_row_holds(device):
    logits = torch.randn(2, 300, device=device)
    logits[0] = torch.nan
    losses, grads = run(loss, logits, torch.tensor([0, 1], device=device))
    assert losses[0] == 0
    assert losses[1] > 0
    assert not grads[0].any()


def test_masked_classes(device):
    logits, labels = torch.randn(3, 5000, device=device), torch.full((3,), 4999, device=device)
    logits[0, :4990] = logits[1, ::2] = -math.inf
    logits[2, 7] = math.nan
    for smoothing in (0.0, 0.1):
        rest = (labels, smoothing, -100)
        assert_close(run(loss, logits, *rest), run(torch_loss, logits, *rest), equal_nan=True)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_label_out_of_range_is_no_class(device, smoothing):
    logits = torch.randn(5, 40, device=device, requires_grad=True)
    losses = loss(logits, torch.tensor([40, -1, 2**40, 2**32 + 1, -(2**63)], device=device), smoothing)
    losses.sum().backward()
    assert losses.isnan().all()
    assert_close(logits.grad, logits.softmax(1) - smoothing / 40)


def test_narrow_and_strided_labels(device):
    logits, labels = torch.randn(6, 200, device=device), torch.arange(151, 163, device=device)[::2]
    for form in (labels, labels.int(), labels.to(torch.uint8)):
        assert_close(run(loss, logits, form, 0.1, -103), run(torch_loss, logits, labels, 0.1, -103))


@pytest.mark.parametrize("dtype", [*KERNEL_DTYPES, torch.float64])
def test_extension_module(device, dtype):
    logits = torch.randn(9, 77, device=device, dtype=dtype, requires_grad=True)
    labels, grad_losses = torch.arange(9, device=device), torch.randn(9, device=device)
    expected = torch_loss(logits, labels, 0.1, -100)
    losses, log_sum_exp = xentropy_cuda.forward(logits, labels, 0.1, False)
    assert_close(losses, expected)
    assert_close(log_sum_exp, logits.to(expected.dtype).logsumexp(1))
    grads = xentropy_cuda.backward(grad_losses, logits, log_sum_exp, labels, 0.1)
    assert_close(grads, torch.autograd.grad(expected, logits, grad_losses.to(expected.dtype))[0])
    assert isinstance(xentropy_cuda.__version__, str)


def test_errors(device):
    logits, labels = torch.randn(4, 5, device=device), torch.ones(4, dtype=torch.long, device=device)
    with pytest.raises(RuntimeError, match=r"\[4, 5\] and \[3\]"):
        loss(logits, labels[:3])
    with pytest.raises(RuntimeError, match=r"\[1, 4, 5\] and \[4\]"):
        loss(logits[None], labels)
    with pytest.raises(RuntimeError, match="integer labels"):
        loss(logits, labels.float())
    with pytest.raises(RuntimeError, match="at least one class"):
        loss(logits[:, :0], labels)
    with pytest.raises(RuntimeError, match="move labels"):
        loss(logits, labels.to("meta"))
    with pytest.raises(RuntimeError, match=r"smoothing is 1\.5"):
        loss(logits, labels, 1.5)
    with pytest.raises(RuntimeError, match=r"max_log_sum_exp \[N\], not \[4, 5\] and \[5\]"):
        xentropy_cuda.backward(logits[:, 0], logits, logits[0], labels, 0.0)


@pytest.mark.gpu
@pytest.mark.huge
def test_past_2_to_the_31_elements():
    logits = torch.zeros(43_000, 50_257, device="cuda", dtype=torch.bfloat16)
    logits[-2:].normal_()
    labels = torch.ones(43_000, device="cuda", dtype=torch.long)
    losses = loss(logits.requires_grad_(), labels)
    losses.sum().backward()
    assert_close(losses[:-2], torch.full_like(losses[:-2], 10.824905))
    tail = logits[-4:].detach().requires_grad_()
    expected = torch_loss(tail, labels[-4:], 0.0, 0)
    assert_close(losses[-4:], expected)
    assert_close(logits.grad[-4:], torch.autograd.grad(expected.sum(), tail)[0], rtol=0.01, atol=0)
