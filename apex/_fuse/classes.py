"""A module is swapped by giving it a subclass of its own class, with another `forward`.

The object stays the same, and with it its parameters and hooks. Unlike a `forward` set on the instance, a class also
follows the module into copies and DataParallel's replicas. It decides nothing ahead: each call is matched as it comes.
"""

import functools
import inspect
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from apex import _torch
from apex._fuse import calls, guards, leaves, loss, stack, transformers
from apex._fuse.patterns import fp8, patches
from apex._ops import backend


def is_swapped(module: nn.Module) -> bool:
    return any(hasattr(vars(kind).get("forward"), "_apex_original") for kind in type(module).__mro__)


def swap(module: Any) -> None:
    _change_class(module, fused(module.__class__))


def unswap(module: nn.Module) -> None:
    """Under a later subclass, such as FSDP's, it stays swapped."""
    if type(module) is fused(original := guards.original_of(type(module))):
        _change_class(module, original)


def _change_class(module: Any, cls: Any) -> None:
    kept = _kept_forwards(module)
    module.__class__ = cls
    vars(module).update(dict.fromkeys(kept, MethodType(type(module).forward, module)))


def why_not_swappable(module: nn.Module) -> str | None:
    if isinstance(module, torch.jit.ScriptModule):
        return "it is scripted"
    if "forward" in vars(module) and not _kept_forwards(module):
        return "its forward has been replaced; call apex.fuse before whatever wraps it"
    return None if may_subclass(type(module)) else guards.READS_CLASS


def may_subclass(kind: Any) -> bool:
    original = guards.original_of(kind)
    return transformers.expects_subclasses(original) or not guards.reads_its_class(original.forward)


def _kept_forwards(module: nn.Module) -> list[str]:
    """The attributes in which a wrapper, such as accelerate's for a device map, keeps the module's own forward."""
    own = MethodType(type(module).forward, module)
    return [name for name, value in vars(module).items() if type(value) is MethodType and value == own]


@functools.cache
def fused(original: Any) -> type[nn.Module]:
    is_linear = original.forward is guards.LINEAR or transformers.is_conv1d(original.forward)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_linear:
            result = fp8.apply(self, *args, *kwargs.values()) if len(args) + len(kwargs) == 1 else NotImplemented
            return original.forward(self, *args, **kwargs) if result is NotImplemented else result
        if has_head(self):
            if torch.compiler.is_compiling():
                return loss.forward(original, self, args, kwargs)
            return stack.call_with_room(loss.forward, original, self, args, kwargs)
        # torch.compile can fuse a module's own code with its neighbours', but not a kernel of ours.
        if not torch.compiler.is_compiling():
            result = (
                _run_leaf(self, args, kwargs)
                if not _torch.children_of(self)
                else calls.run_module(original, self, args, kwargs)
            )
            if result is not NotImplemented:
                return result
        return original.forward(self, *args, **kwargs)

    forward._apex_original, forward._apex_forward = original, forward  # type: ignore[attr-defined]
    # Trainer and generate read the signature. torch.fx reads it only through `__wrapped__`, which accelerate would
    # follow back to the unfused function of a whole model.
    signature = forward.__signature__ = inspect.signature(original.forward)  # type: ignore[attr-defined]
    if all(each.kind is each.POSITIONAL_OR_KEYWORD and each.name != "labels" for each in signature.parameters.values()):
        forward.__wrapped__ = original.forward  # type: ignore[attr-defined]
    # save_pretrained, FSDP's wrapping, torch.fx and transformers' registries all know a class by its names.
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    methods = {"forward": forward, "__reduce_ex__": _reduce, "__prepare_scriptable__": _unfused}
    members = names | methods | transformers.overrides(original)
    return guards.subclass(original, members, is_announced=transformers.expects_subclasses(original))


def has_head(module: nn.Module) -> bool:
    return loss.HEAD in vars(module) or transformers.is_model(module)


def _run_leaf(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x = args[0] if len(args) == 1 and not kwargs else None
    if type(x) not in (Tensor, nn.Parameter) or x.is_nested or not x.ndim or not x.is_floating_point():  # type: ignore[union-attr]
        return NotImplemented
    # An activation needs no kernel of ours.
    if not backend.on_kernel(x) and (_torch.own_tensors(module) or not x.is_cpu or _torch.is_transforming()):  # type: ignore[union-attr]
        return NotImplemented
    if patches.is_embedding(module):
        return patches.apply(module, x)  # type: ignore[arg-type]
    if not leaves.is_candidate(module):
        return NotImplemented
    found = leaves.identify(module, x, backend.autocast_dtype(x))  # type: ignore[arg-type]
    return NotImplemented if isinstance(found, str) else found.apply(module, x)  # type: ignore[arg-type]


def _unfused(module: nn.Module) -> nn.Module:
    """For TorchScript, which compiles a forward's source: the same state under the original class."""
    plain = object.__new__(guards.original_of(type(module)))
    plain.__dict__ = module.__dict__
    return plain


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    return blank, (guards.original_of(type(module)),), module.__getstate__()


def blank(original: Any) -> nn.Module:
    """Pickles of fused models name this function, so it must keep its name and place."""
    return object.__new__(fused(original))
