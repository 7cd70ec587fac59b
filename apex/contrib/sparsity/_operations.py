"""How channels pass through torch's functions and tensor methods.

A rule takes the ledger and a call's arguments, in which each graph value is a `Flow`, a parameter or buffer, a `Size`,
or an `Unknown`, and returns the same for the result. If it raises `Unsafe`, or there is none, all that the call touches
is blocked.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from apex.contrib.sparsity._channels import ChannelSet, Flow, Ledger

Rule = Callable[..., Any]


@dataclass(frozen=True)
class Unknown:
    """A value that no permutation reaches, such as the model's input."""

    rank: int | None = None


UNKNOWN = Unknown()


class Unsafe(Exception):
    """The call is not known to commute with a permutation of its channels."""


class Size(NamedTuple):
    """A shape, number, dtype or device that was read from the value `source`, or computed from such."""

    source: Flow | None = None
    dim: int | None = None


def require(condition: object) -> None:
    if not condition:
        raise Unsafe


def is_inert(value: Any) -> bool:
    """Whether an argument is the same for every channel."""
    if isinstance(value, (list, tuple)) and not isinstance(value, (Flow, Size)):
        return all(map(is_inert, value))
    return value is None or isinstance(value, (int, float, str, Size, torch.dtype, torch.device, torch.memory_format))


def as_flow(ledger: Ledger, value: Any, *others: Any) -> Flow:
    """The first argument as a flow, given that the others are inert. A parameter vector is a flow of its own."""
    require(is_inert(others))
    if isinstance(value, Tensor) and value.dim() == 1:
        return Flow(ledger.axis(value, 0), -1, len(value), 1)
    require(isinstance(value, Flow))
    return value


def _from_end(flow: Flow, dim: Any) -> int:
    require(isinstance(dim, int) and (dim < 0 or flow.rank is not None))
    return dim if dim < 0 else dim - flow.rank


def _listed(values: Sequence[Any]) -> list[Any]:
    """For methods that take either several numbers or one sequence."""
    is_sequence = len(values) == 1 and isinstance(values[0], (list, tuple)) and not isinstance(values[0], Size)
    return list(values[0] if is_sequence else values)


def _require_tensors(*values: Any) -> None:
    require(all(value is None or isinstance(value, Tensor) for value in values))


def read(ledger: Ledger, x: Any, weight: Tensor, dim: int, axis: int, groups: int = 1) -> None:
    """`dim` of the weight meets `axis` of x."""
    channels = ledger.axis(weight, dim)
    if isinstance(x, Flow) and x.axis == axis and x.width == weight.shape[dim] * groups:
        channels.join(x.channels)
        return
    channels.block()
    if isinstance(x, Flow):
        x.channels.block()
    elif not isinstance(x, Unknown):
        require(isinstance(x, Tensor))
        ledger.pin(x)


def linear(ledger: Ledger, input: Any, weight: Any, bias: Any = None) -> Flow:
    _require_tensors(weight, bias)
    require(weight.dim() == 2 and (bias is None or bias.dim() == 1))
    read(ledger, input, weight, 1, -1)
    ledger.follow(ledger.axis(weight, 0), 0, bias)
    return Flow(ledger.axis(weight, 0), -1, len(weight), input.rank if isinstance(input, (Flow, Unknown)) else None)


