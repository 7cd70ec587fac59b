"""Replaces a module's weights by functions of other parameters."""

from torch import nn

from apex import _torch
from apex.reparameterization.reparameterization import Reparameterization, _install, _prepare
from apex.reparameterization.weight_norm import WeightNorm

__all__ = [
    "Reparameterization",
    "WeightNorm",
    "apply_reparameterization",
    "apply_weight_norm",
    "remove_reparameterization",
    "remove_weight_norm",
]


def apply_weight_norm(module: nn.Module, name: str = "", dim: int | None = 0, hook_child: bool = True) -> nn.Module:
    """Replaces the parameter `name`, or every one, by `name_g` and `name_v`. The norm leaves out only `dim`."""
    return apply_reparameterization(module, WeightNorm, name, dim, hook_child)


def remove_weight_norm(module: nn.Module, name: str = "", remove_all: bool = False) -> nn.Module:
    """`remove_reparameterization` for weight norm."""
    return remove_reparameterization(module, WeightNorm, name, remove_all)


def apply_reparameterization(
    module: nn.Module,
    reparameterization: type[Reparameterization] | None = None,
    name: str = "",
    dim: int | None = 0,
    hook_child: bool = True,
) -> nn.Module:
    """Reparameterizes the parameter `name`, or every one. Vectors and embeddings are passed over."""
    if reparameterization is None:
        raise AssertionError("apply_reparameterization: reparameterization is None; pass a class such as WeightNorm")
    names = [name] if name else [each for each, _ in module.named_parameters()]
    for prepared in [_prepare(module, each, dim, reparameterization, hook_child) for each in names]:
        if prepared is not None:
            _install(*prepared)
    return module


def remove_reparameterization(
    module: nn.Module,
    reparameterization: type[Reparameterization] = Reparameterization,
    name: str = "",
    remove_all: bool = False,
) -> nn.Module:
    """Restores the weight `name`; with `remove_all`, all that `module` itself hooks; with neither, all in its tree."""
    holders = [module] if name or remove_all else list(module.modules())
    found = [
        (holder, key, hook)
        for holder in holders
        for key, hook in _torch.forward_pre_hooks(holder).items()
        if isinstance(hook, reparameterization) and (remove_all or not name or hook.name == name)
    ]
    if name and not remove_all and not found:
        raise ValueError(
            f"{type(module).__name__} has no {reparameterization.__name__} hook for {name!r}; pass the module that"
            " holds the hook, or no name to restore every weight"
        )
    for holder, key, hook in found:
        hook.remove(holder)
        del _torch.forward_pre_hooks(holder)[key]
    return module
