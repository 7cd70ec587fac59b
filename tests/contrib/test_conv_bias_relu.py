import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from apex.contrib.conv_bias_relu import ConvBias, ConvBiasMaskReLU, ConvBiasReLU, ConvFrozenScaleBiasReLU
from tests.op_contract import Call, OpContract
from tests.reference.closeness import DTYPES, assert_near_both_ways, exact

FORMS = ["bias", "relu", "mask", "frozen"]


def convolution(x, weight, padding, stride):
    """As a product with the image's patches."""
    patches = torch.nn.functional.pad(x, [padding] * 4).unfold(2, weight.shape[2], stride)
    return torch.einsum("nchwrs,kcrs->nkhw", patches.unfold(3, weight.shape[3], stride), weight)


def call(form, x, weight, bias, scale, mask, *geometry):
    function, operands = {
        "bias": (ConvBias, [bias]),
        "relu": (ConvBiasReLU, [bias]),
        "mask": (ConvBiasMaskReLU, [bias, mask]),
        "frozen": (ConvFrozenScaleBiasReLU, [scale, bias]),
    }[form]
    return function(x, weight, *operands, *geometry)


def compare(form, image, filters, padding, stride, device, dtype, autocast=None):
    def integers(*shape, offset=0.0):
        """Sums of these are exact in every dtype, so rounding moves nothing across the ReLU's kink."""
        return (torch.randint(-2, 3, shape) + offset).to(device, dtype).requires_grad_()

    x, weight, bias = integers(*image), integers(*filters), integers(1, filters[0], 1, 1, offset=0.5)
    scale = integers(filters[0])
    leaves = [x, weight] if form == "frozen" else [x, weight, bias]
    exact_leaves = [exact(x), exact(weight), exact(bias)]
    want = convolution(*exact_leaves[:2], padding, stride)
    mask = torch.randint(2, want.shape, dtype=torch.int8)
    want = (want * exact(scale).view(-1, 1, 1) if form == "frozen" else want) + exact_leaves[2]
    want = want if form == "bias" else (want * mask if form == "mask" else want).relu()
    torch.full(want.shape, math.nan, device=device, dtype=dtype)  # freed at once, for the result to reuse
    with torch.autocast(torch.device(device).type, autocast, enabled=autocast is not None):
        got = call(form, x, weight, bias, scale, mask.to(device), padding, stride)
    assert got.dtype == (autocast or dtype)
    assert got.is_contiguous(memory_format=torch.channels_last)
    if form == "frozen":
        assert torch.autograd.grad(got.sum(), [scale, bias], retain_graph=True, allow_unused=True) == (None, None)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_near_both_ways(got, leaves, want, exact_leaves[: len(leaves)], autocast)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("geometry", [((2, 8, 6, 6), (16, 8, 3, 3), 1, 1), ((1, 3, 7, 5), (5, 3, 2, 3), 0, 2)])
@pytest.mark.parametrize("form", FORMS)
def test_values_and_gradients(form, geometry, dtype, device):
    compare(form, *geometry, device, dtype)


@given(st.sampled_from(FORMS), *[st.integers(1, 3)] * 5, st.integers(0, 2), st.integers(0, 2))
def test_any_sizes(form, channels, filters, height, width, stride, padding, batch):
    torch.manual_seed(0)
    compare(form, (batch, channels, 3, 4), (filters, channels, height, width), padding, stride, "cpu", torch.float64)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("form", FORMS)
def test_autocast(form, dtype, device):
    compare(form, (2, 8, 6, 6), (16, 8, 3, 3), 1, 1, device, torch.float32, dtype)


@pytest.fixture
def operands():
    shapes = [(1, 2, 3, 3), (2, 2, 2, 2), (2,)]
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def masked(x, weight, bias):
    return ConvBiasMaskReLU(x, weight, bias, torch.arange(8).view(1, 2, 2, 2) % 3 > 0, 0, 1)


def test_first_and_second_derivatives(operands):
    assert torch.autograd.gradcheck(masked, operands)
    assert torch.autograd.gradgradcheck(masked, operands)


def test_compile_and_vmap(operands):
    x, weight, bias = operands
    want = masked(*operands)
    torch.testing.assert_close(torch.compile(masked, fullgraph=True, backend="eager")(*operands), want)
    torch.testing.assert_close(torch.vmap(masked, (0, None, None))(x[None], weight, bias)[0], want)


def test_bad_arguments_are_named(operands):
    x, weight, bias = operands
    for arguments, error, text in [
        ((x[:, :1], weight, bias, 0, 1), RuntimeError, "x is"),
        ((x, weight, bias[:1], 0, 1), RuntimeError, "bias is"),
        ((x, weight.float(), bias, 0, 1), RuntimeError, "one floating dtype"),
        ((x, weight, bias.to("meta"), 0, 1), RuntimeError, "bias is on meta"),
        ((x[:, :, :1], weight, bias, 0, 1), RuntimeError, "exceeds"),
        ((x, weight, bias, 0, 0), ValueError, "stride 0"),
    ]:
        with pytest.raises(error, match=text):
            ConvBiasReLU(*arguments)
    with pytest.raises(RuntimeError, match="mask is"):
        masked(x.repeat(2, 1, 1, 1), weight, bias)


@pytest.mark.kernels(skip_plain_cpu=True)  # its passes run on any device
class TestContract(OpContract):
    node = "ConvBiasReLU"
    launches = 0  # the kernels are cuDNN's
    test_native_ops_refuse_any_operand_that_is_too_short = test_inductor_gives_the_kernels_own_results = None
    test_autocast_changes_nothing = None  # see test_autocast
    test_output_may_be_changed_in_place = test_keeps_at_most_one_activation = None  # backward reads the output too

    @pytest.fixture(autouse=True)
    def _exact_convolutions(self):
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            yield

    def module(self, device, dtype=torch.float32):
        weight = torch.arange(96.0, device=device).cos().view(3, 8, 2, 2) / 4
        return Call(lambda x: ConvBiasReLU(x, weight.to(x), weight[:, 0, 0, 0].to(x), 1, 1))

    def inputs(self, device, dtype=torch.float32, batch=2):
        return [torch.randn(batch, 8, 4, 4, device=device, dtype=dtype)]
