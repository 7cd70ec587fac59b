"""Turns a tape's nodes into one autograd node, whose backward is the steps' own, in reverse.

A step's host time is mostly autograd's and Python's, so a program is planned once and then only replayed.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex import _torch
from apex._fuse import guards
from apex._fuse import tape as tapes
from apex._fuse.patterns import elementwise, fp8, gated, linear, lora, norm, residual, rotary
from apex._fuse.steps import Graph, Node, Values
from apex._ops import backend
from apex._ops.capture import is_capturing
from apex._ops.multi_tensor import arithmetic
from apex._ops.multi_tensor.operands import Operands

_RULES = (
    rotary.take_in_norms,
    norm.take_in_casts,
    residual.take_in_sums,
    gated.find,
    lora.stack,
    linear.take_in_neighbours,
    fp8.join,
)


class _Backward(NamedTuple):
    """A node's part in backward, given which of the program's inputs want a gradient."""

    position: int
    backward: Callable[..., Values]
    outputs: list[int]
    wanted: list[bool]
    absorbed: int  # the slot whose gradient so far it adds in, or 0
    targets: list[tuple[int, int]]  # for each wanted gradient, its place among the results and its slot


class _Layout(NamedTuple):
    """Of what a program keeps for backward, as one list: its inputs, then what each node saved."""

    places: list[slice]
    options: list[int]  # where the things are that are no tensors


def _picker(slots: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return operator.itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def _copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """torch's pass costs the host less. Ours fills the GPU with one layer's weights, which is what a graph needs."""
    if is_capturing(sources[0]):
        arithmetic.scale(Operands([sources, targets], [1], lambda row, column: "apex.fuse: a layer's parameter"), 1.0)
    else:
        _torch.foreach_copy(targets, sources)


class Program:
    def __init__(self, recorded: Sequence[tapes.Node], in_use: Sequence[int], may_postpone: bool = False) -> None:
        nodes = [Node(step, list(inputs), list(outputs)) for step, inputs, outputs in recorded]
        graph = Graph(nodes, set(in_use))
        graph.prune()
        # A dropout that nothing reads still moves the random stream.
        idle = [node for node in nodes if node.step.draws and node not in graph.nodes]
        if idle:
            graph = Graph(nodes, {*in_use, *(node.outputs[0] for node in idle)})
            graph.prune()
        made = {slot for node in graph.nodes for slot in node.outputs}
        self.postponed: dict[int, Node] = {}
        if sum(node.step.gain for node in graph.nodes) < 1:
            self.after, graph.nodes = graph.nodes, []
        else:
            self.after = _final_views(graph)
            if may_postpone:
                self.postponed = norm.postpone(graph, {slot for node in self.after for slot in node.inputs})
            for rule in _RULES:
                rule(graph)
                graph.prune()
        made.update(graph.added)
        self.nodes, self.size, self._room = graph.nodes, graph.size, [None] * len(graph.added)
        self.inputs = sorted({slot for node in self.nodes for slot in node.inputs} - made - {0})
        self.outputs = sorted(graph.exposed & made) if self.nodes else []
        # Whatever reads such an input later reads this output instead, so that its gradient is summed in a kernel.
        firsts = {node.inputs[0] for node in self.nodes if isinstance(node.step, (norm.Norm, elementwise.Cast))}
        self.forwarded = sorted(firsts - made)
        self._casts = linear.parameter_casts(graph)
        self._summed_in_place = linear.shared_inputs(graph)
        self.returned = self.outputs + self.forwarded
        last_reads = {slot: node for node in self.nodes for slot in node.inputs if slot in made - graph.exposed}
        self._forward = [
            (
                node.step.forward,
                _picker(node.inputs),
                node.outputs,
                [slot for slot, at in last_reads.items() if at is node],
            )
            for node in self.nodes
        ]
        self.pick_inputs = _picker(self.inputs)
        self.layout: _Layout | None = None
        self.plan = functools.cache(self._plan)

    def forward(self, values: list[Any], saves: list[Values] | None) -> None:
        values += self._room
        if self._casts:
            sources = [values[slot] for slot, _ in self._casts]
            copies = [torch.empty_like(values[slot], dtype=dtype) for slot, dtype in self._casts]
            _copy_all(copies, sources)
            for (slot, _), copy in zip(self._casts, copies, strict=True):
                values[slot] = copy
        for forward, pick, outputs, finished in self._forward:
            results, saved = forward(*pick(values))
            if saves is not None:
                saves.append(saved)
            if len(outputs) == 1:
                (values[outputs[0]],) = results
            else:
                for slot, result in zip(outputs, results, strict=True):
                    values[slot] = result
            for slot in finished:
                values[slot] = None

    def _plan(self, inputs_wanted: tuple[bool, ...]) -> tuple[list[_Backward], set[int]]:
        """Backward's nodes, and the slots that have a gradient."""
        live, plan = {slot for slot, wanted in zip(self.inputs, inputs_wanted, strict=True) if wanted}, []
        for position, node in enumerate(self.nodes):
            if any(wanted := [slot in live for slot in node.inputs]):
                live.update(node.outputs)
                absorbs = node.step.absorbs or node.inputs[0] in self._summed_in_place
                targets = [(at, slot) for at, slot in enumerate(node.inputs) if wanted[at]]
                absorbed = node.inputs[0] if absorbs and wanted[0] else 0
                plan.append(_Backward(position, node.step.backward, node.outputs, wanted, absorbed, targets))
        return plan[::-1], live

    def backward(self, plan: list[_Backward], saves: list[Values], given: Sequence[Any]) -> Sequence[Tensor | None]:
        grads: list[Any] = [None] * self.size
        for slot, grad in zip(self.returned, given, strict=True):
            if grad is not None:
                is_written = slot in self._summed_in_place
                grads[slot] = grad.clone(memory_format=torch.contiguous_format) if is_written else grad
        for position, backward, outputs, wanted, absorbed, targets in plan:
            of_outputs, is_used = [], False
            for slot in outputs:
                of_outputs.append(grads[slot])
                is_used, grads[slot] = is_used or grads[slot] is not None, None
            if is_used:
                so_far, grads[absorbed] = grads[absorbed], None
                results = backward(saves[position], of_outputs, wanted, so_far)
                for at, slot in targets:
                    if (grad := results[at]) is not None:
                        grads[slot] = grad if grads[slot] is None else elementwise.add(grads[slot], grad)
        return self.pick_inputs(grads)

    def differentiable_backward(self, inputs: Sequence[Any], saves: list[Values], given: Sequence[Any]) -> list[Any]:
        """Computes the outputs again with torch's operators, and differentiates those."""
        create_graph, values = torch.is_grad_enabled(), [None] * self.size
        with torch.enable_grad():
            # Aliases keep the derivatives partial where one input was computed from another.
            inputs = [x.view_as(x) if isinstance(x, Tensor) else x for x in inputs]
            for slot, value in zip(self.inputs, inputs, strict=True):
                values[slot] = value
            run_portably(self.nodes, values, saves)
        slots = self.returned
        pairs = [(values[slot], grad) for slot, grad in zip(slots, given, strict=True) if grad is not None]
        wants = [getattr(x, "requires_grad", False) for x in inputs]
        wanted = [x for x, is_wanted in zip(inputs, wants, strict=True) if is_wanted]
        outputs, cotangents = zip(*pairs, strict=True)
        grads = iter(torch.autograd.grad(outputs, wanted, cotangents, create_graph=create_graph, allow_unused=True))
        return [next(grads) if is_wanted else None for is_wanted in wants]


