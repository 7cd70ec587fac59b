"""Chooses the linear layers that run in FP8, and says why each of the others does not."""

import ast
import collections
import fnmatch
import functools
import inspect
import math
import textwrap
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from apex import _torch
from apex._fuse import classes, fp8_costs, guards, heads, loss, peft, transformers
from apex._fuse.patterns.fp8 import CHOICE
from apex._fuse.plan import Verdict, forward_of, is_linear, sizes_of
from apex._native import KERNEL_DTYPES
from apex._ops import fp8_kept
from apex._ops.fp8_casts import ALIGNMENT, MOST_PARTS

RECIPES = ("tensorwise", "rowwise")
#: An attribute of a layer that was considered and stays wide: the reason.
_REASON = "_apex_wide"
_OLDEST_CARD = (8, 9)
_HEADS = {"head", "lm_head", "classifier", "score"}

#: For each linear layer, what `CHOICE` is to hold, or the reason.
Decisions = dict[nn.Module, tuple[str, float, float] | str]


def decide(model: nn.Module, recipe: Any, exclude: Any, has_graphs: bool) -> Decisions:
    """Checks the options, and changes nothing."""
    patterns = [exclude] if isinstance(exclude, str) else list(exclude) if isinstance(exclude, Iterable) else [exclude]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"apex.fuse: fp8_exclude={exclude!r} is not a list of names; give names such as 'down_proj'")
    if recipe is None:
        if patterns:
            raise ValueError(f"apex.fuse: fp8_exclude={exclude!r} has no meaning without fp8; give fp8 too")
        return {}
    if recipe not in RECIPES:
        raise ValueError(f"apex.fuse: fp8={recipe!r} is no recipe; give 'tensorwise', 'rowwise' or None")
    _check_cards(model)
    layers = {name: module for name, module in model.named_modules() if is_linear(module)}
    excluded = {name for pattern in patterns for name in _matches(pattern, layers)}
    roles = dict(_roles(model))
    decisions: Decisions = {}
    for name, layer in layers.items():
        if reason := "fp8_exclude names it" if name in excluded else roles.get(layer) or _obstacle(layer):
            decisions[layer] = reason
    free = set(layers.values()) - decisions.keys()
    count = sum(1 for _ in _groups(model, set(layers.values()) - roles.keys()))
    weights = sum(math.prod(_sizes_of(layer)) for layer in layers.values())
    hosts = {is_trained: fp8_costs.tokens_to_hide_host(count, weights, is_trained) for is_trained in (True, False)}
    for group in _groups(model, free):
        width, features = _sizes_of(group[0])[1], sum(_sizes_of(layer)[0] for layer in group)
        least = [
            max(0 if has_graphs else host, fp8_costs.tokens_to_gain(width, features, recipe, is_trained))
            for is_trained, host in hosts.items()
        ]
        decisions |= dict.fromkeys(group, (recipe, *least) if min(least) < math.inf else "it is too small to gain")
    if not any(isinstance(decision, tuple) for decision in decisions.values()):
        warnings.warn(
            f"apex.fuse: despite fp8={recipe!r}, no layer runs in FP8; apex.fusion_report says why", stacklevel=3
        )
    return decisions


def mark(model: nn.Module, decisions: Decisions) -> None:
    """In place of any earlier decisions."""
    fp8_kept.release(model.parameters())
    for module in model.modules():
        own, decision = vars(module), decisions.get(module)
        own.pop(_REASON, None)
        if own.pop(CHOICE, None) and not isinstance(decision, tuple):
            classes.unswap(module)
        if decision:
            own[CHOICE if isinstance(decision, tuple) else _REASON] = decision
        if CHOICE in own and not classes.is_swapped(module):
            classes.swap(module)


def verdicts(model: nn.Module) -> dict[nn.Module, Verdict]:
    """For every linear layer, if FP8 was asked for."""
    layers = [module for module in model.modules() if is_linear(module)]
    if not any(CHOICE in vars(layer) or _REASON in vars(layer) for layer in layers):
        return {}
    roles = dict(_roles(model))
    return {layer: _verdict(layer, roles.get(layer, "it was added after apex.fuse")) for layer in layers}


def _verdict(layer: Any, otherwise: str) -> Verdict:
    if CHOICE not in vars(layer):
        return Verdict(obstacle=f"not in FP8, since {vars(layer).get(_REASON, otherwise)}")
    recipe, if_trained, if_frozen = vars(layer)[CHOICE]
    least = if_trained if layer.weight.requires_grad else if_frozen
    reason = _obstacle(layer) or ("it is too small to gain while it is frozen" if least == math.inf else None)
    return Verdict(obstacle=f"not in FP8, since {reason}") if reason else Verdict(f"FP8, {recipe}, from {least} tokens")


