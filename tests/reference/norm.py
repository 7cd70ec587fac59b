"""The norms' formulas in float64, and a measure of error."""

import torch

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def reference_norm(x, weight, bias, eps, centered, dims=1):
    row = tuple(range(-dims, 0))
    x = x.double()
    if centered:
        x = x - x.mean(row, keepdim=True)
    y = x / (x.square().mean(row, keepdim=True) + eps).sqrt()
    if weight is not None:
        y = y * weight.double()
    return y if bias is None else y + bias.double()


def results(function, inputs, dy, dtype=None):
    """The function's result, then its gradient for each input that is not None; on copies in `dtype` if given."""
    leaves = [None if t is None else t.detach().to(dtype or t.dtype).requires_grad_() for t in inputs]
    y = function(*leaves)
    return [y.detach(), *torch.autograd.grad(y, [t for t in leaves if t is not None], dy.to(y.dtype))]


def error(got, want):
    return float((got.detach().double() - want.detach()).norm())


ROUNDING = {torch.float64: 1e-10, torch.float32: 5e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def assert_near(got, want, precision=None, slack=1, terms=0):
    """Each element is within a rounding or so of its float64 value: at its own size, its tensor's, or its `terms`'."""
    assert got.shape == want.shape
    if want.numel():
        share = slack * ROUNDING[precision or got.dtype]
        size = terms + max(float(want.detach().double().square().mean().sqrt()), 1e-4)
        torch.testing.assert_close(got.double() / size, want.double() / size, rtol=share, atol=share)


def misaligned(tensor):
    """A contiguous copy that starts one element into its storage."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


LAYOUTS = {
    "misaligned": misaligned,
    "slice": lambda t: torch.cat([t, t], -1)[..., : t.shape[-1]],
    "every other": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
}


class Guarded:
    """Makes buffers between bands of NaN, which spoil a result if read and are checked for having been written."""

    BAND = 4096

    def __init__(self):
        self.storages = []

    def __call__(self, tensor):
        storage = tensor.new_full((tensor.numel() + 2 * self.BAND,), torch.nan)
        self.storages.append(storage)
        return storage[self.BAND : -self.BAND].view(tensor.shape).copy_(tensor)

    def unwritten(self, like):
        return self(torch.full_like(like, torch.nan))

    def assert_intact(self):
        for storage in self.storages:
            assert storage[: self.BAND].isnan().all()
            assert storage[-self.BAND :].isnan().all()
