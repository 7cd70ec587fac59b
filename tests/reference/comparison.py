"""Compares an op's output and gradients with those of a float64 reference."""

import torch

from tests.op_contract import error_of

# Norm-wise. A 16-bit result is allowed one or two roundings, and a float32 one the noise of its sums.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def assert_matches(function, reference, inputs, slack=1, layout=lambda tensor: tensor):
    """`reference` gets float64 copies of `inputs`, on the CPU. `layout` rearranges ours, and the incoming gradient."""
    ours = [layout(tensor.detach()).requires_grad_() for tensor in inputs]
    exact = [tensor.detach().to("cpu", torch.float64).requires_grad_() for tensor in inputs]
    output, expected = function(*ours), reference(*exact)
    cotangent = torch.randn(output.shape).to(output)
    results = [output, *torch.autograd.grad(output, ours, layout(cotangent))]
    references = [expected, *torch.autograd.grad(expected, exact, cotangent.to(expected))]
    for index, (result, exact_result) in enumerate(zip(results, references, strict=True)):
        assert result.shape == exact_result.shape
        error = error_of(result.cpu(), exact_result)
        assert error <= slack * TOLERANCE[inputs[0].dtype], f"result {index} is off by {error:.3g}"
    return results


def strided(tensor):
    """A copy with a gap after every element."""
    return torch.stack([tensor, tensor], -1)[..., 0]
