"""LayerNorm, RMSNorm and GroupNorm, however they are spelled.

The variants: with or without the mean, a weight and a bias; a weight that is stored less one; channels first or last.
They may cast in any order. Ours compute in fp32 and round once, to the dtype that the module's own code returns.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from apex import _torch
from apex._fuse import match
from apex._fuse.patterns.elementwise import Cast
from apex._fuse.patterns.views import inverse
from apex._fuse.steps import Graph, Node, Step, Values, step
from apex._fuse.tape import Tape, handles, is_ordered
from apex._ops import backend, group_norm, norm, norm_rows

_OPERATORS = """_fused_rms_norm linalg_vector_norm mean native_group_norm native_layer_norm rsqrt sqrt sum var
    var_mean"""
_FP32_EPS = torch.finfo(torch.float32).eps  # what torch's rms_norm takes by default
_LARGEST = 1 << 22


class Match(NamedTuple):
    layout: Literal["last", "first", "groups"]  # where the channels are
    shape: tuple[int, ...] | None  # of the channels; None for any last dimension
    weight: str | None  # the attribute
    bias: str | None
    centered: bool
    offset: float
    eps: float
    dtype: torch.dtype = torch.float32  # of the result
    keeps_layout: bool = False  # whether the result is laid out as the input is, and not row by row

    @property
    def name(self) -> str:
        return "GroupNorm" if self.layout == "groups" else "LayerNorm" if self.centered else "RMSNorm"

    def apply(self, module: Any, x: Tensor) -> Any:
        weight, bias = self._parameters(module)
        if not backend.on_kernel(x, weight, bias) or not self._fits(x):
            return NotImplemented
        if self.layout == "groups":
            if x.numel() <= module.num_groups:  # torch has its own answer or error
                return NotImplemented
            return group_norm.group_norm(x.to(self.dtype), module.num_groups, weight, bias, self.eps, False)
        if self.layout == "last":
            return self._step(x).portable((x, weight, bias), None)[0]
        rows = x.movedim(1, -1)
        affine = [None if tensor is None else tensor.flatten() for tensor in (weight, bias)]
        y = self._step(rows).portable((rows.contiguous(), *affine), None)[0].movedim(-1, 1)
        return y.contiguous() if self.keeps_layout and x.is_contiguous() else y

    def record(self, tape: Tape, module: nn.Module, x: Any) -> Any:
        if self.layout != "last" or not self._fits(x):
            return NotImplemented
        return _record(tape, self._step(x), x, *self._parameters(module))

    def _parameters(self, module: nn.Module) -> tuple[Any, Any]:
        return self.weight and _torch.tensor_of(module, self.weight), self.bias and _torch.tensor_of(module, self.bias)

    def _fits(self, x: Any) -> bool:
        if self.shape is None:
            return x.shape[-1] > 0
        return (x.shape[-len(self.shape) :] if self.layout == "last" else x.shape[1:2]) == self.shape

    def _step(self, x: Any) -> "Norm":
        return _step_of(self, self.shape or (x.shape[-1],), x.dtype)


@functools.cache
def _step_of(found: Match, shape: tuple[int, ...], dtype: torch.dtype) -> "Norm":
    spec = norm_rows.Spec(shape, found.eps, found.centered, dtype, found.dtype, True, offset=found.offset)
    return step(Norm, spec, found.keeps_layout)


def find(subject: match.Subject, x: Any) -> Match:
    tensors, module = subject.tensors, subject.module
    if len(tensors) > 2 or any(not tensor.is_floating_point() for tensor in tensors.values()):
        raise match.Mismatch("it has other tensors than a weight and a bias")
    reasons = []
    for layout, shape in _layouts(module, list(tensors.values()), x.ndim):
        try:
            return _confirm(subject, x, layout, shape)
        except match.Mismatch as reason:
            reasons.append(str(reason))
    raise match.Mismatch(match.most_telling(reasons) or "its weight fits no norm")


def _layouts(module: Any, tensors: list[Tensor], rank: int) -> Iterator[tuple[Any, tuple[int, ...] | None]]:
    declared = getattr(module, "normalized_shape", None)
    shape = match.full_shape(tensors[0]) if tensors else (declared,) if isinstance(declared, int) else declared
    channels = getattr(module, "num_channels", None)
    if isinstance(channels, int) and isinstance(getattr(module, "num_groups", None), int) and rank > 1:
        yield "groups", (channels,)
    if shape is None:
        yield "last", None
    elif 0 < math.prod(shape) <= _LARGEST and shape:
        if len(shape) <= rank and (len(shape) == 1 or declared is not None):
            yield "last", tuple(shape)
        if max(shape) == math.prod(shape) and rank > 2:
            yield "first", (max(shape),)


def _confirm(subject: match.Subject, x: Any, layout: Any, shape: tuple[int, ...] | None) -> Match:
    probes, free = match.Probes(x.device), match.FREE_SIZES[: x.ndim - len(shape or (0,))]
    # With no width of its own, it must serve any.
    widths = [shape] if shape else [(width,) for width in match.FREE_WIDTHS]
    sizes = [(*free, *width) if layout == "last" else (free[0], *width, *free[1:]) for width in widths]
    tensors = {name: probes.normal(match.full_shape(tensor)) for name, tensor in subject.tensors.items()}
    variants: list[Match] = []

    def narrow_down(probe: Tensor, tensors: dict[str, Tensor], precision: torch.dtype) -> Tensor:
        traced = subject.trace(probe, tensors, _OPERATORS, has_width=shape is not None)
        tried = variants or _variants(layout, shape, list(tensors), [*traced.constants(), _FP32_EPS])
        expected = ((each, _formula(each, subject.module, probe, tensors)) for each in tried)
        variants[:] = [each for each, y in expected if match.agrees(traced.result, y, precision)]
        if not variants:
            raise match.Mismatch("its results are not a norm's")
        return traced.result

    with match.in_fp32(probes.device):
        for probe in itertools.chain.from_iterable(map(probes.inputs, sizes)):
            narrow_down(probe, tensors, torch.float32)
        # However tiny the epsilon, here it shows where it is added.
        narrow_down(probes.normal(sizes[0]) * min(each.eps for each in variants) ** 0.5, tensors, torch.float32)
    tensors = {name: tensor.to(subject.tensors[name].dtype) for name, tensor in tensors.items()}
    probe = probes.normal(sizes[0], x.dtype)
    if layout == "last" and len(free) > 1:
        probe = probe.transpose(0, 1)
    precision = match.narrowest(probes.device, x.dtype, *(tensor.dtype for tensor in tensors.values()))
    result = narrow_down(probe, tensors, precision)
    return variants[0]._replace(dtype=result.dtype, keeps_layout=result.stride() == probe.stride())


def _variants(layout: Any, shape: Any, names: list[str], constants: list[float]) -> list[Match]:
    roles: Any = {0: [(None, None)], 1: [(*names, None)], 2: [names, names[::-1]]}[len(names)]
    is_plain = layout == "groups"
    epsilons = [eps for eps in dict.fromkeys(constants) if eps > 0]
    choices: Any = (
        roles,
        [True] if is_plain else [True, False],
        [0.0, 1.0] if names and not is_plain else [0.0],
        epsilons,
    )
    return [Match(layout, shape, *role, *rest) for role, *rest in itertools.product(*choices)]


def _formula(variant: Match, module: Any, x: Tensor, tensors: dict[str, Tensor]) -> Tensor:
    x, shape = x.double(), variant.shape or x.shape[-1:]
    if variant.layout == "groups":
        unit = functional.group_norm(x, module.num_groups, eps=variant.eps)
    else:
        dims = list(range(-len(shape), 0)) if variant.layout == "last" else [1]
        x = x - x.mean(dims, keepdim=True) if variant.centered else x
        unit = x / (x.square().mean(dims, keepdim=True) + variant.eps).sqrt()
    shape = shape if variant.layout == "last" else (*shape, *[1] * (x.dim() - 2))
    if variant.weight:
        unit = unit * (tensors[variant.weight].double().reshape(shape) + variant.offset)
    return unit + tensors[variant.bias].double().reshape(shape) if variant.bias else unit


@dataclass(frozen=True, eq=False)
class Norm(Step):
    """Reads x, the weight and the bias."""

    gain: ClassVar = 1.0
    absorbs: ClassVar = True
    spec: norm_rows.Spec
    keeps_layout: bool

    def portable(self, inputs: Sequence[Any], saved: Values | None) -> Values:
        x, weight, bias = inputs
        order = self._order(x)
        y = norm.NORM(self.spec, x.permute(order) if order else x, weight, bias)
        return (y.permute(inverse(order)) if order else y,)

    def forward(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, row_max: Tensor | None = None
    ) -> tuple[Values, Values]:
        if order := self._order(x):
            x = x.permute(order)
        y, _, stats = norm_rows.forward(self.spec, x, None, weight, bias, row_max)
        return (y.permute(inverse(order)) if order else y,), (x, stats, weight, bias, order)

    def backward(self, saved: Values, grads: Sequence[Any], wanted: Sequence[bool], so_far: Tensor | None) -> Values:
        (x, stats, weight, bias, order), (dy,) = saved, grads
        if order:
            dy, so_far = dy.permute(order), None if so_far is None else so_far.permute(order)
        dx, _, dweight, dbias = norm_rows.backward(
            self.spec, dy, x, stats, weight, bias, wanted[1] or wanted[2], so_far
        )
        return dx.permute(inverse(order)) if order else dx, dweight, dbias

    def _order(self, x: Tensor) -> tuple[int, ...]:
        """Of the dimensions in memory, where the result is to follow an unusual one."""
        if not self.keeps_layout or x.is_contiguous():
            return ()
        strides, leading = x.stride(), x.dim() - len(self.spec.shape)
        return (*sorted(range(leading), key=lambda dim: -strides[dim]), *range(leading, x.dim()))


def _record(tape: Tape, layer: Norm, x: Any, weight: Any, bias: Any) -> Any:
    for parameter in (weight, bias):
        if parameter is not None and not (tape.serves(parameter) and parameter.shape == layer.spec.shape):
            return NotImplemented
    inputs = (tape.slot_of(x), tape.constant(weight), tape.constant(bias))
    return tape.record(layer, inputs, x.shape, layer.spec.y_dtype, not layer.keeps_layout or is_ordered(x))


def _record_function(tape: Tape, x: Any, shape: Any, weight: Any, bias: Any, eps: float, centered: bool) -> Any:
    x = tape.take(x)
    if x is None or not isinstance(shape, (tuple, list)) or not shape or x.shape[-len(shape) :] != tuple(shape):
        return NotImplemented
    is_widened = tape.autocast and tape.kind == "cuda" and (centered or _torch.autocast_widens("aten::rms_norm"))
    spec = norm_rows.Spec(tuple(shape), eps, centered, x.dtype, torch.float32 if is_widened else x.dtype, True)
    return _record(tape, step(Norm, spec, False), x, weight, bias) if is_ordered(x) else NotImplemented


@handles(functional.layer_norm)
def _layer_norm(
    tape: Tape, input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    return _record_function(tape, input, normalized_shape, weight, bias, eps, True)


@handles(functional.rms_norm)
def _rms_norm(tape: Tape, input: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    return _record_function(tape, input, normalized_shape, weight, None, _FP32_EPS if eps is None else eps, False)


def _only_cast(graph: Graph, node: Node) -> Node | None:
    """The narrowing cast that is the only reader of a norm's result."""
    readers = graph.readers(node.outputs[0])
    is_wide = node.step.spec.y_dtype == torch.float32
    return readers[0] if is_wide and len(readers) == 1 and isinstance(readers[0].step, Cast) else None


def postpone(graph: Graph, needed_now: set[int]) -> dict[int, Node]:
    """Takes out the wide results that the module's code still holds, though the layers read only a narrow copy.

    It will seldom look at one again, so each is computed only then.
    """
    postponed = {}
    for node in graph.of_kind(Norm):
        (slot,), source = node.outputs, node.inputs[0]
        if slot in graph.exposed - needed_now and source not in postponed and _only_cast(graph, node):
            graph.exposed = graph.exposed - {slot} | {source}
            postponed[slot] = Node(node.step, list(node.inputs), [slot])
    return postponed


def take_in_casts(graph: Graph) -> None:
    for node in graph.of_kind(Norm):
        if node.outputs[0] not in graph.exposed and (cast := _only_cast(graph, node)):
            node.change(spec=node.step.spec._replace(y_dtype=cast.step.dtype))
            node.outputs = cast.outputs
            graph.nodes.remove(cast)
