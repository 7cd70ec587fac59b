"""Chooses what each call does: replay a graph, capture one, be watched, or just run."""

import collections
import contextlib
import math
import sys
import threading
import traceback
import warnings
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from apex import _torch
from apex._graphs import pool, questions, refusal, state, trees, variables
from apex._graphs.gradients import Loans
from apex._graphs.members import Members
from apex._graphs.observer import Function
from apex._graphs.recorder import Recorder, Recording
from apex._graphs.refusal import Refusal
from apex._graphs.watch import Findings, Watch, obstacle
from apex._ops import small

#: The most recordings that one function or model keeps.
LIMIT = 32
#: A kind of call is worth a graph at its third appearance within this many calls. So many without a replay free all.
WINDOW = 64
#: Calls before an unused recording makes way for another, and before a refusal is reconsidered.
PATIENCE = 256
#: Watched calls of one kind that may pass without leading to a graph that lasts.
ATTEMPTS = 8

_running = threading.local()
#: Watching and capturing patch classes for a while, so threads take turns.
_observing = threading.Lock()


class Call(NamedTuple):
    function: Function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Tensor]


def may_capture() -> bool:
    """False without a GPU, and inside another capture, a compiler or a transform."""
    return (
        not torch.compiler.is_compiling()
        and pool.Pool.is_available()
        and not getattr(_running, "is_inside", False)
        and not _torch.is_transforming()
        and not pool.Pool.is_capturing()
    )


@contextlib.contextmanager
def without_inner_graphs() -> Iterator[None]:
    before, _running.is_inside = getattr(_running, "is_inside", False), True
    try:
        with small.as_if_captured():
            yield
    finally:
        _running.is_inside = before


