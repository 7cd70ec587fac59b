"""Checks lists of tensors once, then runs passes over them: natively where it can, in plain torch elsewhere."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from apex import _native
from apex._ops.multi_tensor import codes, layout
from apex._ops.multi_tensor.shards import Shards
from apex._ops.multi_tensor.table import (
    COMPANION,
    FIRST_STATE,
    Columns,
    Pass,
    Scalar,
    Table,
    owns_memory,
    positions_of_tensors,
)

_FLOATS = (*_native.KERNEL_DTYPES, torch.float64)
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class Outcome(NamedTuple):
    """What a pass's portable form makes of one row. It changes nothing itself."""

    stores: dict[int, Tensor]
    norms: Sequence[Tensor] = ()
    #: Tensors in which an inf or NaN sets the flag, as it does in a norm.
    judged: Sequence[Tensor] = ()


#: Takes a row, its position in the lists, and the pass's scalars.
Portable = Callable[[layout.Row, int, Iterator[Scalar]], Outcome]


class Kernel(NamedTuple):
    """A pass in both its forms."""

    number: Pass
    portable: Portable
    norms: int = 0


class _Run(NamedTuple):
    """Neighbouring rows that take the same route."""

    start: int
    stop: int
    device: torch.device
    native: bool
    table: Table | None  # a native run without one is a single row that needs lining up


