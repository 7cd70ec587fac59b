"""A module is swapped by giving it a subclass of its own class, with another `forward`.

The object stays the same, and with it its parameters and hooks. Unlike a `forward` set on the instance, a class also
follows the module into copies and DataParallel's replicas.
"""

import functools
from typing import Any

from torch import nn

from apex._fuse import catalog, guards


@functools.cache
def fused(original: Any) -> type[nn.Module]:
    form = catalog.form_of(original)
    if form is None:  # a pickle may name a class that this release has no form for
        return original
    # save_pretrained, FSDP's wrapping, torch.fx and transformers' registries all know a class by its names.
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    methods = {"forward": form.make_forward(original), "__reduce_ex__": _reduce}
    return type(original.__name__, (original,), {**names, **methods, "_apex_original": original})


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    return blank, (guards.original_of(type(module)),), module.__getstate__()


def blank(original: Any) -> nn.Module:
    """Pickles of fused models name this function, so it must keep its name and place."""
    return object.__new__(original if catalog.unfamiliar_class(original) else fused(original))
