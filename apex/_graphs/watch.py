"""A real, eager call that looks for whatever a replay would get wrong."""

import functools
import operator
import random
import sys
import traceback
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from apex._graphs import questions, refusal, state, trees
from apex._graphs.members import HELPERS, Members
from apex._graphs.observer import READS_VALUE, Function, Observer, uploaded
from apex._graphs.questions import Formula
from apex._graphs.refusal import Refusal
from apex._step import holders

ON_THE_HOST = "uses a tensor that is on the CPU; move it to the GPU before the call"
#: Their code asks whether it is being captured, and does without its reads if so.
_CAPTURE_AWARE = ("apex", "transformers")


@dataclass
class Findings:
    """What a capture needs to know in advance."""

    state: Hashable = None
    #: None if the call never used a GPU.
    device: torch.device | None = None
    refusal: Refusal | None = None
    strangers: list[Tensor] = field(default_factory=list)
    #: The attributes in which optimizers leave a new tensor at each step, such as a gradient norm.
    products: set[tuple[Optimizer, str]] = field(default_factory=set)
    #: The `zero_grad` calls that came before any use of a gradient, and any question.
    first_calls: list[Callable[[], Any]] = field(default_factory=list)
    has_backward: bool = False
    #: The tests of apex's ops that follow from the inputs, by their text.
    tests: dict[str, Formula] = field(default_factory=dict)
    #: For a model: the results that a gradient came back through.
    differentiated: set[int] = field(default_factory=set)
    #: Whether a graph that is still there was captured from these.
    are_spent: bool = False


