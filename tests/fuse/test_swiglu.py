import pytest
import torch
import torch.nn.functional as F

from apex._ops.swiglu import swiglu
from tests.op_contract import KERNEL_DTYPES, Call, OpContract, error_of, misaligned


def unfused(gate, up, weight=None):
    return F.silu(gate) * up if weight is None else F.linear(F.silu(gate) * up, weight)


def run(function, *inputs):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    cotangent = torch.arange(output.numel(), device=output.device).view(output.shape) % 7 - 3
    return output, *torch.autograd.grad(output, leaves, cotangent.to(output.dtype))


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("shape", [(1,), (3, 7, 33), (5, 4104)])
@pytest.mark.parametrize("layout", [torch.clone, misaligned, lambda x: torch.stack([x, x], -1)[..., 0]])
@pytest.mark.parametrize("projects", [False, True])
def test_matches_float64(kernel_device, dtype, shape, layout, projects):
    inputs = [layout((3 * torch.randn(shape)).to(kernel_device, dtype)) for _ in range(2)]
    inputs += [(torch.rand(16, shape[-1]) / 8).to(kernel_device, dtype)] if projects else []
    exact = run(unfused, *(tensor.double() for tensor in inputs))
    for ours, torchs, expected in zip(run(swiglu, *inputs), run(unfused, *inputs), exact, strict=True):
        assert (ours.shape, ours.dtype) == (expected.shape, dtype)
        assert error_of(ours, expected) < max(2 * error_of(torchs, expected), 2 * torch.finfo(dtype).eps, 2e-6)


def test_the_product_is_not_kept_under_autocast(kernel_device):
    gate, up = torch.randn(2, 64, 256, device=kernel_device, dtype=torch.bfloat16, requires_grad=True)
    weight, saved = torch.randn(8, 256, device=kernel_device, requires_grad=True), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes) or x, lambda x: x)
    with torch.autocast(kernel_device.type, torch.bfloat16):
        expected = torch.autograd.grad(unfused(gate, up, weight).sum(), weight)[0]
        with hooks:
            output = swiglu(gate, up, weight)
    assert sum(saved) == 2 * gate.nbytes + weight.nbytes // 2
    assert error_of(torch.autograd.grad(output.sum(), weight)[0], expected) < 0.02


class TestContract(OpContract):
    test_keeps_at_most_one_activation = None  # it keeps both of its inputs

    def module(self, device, dtype=torch.float32):
        return Call(swiglu)

    def inputs(self, device, dtype=torch.float32, batch=2):
        return [torch.randn(batch, 3, 16).to(device, dtype) for _ in range(2)]
