"""Rotary position embeddings. The formulas are in csrc/rotary/rotary.h.

Every public form comes down to one linear map of x [tokens, batch, heads, channels]. Its backward is its transpose.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex import _torch
from apex._ops import backend, op

_kernel = op.kernel(
    "rotate(Tensor input, Tensor cosines, Tensor? sines, Tensor? column_cosines, Tensor? column_sines, Tensor? starts,"
    " SymInt image_width, int token_dim, bool backward, Tensor(a!) output) -> ()"
)


class Spec(NamedTuple):
    token_dim: int
    transposed: bool  # the map's transpose, which is its backward
    image_width: int = 0


class Tables(NamedTuple):
    """Each is [positions, rotating channels]."""

    cosines: Tensor  # or angles, if there are no sines
    sines: Tensor | None = None
    column_cosines: Tensor | None = None  # for the second half of each head, in an image
    column_sines: Tensor | None = None
    starts: Tensor | None = None  # [sequences + 1] bounds, where sequences are packed


def rotate_sequences(x: Tensor, cosines: Tensor, sines: Tensor | None, batch_first: bool, backward: bool) -> Tensor:
    """x is [s, b, h, d]. Without sines, ``cosines`` holds angles. ``batch_first`` orders the result's memory."""
    _check_input(x, "s, b, h, d")
    _check_tables(x, cosines, sines, 0, x.shape[0])
    tables = Tables(cosines[:, 0, 0], None if sines is None else sines[:, 0, 0])
    if batch_first:
        return _rotate(Spec(1, backward), x.transpose(0, 1), tables).transpose(0, 1)
    return _rotate(Spec(0, backward), x, tables)


def rotate_packed(x: Tensor, starts: Tensor, angles: Tensor, backward: bool) -> Tensor:
    """x is [tokens, h, d], and sequence k is ``x[starts[k]:starts[k + 1]]``."""
    _check_input(x, "tokens, h, d")
    _check_tables(x, angles, None, 0, 0)
    if starts.dim() != 1 or starts.dtype not in (torch.int32, torch.int64) or _known(starts.shape[0] == 0):
        raise RuntimeError(
            f"cu_seqlens must be int32 or int64 of shape [sequences + 1], not {starts.dtype} {list(starts.shape)}"
        )
    _check_device(x, starts, "cu_seqlens")
    return _rotate(Spec(0, backward), x, Tables(angles[:, 0, 0], starts=starts))


def rotate_images(
    x: Tensor, height: int, width: int, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor, backward: bool
) -> Tensor:
    """x is [b, height·width, h, d]. Half of each head turns by the token's row, and half by its column."""
    _check_input(x, "b, H·W, h, d")
    if _known(x.shape[1] != height * width) or _known(height < 0):
        raise AssertionError(f"the input {list(x.shape)} must have {height}×{width} tokens in dimension 1")
    for cosines, sines, positions in ((cos_h, sin_h, height), (cos_w, sin_w, width)):
        _check_tables(x, cosines, sines, 1, positions)
        if _known(2 * cosines.shape[3] != x.shape[3]):
            raise RuntimeError(
                f"the 2-D rotary table {list(cosines.shape)} must have half the channels of the input {list(x.shape)}"
            )
    tables = Tables(cos_h[0, :, 0], sin_h[0, :, 0], cos_w[0, :, 0], sin_w[0, :, 0])
    return _rotate(Spec(1, backward, 1 if _known(width == 0) else width), x, tables)


def _known(condition: bool) -> bool:
    """False under torch.jit.trace, where sizes are tensors and a test of one warns."""
    return not _torch.is_tracing() and condition


def _check_input(x: Tensor, layout: str) -> None:
    if x.dim() != layout.count(",") + 1 or not x.is_floating_point():
        raise RuntimeError(f"this rotary embedding takes a floating input [{layout}], not {x.dtype} {list(x.shape)}")


def _check_device(x: Tensor, other: Tensor, name: str) -> None:
    if other.device != x.device:
        raise RuntimeError(f"the rotary input is on {x.device}; move {name} there from {other.device}")