class Watch(Observer):
    def __init__(self, device_type: str, known: Members, inputs: Sequence[Tensor]) -> None:
        super().__init__(device_type, known, inputs)
        self.findings = Findings()
        self._may_clear_first = True
        self._versions = list(map(questions.version, inputs))
        self._devices = {tensor.device for tensor in inputs}
        self._helpers = known.of_kind(HELPERS)
        self._settings: list[Any] = []

    def run(self, function: Function, args: Any, kwargs: Any) -> Any:
        arguments, _ = trees.describe((args, kwargs))
        generators = self._host_generators()
        with self.observing():
            self._mark_settings()
            result = trees.computed(function(*args, **kwargs))
            self._check_settings()
        try:
            self.note_used(trees.describe(result)[1])
            if trees.describe((args, kwargs))[0] != arguments:
                raise Refusal("it changes an object that it is given, which a replay would not; change a copy")
            if self._host_generators() != generators:
                raise Refusal("it draws random numbers on the CPU; draw them on the GPU, or pass them in as a tensor")
        except Refusal as found:
            self.refuse(refusal.of(found))
        self._conclude()
        return result

    def refuse(self, reason: Refusal) -> None:
        self.findings.refusal = self.findings.refusal or reason

    def parted_input(self, known: Sequence[Tensor]) -> Refusal | None:
        """A graph works on copies of its inputs, which must not part from memory that it reaches in another way."""
        trained = {state.memory_of(param) for group in self._tables() for param in group["params"]}
        others = list(map(state.memory_of, (*known, *self.inputs)))
        for tensor, version in zip(self.inputs, self._versions, strict=True):
            memory, is_changed = state.memory_of(tensor), questions.version(tensor) != version
            if tensor.numel() and memory in trained:
                return Refusal("an optimizer updates one of its arguments; make that an nn.Parameter")
            if tensor.numel() and (is_changed or id(tensor) in self.exposed) and others.count(memory) > 1:
                return Refusal("it changes an argument that shares memory with another tensor; change a copy")
        return None

    def on_member(self, member: Any) -> None:
        if not self.is_paused and not isinstance(member, GradScaler) and any(member is each for each in self._helpers):
            kind = type(member).__name__
            self.refuse(refusal.here(f"steps a {kind} through a saved method; call `.step()` on the object itself"))
        self.members.add(member)

    def on_host_method(self, owner: Any, name: str, method: Function, /, *args: Any, **kwargs: Any) -> Any:
        if name == "forward":
            return method(*args, **kwargs)
        arguments = [*args, *kwargs.values()]
        for optimizer in filter(lambda each: isinstance(each, Optimizer), arguments):  # a scaler may skip its step
            self.members.add(optimizer)
        if any(map(callable, arguments)):
            self.refuse(refusal.here("gives the optimizer a closure; run forward and backward before `step()`"))
        self._check_settings()
        before = self._products()
        with self.unshadowed():
            result = method(*args, **kwargs)
            for place, tensor in self._products().items():
                if before.get(place) is not tensor and self.is_on_device(tensor):
                    self.findings.products.add(place)
                    self.note_made(tensor)
        self._mark_settings()
        self._may_clear_first &= name == "zero_grad"
        if self._may_clear_first:
            self.findings.first_calls.append(functools.partial(call_method, owner, name, args, kwargs))
        if result is not None:
            self.refuse(refusal.here(f"gets a result from `{name}`, which a replay cannot; call it outside the step"))
        return result

    def on_backward(self, backward: Callable[[], None]) -> None:
        self.findings.has_backward, self._may_clear_first = True, False
        self._check_settings()
        with self.unshadowed():  # hooks on parameters run at each replay too
            backward()
        self._mark_settings()

    def on_grad(self, access: Function, leaf: Tensor, *assigned: Tensor | None) -> Any:
        self._may_clear_first &= bool(assigned)
        return access(leaf) if access.__name__ != "__set__" else access(leaf, *assigned)

    def on_question(self, formula: Formula) -> None:
        self._may_clear_first &= not formula.reads_inputs  # the call that is captured may get another answer

    def on_test(self, test: Callable[..., bool], *args: Any) -> bool:
        with self.paused():
            if formula := self.origins.formula(test, args, {}):
                self.findings.tests[repr(formula)] = formula
                self.on_question(formula)
            return test(*args)

    def on_wait(self, reason: str) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        outside = (frame for frame in frames if not frame.f_globals.get("__name__", "").startswith(__package__))
        packages = (package for package in map(refusal.package_of, outside) if package != "torch")
        if next(packages, None) not in _CAPTURE_AWARE:
            self.refuse(refusal.here(reason))

    def on_operator(self, function: Function, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
        result = function(*args, **kwargs)
        if getattr(function, "__module__", None) == "torch.distributed.distributed_c10d":
            self.refuse(refusal.here("talks to other ranks; return the tensor, and reduce it outside the step"))
        elif type(result) is Tensor and result is not next(iter(operands), None):
            self._devices.add(result.device)
            source = uploaded(function, args, kwargs)
            if source is not None and source.numel() > 1 and not result.is_cpu:
                self.on_wait(ON_THE_HOST)
            elif function in (Tensor.to, Tensor.cpu) and self.is_on_device(args[0]) and not self.is_on_device(result):
                self.on_wait(READS_VALUE)
        return result

    def _products(self) -> dict[tuple[Optimizer, str], Tensor]:
        fields = ((each, vars(each)) for each in self._helpers if isinstance(each, Optimizer))
        return {(each, key): value for each, own in fields for key, value in own.items() if type(value) is Tensor}

    def _tables(self) -> list[dict[str, Any]]:
        optimizers = (each for each in self._helpers if isinstance(each, Optimizer))
        return [group for optimizer in optimizers for group in optimizer.param_groups]

    def _current_settings(self) -> list[Any]:
        tables = [*self._tables(), *map(vars, self._helpers)]
        return [holders.is_any_postponing(), *(value for table in tables for value in table.values())]

    def _mark_settings(self) -> None:
        for group in self._tables():  # equal numbers of our own, so that assigning the same rate again shows too
            group.update({key: value * 1.0 for key, value in group.items() if type(value) is float})
        self._settings = self._current_settings()

    def _check_settings(self) -> None:
        now = self._current_settings()
        if len(now) != len(self._settings) or any(map(operator.is_not, now, self._settings)):
            cure = "do that outside the step; for a rate, use a scheduler from torch.optim.lr_scheduler"
            fault = "it sets an optimizer's rate or another setting, itself or by a method other than `step`"
            self.refuse(Refusal(f"{fault}, which a replay would not; {cure}"))

    def _host_generators(self) -> list[Any]:
        states: list[Any] = [random.getstate()]
        if numpy := sys.modules.get("numpy.random"):
            _, key, *position = numpy.get_state()
            states += [key.tobytes(), position]
        if self.device_type != "cpu":
            states.append(torch.get_rng_state().tolist())
        return states

    def _conclude(self) -> None:
        findings = self.findings
        findings.strangers = [each for each in self.strangers.values() if each.layout == torch.strided]
        devices = {device for device in self._devices if device.type == self.device_type}
        findings.device = next(iter(devices), None)
        if len(devices) > 1:
            self.refuse(Refusal("it uses several GPUs; give each process one, with DistributedDataParallel"))
        if not all(self.is_on_device(each) or not each.numel() for each in (*self.inputs, *findings.strangers)):
            self.refuse(Refusal(f"it {ON_THE_HOST}"))


def call_method(owner: Any, name: str, args: Any, kwargs: Any) -> None:
    getattr(owner, name)(*args, **kwargs)


def obstacle(known: Members) -> Refusal | None:
    """What rules out a graph whatever the call does."""
    if any(hasattr(optimizer, "_amp_stash") for optimizer in known.of_kind(Optimizer)):
        return Refusal("apex.amp decides on the host at every step; use torch.autocast and torch.amp.GradScaler")
    if any(hasattr(optimizer, "_is_in_fp16_optimizer") for optimizer in known.of_kind(Optimizer)):
        return Refusal("FP16_Optimizer decides on the host at every step; use torch.autocast and torch.amp.GradScaler")
    for module in known.of_kind(nn.Module):
        tensors = (*module.parameters(recurse=False), *module.buffers(recurse=False))
        odd = next((type(each).__name__ for each in tensors if type(each) not in trees.TENSORS), None)
        if odd == "DTensor" or any(
            kind.__module__.startswith("torch.distributed.fsdp") for kind in type(module).__mro__
        ):
            return Refusal("FSDP and DTensors move parameters during the step; use DistributedDataParallel")
        if odd:
            return Refusal(f"a {type(module).__name__} holds a {odd}, whose state cannot be seen; use plain tensors")
    return None