class Chooser:
    """An entry says how its calls are watched, captured and replayed."""

    #: Whether the caller may need the tensors that a call appends to a list.
    needs_logs = False

    def __init__(self, name: str) -> None:
        self.name = name
        self.loans = Loans()
        self.members = Members()
        self.recordings: list[Recording] = []
        self._pool: pool.Pool | None = None
        self._snapshot: state.Snapshot | None = None
        self._given: list[Any] = []  # functions, classes and opaque objects in the arguments; their variables count too
        self._culprit = "a variable"
        self._calls = 0
        self._recent: collections.deque[int] = collections.deque(maxlen=WINDOW)
        self._findings: dict[tuple[Hashable, Hashable], Findings] = {}  # by kind and state
        self._attempts: dict[Hashable, int] = {}
        self._eager_until: dict[Hashable, float] = {}
        self._said: set[str] = set()

    def watch(self, watch: Watch, call: Call) -> Any:
        raise NotImplementedError

    def record(self, recorder: Recorder, call: Call) -> None:
        raise NotImplementedError

    def replay(self, recording: Recording, call: Call) -> Any:
        raise NotImplementedError

    def is_complete(self, findings: Findings) -> bool:
        return True

    def run(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with without_inner_graphs():
            self._calls += 1
            try:
                arguments, tensors = trees.describe((args, kwargs))
            except Refusal as reason:
                self._say(reason)
            else:
                # A parameter is used where it lies, and any other tensor is copied in.
                inputs = [each for each in tensors if type(each) is not nn.Parameter]
                kind = arguments, _sharing(tensors), state.settings(pool.Pool.device_type)
                return self._choose(kind, Call(function, args, kwargs, inputs))
            return self._run_eagerly(Call(function, args, kwargs, []))

    def make_room(self) -> None:
        """Frees the graphs if they have gone out of use, or leave too little memory for an eager call."""
        if self._pool is not None:
            last_replay = max((each.last_call for each in self.recordings), default=-WINDOW)
            if self._calls - last_replay >= WINDOW or self._pool.is_in_the_way():
                self.release()

    def release(self) -> None:
        self.loans.reclaim()
        self.recordings, self._pool = [], None
        for findings in self._findings.values():
            findings.are_spent = False

    def forget(self) -> None:
        self.release()
        self.members, self._snapshot, self._given = Members(), None, []
        self._findings.clear()

    def _choose(self, kind: Hashable, call: Call) -> Any:
        self._recent.append(hash(kind))
        # The first kind is most likely the only one, so it is watched sooner.
        is_frequent = self._recent.count(self._recent[-1]) >= (2 if self._calls == 2 else 3)
        is_wanted = is_frequent and self._calls >= self._eager_until.get(kind, 0)
        if not is_wanted and not any(each.kind == kind for each in self.recordings):
            return self._run_eagerly(call)
        now = self._read_state()
        if recording := self._find(kind, now, call):
            return self._replay(recording, call)
        if not is_wanted or not self._has_place() or not _observing.acquire(blocking=False):
            return self._run_eagerly(call)
        try:
            findings = self._findings.get((kind, now))
            if findings and not findings.are_spent and self.is_complete(findings):
                return self._capture(kind, findings, call)
            return self._watch(kind, now, call)
        finally:
            _observing.release()

    def _read_state(self) -> Hashable | None:
        if self._snapshot is None:
            return None
        now = self._snapshot.read()
        self._culprit = self._snapshot.culprit
        if now is None:
            self.forget()
        return now

    def _find(self, kind: Hashable, now: Hashable, call: Call) -> Recording | None:
        answers: dict[str, bool] = {}
        for recording in [each for each in self.recordings if each.kind == kind and each.state == now]:
            if state.fingerprint(recording.strangers) != recording.fingerprint:
                self.forget()
                return None
            if questions.hold(recording.questions, call.inputs, answers) and self._prepare(recording):
                return recording if self.recordings else None
        return None

    def _prepare(self, recording: Recording) -> bool:
        """Leaves no recordings if their pool is lost."""
        for action in recording.first_calls:
            action()
        if any(leaf.grad is not None for leaf in recording.without_grad):
            return False
        if not self.loans.reclaim():
            self.release()
        return True

    def _has_place(self) -> bool:
        if len(self.recordings) >= LIMIT:
            oldest = min(self.recordings, key=lambda each: each.last_call)
            if self._calls - oldest.last_call < PATIENCE:
                return False
            self.recordings.remove(oldest)
        return True

    def _run_eagerly(self, call: Call) -> Any:
        self.make_room()
        return call.function(*call.args, **call.kwargs)

    def _replay(self, recording: Recording, call: Call) -> Any:
        recording.last_call = self._calls
        recording.replays += 1
        if recording.replays == ATTEMPTS:
            self._attempts.pop(recording.kind, None)
        with torch.no_grad():
            for place, tensor in zip(recording.inputs, call.inputs, strict=True):
                place.copy_(tensor)
        result = self.replay(recording, call)
        for number in recording.written:
            call.inputs[number].detach().copy_(recording.inputs[number])
        return result

    def _watch(self, kind: Hashable, before: Hashable | None, call: Call) -> Any:
        self.make_room()
        attempts = self._attempts.pop(kind, 0) + 1
        if attempts > ATTEMPTS:
            cure = "pass what changes to it as a tensor, or change a tensor in place"
            self._refuse(kind, Refusal(f"{self._culprit} keeps changing between calls; {cure}"))
            return self._run_eagerly(call)
        _put(self._attempts, kind, attempts)
        known = self.members.ids()
        watch = Watch(pool.Pool.device_type, self.members, call.inputs)
        result = self.watch(watch, call)
        findings = watch.findings
        given = [each for each in _leaves(kind) if variables.matters(each) and each not in self._given]
        if findings.device and (reason := obstacle(self.members)):
            self._refuse(kind, reason)
        elif self._snapshot is None or given or self.members.ids() - known:  # so this call was not seen whole
            self.release()
            self._findings.clear()
            self._given += given
            self._snapshot = state.Snapshot([call.function, *self._given], self.members, self.needs_logs)
        elif findings.device is None:
            _put(self._eager_until, kind, self._calls + PATIENCE)
        elif reason := findings.refusal or watch.parted_input(self._snapshot.tensors) or self._side_effect(before):
            self._refuse(kind, reason)
        else:
            findings.state = before
            _put(self._findings, (kind, before), findings)
        return result

    def _side_effect(self, before: Hashable) -> Refusal | None:
        assert self._snapshot is not None
        if self._snapshot.read() == before:
            return None
        cure = "do that outside the step, or change a tensor in place"
        return Refusal(f"it changes {self._snapshot.culprit}, and Python does not replay; {cure}")

    def _capture(self, kind: Hashable, findings: Findings, call: Call) -> Any:
        assert findings.device is not None
        assert self._snapshot is not None
        for action in findings.first_calls:
            action()
        # Small graphs fit into a large one's memory, but not the other way round.
        is_largest = all(_size(call.inputs) > _size(each.inputs) for each in self.recordings)
        if not self.loans.reclaim() or is_largest or (self._pool and self._pool.device != findings.device):
            self.release()
        self._pool = self._pool or pool.Pool(findings.device)
        recorder = Recorder(self._pool, self.members, call.inputs, findings)
        args, kwargs = trees.substitute((call.args, call.kwargs), call.inputs, recorder.recording.inputs)
        recording, reason = recorder.recording, None
        try:
            self.record(recorder, Call(call.function, args, kwargs, recording.inputs))
            if not self._prepare(recording):
                raise Refusal("it uses a gradient that an earlier call left; clear gradients with `zero_grad()`")
        except torch.OutOfMemoryError:
            reason = Refusal("its graph does not fit in the GPU's memory; use a smaller batch")
        except Exception as error:
            reason = refusal.of(error)
        if reason:
            del recorder, recording
            self.release()
            result = self._run_eagerly(call)  # an error that is the step's own is raised here
            self._refuse(kind, reason, math.inf)
            return result
        if recorder.new_strangers(self._snapshot.tensors):
            reason = Refusal("it takes a new tensor from elsewhere at each call; pass that as an argument")
        reason = reason or self._side_effect(findings.state)
        del recorder
        recording.kind, recording.state, findings.are_spent = kind, findings.state, True
        self.recordings.append(recording)
        result = self._replay(recording, call)  # whatever the reason, it is right for this call
        pool.Pool.trim()
        if reason:
            self.release()
            self._refuse(kind, reason, math.inf)
        return result

    def _refuse(self, kind: Hashable, reason: Refusal, calls: float = PATIENCE) -> None:
        _put(self._eager_until, kind, self._calls + calls)
        self._attempts.pop(kind, None)
        self._findings = {key: findings for key, findings in self._findings.items() if key[0] != kind}
        self._say(reason)

    def _say(self, reason: Refusal) -> None:
        if (text := str(reason)) not in self._said:
            self._said.add(text)
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            level = next(
                (at for at, each in enumerate(frames, 1) if refusal.package_of(each) not in ("apex", "torch")), 1
            )
            warnings.warn(f"{self.name} runs without a CUDA graph: {text}", stacklevel=level)


def _sharing(tensors: list[Tensor]) -> tuple[int, ...]:
    """For each tensor, the first one that has the same memory; for a parameter, which it is."""
    firsts: dict[int, int] = {}
    return tuple(
        id(each) if type(each) is nn.Parameter else firsts.setdefault(state.memory_of(each), number)
        for number, each in enumerate(tensors)
    )


def _leaves(kind: Any) -> list[Any]:
    return [leaf for part in kind for leaf in _leaves(part)] if isinstance(kind, tuple) else [kind]


def _size(tensors: list[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _put(table: dict[Any, Any], key: Hashable, value: Any) -> None:
    """Sets an entry, and drops the oldest of too many."""
    table[key] = value
    if len(table) > 2 * LIMIT:
        del table[next(iter(table))]
