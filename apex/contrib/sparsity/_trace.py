"""Traces a model with torch.fx, and follows its channels through the graphs."""

import contextlib
import copy
import inspect
import itertools
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from apex import _torch
from apex.amp._models import CastForward
from apex.contrib.sparsity._channels import ChannelSet, Flow, Ledger
from apex.contrib.sparsity._layers import rule_of
from apex.contrib.sparsity._operations import RULES, UNKNOWN, Rule, Unsafe


class Untraceable(Exception):
    """What the model computes is not known, so no channel may move."""


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True  # or arithmetic on a buffer would run at once, unseen

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return (
            super().is_leaf_module(m, module_qualified_name)
            or isinstance(m, torch.jit.ScriptModule)
            or type(m).__module__.startswith("apex.")
            or rule_of(m) is not None
        )


def channel_sets(model: nn.Module) -> list[ChannelSet]:
    """The sets that hold in training and in evaluation, with the optional arguments given or left out."""
    model = _unwrapped(model)
    forward = vars(model).get("forward")
    if forward is not None and not (isinstance(forward, CastForward) and forward.shadowed is None):
        raise Untraceable("its forward has been replaced on the instance")
    parameters = list(inspect.signature(type(model).forward).parameters.values())
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    ledger = Ledger(_movable(model))
    for training, fixed in itertools.product((None, True, False), [{}, defaults] if defaults else [{}]):
        with _preserved(model):
            if training is not None:
                model.train(training)
            try:
                graph = _Tracer().trace(model, fixed or None)
            except Exception as error:  # a forward that meets a proxy may fail in any way
                raise Untraceable(f"{type(error).__name__}: {error}") from error
            _walk(model, graph, ledger)
    sets = ledger.sets()
    reached = {tensor for channels in sets for tensor, _ in channels.axes}
    for name, param in model.named_parameters():
        if param.dim() > 1 and param not in reached:  # a branch or method that was not traced may feed it any channels
            raise Untraceable(f"no trace of forward reaches {name}")
    return sets


def _unwrapped(model: Any) -> nn.Module:
    wrappers = {
        "DistributedDataParallel": "module",
        "DataParallel": "module",
        "OptimizedModule": _torch.COMPILED_MODULE,
    }
    for base in type(model).__mro__:
        if base.__name__ in wrappers and base.__module__.startswith(("torch.", "apex.")):
            return _unwrapped(getattr(model, wrappers[base.__name__]))
    return model


def _movable(model: nn.Module) -> set[Tensor]:
    """The tensors that a checkpoint holds, and that share memory with no other."""
    saved: set[Tensor] = set(model.parameters())
    unsaved: set[Tensor] = set()
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            (unsaved if name in _torch.unsaved_buffers(module) else saved).add(buffer)
        unsaved.update(value for value in vars(module).values() if isinstance(value, Tensor))
    dense = [
        tensor
        for tensor in saved | unsaved
        if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and tensor.numel()
    ]
    movable = saved.intersection(dense)
    reach, furthest = 0, None
    for tensor in sorted(dense, key=Tensor.data_ptr):
        if tensor.data_ptr() < reach:
            movable -= {tensor, furthest}
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        if (end := tensor.data_ptr() + (last + 1) * tensor.element_size()) > reach:
            reach, furthest = end, tensor
    return movable


@contextlib.contextmanager
def _preserved(model: nn.Module) -> Iterator[None]:
    """Tracing runs the user's forward, which may draw random numbers and store proxies; fx adds constants too."""
    attributes = [vars(module) for module in model.modules()]
    held = [value for each in attributes for value in each.values() if isinstance(value, (dict, list))]
    before = [(container, copy.copy(container)) for container in (*attributes, *held)]
    random_state = random.getstate()
    devices = {param.device.index for param in model.parameters() if param.is_cuda}
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(random_state)
        for container, contents in before:
            if isinstance(container, list):
                container[:] = contents
            else:
                container.clear()
                container.update(contents)


def _walk(model: nn.Module, graph: fx.Graph, ledger: Ledger) -> None:
    # What forward stores on a module is an output too. Finding it may add nodes, so that comes first.
    stored = list(_nodes_in([vars(module) for module in model.modules()], set()))
    values: dict[fx.Node, Any] = {}
    for node in graph.nodes:
        values[node] = UNKNOWN
        if node.op == "get_attr":
            path, _, name = node.target.rpartition(".")
            found = getattr(model.get_submodule(path), name)
            if isinstance(found, Tensor):
                values[node] = found
            elif isinstance(found, nn.Module):  # handed to a function that the trace did not enter
                _block(ledger, found)
        elif node.op != "placeholder":
            module = model.get_submodule(node.target) if node.op == "call_module" else None
            rule = None if node.op == "output" else RULES.get(node.target) if module is None else rule_of(module)
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            try:
                values[node] = _apply(rule, ledger, args, kwargs)
            except Unsafe:
                _block(ledger, [module, *(values[each] for each in node.all_input_nodes)])
    _block(ledger, [values[node] for node in stored if node in values])


def _nodes_in(value: Any, seen: set[int]) -> Iterator[fx.Node]:
    if isinstance(value, fx.Proxy):
        yield value.node
    elif isinstance(value, (dict, list, tuple)) and id(value) not in seen:
        seen.add(id(value))
        for each in value.values() if isinstance(value, dict) else value:
            yield from _nodes_in(each, seen)


def _apply(rule: Rule | None, ledger: Ledger, args: Any, kwargs: Any) -> Any:
    if rule is None:
        raise Unsafe
    try:
        inspect.signature(rule).bind(ledger, *args, **kwargs)
    except TypeError:  # a form of the call that the rule does not know
        raise Unsafe from None
    return rule(ledger, *args, **kwargs)


def _block(ledger: Ledger, value: Any) -> None:
    if isinstance(value, Flow):
        value.channels.block()
    elif isinstance(value, Tensor):
        ledger.pin(value)
    elif isinstance(value, nn.Module):
        _block(ledger, [*value.parameters(), *value.buffers()])
    elif isinstance(value, list):
        for each in value:
            _block(ledger, each)
