"""Registers stand-ins, and checks their operands as csrc/bindings/operands.h does."""

import torch

from apex import _native

_library = torch.library.Library("apex", "IMPL")

#: By the name of the operator.
STAND_INS = {}


def stand_in(function=None, *, updates=()):
    """Makes a function the CPU form of the operator of its name, which must have been declared.

    Outputs are spoiled first, but for those that it `updates`. So one that it skips, or that is also an input, shows.
    `updates` holds names, or is a function of the arguments that gives them.
    """
    if function is None:
        return lambda function: stand_in(function, updates=updates)
    name = function.__name__
    parameters = getattr(torch.ops.apex, name).default._schema.arguments

    def run(*args):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            spared = updates(*args) if callable(updates) else updates
            for parameter, arg in zip(parameters, args, strict=False):
                if parameter.alias_info and arg is not None and parameter.name not in spared:
                    arg.data.fill_(torch.nan if arg.is_floating_point() else 113)
            # Like a kernel, it leaves version counters alone.
            STAND_INS[name](*[arg.data if isinstance(arg, torch.Tensor) else arg for arg in args])

    STAND_INS[name] = function
    _library.impl(name, run, "CPU")
    return function


def require(holds, condition):
    if not holds:
        raise RuntimeError(f"apex: this operator needs {condition}")


def check(count, dtype=None, **tensors):
    """Each that is given must be contiguous, with `count` elements of `dtype`; by default, of any kernel dtype."""
    for name, tensor in tensors.items():
        if tensor is not None:
            require(tensor.is_contiguous() and tensor.numel() == count, f"{name} contiguous, with {count} elements")
            require(tensor.dtype in (_native.KERNEL_DTYPES if dtype is None else (dtype,)), f"{name} of another type")


def read(tensor, *shape):
    """In float64, and in any `shape`: a kernel sees only memory."""
    return None if tensor is None else tensor.double().reshape(shape or tensor.shape)


def write(output, values):
    if output is not None:
        output.copy_(values.reshape(output.shape))


def gradients(function, inputs, grad):
    """Of ``function(*inputs)`` in float64, wherever in the dispatcher the caller is."""
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [read(tensor).clone().requires_grad_() for tensor in inputs]
        output = function(*leaves)
        return torch.autograd.grad(output, leaves, read(grad).view(output.shape))