def convolution(
    ledger: Ledger,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Flow:
    _require_tensors(weight, bias)
    require(isinstance(groups, int) and is_inert((stride, padding, dilation)))
    filters, axis = len(weight), 1 - weight.dim()
    outputs = ledger.axis(weight, 0)
    ledger.follow(outputs, 0, bias)
    if groups == filters > 1 and weight.shape[1] == 1:  # depthwise: each filter follows its channel
        read(ledger, input, weight, 0, axis)
    else:
        read(ledger, input, weight, 1, axis, groups)
        outputs.join(ChannelSet(filters // groups))  # no filter may leave its group
    ledger.pin(weight, but=[0, 1])
    return Flow(outputs, axis, filters, weight.dim())


def layer_norm(
    ledger: Ledger, input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 0
) -> Flow:
    flow = as_flow(ledger, input, normalized_shape, eps)
    _require_tensors(weight, bias)
    for tensor in (weight, bias):
        if tensor is not None:
            _broadcast(ledger, flow, tensor)
    return flow


def _broadcast(ledger: Ledger, flow: Flow, tensor: Tensor) -> None:
    dim = tensor.dim() + flow.axis
    if dim < 0 or tensor.shape[dim] == 1:
        ledger.pin(tensor)
    else:
        require(tensor.shape[dim] == flow.width)
        ledger.follow(flow.channels, dim, tensor)


def elementwise(ledger: Ledger, /, *args: Any, **kwargs: Any) -> Any:
    require("out" not in kwargs)
    operands = [each for each in (*args, *kwargs.values()) if not is_inert(each)]
    if not operands:
        require(any(isinstance(each, Size) for each in args))
        return Size()
    flows = [each for each in operands if isinstance(each, Flow)] or [as_flow(ledger, operands[0])]
    widest = max(flows, key=lambda flow: flow.width)
    require(all(isinstance(each, (Flow, Tensor)) for each in operands))
    require(all(flow.axis == widest.axis and flow.width in (1, widest.width) for flow in flows))
    for each in operands:
        if isinstance(each, Tensor):
            _broadcast(ledger, widest, each)
        elif each.width == widest.width:
            widest.channels.join(each.channels)
    ranks = [each.rank if isinstance(each, Flow) else each.dim() for each in operands]
    return widest._replace(rank=None if None in ranks else max(ranks))  # type: ignore[type-var]


def unchanged(ledger: Ledger, input: Any, *args: Any, **kwargs: Any) -> Flow:
    """For an operation on one tensor that treats all its channels alike."""
    return as_flow(ledger, input, args, list(kwargs.values()))


def spatial(dims: int, ledger: Ledger, input: Any, *args: Any, **kwargs: Any) -> Flow:
    """For an operation within the last `dims` dimensions."""
    flow = unchanged(ledger, input, *args, **kwargs)
    require(flow.axis < -dims and not kwargs.get("return_indices"))
    return flow


def resampled(ledger: Ledger, input: Any, *args: Any, **kwargs: Any) -> Flow:
    flow = unchanged(ledger, input, *args, **kwargs)
    require(flow.rank == 1 - flow.axis)
    return flow


def padded(ledger: Ledger, input: Any, pad: Any, *args: Any, **kwargs: Any) -> Flow:
    require(type(pad) is not Size and isinstance(pad, (list, tuple)) and is_inert(pad))
    return spatial(len(pad) // 2, ledger, input, *args, **kwargs)


def _concatenated(ledger: Ledger, tensors: Any, dim: Any = 0) -> Flow:
    require(isinstance(tensors, (list, tuple)) and all(isinstance(each, Flow) for each in tensors))
    first = tensors[0]._replace(rank=next((flow.rank for flow in tensors if flow.rank), None))
    along_channels = _from_end(first, dim) == first.axis
    require(all(flow.axis == first.axis and (along_channels or flow.width == first.width) for flow in tensors))
    for flow in tensors:
        first.channels.join(flow.channels)
    return first._replace(width=sum(flow.width for flow in tensors)) if along_channels else first


def _reduced(ledger: Ledger, input: Any, dim: Any = None, keepdim: Any = False, *, dtype: Any = None) -> Flow:
    flow = as_flow(ledger, input)
    dims = [_from_end(flow, each) for each in _listed([dim])]
    require(dims and isinstance(keepdim, bool))
    if flow.axis in dims:  # the order of the channels no longer shows
        require(keepdim)
        return flow._replace(channels=ChannelSet(1), width=1)
    if keepdim:
        return flow
    later = sum(each > flow.axis for each in dims)
    return flow._replace(axis=flow.axis + later, rank=flow.rank and flow.rank - len(dims))


def flattened(ledger: Ledger, input: Any, start_dim: Any = 0, end_dim: Any = -1) -> Flow | Unknown:
    if isinstance(input, Unknown) and (start_dim, end_dim) == (1, -1):
        return Unknown(rank=2)
    flow = as_flow(ledger, input)
    start, end = _from_end(flow, start_dim), _from_end(flow, end_dim)
    # Channels that absorb later dimensions keep their nominal width. Unless those were all of size 1, the layer that
    # reads them has another, and blocks them. A width of 1 would broadcast, and escape that test.
    require(not start < flow.axis <= end and (flow.axis != start or flow.width > 1))
    axis = flow.axis if flow.axis > end else flow.axis + end - start
    return flow._replace(axis=axis, rank=flow.rank and flow.rank - (end - start))


def _reshaped(ledger: Ledger, input: Any, *shape: Any) -> Flow | Unknown:
    """Knows two idioms: ``x.view(x.size(0), -1)``, and ``vector.view(1, -1, 1, 1)``."""
    sizes = _listed(shape)
    if isinstance(input, Unknown) and len(sizes) > 1 and is_inert(sizes):
        return Unknown(rank=len(sizes))
    flow = as_flow(ledger, input)
    if len(sizes) == 2 and isinstance(sizes[0], Size) and sizes[0].source is flow and sizes[0].dim == 0:
        require(sizes[1] == -1)
        return flattened(ledger, flow, 1)
    wide = [dim for dim, size in enumerate(sizes) if size != 1]
    require(isinstance(input, Tensor) and len(wide) == 1 and sizes[wide[0]] in (-1, flow.width))
    return flow._replace(axis=wide[0] - len(sizes), rank=len(sizes))


def _permuted(ledger: Ledger, input: Any, *dims: Any) -> Flow:
    order = _listed(dims)
    flow = as_flow(ledger, input)._replace(rank=len(order))
    return flow._replace(axis=[_from_end(flow, dim) for dim in order].index(flow.axis) - len(order))


def _transposed(ledger: Ledger, input: Any, dim0: Any, dim1: Any) -> Flow:
    flow = as_flow(ledger, input)
    first, second = _from_end(flow, dim0), _from_end(flow, dim1)
    return flow._replace(axis={first: second, second: first}.get(flow.axis, flow.axis))


def _indexed(ledger: Ledger, value: Any, index: Any) -> Any:
    if isinstance(value, Size):
        return Size(value.source, index) if value.dim is None and isinstance(index, int) else Size()
    if isinstance(value, list):  # a layer's several results
        require(isinstance(index, int))
        return value[index]
    # Only what adds dimensions, such as ``vector[:, None, None]``.
    flow, parts = as_flow(ledger, value), index if type(index) is tuple else (index,)
    require(flow.rank == 1 and [part for part in parts if part is not None] == [slice(None)])
    return flow._replace(axis=parts.index(slice(None)) - len(parts), rank=len(parts))


def _size(ledger: Ledger, input: Any, dim: Any = None) -> Size:
    return Size(input, dim) if isinstance(input, Flow) and (dim is None or isinstance(dim, int)) else Size()


def _attribute(ledger: Ledger, value: Any, name: str) -> Size:
    require(name in ("shape", "ndim", "dtype", "device"))
    return _size(ledger, value) if name == "shape" else Size()


def _by_names() -> dict[str, Rule]:
    rules: dict[str, Rule] = {
        "linear": linear,
        "layer_norm": layer_norm,
        "interpolate": resampled,
        "pad": padded,
        "flatten": flattened,
        "permute": _permuted,
        "transpose": _transposed,
        "getitem": _indexed,
        "size": _size,
    }
    for rule, names in (
        (elementwise, "add sub mul div truediv floordiv pow neg abs sqrt rsqrt square exp log maximum minimum"),
        (elementwise, "clamp clip iadd isub imul itruediv"),
        (unchanged, "relu relu6 leaky_relu elu selu celu gelu silu mish sigmoid tanh hardtanh hardswish hardsigmoid"),
        (unchanged, "softplus softsign logsigmoid softmax log_softmax dropout dropout1d dropout2d dropout3d"),
        (unchanged, "alpha_dropout contiguous clone detach to float half bfloat16 double"),
        (convolution, "conv1d conv2d conv3d"),
        (_concatenated, "cat concat"),
        (_reduced, "mean sum amax amin"),
        (_reshaped, "view reshape"),
    ):
        rules.update(dict.fromkeys(names.split(), rule))
    for dims in (1, 2, 3):
        for kind in ("max", "avg", "adaptive_max", "adaptive_avg"):
            rules[f"{kind}_pool{dims}d"] = functools.partial(spatial, dims)
    return rules | {f"{name}_": rule for name, rule in rules.items() if rule in (elementwise, unchanged)}


_METHODS = _by_names()
#: By the target of a graph node: a method's name, or a function.
RULES: dict[Any, Rule] = {
    **_METHODS,
    **{
        getattr(owner, name): rule
        for owner in (torch, functional, operator)
        for name, rule in _METHODS.items()
        if callable(getattr(owner, name, None)) and (owner, name) != (operator, "concat")
    },
    "dim": lambda ledger, input: Size(),
    getattr: _attribute,
}