def run_portably(nodes: Sequence[Node], values: list[Any], saves: list[Values] | None = None) -> None:
    for position, node in enumerate(nodes):
        results = node.step.portable([values[slot] for slot in node.inputs], saves and saves[position])
        for slot, result in zip(node.outputs, results, strict=True):
            values[slot] = result


def _final_views(graph: Graph) -> list[Node]:
    """Takes out the views that are needed outside. Autograd must know them for views, in case one is written to."""
    views = []
    for node in reversed(graph.nodes):
        if node.step.is_view and graph.exposed.intersection(node.outputs):
            graph.exposed = graph.exposed - set(node.outputs) | {node.inputs[0]}
            views.append(Node(node.step, list(node.inputs), list(node.outputs)))
    graph.prune()
    return views[::-1]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, values: list[Any], *inputs: Any) -> Values:
        saves: list[Values] = []
        program.forward(values, saves)
        ctx.plan, live = program.plan(ctx.needs_input_grad[2:])
        kept = list(itertools.chain(inputs, *saves))
        if program.layout is None:
            ends = list(itertools.accumulate(map(len, saves), initial=len(inputs)))
            options = [at for at, x in enumerate(kept) if not (x is None or isinstance(x, Tensor))]
            program.layout = _Layout([slice(*pair) for pair in itertools.pairwise(ends)], options)
        # Tensors go through autograd, for its checks and for checkpointing.
        ctx.program, ctx.options = program, [kept[at] for at in program.layout.options]
        for at in program.layout.options:
            kept[at] = None
        ctx.save_for_backward(*kept)
        ctx.set_materialize_grads(False)
        slots = program.returned
        outputs = tuple([values[slot].detach() for slot in slots])  # a view, or an input, may not be written to
        if not live.issuperset(slots):
            ctx.mark_non_differentiable(*(y for slot, y in zip(slots, outputs, strict=True) if slot not in live))
        return outputs

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Values:
        program, kept, present = ctx.program, list(ctx.saved_tensors), [grad for grad in given if grad is not None]
        if not present:
            return (None,) * len(ctx.needs_input_grad)
        for at, option in zip(program.layout.options, ctx.options, strict=True):
            kept[at] = option
        saves: list[Any] = list(map(kept.__getitem__, program.layout.places))
        with backend.without_autocast(present[0]):
            if all(map(backend.backward_on_kernel, present)):
                return None, None, *program.backward(ctx.plan, saves, given)
            return None, None, *program.differentiable_backward(kept[: len(program.inputs)], saves, given)


