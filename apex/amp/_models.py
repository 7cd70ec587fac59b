"""Casts a model's weights, and the inputs and outputs of its `forward`."""

import copy
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from apex import _torch
from apex._step.state import HALF_DTYPES, has_memory, overlapping
from apex.amp import _casts

_Module = TypeVar("_Module", bound=nn.Module)
_wide_copies: weakref.WeakValueDictionary[object, Tensor] = weakref.WeakValueDictionary()


def convert_module(module: nn.Module, dtype: torch.dtype) -> None:
    """Casts the module's own floating parameters, gradients and buffers in place, and not its children's."""
    for _, tensor in named_tensors(module, recurse=False):
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype)
            if tensor.is_leaf and tensor.grad is not None:
                tensor.grad = tensor.grad.to(dtype)


def convert_network(network: _Module, dtype: torch.dtype) -> _Module:
    """Casts every module but affine batch norms, in place, and returns the network."""
    convert(network, dtype, keep_batchnorm=True)
    return network


def convert(network: nn.Module, dtype: torch.dtype, keep_batchnorm: bool) -> None:
    modules = [module for module in network.modules() if not (keep_batchnorm and is_affine_batchnorm(module))]
    _convert_tied(dict.fromkeys(tensor for module in modules for _, tensor in named_tensors(module, False)), dtype)
    for module in modules:
        convert_module(module, dtype)
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def _convert_tied(tensors: Iterable[Tensor], dtype: torch.dtype) -> None:
    """Tensors that are tied by their memory, and not by being one object, would part if each were cast alone."""
    by_storage: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        if has_memory(tensor) and tensor.is_floating_point() and tensor.dtype != dtype:
            by_storage.setdefault((tensor.untyped_storage().data_ptr(), tensor.dtype), []).append(tensor)
    for tied in filter(overlapping, by_storage.values()):
        whole = tied[0].new_empty(0).set_(tied[0].untyped_storage()).to(dtype)
        for tensor in tied:
            tensor.data = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def is_affine_batchnorm(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):  # of its class, only the name is left
        return "BatchNorm" in getattr(module, "original_name", "") and getattr(module, "weight", None) is not None
    return isinstance(module, _torch.BatchNorm) and module.affine


def named_tensors(module: nn.Module, recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
    return itertools.chain(
        module.named_parameters(recurse=recurse, remove_duplicate=False),
        module.named_buffers(recurse=recurse, remove_duplicate=False),
    )


def save_in_fp32(model: nn.Module) -> None:
    for module in model.modules():
        # Through the base class, since TorchScript refuses this method, and yet runs the hook.
        nn.Module.register_state_dict_post_hook(module, _widen)


def _widen(module: nn.Module, saved: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name, live in named_tensors(module, recurse=False):
        value = saved.get(prefix + name)
        # With keep_vars=True the caller, such as the tracer, wants the live tensor.
        if isinstance(value, Tensor) and value is not live and value.dtype in HALF_DTYPES:
            saved[prefix + name] = _widened(value, saved)


def _widened(value: Tensor, saved: dict[str, Any]) -> Tensor:
    """The names of a tied weight get one copy, by which those who save or load the dict know that it is tied."""
    if not has_memory(value):
        return value.float()
    key = id(saved), value.data_ptr(), value.shape, value.stride()
    wide = _wide_copies.get(key)
    if wide is None or not any(wide is other for other in saved.values()):  # else it is an earlier dict's
        wide = _wide_copies[key] = value.float()
    return wide


def _cast_leaf(dtype: torch.dtype, value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(dtype) if value.is_floating_point() and value.dtype != dtype else None
    return value.to(dtype) if callable(getattr(value, "to", None)) else None


class CastForward:
    """Shadows a model's `forward`. Being an object and no closure, it follows the model when that is copied."""

    def __init__(
        self,
        module: nn.Module,
        inputs: torch.dtype | None,
        outputs: torch.dtype | None,
        autocast: torch.dtype | None,
    ) -> None:
        self.module, self.inputs, self.outputs, self.autocast = module, inputs, outputs, autocast
        #: What the instance had in this place before, if anything.
        self.shadowed: Callable[..., Any] | None = None
        self.__name__ = "forward"

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """For `inspect.signature`, by which transformers chooses the arguments to pass."""
        return self.shadowed or type(self.module).forward.__get__(self.module)

    @property
    def __code__(self) -> Any:
        """For `torch.export`."""
        return self.__wrapped__.__code__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.inputs is not None:
            args, kwargs = _cast_all(self.inputs, (args, kwargs))
        if self.autocast and _torch.is_replica(self.module) and _casts.are_on():
            # DataParallel's threads inherit that autocast is on, but not its dtype.
            with torch.autocast("cuda", self.autocast):
                result = self._run(args, kwargs)
        else:
            result = self._run(args, kwargs)
        return result if self.outputs is None else _cast_all(self.outputs, result)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.shadowed is not None:
            return self.shadowed(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def install(self) -> None:
        vars(self.module).update({"forward": self, _torch.REPLICATE: self.replicate})

    def replicate(self) -> nn.Module:
        """DataParallel copies attributes as they are, which would leave each replica calling the original."""
        forward = copy.copy(self)
        forward.module = getattr(type(self.module), _torch.REPLICATE)(self.module)
        if isinstance(forward.module, torch.jit.ScriptModule):
            forward.shadowed = functools.partial(_scripted_forward, forward.module)
        forward.install()
        return forward.module


def _scripted_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    return _torch.scripted_forward(module)(*args, **kwargs)


def _cast_all(dtype: torch.dtype, value: Any) -> Any:
    return _casts.map_leaves(lambda leaf: _cast_leaf(dtype, leaf), value)


def cast_forward(
    model: nn.Module, inputs: torch.dtype | None, outputs: torch.dtype | None, autocast: torch.dtype | None
) -> None:
    """Replaces the casts of any earlier call."""
    model.forward  # noqa: B018  # makes a scripted module put its own on the instance
    shadowed = vars(model).get("forward")
    if not (inputs or outputs or autocast or isinstance(shadowed, CastForward)):
        return
    forward = CastForward(model, inputs, outputs, autocast)
    forward.shadowed = shadowed.shadowed if isinstance(shadowed, CastForward) else shadowed
    forward.install()