def _check_tables(x: Tensor, cosines: Tensor, sines: Tensor | None, position_dim: int, positions: int) -> None:
    if sines is not None and not _torch.is_tracing() and cosines.shape != sines.shape:
        raise AssertionError(f"cos {list(cosines.shape)} and sin {list(sines.shape)} must have the same shape")
    for table in (cosines,) if sines is None else (cosines, sines):
        if not table.is_floating_point():
            raise RuntimeError(f"a rotary table must have a floating dtype, not {table.dtype}")
        _check_device(x, table, "the table")
    shape = cosines.shape
    if len(shape) != 4 or _known(
        (shape[position_dim] < positions)
        | (shape[1 - position_dim] != 1)
        | (shape[2] != 1)
        | (shape[3] % 2 != 0)
        | (shape[3] > x.shape[-1])
    ):
        leading = f"1, at least {positions}" if position_dim else f"at least {positions}, 1"
        raise RuntimeError(
            f"the rotary table {list(shape)} does not fit the input {list(x.shape)}; it must be "
            f"[{leading}, 1, an even number up to {x.shape[-1]}]"
        )


def _rotate(spec: Spec, x: Tensor, tables: Tables) -> Tensor:
    if backend.why_not_kernels(x, *tables):
        return portable(spec, x, *tables)
    # The tables get no gradient, so they alone call for no node.
    return ROTARY.apply(spec, x, *tables) if x.requires_grad else forward(spec, x, *tables)[0]


def forward(spec: Spec, x: Tensor, *tables: Tensor | None) -> tuple[Tensor, op.Saved]:
    """x has its tokens in dimension 0 or 1, and may lack the batch dimension. The result is contiguous."""
    return _launch(spec, x, tables, spec.transposed), tables


def backward(spec: Spec, tables: op.Saved, wanted: Sequence[bool], grad: Tensor) -> op.Gradients:
    return _launch(spec, grad, tables, not spec.transposed), None, None, None, None, None


def _launch(spec: Spec, x: Tensor, tables: op.Saved, transposed: bool) -> Tensor:
    output = backend.new_contiguous(x)
    dense_tables = [None if table is None else table.contiguous() for table in tables]
    _kernel(x, *dense_tables, spec.image_width, spec.token_dim, transposed, output)
    return output


def _portable_backward(spec: Spec, tables: op.Saved, wanted: Sequence[bool], grad: Tensor) -> op.Gradients:
    return portable(spec._replace(transposed=not spec.transposed), grad, *tables), None, None, None, None, None


def portable(spec: Spec, x: Tensor, *each_table: Any) -> Tensor:
    (token_dim, transposed, image_width), tables = spec, Tables(*each_table)
    wide = x if x.dtype == torch.float64 else x.float()
    tokens = torch.arange(x.shape[token_dim], device=x.device)

    def turn(section: Tensor, positions: Tensor, cosines: Tensor, sines: Tensor | None) -> Tensor:
        def at_positions(table: Tensor) -> Tensor:
            table = table.detach().to(torch.promote_types(table.dtype, wide.dtype))
            # Positions that the table lacks read a row of NaN.
            rows = torch.nn.functional.pad(table, (0, 0, 0, 1), value=torch.nan)[positions.clamp(0, table.shape[0])]
            return rows[:, None, None] if x.dim() == 4 and token_dim == 0 else rows[:, None]

        first = at_positions(cosines)
        cos, sin = (first.cos(), first.sin()) if sines is None else (first, at_positions(sines))
        pairs = cos.shape[-1] // 2
        if transposed:
            taken = section * sin
            return section * cos + torch.cat([taken[..., pairs:], -taken[..., :pairs]], -1)
        return section * cos + torch.cat([-section[..., pairs:], section[..., :pairs]], -1) * sin

    width = tables.cosines.shape[1]
    head, rest = wide.split([width, x.shape[-1] - width], -1)
    if tables.starts is not None:
        starts = tables.starts.long().contiguous()
        sequences = torch.searchsorted(starts, tokens, right=True)
        is_inside = (sequences > 0) & (sequences < starts.shape[0])
        positions = torch.where(is_inside, tokens - starts[(sequences - 1).clamp(min=0)], 0)
        head = torch.where(is_inside[:, None, None], turn(head, positions, tables.cosines, tables.sines), head)
    elif tables.column_cosines is not None:
        head = turn(head, tokens // image_width, tables.cosines, tables.sines)
        rest = turn(rest, tokens % image_width, tables.column_cosines, tables.column_sines)
    else:
        head = turn(head, tokens, tables.cosines, tables.sines)
    return torch.cat([head.to(x.dtype), rest.to(x.dtype)], -1).contiguous()


ROTARY = op.Op("Rotary", portable=portable, forward=forward, backward=backward, portable_backward=_portable_backward)
