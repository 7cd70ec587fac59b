"""Turns a call into a recording: CUDA graphs, and between them the calls that stay on the host.

Nothing runs while it records, so a capture that fails has changed no weight, gradient, state or count.
"""

import contextlib
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from apex._graphs import gradients, members, questions, refusal, state, trees
from apex._graphs.gradients import Gradient
from apex._graphs.members import Members
from apex._graphs.observer import Function, Observer, uploaded
from apex._graphs.pool import Pool
from apex._graphs.questions import Formula, Question
from apex._graphs.refusal import Refusal
from apex._graphs.watch import Findings, call_method
from apex._ops import capture

# transformers takes a capture for a trace, and then builds a full mask instead of looking at the batch.
_MASK_MODULES = ("transformers.masking_utils", "transformers.modeling_attn_mask_utils")

Action = Callable[[], Any]


@dataclass(eq=False)
class Recording:
    #: Where the graphs read their inputs, and the numbers of those that they change.
    inputs: list[Tensor]
    written: list[int] = field(default_factory=list)
    questions: dict[str, Question] = field(default_factory=dict)
    #: `zero_grad` calls, brought forward. They free the last step's gradients, and do no harm if repeated.
    first_calls: list[Action] = field(default_factory=list)
    #: The leaves that the step found without a gradient.
    without_grad: list[Tensor] = field(default_factory=list)
    actions: list[Action] = field(default_factory=list)
    #: The results, as aliases of the pool, and their tensors.
    result: Any = None
    outputs: list[Tensor] = field(default_factory=list)
    #: Each gradient that the results may include, with its leaf.
    read_grads: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    #: Tensors outside the pool and the modules that the graphs use.
    strangers: list[Tensor] = field(default_factory=list)
    fingerprint: Any = None
    #: What an entry keeps for itself.
    extra: Any = None
    #: The arguments and settings, and the Python state, that it was captured under.
    kind: Hashable = None
    state: Hashable = None
    last_call: int = 0
    replays: int = 0


@dataclass(eq=False)
class Delivery:
    """One backward's gradients, each with its parameter, or with the number of its input."""

    leaves: list[Tensor | int]
    gradients: list[Gradient]


