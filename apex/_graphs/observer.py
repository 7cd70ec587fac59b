"""What watching a call and capturing it have in common: both see each of its operators and helpers."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from apex._graphs import members, trees
from apex._graphs.members import Members
from apex._graphs.questions import Formula, Origins
from apex._ops import capture

READS_VALUE = "reads a tensor's value on the host; return the tensor, and read it outside the step"
SHAPE_FROM_DATA = "makes a shape that depends on data; keep the shape fixed, with torch.where or a mask"

_QUESTIONS = frozenset(["__bool__", "__contains__", "is_nonzero", "equal", "allclose"])
_READS = _QUESTIONS | {
    "item",
    "tolist",
    "numpy",
    "__array__",
    "__int__",
    "__float__",
    "__index__",
    "__format__",
    "__repr__",
}
_SHAPED_BY_DATA = frozenset(["nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"])

Function = Callable[..., Any]


class _Mode(TorchFunctionMode):
    """One type for every observer. torch.compile guards on it, and cannot compile again during a capture."""

    def __init__(self, observer: "Observer") -> None:
        super().__init__()
        self.observer = observer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        return self.observer.see(func, args, kwargs or {})


class Observer:
    def __init__(self, device_type: str, known: Members, inputs: Sequence[Tensor]) -> None:
        self.device_type, self.members, self.inputs = device_type, known, inputs
        self.origins = Origins(inputs)
        #: The tensors that the call used, but neither made nor was given.
        self.strangers: dict[int, Tensor] = {}
        #: The ids of the tensors whose `.data` was taken.
        self.exposed: set[int] = set()
        self.is_paused = False
        self._made = {id(tensor): weakref.ref(tensor) for tensor in inputs}
        self._thread = threading.get_ident()
        self._shadows = contextlib.ExitStack()
        self._host_methods = [(owner, name, getattr(owner, name)) for owner, name in known.host_methods()]

    def on_member(self, member: Any) -> None:
        raise NotImplementedError

    def on_host_method(self, owner: Any, name: str, method: Function, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def on_backward(self, backward: Callable[[], None]) -> None:
        raise NotImplementedError

    def on_grad(self, access: Function, leaf: Tensor, *assigned: Tensor | None) -> Any:
        raise NotImplementedError

    def on_question(self, formula: Formula) -> Any:
        """A read on the host that is the same at every call, or a yes or no that follows from the inputs.

        Returns the answer, or None to have the tensor read.
        """
        raise NotImplementedError

    def on_test(self, test: Callable[..., bool], *args: Any) -> bool:
        """In place of a test that one of apex's ops makes of a tensor's values."""
        raise NotImplementedError

    def on_wait(self, reason: str) -> None:
        """Just before an operator that no graph can hold, mostly because it waits for the device."""
        raise NotImplementedError

    def on_operator(self, function: Function, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
        raise NotImplementedError

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        def notice(member: Any) -> None:
            if not torch.compiler.is_compiling() and self._is_own_thread():
                self.on_member(member)

        def zero_grad(module: nn.Module, *args: Any, **kwargs: Any) -> None:
            self._intercept(module, "zero_grad", functools.partial(plain_zero_grad, module), *args, **kwargs)

        plain_zero_grad = nn.Module.zero_grad
        with members.listening(notice), members.replaced(nn.Module, "zero_grad", zero_grad), self._shadows, _Mode(self):
            self._cast_shadows()
            with members.replaced(capture.current, "asks", self.on_test):
                yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    @contextlib.contextmanager
    def unshadowed(self) -> Iterator[None]:
        """For running a helper as it runs at a replay."""
        self._shadows.close()
        try:
            with self.paused():
                yield
        finally:
            self._cast_shadows()

    def note_made(self, result: Any) -> bool:
        """Returns whether the result holds a tensor."""
        tensors = _tensors_in([result])
        self._made.update((id(tensor), weakref.ref(tensor)) for tensor in tensors)
        return bool(tensors)

    def note_used(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            made = self._made.get(id(tensor))
            if (made is None or made() is not tensor) and type(tensor) in trees.TENSORS and tensor.grad_fn is None:
                self.strangers[id(tensor)] = tensor

    def is_on_device(self, tensor: Tensor) -> bool:
        return type(tensor) not in trees.TENSORS or tensor.device.type == self.device_type

    def see(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.is_paused or not self._is_own_thread():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        attribute = getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__", "__delete__") else None
        if attribute == "data":  # what is written through it leaves the tensor's version as it was
            self.origins.forget(args[0])
            self.exposed.add(id(args[0]))
            if name == "__set__" and args[0].data_ptr() != args[1].data_ptr():
                self.on_wait("gives a tensor other memory; change it in place, with `copy_`")
        elif attribute == "grad":
            if any(args[0] is each for each in self.inputs):
                self.on_wait("uses an argument's `.grad`; make that an nn.Parameter, or use torch.autograd.grad")
            grad = self.on_grad(func, args[0], *([None] if name == "__delete__" else args[1:]))
            self.note_made(grad)
            return grad
        if func in (Tensor.backward, torch.autograd.backward):
            return self.on_backward(functools.partial(func, *args, **kwargs))
        operands = _tensors_in([*args, *kwargs.values()])
        if name in _READS and any(map(self.is_on_device, operands)):
            formula = self.origins.formula(func, args, kwargs)
            is_yes_or_no = name in _QUESTIONS or (name == "item" and args[0].dtype == torch.bool)
            if formula and (is_yes_or_no or not formula.reads_inputs):
                answer = self.on_question(formula)
                return func(*args, **kwargs) if answer is None else answer
            self.on_wait(READS_VALUE)
        elif _is_shaped_by_data(name, operands, len(args) + len(kwargs)) and self.is_on_device(operands[0]):
            self.on_wait(SHAPE_FROM_DATA)
        result = self.on_operator(func, args, kwargs, operands)
        if result is None or name in _READS or isinstance(result, Tensor) or _tensors_in([result]):  # not for a shape
            self.note_used(operands)
            self.note_made(result)
        if name and name != "__get__":
            self.origins.note(func, args, kwargs, operands, result)
        return result

    def _is_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def _cast_shadows(self) -> None:
        for owner, name, method in self._host_methods:
            shadow = functools.partial(self._intercept, owner, name, method)
            self._shadows.enter_context(members.replaced(owner, name, shadow))

    def _intercept(self, owner: Any, name: str, method: Function, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_paused or not self._is_own_thread():
            return method(*args, **kwargs)
        return self.on_host_method(owner, name, method, *args, **kwargs)


def uploaded(function: Function, args: Any, kwargs: Any) -> Tensor | None:
    """The data on the host, if the operator may copy some to a device."""
    if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") is not None and args:
        is_from_python = not _tensors_in(args) and not kwargs.get("requires_grad")
        return torch.as_tensor(args[0], dtype=kwargs.get("dtype"), device="cpu") if is_from_python else None
    if (
        function in (Tensor.to, Tensor.cuda)
        and type(args[0]) is Tensor
        and args[0].is_cpu
        and not args[0].requires_grad
    ):
        return args[0]
    return None


def _tensors_in(values: Sequence[Any]) -> list[Tensor]:
    flat = (item for value in values for item in (value if isinstance(value, (tuple, list)) else (value,)))
    return [item for item in flat if isinstance(item, Tensor)]


def _is_shaped_by_data(name: str, operands: list[Tensor], arguments: int) -> bool:
    if name == "__getitem__":
        return any(index.dtype == torch.bool for index in operands[1:])
    return bool(operands) and (name in _SHAPED_BY_DATA or (name == "where" and arguments == 1))
