"""Compares a chain of matrix products with its float64 reference, forward and backward."""

import torch

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
_SHARE_OF_LARGEST = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def exact(tensor):
    """A float64 leaf on the CPU."""
    return tensor.detach().to("cpu", torch.float64).requires_grad_()


def assert_near(got, want, dtype=None, floor=1e-2):
    largest = float(want.detach().abs().max()) if want.numel() else 0
    tolerance = _SHARE_OF_LARGEST[dtype or got.dtype] * max(floor, largest)
    torch.testing.assert_close(got.detach().cpu().double(), want.detach().cpu().double(), rtol=0, atol=tolerance)


def assert_near_both_ways(got, leaves, want, exact_leaves, dtype=None):
    assert_near(got, want, dtype)
    cotangent = torch.randn_like(got)
    grads = torch.autograd.grad(got, leaves, cotangent)
    exact_grads = torch.autograd.grad(want, exact_leaves, cotangent.cpu().double())
    for grad, exact_grad in zip(grads, exact_grads, strict=True):
        assert_near(grad, exact_grad, dtype, floor=1)  # some, such as a key bias's, are zero by cancellation
