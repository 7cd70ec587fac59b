"""Finds out what a small module or function computes, by tracing it on probe inputs.

A trace may use only smooth arithmetic, and may not branch on a value, a size or the training mode. Such a computation
cannot agree with a pattern's formula on probes of many magnitudes and yet differ elsewhere, as a clamp could.
"""

import contextlib
import functools
import operator
import random
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from apex import _torch
from apex._fuse import guards, sources
from apex._fuse.sources import Mismatch, Sources, Watch
from apex._ops.capture import is_capturing

Match = TypeVar("Match")

#: A probe's sizes in the dimensions that a pattern leaves free.
FREE_SIZES = (3, 5, 7, 2, 2, 2, 2, 2)
#: Its widths, where those are free too.
FREE_WIDTHS = (24, 40)
_MOVES = """alias as_strided cat clone copy_ empty empty_like expand lift_fresh permute repeat repeat_interleave
    scalar_tensor select slice split split_with_sizes squeeze stack t _to_copy transpose unbind _unsafe_view unsqueeze
    view _reshape_alias"""
_ARITHMETIC = "add add_ div div_ mul mul_ neg pow reciprocal rsub sub sub_"
# What a trace may learn of a tensor, beside its sizes. Each is the same for all the calls that share a match.
_FACTS = "dim ndim ndimension dtype device is_cuda is_cpu is_floating_point is_nested layout __setitem__"


def most_telling(reasons: Iterable[str]) -> str | None:
    """A probe of the wrong shape only fails."""
    return min(reasons, key=lambda reason: "fails" in reason, default=None)


class Trace(NamedTuple):
    result: Any
    calls: list[tuple[str, tuple[Any, ...]]]  # each operator that does more than move data, with its arguments

    def constants(self) -> list[float]:
        return [argument for _, arguments in self.calls for argument in arguments if type(argument) is float]


def trace(function: Callable[[], Any], operators: str = "", free: Sequence[int] = FREE_SIZES) -> Trace:
    """Raises `Mismatch` before any operator runs that is neither arithmetic nor among `operators`."""
    recorder, state = _Recorder({*_ARITHMETIC.split(), *operators.split()}), random.getstate()
    try:
        with recorder, _Watcher(free):
            result = function()
    except TypeError as error:
        raise Mismatch("it takes other arguments") from error
    except Exception as error:
        raise Mismatch(f"it fails on a probe, with {type(error).__name__}") from error
    finally:
        drew = random.getstate() != state
        random.setstate(state)
    if drew:
        raise Mismatch("it draws random numbers")
    return Trace(result, recorder.calls)


class _Recorder(_torch.DispatchMode):
    def __init__(self, allowed: set[str]) -> None:
        super().__init__()
        self.allowed, self.moves = allowed, _MOVES.split()
        self.calls: list[tuple[str, tuple[Any, ...]]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        if not torch.is_grad_enabled():
            raise Mismatch("it has a gradient of its own")
        if name in self.allowed and not (kwargs and kwargs.get("rounding_mode")):
            self.calls.append((name, args))
        elif name not in self.moves:
            raise Mismatch("it branches on data" if name == "_local_scalar_dense" else f"it also uses {name}")
        result = op(*args, **(kwargs or {}))
        if name == "_to_copy" and args[0].is_floating_point() and not result.is_floating_point():
            raise Mismatch("it rounds to integers")
        return result


class _FreeSize(int):
    """A size, or a number made from one, that may be used but not tested."""

    __hash__ = int.__hash__


class _FreeNumber(float):
    __hash__ = float.__hash__


def _refuse_branch(*_: Any) -> NoReturn:
    raise Mismatch("it branches on its input's size")


def _stay_free(size: Any, name: str, other: Any) -> Any:
    result = getattr(type(size).__base__, name)(size, other)
    return result if result is NotImplemented else (_FreeSize if type(result) is int else _FreeNumber)(result)


for _kind in (_FreeSize, _FreeNumber):
    for _name in ("lt", "le", "gt", "ge", "eq", "ne", "bool", "int"):
        setattr(_kind, f"__{_name}__", _refuse_branch)
    for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "mod", "floordiv", "truediv", "rtruediv", "pow"):
        setattr(_kind, f"__{_name}__", functools.partialmethod(_stay_free, f"__{_name}__"))


class _Watcher(TorchFunctionMode):
    """Of all that leaves a tensor for Python, where a branch could depend on it."""

    def __init__(self, free: Sequence[int]) -> None:
        super().__init__()
        self.free = free

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(function)
        if name == "__len__" or (name == "__getitem__" and self._is_bounded(*args)):
            _refuse_branch()
        result = function(*args, **(kwargs or {}))
        if type(result) is torch.Size:
            return torch.Size([_FreeSize(size) if size in self.free else size for size in result])
        if name in ("numel", "size"):
            return _FreeSize(result) if name == "numel" or result in self.free else result
        is_of_tensor = args and isinstance(args[0], Tensor)
        if is_of_tensor and name not in _FACTS.split() and not isinstance(next(iter(_torch.leaves(result))), Tensor):
            raise Mismatch(f"it also uses {name}")
        return result

    def _is_bounded(self, x: Tensor, index: Any) -> bool:
        """Whether a slice with a fixed bound would cut a larger input."""
        parts = [part for part in (index if isinstance(index, tuple) else (index,)) if part is not None]
        skip = next((at for at, part in enumerate(parts) if part is ...), len(parts))
        sizes = [*x.shape[:skip], 0, *x.shape[x.dim() - len(parts[skip + 1 :]) :]]
        return any(
            type(bound) is int and size in self.free and abs(bound) >= size
            for part, size in zip(parts, sizes, strict=False)
            if isinstance(part, slice)
            for bound in (part.start, part.stop)
        )


