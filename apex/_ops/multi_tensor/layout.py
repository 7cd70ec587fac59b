"""Lines up the elements of one row's tensors, whatever their shapes and strides."""

from collections.abc import Sequence

import torch
from torch import Tensor

Row = Sequence[Tensor | None]


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill their span of memory, with the dimensions in any order."""
    return tensor.is_contiguous() or in_memory_order(tensor).is_contiguous()


def in_memory_order(tensor: Tensor) -> Tensor:
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def overlaps_itself(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and any(
        size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def is_lined_up(tensor: Tensor, lead: Tensor) -> bool:
    """Whether a kernel can walk `tensor` in step with the dense `lead`."""
    if tensor.is_neg() or tensor.data_ptr() % tensor.element_size():
        return False
    if tensor.shape != lead.shape:
        return is_dense(tensor)
    return all(size == 1 or a == b for size, a, b in zip(lead.shape, tensor.stride(), lead.stride(), strict=True))


def lead_of(row: Row) -> Tensor:
    """The tensor whose layout the others follow: an optimizer's parameter, or an output."""
    return next(tensor for tensor in (*row[1:], row[0]) if tensor is not None)


def has_codes(row: Row) -> bool:
    """Codes are in row-major order, so the rest of their row must be too."""
    return row[-1] is not None and row[-1].dtype == torch.int8


def _is_row_major(tensor: Tensor) -> bool:
    alignment = 4 if tensor.dtype == torch.int8 else tensor.element_size()  # that of the codes' scales
    return tensor.is_contiguous() and not tensor.is_neg() and tensor.data_ptr() % alignment == 0


def is_ready(row: Row) -> bool:
    if has_codes(row):
        return all(tensor is None or _is_row_major(tensor) for tensor in row)
    lead = lead_of(row)
    if not is_dense(lead) or not all(tensor is None or is_lined_up(tensor, lead) for tensor in row):
        return False
    # Tensors that share a shape other than the lead's still pair by index with each other.
    others = [tensor for tensor in row if tensor is not None and tensor.shape != lead.shape]
    return all(is_lined_up(tensor, others[0]) for tensor in others)


def line_up(row: Row) -> list[Tensor | None]:
    """Dense tensors that pair in memory order: the given ones where they already do, and copies elsewhere.

    Equal shapes pair by index, and unequal ones in memory order.
    """
    leads: dict[torch.Size, Tensor] = {}
    lined: dict[int, Tensor] = {}  # a tensor given twice stays one tensor
    for tensor in (lead_of(row), *row):
        if tensor is None or id(tensor) in lined:
            continue
        if has_codes(row):
            lined[id(tensor)] = tensor if _is_row_major(tensor) else tensor.new_empty(tensor.shape).copy_(tensor)
            continue
        lead = leads.get(tensor.shape, tensor)
        ready = is_dense(lead) and is_lined_up(tensor, lead)
        lined[id(tensor)] = tensor if ready else torch.empty_like(lead, dtype=tensor.dtype).copy_(tensor)
        leads.setdefault(tensor.shape, lined[id(tensor)])
    return [None if tensor is None else lined[id(tensor)] for tensor in row]


def flat_view(dense: Tensor) -> Tensor:
    return in_memory_order(dense).view(-1)


def copy_back(row: Row, lined: Row, columns: Sequence[int]) -> None:
    for column in columns:
        original, copy = row[column], lined[column]
        if original is not None and copy is not None and copy is not original:
            original.copy_(copy)
