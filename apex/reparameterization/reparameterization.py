"""The hook that computes a module's weight from other parameters before each forward."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from apex import _torch


class Reparameterization:
    """A forward pre-hook of `module`, for the weight that is called `name` there.

    A subclass supplies `reparameterize` and `compute_weight`. `retain_forward` has no effect.
    """

    def __init__(self, name: str, dim: int | None, module: nn.Module, retain_forward: bool = True) -> None:
        self.name = name
        self.dim = dim
        self.module = module
        self.retain_forward = retain_forward
        self.reparameterization_names: list[str] = []

    def compute_weight(self, module: nn.Module | None = None, name: str | None = None) -> Tensor:
        """The weight, from the parameters that stand in for it."""
        raise NotImplementedError(f"{type(self).__name__} must define compute_weight")

    def reparameterize(
        self, name: str, weight: Tensor, dim: int | None
    ) -> tuple[Sequence[str], Sequence[nn.Parameter]]:
        """The names and the first values of the parameters that stand in for `weight`."""
        raise NotImplementedError(f"{type(self).__name__} must define reparameterize")

    @staticmethod
    def apply(
        module: nn.Module,
        name: str,
        dim: int | None,
        reparameterization: "type[Reparameterization] | None" = None,
        hook_child: bool = True,
    ) -> "Reparameterization | None":
        """Installs a hook on the weight's owner, or without `hook_child` on `module`. None if it is passed over."""
        prepared = _prepare(module, name, dim, reparameterization or Reparameterization, hook_child)
        if prepared is None:
            return None
        _install(*prepared)
        return prepared[0]

    @staticmethod
    def get_module_and_name(module: nn.Module, name: str) -> tuple[Any, Any]:
        """The owner of a dotted name, and the name's last part."""
        if not name:
            return None, None
        path, _, leaf = name.rpartition(".")
        return module.get_submodule(path), leaf

    def get_params(self, module: nn.Module) -> list[Tensor]:
        """The parameters that stand in for the weight."""
        return [getattr(*self.get_module_and_name(module, name)) for name in self.reparameterization_names]

    def remove(self, module: nn.Module) -> None:
        """Makes the weight a parameter again, at its present value. The caller removes the hook."""
        owner, leaf = self.get_module_and_name(module, self.name)
        with torch.no_grad():
            weight = self.compute_weight(owner, leaf).detach()
        trainable = any(param.requires_grad for param in self.get_params(module))
        for name in (self.name, *self.reparameterization_names):
            delattr(*self.get_module_and_name(module, name))
        setattr(owner, leaf, nn.Parameter(weight, trainable))

    def __call__(self, module: nn.Module, inputs: Any) -> None:
        owner, leaf = self.get_module_and_name(module, self.name)
        setattr(owner, leaf, self.compute_weight(owner, leaf))

    def backward_hook(self, module: nn.Module, grad_input: Any, grad_output: Any) -> None:
        """Does nothing: every forward recomputes the weight, so there is no cached one to drop."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Reparameterization":
        # torch refuses to copy the computed weight, which has a graph. A module's hooks are copied before that
        # attribute and before its children, so this is in time to supply the copy.
        weight = getattr(*self.get_module_and_name(self.module, self.name))
        if not weight.is_leaf:
            memo.setdefault(id(weight), weight.detach().clone())
        twin = memo[id(self)] = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


def _prepare(
    module: nn.Module, name: str, dim: int | None, kind: type[Reparameterization], hook_child: bool
) -> tuple[Reparameterization, Sequence[nn.Parameter]] | None:
    """A hook and its parameters. The module is not changed yet, so a refusal leaves it whole."""
    owner, leaf = Reparameterization.get_module_and_name(module, name)
    if owner is None or isinstance(owner, (nn.Embedding, nn.EmbeddingBag)):
        return None
    if leaf not in _torch.own_parameters(owner):
        raise ValueError(
            f"{kind.__name__}: {name!r} is not a parameter of {type(module).__name__}, or is reparameterized already;"
            " choose one of its named_parameters()"
        )
    weight = _torch.own_parameters(owner)[leaf]
    if weight is None or weight.dim() < 2:
        return None
    hook = kind(leaf, dim, owner) if hook_child else kind(name, dim, module)
    names, params = hook.reparameterize(hook.name, weight, dim)
    for new in names:
        if hasattr(*hook.get_module_and_name(hook.module, new)):
            raise ValueError(f"{kind.__name__}: {type(owner).__name__} has an attribute {new!r} already; rename it")
    hook.reparameterization_names = list(names)
    return hook, params


def _install(hook: Reparameterization, params: Sequence[nn.Parameter]) -> None:
    delattr(*hook.get_module_and_name(hook.module, hook.name))
    for name, param in zip(hook.reparameterization_names, params, strict=True):
        owner, leaf = hook.get_module_and_name(hook.module, name)
        owner.register_parameter(leaf, param)
    # An earlier hook may read the weight that this one computes.
    hook.module.register_forward_pre_hook(hook, prepend=True)
    hook(hook.module, ())