_apply = _torch.quick_apply(_Fused)
program_of = functools.lru_cache(maxsize=1024)(Program)


def run(tape: tapes.Tape) -> None:
    handles = [handle for reference in tape.handles if (handle := reference()) is not None]
    has_grad, copies = torch.is_grad_enabled(), tape.copies
    program = program_of(tuple(tape.nodes), tuple([handle.slot for handle in handles]), has_grad and not copies)
    values, originals = tape.values, tape.originals
    tape.clear()
    if has_grad and program.inputs:
        given = values[:]
        if copies:
            for slot in originals.keys() & program.inputs:
                given[slot] = given[slot].clone()
            originals = {}
        outputs = _apply(program, given, *program.pick_inputs(given))
        for slot, output in zip(program.outputs, outputs, strict=False):
            values[slot] = output.clone() if copies else output
        for slot, alias in zip(program.forwarded, outputs[len(program.outputs) :], strict=True):
            if alias.requires_grad and slot in originals:
                tape.forwarded[id(originals[slot])] = (originals[slot], _torch.version(alias), alias)
    else:
        results = values[:]
        program.forward(results, None)
        for slot in program.outputs:
            values[slot] = results[slot]
    run_portably(program.after, values)
    for slot, node in program.postponed.items():
        values[slot] = _later(node, [values[read] for read in node.inputs])
    for handle in handles:
        handle.fill(values[handle.slot])


def _later(node: Node, inputs: list[Any]) -> Callable[[], Tensor]:
    def compute() -> Tensor:
        if guards.versions(inputs) != before:
            raise RuntimeError(
                "apex.fuse: a norm's input was changed in place before the last use of the norm's result; "
                "change a copy of it instead"
            )
        with torch.enable_grad():
            return node.step.portable(inputs, None)[0]

    before = guards.versions(inputs)
    return compute
