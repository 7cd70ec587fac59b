"""Decides whether a call runs on our CUDA kernels or on the portable PyTorch form, and in which dtype."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from apex import _native, _torch

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_SUBCLASS = "a tensor is of a subclass"
_DTYPE = "a tensor is not float32, float16 or bfloat16"
_TRANSFORM = "tracing, export, torch.func and forward-mode AD need torch's own operators"


#: The device type whose autocast narrows the results of norms and softmax.
GPU = "cuda"


def is_on_gpu(x: Tensor) -> bool:
    """Ops ask this in place of ``x.is_cuda``, so that tests can send CPU tensors down the same branches."""
    return x.is_cuda


def why_not_function(*tensors: Tensor | None) -> str | None:
    """Why no ``autograd.Function`` may run. One may in eager mode and under ``torch.compile``, on plain tensors.

    TorchScript cannot compile this function, so a module asks ``torch.jit.is_scripting()`` first.
    """
    for tensor in tensors:
        if tensor is not None and type(tensor) not in PLAIN_TYPES:
            return _SUBCLASS
    return _TRANSFORM if _torch.is_transforming() else None


def why_not_kernels(first: Tensor, *others: Tensor | None) -> str | None:
    """Why our kernels do not serve these tensors, of which the first sets the device and must be floating."""
    if not is_on_gpu(first):
        return "the input is not on a CUDA device"
    if type(first) not in PLAIN_TYPES:
        return _SUBCLASS
    dtypes, device = _native.KERNEL_DTYPES, first.device
    if first.dtype not in dtypes:
        return _DTYPE
    for tensor in others:
        if tensor is not None:
            if type(tensor) not in PLAIN_TYPES:
                return _SUBCLASS
            if tensor.device != device:
                return "the tensors are on different devices"
            if tensor.dtype not in dtypes and tensor.is_floating_point():
                return _DTYPE
    if _torch.is_transforming():
        return _TRANSFORM
    return None if _native.serves(device) else "apex is installed without its CUDA kernels"


def takes_function(*tensors: Tensor | None) -> bool:
    return why_not_function(*tensors) is None


def on_kernel(*tensors: Any) -> bool:
    return why_not_kernels(*tensors) is None


def backward_on_kernel(grad: Tensor) -> bool:
    """Whether the backward of a kernel may be a kernel too: not under ``create_graph``, nor for batched gradients."""
    if torch.compiler.is_compiling():
        return True
    return not (
        torch.is_grad_enabled()
        or type(grad) not in PLAIN_TYPES
        or _torch.is_in_torch_func()
        or _torch.is_batched_gradient(grad)
    )


eager_apply = _torch.quick_apply


def autocast_dtype(x: Tensor, dtype: torch.dtype | None = None) -> torch.dtype | None:
    """What autocast on x's device makes of `dtype`, by default x's, in a GEMM. None if it is off or leaves that."""
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return None
    dtype = dtype or x.dtype
    return torch.get_autocast_dtype(kind) if dtype.is_floating_point and dtype != torch.float64 else None


def cast_like_linear(*tensors: Any) -> Sequence[Any]:
    """The tensors as ``F.linear`` would use them under the autocast of the first one's device."""
    dtype = autocast_dtype(tensors[0], torch.float32)
    if dtype is None:
        return tensors
    return [x.to(dtype) if x is not None and x.is_floating_point() and x.itemsize < 8 else x for x in tensors]


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    is_on = autocast_dtype(x, torch.float32) is not None
    return torch.autocast(x.device.type, enabled=False) if is_on else contextlib.nullcontext()


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def new_contiguous(like: Tensor) -> Tensor:
    """``like.new_empty(like.shape)``, in half the time."""
    return torch.empty_like(like, memory_format=torch.contiguous_format)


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
