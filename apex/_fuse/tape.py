"""A tape collects the layers that a module's code calls, and computes them together when a value is needed.

Its slots hold real tensors and constants, and its nodes say how to fill the rest. Until then the module's code gets a
`Pending` in each result's place. Only rewritten code ever holds one: see rewrite.py.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from apex import _torch
from apex._native import KERNEL_DTYPES
from apex._ops.backend import PLAIN_TYPES

#: A step, the slots that it reads, and those that it fills. Slot 0 holds None.
Node = tuple[Any, tuple[int, ...], tuple[int, ...]]
#: Takes the tape and a call's arguments. It records the call, or returns NotImplemented to have it made as usual.
Handler = Callable[..., Any]

#: By the function or tensor method that they stand for. The patterns fill it.
HANDLERS: dict[Any, Handler] = {}


def handles(*functions: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


class Pending:
    """A tensor to come. Whatever no handler records makes the tape run, and then happens to the real tensor."""

    __slots__ = ("__weakref__", "dtype", "is_ordered", "shape", "slot", "tape", "value")

    def __init__(self, tape: "Tape", slot: int, shape: torch.Size, dtype: torch.dtype, is_ordered: bool) -> None:
        self.tape, self.slot, self.shape, self.dtype = tape, slot, shape, dtype
        self.is_ordered = is_ordered  # whether its strides will fall from the first dimension to the last
        self.value: Any = None  # once the tape has run: the tensor, or a function that computes it

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> torch.device:
        return self.tape.device

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def tensor(self) -> Tensor:
        if self.value is None:
            self.tape.run()
        if not isinstance(self.value, Tensor):
            self.value = self.value()
        return self.value

    def fill(self, value: Tensor | Callable[[], Tensor]) -> None:
        self.value = value
        if isinstance(value, Tensor):
            del self.shape  # the tensor's own from now on, which may be changed in place

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Reached by `tensor + pending` and the like."""
        tape = pending_in((args, kwargs))[0].tape
        return tape.record_or_call(function, args, kwargs or {})


def _method(name: str, recorded_as: Any) -> Callable[..., Any]:
    def method(self: Pending, *args: Any, **kwargs: Any) -> Any:
        tape = self.tape
        if recorded_as and (result := HANDLERS[recorded_as](tape, self, *args, **kwargs)) is not NotImplemented:
            return result
        args, kwargs = tape.settle((args, kwargs))
        return getattr(self.tensor(), name)(*args, **kwargs)

    return method


_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor"
_OTHERS = "neg pos invert lt le gt ge eq ne getitem setitem iter len bool contains repr format index"
for _name in [prefix + name for name in _BINARY.split() for prefix in ("", "r", "i")] + _OTHERS.split():
    if hasattr(Tensor, f"__{_name}__"):
        setattr(Pending, f"__{_name}__", _method(f"__{_name}__", None))
for _name in ("add", "mul"):
    for _prefix in ("", "r"):
        setattr(Pending, f"__{_prefix}{_name}__", _method(f"__{_prefix}{_name}__", getattr(Tensor, _name)))
for _name in ("view", "reshape", "transpose", "permute", "contiguous", "split", "chunk", "to", "type_as", "float"):
    setattr(Pending, _name, _method(_name, getattr(Tensor, _name)))