class Recorder(Observer):
    def __init__(self, pool: Pool, known: Members, inputs: Sequence[Tensor], findings: Findings) -> None:
        with torch.inference_mode(False), torch.no_grad():
            copies = [tensor.clone().requires_grad_(tensor.requires_grad) for tensor in inputs]
        super().__init__(pool.device_type, known, copies)
        self.pool, self.findings, self.recording = pool, findings, Recording(copies)
        parameters = (each for module in known.of_kind(nn.Module) for each in module.parameters(recurse=False))
        free = (each for each in findings.strangers if each.requires_grad)
        self.parameters = list({id(each): each for each in (*parameters, *free)}.values())
        #: Makes the action that hands a backward's gradients over.
        self.deliver: Callable[[Delivery], Action] | None = None
        self._leaves = {id(each): each for each in (*self.parameters, *copies)}
        self._places: dict[int, Tensor] = {}  # by leaf, the alias of its gradient
        self._read: dict[int, tuple[Tensor, Tensor]] = {}
        # At a replay these may only have been zeroed, so later graphs must leave their memory alone.
        self._dropped: list[Tensor | None] = []
        self._after_graph: list[Action] = []
        self._input_versions = list(map(questions.version, copies))
        self._versions = list(map(questions.version, self.parameters))
        self._answers = {text: formula(copies) for text, formula in findings.tests.items()}
        self._has_used_gradients = False
        self._announcements: list[_Announcement] = []
        self._may_share_unused = False
        self._undo = contextlib.ExitStack()
        self._refusal: Refusal | None = None

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        with self._undo as undo:
            undo.enter_context(gradients.stand_ins(self.parameters))
            for module in filter(None, map(sys.modules.get, _MASK_MODULES)):
                if hasattr(module, "is_tracing"):
                    undo.enter_context(members.replaced(module, "is_tracing", lambda tensor=None: False))
            for ddp in self.members.of_kind(DistributedDataParallel):  # so that a `no_sync` inside the step shows
                undo.enter_context(members.replaced(ddp, "require_backward_grad_sync", True))
            undo.enter_context(members.replaced(capture.current, "guarantees", self._guarantees))
            with self.pool.session():
                self.pool.begin()
                with self.observing():
                    yield
                self._end_graph()
            if self._refusal:  # the step caught it
                raise self._refusal
            if any(leaf.grad is not None and key not in self._places for key, leaf in self._leaves.items()):
                raise Refusal("its backward is called out of sight, as by compiled code; compile only the model")
        self.recording.written = self._changed_inputs()
        for tensor in self.inputs:
            tensor.grad = None
            tensor.requires_grad_(False)

    @contextlib.contextmanager
    def between_graphs(self) -> Iterator[None]:
        with self.paused():
            self._end_graph()
            yield
            self.pool.begin()

    def keep_result(self, result: Any) -> list[Tensor]:
        """Returns its tensors."""
        result = trees.computed(result)
        with self.between_graphs():
            _, tensors = trees.describe(result)
            self.note_used(tensors)
            self.recording.outputs = list(map(self._alias, tensors))
            self.recording.result = trees.substitute(result, tensors, self.recording.outputs)
            self.recording.read_grads = list(self._read.values())
        return tensors

    def take_backward(self, backward: Callable[[], None]) -> Delivery:
        """Captures it as a graph of its own."""
        self._has_used_gradients = True
        with self.between_graphs():
            earlier = [(leaf, leaf.grad) for leaf in self._leaves.values() if leaf.grad is not None]
            for leaf, _ in earlier:  # it is the real engine that adds
                leaf.grad = None
        with self.paused():
            backward()
        with self.between_graphs():
            numbers = {id(tensor): number for number, tensor in enumerate(self.inputs)}
            delivery = Delivery([], [])
            for key, leaf in self._leaves.items():
                if (grad := leaf.grad) is None:
                    continue
                if grad.layout != torch.strided or grad.requires_grad:
                    self._refuse("makes a sparse or differentiable `.grad`; use dense ones, and torch.autograd.grad")
                is_first = key not in self._places
                if is_first:
                    self._places[key] = self.pool.alias(grad)
                delivery.leaves.append(numbers.get(key, leaf))
                delivery.gradients.append(Gradient(self.pool.alias(grad), not is_first or key in numbers))
            for leaf, grad in earlier:
                leaf.grad = grad
        return delivery

    def new_strangers(self, known: Sequence[Tensor]) -> bool:
        """Keeps alive what the graphs read outside the pool. Returns whether the watched call used other tensors."""
        outside = [each for each in self.strangers.values() if each.numel() and not self.pool.owns(each)]
        guarded = set(map(id, known))
        self.recording.strangers = [each for each in outside if id(each) not in guarded]
        self.recording.fingerprint = state.fingerprint(self.recording.strangers)
        addresses = {each.untyped_storage().data_ptr() for each in (*known, *self.inputs, *self.findings.strangers)}
        return any(each.untyped_storage().data_ptr() not in addresses for each in outside)

    def on_member(self, member: Any) -> None:
        is_stateless = isinstance(member, nn.Module) and member not in self.members and not any(member.state_dict())
        if not is_stateless and (member not in self.members or not isinstance(member, (nn.Module, GradScaler))):
            self._refuse(f"uses a {type(member).__name__} that earlier calls did not; choose by an argument")

    def on_host_method(self, owner: Any, name: str, method: Function, /, *args: Any, **kwargs: Any) -> Any:
        if self.deliver is None:
            self._refuse(f"calls `{name}` of a {type(owner).__name__} inside the model; use apex.capture")
        if name == "forward":
            with self.between_graphs():
                self._announcements.append(_Announcement(owner))
                self.recording.actions.append(self._announcements[-1])
            return owner.module(*args, **kwargs)
        if name == "zero_grad" and not self._has_used_gradients:
            self.recording.first_calls.append(functools.partial(call_method, owner, name, args, kwargs))
            return None
        self._has_used_gradients = True
        with self.between_graphs():
            args, kwargs = trees.convert((args, kwargs), self._alias)
            self.recording.actions.append(functools.partial(call_method, owner, name, args, kwargs))
            if name == "zero_grad":
                groups = owner.param_groups if isinstance(owner, Optimizer) else [{"params": owner.parameters()}]
                self._drop_gradients([leaf for group in groups for leaf in group["params"]])
            elif name == "step":
                self._fetch_products([owner, *args, *kwargs.values()])
        return None

    def on_backward(self, backward: Callable[[], None]) -> None:
        if self.deliver is None:
            self._refuse("runs a backward pass inside the model; use apex.capture")
        delivery = self.take_backward(backward)
        for announcement in self._announcements:
            announcement.reached = [leaf for leaf in delivery.leaves if isinstance(leaf, Tensor)]
        self._may_share_unused |= any(each.ddp.find_unused_parameters for each in self._announcements)
        self._announcements.clear()
        if delivery.leaves:
            self.recording.actions.append(self.deliver(delivery))

    def on_grad(self, access: Function, leaf: Tensor, *assigned: Tensor | None) -> Any:
        key = id(leaf)
        if key not in self._leaves:
            if type(leaf) is nn.Parameter:
                self._refuse("uses the gradient of a parameter that takes no part in the step; move that out of it")
            return access(leaf, *assigned) if access.__name__ == "__set__" else access(leaf)
        if assigned and assigned[0] is None:
            calls = self._after_graph if self._has_used_gradients else self.recording.first_calls
            calls.append(functools.partial(setattr, leaf, "grad", None))
            self._drop_gradients([leaf])
        elif assigned and assigned[0] is not leaf.grad:
            self._refuse("replaces a gradient; change it in place")
        elif key in self._places:
            self._read[key] = leaf, self._places[key]
        else:
            if leaf.requires_grad and self._may_share_unused:
                self._refuse("reads a gradient that another rank may supply; clip with FusedAdam's max_grad_norm")
            self._has_used_gradients = True
            self.recording.without_grad.append(leaf)
        return None if assigned else leaf.grad

    def on_question(self, formula: Formula) -> Any:
        if formula.reads_inputs and self._changed_inputs():
            self._refuse("asks about an input after one was changed in place; change a copy")
        with self.between_graphs():
            answer = formula(self.inputs)
        if formula.reads_inputs:
            self.recording.questions[repr(formula)] = Question(formula, answer)
        return answer

    def on_test(self, test: Callable[..., bool], *args: Any) -> bool:
        with self.paused():
            formula = self.origins.formula(test, args, {})
            if formula is None or (text := repr(formula)) not in self._answers or self._changed_inputs():
                return False
        if formula.reads_inputs:
            self.recording.questions[text] = Question(formula, self._answers[text])
        return self._answers[text]

    def on_wait(self, reason: str) -> None:
        self._refuse(reason)

    def on_operator(self, function: Function, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
        source = uploaded(function, args, kwargs)
        if source is None or source.numel() != 1:
            return function(*args, **kwargs)
        # A copy from the host cannot be captured, but a number can go into a kernel's arguments.
        if function in (torch.tensor, torch.as_tensor):
            blank = torch.empty_like(source, device=kwargs["device"])
        else:
            blank = function(source.new_empty(0), *args[1:], **kwargs).new_empty(source.shape)
        return function(*args, **kwargs) if blank.is_cpu else blank.fill_(source.item())

    def _guarantees(self, test: Function, *args: Any) -> bool:
        with self.paused():
            formula = self.origins.formula(test, args, {})
            return formula is not None and not self._changed_inputs() and self.on_question(formula)

    def _changed_inputs(self) -> list[int]:
        pairs = enumerate(zip(self.inputs, self._input_versions, strict=True))
        return [at for at, (each, before) in pairs if questions.version(each) != before or id(each) in self.exposed]

    def _alias(self, tensor: Tensor) -> Tensor:
        return self.pool.alias(tensor) if self.is_on_device(tensor) else tensor.detach()

    def _refuse(self, reason: str) -> NoReturn:
        self._refusal = refusal.here(reason)
        raise refusal.of(self._refusal)

    def _end_graph(self) -> None:
        if graph := self.pool.end():
            places = list(self._read.values())
            self.recording.actions.append(_with_gradients(places, graph) if places else graph)
        before, self._versions = self._versions, list(map(questions.version, self.parameters))
        if changed := list(itertools.compress(self.parameters, map(operator.ne, before, self._versions))):
            # An optimizer's master weights follow a parameter by its version.
            self.recording.actions.append(functools.partial(torch.autograd.graph.increment_version, changed))
        self.recording.actions += self._after_graph
        self._after_graph = []
        self._read = {key: pair for key, pair in self._read.items() if key in self._places}

    def _drop_gradients(self, leaves: list[Tensor]) -> None:
        for leaf in leaves:
            if self._places.pop(id(leaf), None) is not None:
                self._dropped.append(leaf.grad)
                leaf.grad = None

    def _fetch_products(self, involved: list[Any]) -> None:
        for optimizer, name in self.findings.products:
            if any(optimizer is each for each in involved):
                place = torch.empty_like(getattr(optimizer, name))
                self.note_made(place)
                self._undo.enter_context(members.replaced(optimizer, name, place))
                self.recording.actions.append(functools.partial(_fetch, place, optimizer, name))


def _with_gradients(places: list[tuple[Tensor, Tensor]], graph: Action) -> Action:
    def replay() -> None:
        with gradients.borrowed(places):
            graph()

    return replay


def _fetch(place: Tensor, owner: Any, name: str) -> None:
    place.copy_(getattr(owner, name))


class _Announcement:
    """DDP's forward without its model: it shares the buffers, and readies the reducer for the next backward."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.ddp = ddp
        self.is_unsynchronised = not ddp.require_backward_grad_sync
        self.is_grad_enabled = torch.is_grad_enabled()
        self.reached: list[Tensor] = []

    def __call__(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(members.replaced(self.ddp.module, "forward", self._result))
            stack.enter_context(torch.set_grad_enabled(self.is_grad_enabled))
            if self.is_unsynchronised:
                stack.enter_context(self.ddp.no_sync())
            self.ddp.forward(None)

    def _result(self, _: None) -> Tensor | None:
        """From this DDP learns which parameters are unused."""
        return gradients.Emit.apply(None, *self.reached) if self.ddp.find_unused_parameters and self.reached else None
