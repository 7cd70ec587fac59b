"""A function that applies a rotary embedding to q and k, or to one tensor, given tables of cosines and sines."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from apex._fuse import match, sources
from apex._fuse.patterns.elementwise import Cast, cast_slot
from apex._fuse.patterns.norm import Norm
from apex._fuse.patterns.views import Permute
from apex._fuse.steps import Graph, Node, Step, Values, step
from apex._fuse.tape import Pending, Tape, is_ordered
from apex._ops import qk_rotary
from apex._ops.capture import is_capturing

# The tables' usual dimensions, by where the heads are.
_TABLES = {1: ("1sw", "bsw", "sw", "11sw", "b1sw"), 2: ("1sw", "bsw", "sw", "s1w", "1s1w", "bs1w")}


class Call(NamedTuple):
    """All that may decide what a call of the function computes."""

    turning: int  # how many tensors
    width: int
    heads_at: int
    table: str  # its dimensions: b for the batch, s for the sequence, 1 for one, w for the channels
    table_width: int
    dtypes: tuple[torch.dtype, torch.dtype]
    device: torch.device
    autocast: torch.dtype | None
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]


class Match(NamedTuple):
    spec: qk_rotary.Spec
    dtype: torch.dtype  # of the function's results


@dataclass(frozen=True, eq=False)
class Rotary(Step):
    """Reads q, any k, the tables, and the weights of any norm before the rotation."""

    gain: ClassVar = 1.0
    spec: qk_rotary.Spec

    def portable(self, inputs: Sequence[Any], saved: Values | None) -> Values:
        q, k = qk_rotary.portable(*inputs, self.spec)  # type: ignore[call-arg]
        return (q,) if k is None else (q, k)

    def forward(self, q: Tensor, k: Tensor | None, *others: Any) -> tuple[Values, Values]:
        new_q, new_k = qk_rotary.forward(q, k, *others, self.spec)  # type: ignore[call-arg]
        inputs = (None, None) if self.spec.eps is None else (q, k)
        layout = (qk_rotary.order_of(q), (q.dtype, q.shape, None if k is None else k.shape))
        return (new_q,) if k is None else (new_q, new_k), (*inputs, *others, *layout)

    def backward(self, saved: Values, grads: Sequence[Any], wanted: Sequence[bool], so_far: Any) -> Values:
        *operands, order, (dtype, *shapes) = saved
        dq, dk = _dense(grads[0], shapes[0], dtype, operands[2]), _dense(grads[-1], shapes[1], dtype, operands[2])
        results = qk_rotary.backward(dq, dk, *operands, self.spec, order, wanted[4] or wanted[5])  # type: ignore[call-arg]
        return *results[:2], None, None, *results[2:]


def _dense(grad: Tensor | None, shape: torch.Size | None, dtype: torch.dtype, beside: Tensor) -> Any:
    if shape is None:
        return None
    if grad is None:
        return beside.new_zeros(shape, dtype=dtype)
    return grad if grad.dtype == dtype else grad.to(dtype)


def record(tape: Tape, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For any function whose first argument has four dimensions."""
    count = 2 if len(args) > 3 and isinstance(args[3], Tensor) else 1
    q, k, cos, sin = tape.take(args[0]), tape.take(args[count - 1]), args[count], args[count + 1]
    if q is None or k is None or not (tape.serves(cos) and tape.serves(sin)) or cos.requires_grad or sin.requires_grad:
        return NotImplemented
    extras, dtype, table_dtype, autocast = args[count + 2 :], q.dtype, cos.dtype, tape.autocast
    if (extras or kwargs) and not sources.is_plain((*extras, *kwargs.values())):
        return NotImplemented
    if cos.shape != sin.shape or table_dtype != sin.dtype or dtype != k.dtype:
        return NotImplemented
    rest = ((dtype, table_dtype), tape.device, autocast, extras, tuple(kwargs.items()))
    for heads_at, table, shape in _layouts(q.shape, k.shape, cos.shape):
        found = _match(function, Call(count, q.shape[3], heads_at, table, shape[3], *rest))
        if isinstance(found, Match) and (autocast or found.dtype == dtype):
            # Where the function would widen its inputs, autocast would narrow them again for attention.
            dtype = autocast if autocast and (type(q) is Pending or dtype == autocast) else found.dtype
            turning = (cast_slot(tape, q, dtype), cast_slot(tape, k, dtype) if count == 2 else 0)
            tables = (tape.constant(cos.view(*shape)), tape.constant(sin.view(*shape)))
            slots = tape.node(step(Rotary, found.spec), (*turning, *tables, 0, 0), count)
            new_q = tape.pending(slots[0], q.shape, dtype, found.spec.contiguous or is_ordered(q))
            if count == 1:
                return new_q
            return new_q, tape.pending(slots[1], k.shape, dtype, found.spec.contiguous or is_ordered(k))
    return NotImplemented


