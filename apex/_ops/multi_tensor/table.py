"""Packs lists of tensors into the table of addresses that native passes take, and launches one."""

import enum
import functools
import itertools
import struct
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex import _torch
from apex._ops import op

#: A number, a tensor of one element, or a tensor with an element per row.
Scalar = float | Tensor
#: One list per operand, with a tensor per row. None is an operand that the pass does without.
Columns = Sequence[Sequence[Tensor] | None]

# Asking for these first spares most scalars the slow `isinstance` of Tensor's metaclass.
_NUMBERS = frozenset({float, int, bool})

MAX_COLUMNS = 5
#: Only this column may hold int16 remainders.
COMPANION = 2
#: Only the columns from this one on may hold int8 codes.
FIRST_STATE = 3

_ROW = struct.Struct(f"{MAX_COLUMNS}Qq8B")  # `Row` in csrc/core/multi_tensor.h
_FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int16: 3, torch.int8: 4}
_WORDS_PER_ROW = _ROW.size // 8

# These take raw addresses, so only this file calls them.
_handle_word = op.define("_handle_word(Tensor tensor) -> int")
_pack_table = op.define(
    "_pack_table(int words, int count, int column_mask, int remainder_mask, int code_mask, int device, int table)"
    " -> bool"
)
_multi_tensor_workspace_size = op.define("_multi_tensor_workspace_size() -> int")
_multi_tensor = op.define(
    "_multi_tensor(int number, int table, int count, int device, float[] numbers, Tensor[] tensors, int tensor_mask,"
    " Tensor(a!)? nonfinite, Tensor(b!)? norms, Tensor(c!)? workspace, bool avx2) -> ()"
)


class Pass(enum.IntEnum):
    """The cases of `with_pass` in csrc/optim/passes.h."""

    ADAM = 0
    SGD = 1
    ADAGRAD = 2
    NOVOGRAD = 3
    REHEARSE_ADAM = 4
    STORE_ADAM_DIRECTION = 5
    SCALE = 6
    SCALE_WITH_NORM = 7
    AXPBY = 8
    L2_NORM = 9
    MAX_NORM = 10
    FOLLOW = 11
    CODED_ADAM = 12
    CODED_SGD = 13


def positions_of_tensors(scalars: Sequence[Scalar]) -> Sequence[int]:
    if _NUMBERS.issuperset(map(type, scalars)):
        return ()
    return [at for at, scalar in enumerate(scalars) if type(scalar) not in _NUMBERS and isinstance(scalar, Tensor)]


@functools.cache
def owns_memory(kind: type) -> bool:
    """Whether tensors of this type are plain memory, unlike DTensor and other wrappers."""
    return issubclass(kind, Tensor) and kind.__torch_dispatch__ is Tensor.__torch_dispatch__


@functools.cache
def _can_borrow_handles() -> bool:
    probe = torch.empty(1, device="cpu")
    return _handle_word(probe) == _torch.handle(probe)


@functools.cache
def _has_avx2() -> bool:
    return torch.backends.cpu.get_cpu_capability().startswith("AVX")


@functools.cache
def _workspace_size() -> int:
    return _multi_tensor_workspace_size()


class Table:
    """Addresses, sizes and formats. It holds no reference to the tensors: use it at once and drop it."""

    def __init__(self, count: int, device: torch.device) -> None:
        self._count, self._device = count, device
        self._index = device.index if device.type == "cuda" else -1
        self._rows = array("q", bytes(_ROW.size * count))

    @classmethod
    def of_ordinary_rows(
        cls, columns: Columns, count: int, device: torch.device, has_remainders: bool, has_codes: bool
    ) -> "list[tuple[int, Table | None]]":
        """The quick way, with every check in C++. Cuts the rows into stretches, and gives each one's length and table.

        A stretch without a table has rows that are not all on `device`, dense, laid out alike and of kernel dtypes.
        """
        if not _can_borrow_handles():
            return [(count, None)]
        tensors: list[Tensor] = []
        mask = 0
        for index, column in enumerate(columns):
            if column is not None:
                tensors += column
                mask |= 1 << index
        if not all(map(owns_memory, set(map(type, tensors)))):
            return [(count, None)]
        words = array("Q", struct.pack(f"{count * mask.bit_count()}Q", *map(_torch.handle, tensors)))
        whole = cls(count, device)
        masks = mask, has_remainders << COMPANION, has_codes * (-1 << FIRST_STATE)
        if _pack_table(words.buffer_info()[0], count, *masks, whole._index, whole._address):
            return [(count, whole)]
        stretches, start = [], 0
        for is_ordinary, sizes in itertools.groupby(whole._rows[MAX_COLUMNS::_WORDS_PER_ROW], lambda size: size >= 0):
            part = cls(len(list(sizes)), device)
            part._rows = whole._rows[start : start + len(part._rows)]
            stretches.append((part._count, part if is_ordinary else None))
            start += len(part._rows)
        return stretches

    @classmethod
    def of_checked(cls, rows: Sequence[Sequence[Tensor | None]], device: torch.device) -> "Table":
        """For rows known to be dense, laid out alike, of kernel dtypes and on `device`."""
        table = cls(len(rows), device)
        for index, row in enumerate(rows):
            addresses, formats, size = [0] * MAX_COLUMNS, [0] * 8, 0
            for column, tensor in enumerate(row):
                if tensor is not None:
                    addresses[column], formats[column] = tensor.data_ptr(), _FORMATS[tensor.dtype]
                    size = size if tensor.dtype == torch.int8 else tensor.numel()
            _ROW.pack_into(table._rows, index * _ROW.size, *addresses, size, *formats)
        return table

    @property
    def _address(self) -> int:
        return self._rows.buffer_info()[0]

    def launch(self, number: Pass, scalars: Sequence[Scalar], nonfinite: Tensor | None, norms: int) -> Tensor | None:
        """`scalars` begins with the skip flag. Returns the pass's norms, of shape [norms, rows], if it has any."""
        device = self._device
        numbers: list[Any] = list(scalars)
        tensors, mask = [], 0
        for position in positions_of_tensors(numbers):
            tensor, numbers[position] = numbers[position], 0.0
            tensors.append(tensor.contiguous() if tensor.dtype == torch.int32 else tensor.float().contiguous())
            mask |= 1 << position
        results = workspace = None
        if norms:
            results = torch.empty((norms, self._count), dtype=torch.float32, device=device)
            if device.type == "cuda":
                workspace = results.new_empty(_workspace_size())
        _multi_tensor(
            int(number),
            self._address,
            self._count,
            self._index,
            list(map(float, numbers)),
            tensors,
            mask,
            nonfinite,
            results,
            workspace,
            _has_avx2(),
        )
        return results
