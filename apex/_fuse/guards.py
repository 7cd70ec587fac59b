"""What the fused forms ask before they depart from a module's own code."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from apex._ops import backend

FEEDS_GEMMS = "_apex_feeds_gemms"


def name_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def original_of(cls: type) -> Any:
    """The class that a fused one was made from; any other as it is."""
    return vars(cls).get("_apex_original", cls)


def positional_names(signature: inspect.Signature) -> tuple[str, ...]:
    """Of a method's parameters, less `self`."""
    return tuple(name for name, each in signature.parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD)[1:]


def by_name(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments. It is empty if they are too many or repeated, which the module's own code will report."""
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    return given if len(given) == len(args) + len(kwargs) else {}


def why_patched(cls: Any) -> str | None:
    return None if is_stock(cls.forward) else f"{cls.__name__}.forward has been patched"


def is_stock(function: Any) -> bool:
    """Whether a function, and each decorator on it, is code of torch's or Hugging Face's."""
    while function is not None:
        home = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
        if home.partition(".")[0] not in ("torch", "transformers", "kernels"):
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def on_kernel(x: Tensor, *others: Tensor | None) -> bool:
    """False under torch.compile, which can fuse a module's own code with its neighbours', but not a kernel of ours."""
    if torch.compiler.is_compiling() or not isinstance(x, Tensor) or x.is_nested:
        return False
    return backend.on_kernel(x, *others)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype of CUDA's autocast, if that is on and applies to x."""
    return backend.autocast_dtype(x) if backend.is_on_gpu(x) else None


def feeds_gemms(module: nn.Module) -> bool:
    """Whether only linear layers see the output, so that it may have the dtype that autocast would give it there."""
    return getattr(module, FEEDS_GEMMS, False) and not module._forward_hooks and not every_module._global_forward_hooks


def why_it_must_run(module: nn.Module, calls_forward_hooks: bool = False) -> str | None:
    """Why doing a module's arithmetic, in place of calling it, would be noticed."""
    skips_forward_hooks = module._forward_hooks and not calls_forward_hooks
    if skips_forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return "has hooks"
    if (
        every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    ):
        return "is under global module hooks"
    return "has had its forward replaced" if "forward" in module.__dict__ else None


def why_linear_must_run(module: nn.Module) -> str | None:
    if type(module) is not nn.Linear:
        return f"is a {type(module).__name__}, not a plain nn.Linear"
    return why_it_must_run(module)
