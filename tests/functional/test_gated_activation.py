import pytest
import torch
from torch.testing import assert_close

from apex._ops import activation, gated
from apex.functional import gated_activation
from tests.op_contract import KERNEL_DTYPES, Call, OpContract, misaligned
from tests.reference.dense import ACTIVATIONS

pytestmark = pytest.mark.kernels

REFERENCES = {"identity": "none", "gelu": "exact gelu", "gelu_tanh": "gelu"} | {
    n: n for n in ("silu", "relu", "sigmoid")
}


def run(function, *inputs):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    cotangent = torch.arange(output.numel(), device=output.device).view(output.shape) % 7 - 3
    return output.detach(), *torch.autograd.grad(output, leaves, cotangent.to(output.dtype))


def assert_rounded_once(results, exact, dtype):
    assert [result.dtype for result in results] == [dtype] * len(exact)
    for result, expected in zip(results, exact, strict=True):
        assert_close(result.double(), expected, rtol=max(torch.finfo(dtype).eps, 3e-6), atol=2e-5)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("name", REFERENCES)
def test_each_activation_matches_float64(kernel_device, dtype, name):
    gate = torch.cat([torch.linspace(-12, 12, 4088), torch.tensor([0, 1e-4, -1e-4, 30, -30, 200, -200, 0])])
    inputs = [tensor.to(kernel_device, dtype) for tensor in (gate, torch.randn(4096))]
    exact = run(lambda gate, up: ACTIVATIONS[REFERENCES[name]](gate) * up, *(x.double() for x in inputs))
    assert_rounded_once(run(lambda *xs: gated_activation(*xs, activation=name), *inputs), exact, dtype)
    assert_close(run(lambda *xs: gated_activation(*xs, activation=name), *(x.double() for x in inputs)), exact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(2,), (3, 7, 66), (2, 24), (5, 4112), (4, 0)])
@pytest.mark.parametrize("layout", [torch.clone, misaligned, lambda x: torch.stack([x, x], -1)[..., 0]])
def test_any_layout_apart_or_merged(kernel_device, dtype, shape, layout):
    merged = layout((3 * torch.randn(shape)).to(kernel_device, dtype))
    halves = [layout(half.contiguous()) for half in merged.tensor_split(2, -1)]
    output, *grads = run(lambda gate, up: ACTIVATIONS["silu"](gate) * up, *(half.double() for half in halves))
    assert_rounded_once(run(gated_activation, *halves), [output, *grads], dtype)
    assert_rounded_once(run(gated_activation, merged), [output, torch.cat(grads, -1)], dtype)
    gate_last = run(lambda x: gated.gated(x, None, gated.Spec(activation.SILU, True)), torch.cat(halves[::-1], -1))
    assert_rounded_once(gate_last, [output, torch.cat(grads[::-1], -1)], dtype)


@pytest.mark.parametrize("is_merged", [False, True])
@pytest.mark.parametrize("overwrite", [False, True])
def test_backward_writes_the_product_again(kernel_device, is_merged, overwrite):
    spec, (gate, up, grad) = gated.Spec(activation.GELU_TANH), torch.randn(3, 37, 48, device=kernel_device).bfloat16()
    inputs, given = (torch.cat([gate, up], 1), None) if is_merged else (gate, up), grad.clone()
    *grads, product = gated.backward(given, *inputs, spec, True, overwrite)
    assert torch.equal(product, gated.forward(*inputs, spec))
    assert product is given if overwrite else torch.equal(given, grad)
    assert_close(grads, gated.backward(grad, *inputs, spec)[:2], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"activation": "swish"}, "activation is 'swish'"),
        ({"gate": torch.ones(2, 3), "up": None}, "no two halves"),
        ({"up": torch.ones(1, 4)}, "one shape and dtype"),
        ({"up": torch.ones(2, 4).half()}, "one shape and dtype"),
        ({"gate": torch.ones(2, 4).long()}, "floating dtype"),
        ({"up": torch.ones(2, 4, device="meta")}, "move it to cpu"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        gated_activation(**{"gate": torch.ones(2, 4), "up": torch.ones(2, 4)} | arguments)


class TestApart(OpContract):
    node = "Gated"
    test_keeps_at_most_one_activation = None  # it keeps both of its inputs

    def module(self, device, dtype=torch.float32):
        return Call(lambda gate, up: gated_activation(gate, up.to(gate.dtype)))

    def inputs(self, device, dtype=torch.float32, batch=2):
        return [torch.randn(batch, 3, 16).to(device, dtype) for _ in range(2)]


class TestMerged(OpContract):
    node = "Gated"

    def module(self, device, dtype=torch.float32):
        return Call(lambda x: gated_activation(x, activation="gelu"))

    def inputs(self, device, dtype=torch.float32, batch=2):
        return [torch.randn(batch, 3, 16).to(device, dtype)]