class Tape:
    """A subclass says how the nodes are computed."""

    #: Set by code that adds in place, perhaps to a tensor that a node would keep for backward.
    copies = False
    #: Set during a call that is given a sliding window: see patterns/window.py.
    window: Any = None

    def __init__(self, device: torch.device) -> None:
        self.device, self.kind = device, device.type
        #: For a tensor that an earlier run also returned: itself, its version then, and what the run returned.
        self.forwarded: dict[int, tuple[Tensor, int, Tensor]] = {}
        self.clear()

    def clear(self) -> None:
        self.values: list[Any] = [None]
        self.nodes: list[Node] = []
        self.handles: list[weakref.ref[Pending]] = []
        self.inputs: dict[int, int] = {}  # slots, by the id of a real activation
        self.originals: dict[int, Tensor] = {}  # those activations, by slot
        self.casts: dict[tuple[int, torch.dtype], int] = {}

    def run(self) -> None:
        """Gives each pending value that is still in use its tensor."""
        raise NotImplementedError

    @property
    def autocast(self) -> torch.dtype | None:
        return torch.get_autocast_dtype(self.kind) if torch.is_autocast_enabled(self.kind) else None

    def serves(self, tensor: Any) -> bool:
        return (
            type(tensor) in PLAIN_TYPES
            and tensor.dtype in KERNEL_DTYPES
            and tensor.device == self.device
            and tensor.layout is torch.strided
            and not tensor.is_nested
        )

    def take(self, x: Any) -> Any:
        """An activation as a node may read it, pending or real; None if none may."""
        if type(x) is Pending:
            if x.value is None:
                return x
            x = x.tensor()
        return x if self.serves(x) else None

    def slot_of(self, x: Any) -> int:
        """For what `take` returned."""
        if type(x) is Pending:
            return x.slot
        slot = self.inputs.get(id(x))
        if slot is None:
            source, version, alias = self.forwarded.get(id(x), (None, 0, x))
            is_current = source is x and _torch.version(x) == version
            slot = self.inputs[id(x)] = self.constant(alias if is_current else x)
            self.originals[slot] = x
        return slot

    def constant(self, value: Any) -> int:
        """A slot of its own for a parameter or an option."""
        if value is None:
            return 0
        self.values.append(value)
        return len(self.values) - 1

    def node(self, step: Any, inputs: tuple[int, ...], count: int = 1) -> tuple[int, ...]:
        first = len(self.values)
        outputs = (first,) if count == 1 else tuple(range(first, first + count))
        self.values += [None] * count
        self.nodes.append((step, inputs, outputs))
        return outputs

    def pending(self, slot: int, shape: Sequence[int], dtype: torch.dtype, is_ordered: bool = True) -> Pending:
        result = Pending(self, slot, shape if type(shape) is torch.Size else torch.Size(shape), dtype, is_ordered)
        self.handles.append(weakref.ref(result))
        return result

    def record(
        self, step: Any, inputs: tuple[int, ...], shape: Sequence[int], dtype: torch.dtype, is_ordered: bool = True
    ) -> Pending:
        """`node` and `pending`, for one output."""
        slot = len(self.values)
        self.values.append(None)
        self.nodes.append((step, inputs, (slot,)))
        result = Pending(self, slot, shape if type(shape) is torch.Size else torch.Size(shape), dtype, is_ordered)
        self.handles.append(weakref.ref(result))
        return result

    def settle(self, value: Any) -> Any:
        """Runs the tape, and returns `value` with tensors in place of what was pending."""
        if self.nodes:
            self.run()
        return _real(value)

    def item(self, value: Any, container: Any) -> Any:
        """What to store in the container. A plain dict runs no code for it."""
        if type(container) is dict and not pending_in((value,)):
            return value
        return self.settle(value)

    def share(self, value: Any) -> None:
        """Makes sure that a value is in another autograd node than its readers: see escapes.py."""
        if self.nodes and any(each.value is None for each in pending_in((value,))):
            self.run()

    def record_or_call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        handler = HANDLERS.get(function)
        result = NotImplemented if handler is None else handler(self, *args, **kwargs)
        return self.call_as_usual(function, args, kwargs) if result is NotImplemented else result

    def call_as_usual(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The callee may change any tensor, random stream or mode, so all that was recorded before it runs first."""
        if self.nodes:
            self.run()
        return function(*_real(args), **(_real(kwargs) if kwargs else kwargs))


def is_ordered(x: Any) -> bool:
    """If so, an elementwise result is contiguous, in torch as in our kernels."""
    return x.is_ordered if type(x) is Pending else x.is_contiguous()


_HOLDERS = frozenset({Pending, tuple, list, dict})


def pending_in(values: Iterable[Any]) -> list[Pending]:
    """Among them, and in the containers that `_real` opens."""
    found = []
    for value in values:
        if type(value) is Pending:
            found.append(value)
        elif type(value) in _HOLDERS:
            found += pending_in(value.values() if type(value) is dict else value)
    return found


def _real(value: Any) -> Any:
    """Rewritten code can fill no other container without a call. A list or a dict stays the same object."""
    kind = type(value)
    if kind is Pending:
        return value.tensor()
    if kind is tuple:
        if not _HOLDERS.isdisjoint(map(type, value)):
            return tuple([_real(item) if type(item) in _HOLDERS else item for item in value])
    elif kind is list or kind is dict:
        for key, item in value.items() if kind is dict else enumerate(value):
            if type(item) in _HOLDERS and item is not value:
                value[key] = _real(item)
    return value