def name_of(function: Any) -> str:
    """Of an operator or a tensor's property, as `__torch_function__` gets it."""
    return getattr(function.__self__ if is_property(function) else function, "__name__", "an operator")


def is_property(function: Any) -> bool:
    return getattr(function, "__name__", None) == "__get__"


class Probes:
    """Seeded random tensors, from a generator of their own."""

    def __init__(self, device: torch.device) -> None:
        self.device = torch.device("cpu") if device.type == "meta" else device
        self._generator = torch.Generator("cpu").manual_seed(0)

    def normal(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu").to(self.device, dtype)

    def inputs(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Iterator[Tensor]:
        """In fp32, from values that only an epsilon hides to those that only a cap does."""
        for scale in (1e-4, 1e-2, 1.0, 4.0, 1e4) if dtype == torch.float32 else (1.0,):
            yield ((self.normal(shape) + 0.5) * scale).to(dtype)


def agrees(result: Any, expected: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    """To the rounding of `dtype`."""
    if type(result) is not Tensor or result.shape != expected.shape or not result.is_floating_point():
        return False
    tolerance = max(2e-6, 4 * torch.finfo(dtype).eps)
    return bool((result.double() - expected.double()).norm() <= tolerance * expected.double().norm())


def narrowest(device: torch.device, *dtypes: torch.dtype) -> torch.dtype:
    """The dtype whose rounding shows in a result, under the present autocast."""
    if torch.is_autocast_enabled(device.type):
        dtypes += (torch.get_autocast_dtype(device.type),)
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def in_fp32(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False)


def attempt(find: Callable[..., Match], *args: Any) -> Match | str:
    """`find`'s match or its reason, out of sight of whatever watches the caller's operators."""
    with _torch.without_dispatch_modes(), torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return find(*args)
        except Mismatch as reason:
            return str(reason)


class Subject:
    """A module without children, to be traced on a copy with other tensors. It notes the attributes that are read."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        own = {name: value for name, value in vars(module).items() if isinstance(value, Tensor)}
        self.tensors = own | {name: value for name, value in _torch.own_tensors(module).items() if value is not None}
        self.read: set[str] = set()
        self.sources = Sources()

    def trace(self, x: Tensor, tensors: dict[str, Tensor], operators: str, has_width: bool = False) -> Trace:
        copy = object.__new__(_watching(guards.original_of(type(self.module))))
        given = {**vars(self.module), **_torch.own_tensors(self.module), **tensors, "_apex_subject": self}
        given.pop("forward", None)
        vars(copy).update(given)
        before = x.clone()
        result = trace(lambda: copy.forward(x), operators, FREE_SIZES if has_width else FREE_SIZES + FREE_WIDTHS)
        if not torch.equal(x, before):
            raise Mismatch("it changes its input")
        return result


@functools.cache
def _watching(original: Any) -> Any:
    if guards.reads_its_class(original.forward):
        raise Mismatch(guards.READS_CLASS)

    def read(self: Any, name: str) -> Any:
        if name == "training":
            raise Mismatch("it branches on the training mode")
        if not name.startswith("__"):
            own = vars(self)
            own["_apex_subject"].read.add(name)  # even if it is absent
            # A method may call its parent's.
            for home in [own] if name in own else map(vars, original.__mro__):
                if not isinstance(home.get(name), Tensor):
                    own["_apex_subject"].sources.add(name, home.get(name))
        return object.__getattribute__(self, name)

    def write(self: Any, name: str, value: Any) -> None:
        raise Mismatch(f"it sets {name}")

    return guards.subclass(original, {"__getattribute__": read, "__setattr__": write})


class Matcher(Generic[Match]):
    """Remembers what `find` says of a class, for each value of what its trace read and each kind of input."""

    def __init__(self, find: Callable[[Subject, Any], Match]) -> None:
        self._find = find
        self._read: dict[type, tuple[str, ...]] = {}
        self._known: dict[Hashable, tuple[Match | str, list[Watch]]] = {}

    def __call__(self, module: nn.Module, x: Any, autocast: torch.dtype | None) -> Match | str:
        """x has an input's `ndim`, `dtype` and `device`."""
        kind, situation = guards.original_of(type(module)), (x.ndim, x.dtype, x.device, autocast)
        found, watches = self._known.get(
            (situation, _configuration(module, kind, self._read.get(kind, ()))), (None, [])
        )
        if found is None or not sources.hold(watches):
            if is_capturing(x.device):  # probes cannot be compared then
                return "a CUDA graph is being captured"
            subject = Subject(module)
            found = attempt(self._find, subject, x)
            names = self._read[kind] = tuple(sorted({*self._read.get(kind, ()), *subject.read, *subject.tensors}))
            self._known[situation, _configuration(module, kind, names)] = (found, subject.sources.watches)
        return found


_describe = operator.attrgetter("dtype", "shape")


def _configuration(module: nn.Module, kind: Any, names: tuple[str, ...]) -> Hashable:
    own, tensors = vars(module), _torch.own_tensors(module)
    values = [kind, kind.forward, len(tensors)]
    for name in names:
        value = tensors[name] if name in tensors else own[name] if name in own else getattr(kind, name, None)
        if name == "forward" or type(value).__hash__ is None:
            value = None
        values.append(_describe(value) if isinstance(value, Tensor) else value)
    return tuple(values)


def full_shape(parameter: Tensor) -> tuple[int, ...]:
    """Between calls, DeepSpeed's ZeRO-3 leaves a parameter empty."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))
