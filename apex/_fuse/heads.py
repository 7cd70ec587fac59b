"""Finds the head of a language model that is not transformers', and the modules that may compute its loss."""

import inspect
from typing import Any

from torch import nn

from apex._fuse import guards, transformers


def find(model: nn.Module) -> str | None:
    """The last linear layer outside the blocks that has an output for each row of an embedding."""
    modules = dict(model.named_modules())
    theirs = {part for module in modules.values() if transformers.is_model(module) for part in module.modules()}
    sizes = {(each.num_embeddings, each.embedding_dim) for each in modules.values() if isinstance(each, nn.Embedding)}
    for path, layer in reversed(modules.items()):
        fits = isinstance(layer, nn.Linear) and any(_fits(layer, *size) for size in sizes)
        if fits and layer not in theirs and not any(part.isdigit() for part in path.split(".")[:-1]):
            return None if any(map(_has_fused_loss, _above(model, path).values())) else path
    return None


def _fits(layer: nn.Linear, rows: int, width: int) -> bool:
    """A head may be padded to a round size."""
    padding = layer.out_features - rows
    return layer.in_features == width and (
        not padding or (layer.out_features % 8 == 0 and 0 < padding < 8 + rows // 16)
    )


def owners(model: nn.Module, path: str) -> dict[str, str]:
    """By the name of each module above the head whose forward could compute a loss, the head's path from there."""
    above = _above(model, path).items()
    return {name: path[len(name) :].lstrip(".") for name, module in above if _may_compute_loss(module)}


def _above(model: nn.Module, path: str) -> dict[str, nn.Module]:
    parts = path.split(".")
    return {name: model.get_submodule(name) for name in (".".join(parts[:depth]) for depth in range(len(parts)))}


def _names_in(function: Any) -> tuple[str, ...]:
    return getattr(getattr(inspect.unwrap(function), "__code__", None), "co_names", ())


def _may_compute_loss(module: nn.Module) -> bool:
    """It takes targets beside its input, or makes them of that."""
    forward = guards.original_of(type(module)).forward
    names = " ".join(_names_in(forward)).lower()
    return len(inspect.signature(forward).parameters) > 2 or any(word in names for word in ("entropy", "loss"))


def _has_fused_loss(module: nn.Module) -> bool:
    methods = (value for kind in type(module).__mro__ for value in vars(kind).values() if inspect.isfunction(value))
    return any("linear_cross_entropy" in _names_in(method) for method in methods)
