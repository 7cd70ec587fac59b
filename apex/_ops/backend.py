"""Decides whether a call runs on our CUDA kernels or on the portable PyTorch form."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from apex import _native

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def _library_serves(device: torch.device) -> bool:
    # An exported program has to run, and to be differentiable, where apex is not installed.
    return not torch.compiler.is_exporting() and _native.serves(device)


# What torch.compiler.assume_constant_result does, without the second that importing the compiler takes.
_library_serves._dynamo_marked_constant = True  # type: ignore[attr-defined]


def on_kernel(first: Tensor, *others: Tensor | None) -> bool:
    """Whether our kernels take these tensors: plain ones, on one CUDA device, in no floating dtype but theirs.

    Tracers and transforms that cannot see through an ``autograd.Function`` get False; ``torch.compile`` can.
    TorchScript cannot compile this function, so a module asks ``torch.jit.is_scripting()`` first.
    """
    if not first.is_cuda or first.dtype not in _native.KERNEL_DTYPES or type(first) not in _PLAIN_TYPES:
        return False
    device = first.device
    for tensor in others:
        if tensor is not None and (
            type(tensor) not in _PLAIN_TYPES
            or tensor.device != device
            or (tensor.dtype not in _native.KERNEL_DTYPES and tensor.is_floating_point())
        ):
            return False
    if torch.jit.is_tracing() or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    return _library_serves(device)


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