def outside_graphs(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Runs `function` without autograd, and eagerly under torch.compile, whose tracer has no addresses to read."""

    def run(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if not torch.is_grad_enabled():
            return function(*args, **kwargs)
        with torch.set_grad_enabled(False):
            return function(*args, **kwargs)

    @functools.wraps(function)
    def wrapper(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        # Decorating ahead of time would import the compiler, which takes seconds.
        return (torch.compiler.disable(run) if torch.compiler.is_compiling() else run)(*args, **kwargs)

    return wrapper


def widened(tensor: Tensor | None, like: Tensor | None = None) -> Tensor:
    """In the dtype of arithmetic: float64 if it or `like` is, else fp32."""
    assert tensor is not None
    wide = tensor.dtype == torch.float64 or (like is not None and like.dtype == torch.float64)
    return tensor.to(torch.float64 if wide else torch.float32)


def gathered(tensor: Tensor) -> Tensor:
    """The whole of a DTensor, which is spread over ranks; any other tensor as it is."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


class Operands:
    """Equally long lists of tensors, valid until one of them is moved or resized.

    `written` names the columns that any pass may write. `describe(row, column)` names a tensor in an error.
    With `has_remainders`, the companion column may hold int16 tensors. With `has_codes`, the state's columns hold
    the int8 tensors of `codes`. Passes run on the local shards of DTensors, which `columns` then holds; their norms
    and flags are those of the whole tensors, and so are collective. Codes are plain tensors, of the local shard.
    """

    def __init__(
        self,
        columns: Columns,
        written: Sequence[int],
        describe: Callable[[int, int], str],
        has_remainders: bool = False,
        has_codes: bool = False,
    ) -> None:
        first = columns[0]
        assert first
        self.columns, self.count, self.describe = columns, len(first), describe
        self._written, self._has_remainders, self.has_codes = written, has_remainders, has_codes
        self._given, self._shards = columns, None
        device, stretches = self._pack()
        # Lists of plain tensors, packed whole, never pay for the search.
        if stretches[0][1] is None and (shards := Shards.of(columns[:FIRST_STATE] if has_codes else columns)):
            self.columns, self._shards = [*shards.columns, *columns[len(shards.columns) :]], shards
            device, stretches = self._pack()
        self._runs: list[_Run] = []
        start = 0
        for length, table in stretches:
            stop = start + length
            self._runs += [_Run(start, stop, device, True, table)] if table else self._sort(start, stop)
            start = stop
        self.device = self._runs[0].device

    @property
    def devices(self) -> set[torch.device]:
        return {run.device for run in self._runs}

    @property
    def has_wrappers(self) -> bool:
        """Whether a tensor subclass is left that only the portable form can take."""
        rows = (self._row(at) for run in self._runs if not run.native for at in range(run.start, run.stop))
        return not all(tensor is None or owns_memory(type(tensor)) for row in rows for tensor in row)

    def run(
        self,
        kernel: Kernel,
        scalars: Callable[[int], Sequence[Scalar]],
        writes: Sequence[int] = (),
        skip: Scalar = 0.0,
        nonfinite: Tensor | None = None,
    ) -> Tensor:
        """Returns the norms as [kernel.norms, rows] on `self.device`. `scalars` is given a run's first row."""
        parts = []
        for run in self._runs:
            local: list[Any] = [skip, *scalars(run.start)]
            for position in positions_of_tensors(local):
                local[position] = self._localize(local[position], run)
            flag = nonfinite
            if flag is not None and (flag.device != run.device or flag.dtype != torch.int32):
                flag = torch.zeros(1, dtype=torch.int32, device=run.device)
            if run.table:
                parts.append(run.table.launch(kernel.number, local, flag, kernel.norms))
            elif run.native:
                row = self._row(run.start)
                lined = layout.line_up(row)
                parts.append(Table.of_checked([lined], run.device).launch(kernel.number, local, flag, kernel.norms))
                layout.copy_back(row, lined, writes)
            else:
                parts += [
                    self._run_portable(kernel, at, at - run.start, local, flag) for at in range(run.start, run.stop)
                ]
            if nonfinite is not None and flag is not None and flag is not nonfinite:
                nonfinite.masked_fill_(flag[0].to(nonfinite.device) != 0, 1)
        for column in writes:
            # Autograd saves parameters and outputs, never optimizer state.
            if column <= COMPANION and (tensors := self.columns[column]) is not None:
                torch.autograd.graph.increment_version(tensors)
                if self._shards:
                    torch.autograd.graph.increment_version(self._given[column] or ())
        found = [part.to(self.device) for part in parts if part is not None]
        norms = found[0] if len(found) == 1 else torch.cat(found, dim=1) if found else _NO_NORMS
        if self._shards and found:
            self._shards.join_norms(norms, maximum=kernel.number == Pass.MAX_NORM)
            if nonfinite is not None:
                nonfinite.masked_fill_(~norms.isfinite().all().to(nonfinite.device), 1)
        elif self._shards and nonfinite is not None:
            self._shards.join_flag(nonfinite)
        return norms

    def _pack(self) -> tuple[torch.device, list[tuple[int, Table | None]]]:
        """The first tensor's device, and the stretches of rows with the tables of those that are ordinary there."""
        first = self.columns[0]
        assert first
        if isinstance(first[0], Tensor) and _native.serves(device := first[0].device):
            return device, Table.of_ordinary_rows(
                self.columns, self.count, device, self._has_remainders, self.has_codes
            )
        return _NO_NORMS.device, [(self.count, None)]

    def _localize(self, scalar: Tensor, run: _Run) -> Scalar:
        if scalar.numel() == 1:
            # Reading a host tensor costs nothing, where copying it to the GPU would wait for the stream.
            return scalar.item() if scalar.is_cpu else scalar.to(run.device)
        if scalar.numel() != self.count:
            raise RuntimeError(
                f"{self.describe(0, 0)} came with a tensor argument of {scalar.numel()} elements;"
                f" pass one element, or one for each of the {self.count} tensors"
            )
        return scalar.reshape(-1)[run.start : run.stop].to(run.device)

    def _run_portable(
        self, kernel: Kernel, index: int, offset: int, scalars: Sequence[Scalar], flag: Tensor | None
    ) -> Tensor | None:
        row = lined = views = self._row(index)
        if len({tensor.shape for tensor in row if tensor is not None and tensor.dtype != torch.int8}) > 1:
            lined = layout.line_up(row)
            flat = {id(tensor): layout.flat_view(tensor) for tensor in lined if tensor is not None}
            views = [flat.get(id(tensor)) for tensor in lined]
        skip, *own = (
            scalar.reshape(-1)[offset if scalar.numel() > 1 else 0] if isinstance(scalar, Tensor) else scalar
            for scalar in scalars
        )
        outcome = kernel.portable(views, index, iter(own))
        norms = list(map(gathered, outcome.norms))
        runs = torch.as_tensor(skip == 0, device=None if isinstance(skip, Tensor) else "cpu")
        if flag is not None:
            for tensor in (*outcome.judged, *norms):
                flag.masked_fill_(~tensor.isfinite().all() & runs, 1)
        for column, value in outcome.stores.items():
            if (target := views[column]) is not None and (isinstance(skip, Tensor) or not skip):
                target.copy_(value.where(runs, target) if isinstance(skip, Tensor) else value)
        layout.copy_back(row, lined, list(outcome.stores))
        return torch.stack(norms).unsqueeze(1) if kernel.norms else None

    def _row(self, index: int) -> layout.Row:
        return [None if column is None else column[index] for column in self.columns]

    def _sort(self, start: int, end: int) -> list[_Run]:
        routes = [self._route(index, self._row(index)) for index in range(start, end)]
        runs = []
        for (device, native, ready), neighbours in itertools.groupby(routes):
            stop = start + len(list(neighbours))
            if native and not ready:
                # One at a time, so that copies never take more memory than one row.
                runs += [_Run(index, index + 1, device, True, None) for index in range(start, stop)]
            else:
                runs.append(
                    _Run(
                        start,
                        stop,
                        device,
                        native,
                        Table.of_checked(list(map(self._row, range(start, stop))), device) if native else None,
                    )
                )
            start = stop
        return runs

    def _route(self, index: int, row: layout.Row) -> tuple[torch.device, bool, bool]:
        """Checks a row, and returns its device, whether a kernel takes it, and whether it can as it lies."""
        present = {column: tensor for column, tensor in enumerate(row) if self.columns[column] is not None}
        for column, tensor in present.items():
            self._check(tensor, index, column)
        lead = layout.lead_of(row)
        tensors = {column: tensor for column, tensor in present.items() if tensor is not None}
        for column, tensor in tensors.items():
            if tensor.device != lead.device:
                raise RuntimeError(
                    f"{self.describe(index, column)} is on {tensor.device}, beside a tensor on {lead.device};"
                    " move them to one device"
                )
            if tensor.dtype == torch.int8:
                if owns_memory(type(lead)) and tensor.shape != (size := codes.size_for(lead.numel()),):
                    raise RuntimeError(
                        f"{self.describe(index, column)} has shape {tuple(tensor.shape)}, and the codes of"
                        f" {lead.numel()} elements take {size} bytes; delete the state of a parameter that is resized"
                    )
            elif tensor.numel() != lead.numel():
                raise RuntimeError(
                    f"{self.describe(index, column)} has shape {tuple(tensor.shape)}, beside a tensor of shape"
                    f" {tuple(lead.shape)}; they need equally many elements"
                )
        native = all(owns_memory(type(tensor)) and tensor.dtype != torch.float64 for tensor in tensors.values())
        native = native and _native.serves(lead.device)
        return lead.device, native, native and layout.is_ready(row)

    def _check(self, tensor: object, index: int, column: int) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{self.describe(index, column)} is a {type(tensor).__name__}; pass a tensor")
        may_be_remainder = column == COMPANION and self._has_remainders
        is_coded = column >= FIRST_STATE and self.has_codes
        if tensor.layout != torch.strided or tensor.is_nested:
            fault = "is sparse or nested; make it dense, or use torch.optim.SparseAdam or torch.optim.SGD for it"
        elif is_coded and tensor.dtype != torch.int8:
            fault = f"has dtype {tensor.dtype} in place of int8 codes; load_state_dict converts moments"
        elif tensor.dtype not in _FLOATS and not is_coded and not (may_be_remainder and tensor.dtype == torch.int16):
            fault = f"has dtype {tensor.dtype}; use float32, float16, bfloat16 or float64"
        elif column in self._written and layout.overlaps_itself(tensor):
            fault = "is an expanded view, whose elements share memory; clone it first"
        elif _lacks_memory(tensor):
            fault = "has had its memory freed or shrunk; restore its storage first"
        else:
            return
        raise RuntimeError(f"{self.describe(index, column)} {fault}")


_NO_NORMS = torch.empty(0, device="cpu")


def _lacks_memory(tensor: Tensor) -> bool:
    if not owns_memory(type(tensor)) or tensor.device.type not in ("cpu", "cuda") or tensor.numel() == 0:
        return False
    last = tensor.storage_offset() + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return (last + 1) * tensor.element_size() > tensor.untyped_storage().nbytes() or not tensor.data_ptr()
