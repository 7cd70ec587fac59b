"""Decides whether a call runs on our CUDA kernels or on the portable PyTorch form."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from apex import _native, _torch

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def takes_function(*tensors: Tensor | None) -> bool:
    """Whether an ``autograd.Function`` may run: in eager mode or under ``torch.compile``, on plain tensors.

    Tensor subclasses, ``torch.func``, forward-mode AD, tracing and export all need ordinary operators. TorchScript
    cannot compile this function, so a module asks ``torch.jit.is_scripting()`` first.
    """
    for tensor in tensors:
        if tensor is not None and type(tensor) not in _PLAIN_TYPES:
            return False
    return not _torch.is_transforming()


def on_kernel(first: Tensor, *others: Tensor | None) -> bool:
    """Whether our kernels run: `takes_function`, on one CUDA device, with no floating dtype but theirs."""
    if not first.is_cuda or first.dtype not in _native.KERNEL_DTYPES or not takes_function(first, *others):
        return False
    device = first.device
    for tensor in others:
        if tensor is not None and (
            tensor.device != device or (tensor.dtype not in _native.KERNEL_DTYPES and tensor.is_floating_point())
        ):
            return False
    return _native.serves(device)


def backward_on_kernel(grad: Tensor) -> bool:
    """Whether the backward of a kernel may be a kernel too: not under ``create_graph``, nor for batched gradients."""
    if torch.compiler.is_compiling():
        return True
    return not (
        torch.is_grad_enabled()
        or type(grad) not in _PLAIN_TYPES
        or _torch.is_in_torch_func()
        or _torch.is_batched_gradient(grad)
    )


eager_apply = _torch.quick_apply


def as_output(tensor: Tensor) -> Tensor:
    """For a Function's result that was changed in place, or passed through a conversion that did nothing.

    torch.compile in torch 2.11 would give such a result a gradient of zero. Inductor drops the copy.
    """
    return tensor.clone() if torch.compiler.is_compiling() else tensor


def portable_gradients(
    portable: Callable[..., Tensor], inputs: Sequence[Tensor | None], grad_output: Tensor
) -> tuple[Tensor | None, ...]:
    """The gradients of ``portable(*inputs)``, one per input, themselves differentiable if grad mode is on."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep the derivatives partial where one input was computed from another.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        output = portable(*aliases)
    wanted = [alias for alias in aliases if alias is not None and alias.requires_grad]
    grads = iter(torch.autograd.grad(output, wanted, grad_output, create_graph=create_graph, allow_unused=True))
    return tuple(next(grads) if alias is not None and alias.requires_grad else None for alias in aliases)
