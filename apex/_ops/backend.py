"""Decides whether a call runs on our CUDA kernels or on the portable PyTorch form."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from apex import _native

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


# Traced by torch.compile, is_exporting() says True. This mark has the compiler call the function instead; it is what
# torch.compiler.assume_constant_result sets, without the second that importing the compiler takes.
_is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def takes_function(*tensors: Tensor | None) -> bool:
    """Whether an ``autograd.Function`` may run: in eager mode or under ``torch.compile``, on plain tensors.

    Tensor subclasses, ``torch.func``, forward-mode AD, tracing and export all need ordinary operators. TorchScript
    cannot compile this function, so a module asks ``torch.jit.is_scripting()`` first.
    """
    for tensor in tensors:
        if tensor is not None and type(tensor) not in _PLAIN_TYPES:
            return False
    return not (
        torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _is_exporting()
    )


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
        or torch._C._are_functorch_transforms_active()
        or torch._C._functorch.is_legacy_batchedtensor(grad)
    )


def eager_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """``function.apply`` for callers that `takes_function`, outside torch.compile.

    It leaves out the Python wrapper, which only looks for ``torch.func`` and costs a tenth of a small call.
    """
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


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
