"""FP8's quantisation, and a linear layer that uses it, in float64 and without torch's conversions."""

import torch

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
#: The largest value, the bits of the mantissa, and the exponent of the least normal value.
_FORMATS = {E4M3: (448, 3, -6), E5M2: (57344, 2, -14)}


def scale_for(maxima, dtype):
    """The least power of two in whose units each maximum fits."""
    exponents = torch.log2(maxima.double() / _FORMATS[dtype][0]).sub(1e-12).ceil().clamp(min=-126)
    return _power(exponents).where(maxima.isfinite(), torch.nan)


def _power(exponents):
    return (exponents.nan_to_num(0, 0, 0).long() + 1023 << 52).view(torch.float64)


def rounded(values, dtype):
    largest, mantissa, least = _FORMATS[dtype]
    values = values.double().clamp(-largest, largest)
    spacing = _power((values.frexp().exponent - 1).clamp(min=least).double() - mantissa)
    return (values / spacing).round() * spacing


def quantised(matrix, rowwise, dtype=E4M3):
    """The values that a GEMM sees, if it sums along the rows."""
    matrix = matrix.double()
    scale = scale_for(matrix.abs().amax(1, keepdim=True) if rowwise else matrix.abs().amax(), dtype)
    return rounded(matrix / scale, dtype) * scale


class Product(torch.autograd.Function):
    """xWᵀ of two matrices, with each of the three products rounded to its operand's dtype."""

    @staticmethod
    def forward(ctx, x, weight, rowwise):
        ctx.save_for_backward(x, weight)
        ctx.rowwise = rowwise
        return (quantised(x, rowwise) @ quantised(weight, rowwise).t()).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        (x, weight), rowwise = ctx.saved_tensors, ctx.rowwise
        dtype = E4M3 if rowwise else E5M2
        grad_x = quantised(grad, rowwise, dtype) @ quantised(weight.t(), rowwise).t()
        grad_weight = quantised(grad.t(), rowwise, dtype) @ quantised(x.t(), rowwise).t()
        return grad_x.to(x.dtype), grad_weight.to(weight.dtype), None