def is_rotary(function: Any) -> bool:
    """Whether it is one in any of the usual ways to call it. Each real call is matched for itself."""
    code = getattr(function, "__code__", None)
    if type(function) is not FunctionType or not 3 <= code.co_argcount - len(function.__defaults__ or ()) <= 4:  # type: ignore[union-attr]
        return False
    count = code.co_argcount - len(function.__defaults__ or ()) - 2  # type: ignore[union-attr]
    rest = ((torch.float32, torch.float32), torch.device("cpu"), None, (), ())
    calls = (
        Call(count, 16, heads_at, table, width, *rest)
        for heads_at, tables in _TABLES.items()
        for table, width in itertools.product(tables, (16, 8))
    )
    return any(isinstance(_match(function, call), Match) for call in calls)


@functools.lru_cache(maxsize=256)
def _layouts(q: torch.Size, k: torch.Size, table: torch.Size) -> list[tuple[int, str, tuple[int, ...]]]:
    """Each way to read these sizes: where the heads are, the table's dimensions, and its shape among q's."""
    layouts = []
    for heads_at, names in _TABLES.items() if len(k) == 4 else ():
        sizes = {"b": q[0], "s": q[3 - heads_at], "1": 1}
        for name in names if (k[0], k[3 - heads_at], k[3]) == (sizes["b"], sizes["s"], q[3]) else ():
            if [sizes[letter] for letter in name[:-1]] == list(table[:-1]):
                shape = [sizes["b"] if "b" in name else 1, 1, 1, table[-1]]
                shape[3 - heads_at] = sizes["s"]
                layouts.append((heads_at, name, tuple(shape)))
    return layouts


# By code, so that a closure that is made at each step is neither kept nor tried again. A match is for one function.
_known: dict[tuple[CodeType, Call], tuple[Match | str, FunctionType | None, list[sources.Watch]]] = {}


def _match(function: FunctionType, call: Call) -> Match | str:
    found, matched, watches = _known.get((function.__code__, call), (None, None, []))
    if found is not None and (matched is None or (matched is function and sources.hold(watches))):
        return found
    if is_capturing(call.device):
        return "a CUDA graph is being captured"
    read = sources.Sources()
    found = match.attempt(_find, function, call, read)
    _known[function.__code__, call] = (found, function, read.watches) if isinstance(found, Match) else (found, None, [])
    return found


