"""Single passes of LayerNorm and RMSNorm, on any device. `mean` and `invvar` hold a number per row.

With `memory_efficient`, the backward functions take the forward's output in place of its input, and need no mean.
"""

from collections.abc import Sequence

from torch import Tensor

from apex._ops import norm_passes


def forward(input: Tensor, normalized_shape: Sequence[int], epsilon: float) -> list[Tensor]:
    """Returns y, mean and invvar."""
    return norm_passes.forward(input, normalized_shape, None, None, epsilon, centered=True)


def forward_affine(
    input: Tensor, normalized_shape: Sequence[int], gamma: Tensor, beta: Tensor, epsilon: float
) -> list[Tensor]:
    """Returns y, mean and invvar."""
    return norm_passes.forward(input, normalized_shape, gamma, beta, epsilon, centered=True)


def forward_affine_mixed_dtypes(
    input: Tensor, normalized_shape: Sequence[int], gamma: Tensor, beta: Tensor, epsilon: float
) -> list[Tensor]:
    """Returns y in gamma's dtype, mean and invvar."""
    return norm_passes.forward(input, normalized_shape, gamma, beta, epsilon, centered=True, mixed=True)


def rms_forward(input: Tensor, normalized_shape: Sequence[int], epsilon: float) -> list[Tensor]:
    """Returns y and invvar."""
    return norm_passes.forward(input, normalized_shape, None, None, epsilon, centered=False)


def rms_forward_affine(input: Tensor, normalized_shape: Sequence[int], gamma: Tensor, epsilon: float) -> list[Tensor]:
    """Returns y and invvar."""
    return norm_passes.forward(input, normalized_shape, gamma, None, epsilon, centered=False)


def rms_forward_affine_mixed_dtypes(
    input: Tensor, normalized_shape: Sequence[int], gamma: Tensor, epsilon: float
) -> list[Tensor]:
    """Returns y in gamma's dtype, and invvar."""
    return norm_passes.forward(input, normalized_shape, gamma, None, epsilon, centered=False, mixed=True)


def backward(
    dout: Tensor,
    mean_: Tensor | None,
    invvar: Tensor,
    input_or_output: Tensor,
    normalized_shape: Sequence[int],
    epsilon: float,
    memory_efficient: bool = False,
) -> Tensor:
    """Returns dx."""
    return norm_passes.backward(
        dout, mean_, invvar, input_or_output, normalized_shape, None, None, epsilon, True, memory_efficient
    )[0]


def backward_affine(
    dout: Tensor,
    mean_: Tensor | None,
    invvar: Tensor,
    input_or_output: Tensor,
    normalized_shape: Sequence[int],
    gamma: Tensor,
    beta: Tensor,
    epsilon: float,
    memory_efficient: bool = False,
) -> list[Tensor]:
    """Returns dx, dgamma and dbeta."""
    return norm_passes.backward(
        dout, mean_, invvar, input_or_output, normalized_shape, gamma, beta, epsilon, True, memory_efficient
    )


def rms_backward(
    dout: Tensor,
    invvar: Tensor,
    input_or_output: Tensor,
    normalized_shape: Sequence[int],
    epsilon: float,
    memory_efficient: bool = False,
) -> Tensor:
    """Returns dx."""
    return norm_passes.backward(
        dout, None, invvar, input_or_output, normalized_shape, None, None, epsilon, False, memory_efficient
    )[0]


def rms_backward_affine(
    dout: Tensor,
    invvar: Tensor,
    input_or_output: Tensor,
    normalized_shape: Sequence[int],
    gamma: Tensor,
    epsilon: float,
    memory_efficient: bool = False,
) -> list[Tensor]:
    """Returns dx and dgamma."""
    return norm_passes.backward(
        dout, None, invvar, input_or_output, normalized_shape, gamma, None, epsilon, False, memory_efficient
    )