def _check_cards(model: nn.Module) -> None:
    """A model that is not on a GPU yet will most likely move to the current one."""
    cards = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    for card in cards or ([torch.device("cuda")] if torch.cuda.is_available() else []):
        capability = torch.cuda.get_device_capability(card)
        if capability < _OLDEST_CARD or torch.version.hip:
            raise RuntimeError(
                f"apex.fuse: fp8 needs an NVIDIA GPU of compute capability 8.9 or later, and "
                f"{torch.cuda.get_device_name(card)} has {capability[0]}.{capability[1]}; leave fp8 out"
            )


def _matches(pattern: str, names: Iterable[str]) -> list[str]:
    """A pattern stands for whole parts of a name, anywhere in it, as if PEFT had not wrapped the layer."""
    found = [name for name in names if fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")]
    if not found:
        raise ValueError(
            f"apex.fuse: {pattern!r} in fp8_exclude matches no linear layer; take names from model.named_modules()"
        )
    return found


def _sizes_of(layer: nn.Module) -> tuple[int, int]:
    return sizes_of(layer) or (0, 0)


def _roles(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The layers whose job needs the precision, or that are never called."""
    path = heads.find(model)
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    for name, module in model.named_modules():
        last, children = name.rpartition(".")[2].lower(), _torch.children_of(module)
        is_tied = is_linear(module) and id(module.weight) in tables
        has_head = loss.HEAD in vars(module) or transformers.is_model(module)
        found: list[tuple[Any, str]] = [(loss.head_of(module) if has_head else None, "it is the head")]
        if name == path or last in _HEADS or is_tied:
            found.append((module, "it is the head"))
        if "embed" in last and not any(isinstance(part, nn.ModuleList) for part in module.modules()):
            found.append((module, "it is part of an embedding"))
        if "router" in last or type(module).__name__.endswith("Router"):
            found.append((module, "it is a router"))
        if "experts" in children:
            found.append((children.get("gate"), "it is a router"))
        if peft.is_layer(module):
            found += [(child, "it is an adapter") for key, child in children.items() if key != "base_layer"]
        if isinstance(module, nn.MultiheadAttention):
            found.append((module, "nn.MultiheadAttention never calls it"))
        for part, reason in found:
            yield from ((layer, reason) for layer in (part.modules() if isinstance(part, nn.Module) else ()))


def _obstacle(layer: Any) -> str | None:
    forward = forward_of(layer)
    if not (forward is guards.LINEAR or transformers.is_conv1d(forward)) or _torch.children_of(layer):
        return "it is no plain linear layer"
    weight = layer.weight
    # FSDP2 has a plain weight in a DTensor's place during a call.
    if type(weight).__name__ not in ("Tensor", "Parameter", "DTensor") or weight.dtype not in KERNEL_DTYPES:
        return "its weight is quantised, or not of fp32, fp16 or bf16"
    if any(size % ALIGNMENT or not size for size in _sizes_of(layer)):
        return f"its sizes are not multiples of {ALIGNMENT}"
    return None if classes.is_swapped(layer) else classes.why_not_swappable(layer)


def _groups(model: nn.Module, layers: set[nn.Module]) -> Iterator[list[nn.Module]]:
    """The layers, with those together that will share a cast. A wrong guess costs only time."""
    left = set(layers)
    for parent in model.modules():
        children = _torch.children_of(parent)
        bases = {key: getattr(child, "base_layer", child) for key, child in children.items()}
        if sum(base in left for base in bases.values()) < 2:
            continue
        for names in _called_alike(inspect.unwrap(forward_of(parent))):
            by_width = collections.defaultdict(list)
            for layer in dict.fromkeys(bases.get(name) for name in names):
                if layer in left:
                    by_width[_sizes_of(layer)[1]].append(layer)
                    left.remove(layer)
            for group in by_width.values():
                yield from (group[at : at + MOST_PARTS] for at in range(0, len(group), MOST_PARTS))
    yield from ([layer] for layer in left)


@functools.lru_cache(maxsize=256)
def _called_alike(forward: Any) -> list[list[str]]:
    """The attributes that the function calls on one variable, between two assignments to it."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(forward)))
    except (OSError, TypeError, SyntaxError):
        return []
    versions, groups = collections.Counter(), collections.defaultdict(list)  # type: ignore[var-annotated]

    def visit(node: ast.AST) -> None:
        for child in (node.value, *node.targets) if isinstance(node, ast.Assign) else ast.iter_child_nodes(node):
            visit(child)
        match node:
            case ast.Name(id=name, ctx=ast.Store()):
                versions[name] += 1
            case ast.Call(func=ast.Attribute(value=ast.Name(), attr=layer), args=[ast.Name(id=name)]):
                groups[name, versions[name]].append(layer)

    visit(tree)
    return list(groups.values())