def _find(function: FunctionType, call: Call, read: sources.Sources) -> Match:
    read.add(function.__name__, function)
    probes, (batch, heads, length) = match.Probes(call.device), match.FREE_SIZES[:3]
    sizes = {"b": batch, "s": length, "1": 1, "w": call.table_width}
    shape = [batch if "b" in call.table else 1, 1, 1, call.table_width]
    shape[3 - call.heads_at] = length

    def compare(specs: list[qk_rotary.Spec], x: Tensor, table_dtype: torch.dtype, precision: torch.dtype) -> Any:
        turning = [x.transpose(1, 2) if call.heads_at == 1 else x for x in (x, x[:, :, :2].flip(1))[: call.turning]]
        tables = [probes.normal([sizes[letter] for letter in call.table], table_dtype) for _ in range(2)]
        given = [tensor.clone() for tensor in (*turning, *tables)]
        results = match.trace(lambda: function(*given, *call.args, **dict(call.kwargs))).result
        results = (results,) if call.turning == 1 else results
        if (
            type(results) is not tuple
            or len(results) != call.turning
            or not all(map(torch.equal, given, turning + tables))
        ):
            raise match.Mismatch("it is no rotary embedding")
        cos, sin = (table.double().view(shape) for table in tables)
        for x, result in zip(turning, results, strict=True):
            expected = (qk_rotary.portable(x.double(), None, cos, sin, None, None, spec)[0] for spec in specs)
            specs = [spec for spec, y in zip(specs, expected, strict=True) if match.agrees(result, y, precision)]
        if not specs:
            raise match.Mismatch("it is no rotary embedding")
        return specs, results[0]

    specs, probe_shape = list(_variants(call)), (batch, length, heads, call.width)
    with match.in_fp32(probes.device):
        for x in probes.inputs(probe_shape):
            specs, _ = compare(specs, x, torch.float32, torch.float32)
    precision = match.narrowest(probes.device, *call.dtypes)
    specs, result = compare(specs, probes.normal(probe_shape, call.dtypes[0]), call.dtypes[1], precision)
    return Match(specs[0]._replace(contiguous=result.is_contiguous()), result.dtype)


def _variants(call: Call) -> Iterator[qk_rotary.Spec]:
    widths = [(call.table_width, False), (2 * call.table_width, True), (call.table_width, True)]
    for (width, per_pair), adjacent, negated in itertools.product(widths, (False, True), (False, True)):
        if width <= call.width <= qk_rotary.MOST_CHANNELS and width % 2 == 0:
            yield qk_rotary.Spec(width, call.heads_at, adjacent, per_pair, negated)


def take_in_norms(graph: Graph) -> None:
    """A per-head RMSNorm commutes with the transposes between it and the rotation."""
    for node in graph.of_kind(Rotary):
        paths = [_path_from_norm(graph, slot) for slot in node.inputs[:2] if slot]
        norms = [path[-1] for path in paths if path]
        if len(norms) < len(paths) or len({(norm.step.spec.eps, norm.step.spec.offset) for norm in norms}) > 1:
            continue
        for index, (*between, norm) in enumerate(paths):
            slot = norm.inputs[0]
            for transpose in reversed(between):
                if isinstance(transpose.step, Permute):
                    transpose.inputs[0], slot = slot, transpose.outputs[0]
            node.inputs[index], node.inputs[4 + index] = slot, norm.inputs[1]
        spec, first = node.step.spec, norms[0].step
        is_transposed = any(isinstance(each.step, Permute) for each in paths[0])
        contiguous = spec.contiguous or not (first.keeps_layout or is_transposed)
        node.change(spec=spec._replace(eps=first.spec.eps, offset=first.spec.offset, contiguous=contiguous))


def _path_from_norm(graph: Graph, slot: int) -> list[Node]:
    path: list[Node] = []
    while node := graph.private_maker(path[-1].inputs[0] if path else slot, Step):
        path.append(node)
        if isinstance(node.step, Norm):
            spec = node.step.spec
            dtype = next((each.step.dtype for each in path if isinstance(each.step, Cast)), spec.y_dtype)
            is_per_head = len(spec.shape) == 1 and spec.shape[0] <= qk_rotary.MOST_NORMED_CHANNELS
            return path if is_per_head and not (spec.centered or node.inputs[2]) and dtype == spec.x_dtype else []
        if not (isinstance(node.step, Cast) or (isinstance(node.step, Permute) and node.step.order[-1] == 3)):
            break
    return []
