"""Where each sample's lattice of cells lies among the rows of a tensor."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from apex._ops import indices

SCHEMA = "Tensor frames, Tensor positions, Tensor? ends"


class Layout(NamedTuple):
    """Three contiguous int64 tensors [batch], and the largest lattice. `ends` is None unless the rows are packed."""

    frames: Tensor
    positions: Tensor
    ends: Tensor | None
    max_frames: int
    max_positions: int


def integers(op: str, samples: Tensor, **tensors: Tensor) -> list[Tensor]:
    """Each named tensor as a layout holds it, after checking that it has an entry for each row of `samples`."""
    indices.check_integers(op, samples.device, **tensors)
    for name, tensor in tensors.items():
        if not torch.jit.is_tracing() and tensor.shape != samples.shape[:1]:
            raise RuntimeError(f"{op}: {name} is {list(tensor.shape)}; give it one entry per sample: [{len(samples)}]")
    return [tensor.long().contiguous() for tensor in tensors.values()]


def require_valid(op: str, layout: Layout, packed_rows: int, has_labels: bool) -> None:
    """The checks of csrc/transducer/layout.cu. With labels a lattice has a cell, and positions are y_len + 1."""
    frames, positions, ends, max_frames, max_positions = layout
    least = int(has_labels)
    indices.require((frames >= least) & (frames <= max_frames), frames, f"{op}: f_len must lie in [{least}, T]")
    rule = "y_len must lie in [0, U - 1]" if has_labels else "g_len must lie in [0, U]"
    indices.require((positions >= least) & (positions <= max_positions), positions - least, f"{op}: {rule}")
    if ends is not None:
        cells = "f_len * (y_len + 1)" if has_labels else "f_len * g_len"
        indices.require(ends == (frames * positions).cumsum(0), ends, f"{op}: batch_offset must be cumsum({cells})")
        indices.require(ends <= packed_rows, ends, f"{op}: batch_offset must not pass the number of packed rows")


def grid(layout: Layout) -> tuple[Tensor, Tensor]:
    """t [max_frames, 1] and u [max_positions]."""
    device = layout.frames.device
    return torch.arange(layout.max_frames, device=device)[:, None], torch.arange(layout.max_positions, device=device)


def is_cell(layout: Layout) -> Tensor:
    """[batch, max_frames, max_positions]"""
    t, u = grid(layout)
    return (t < layout.frames[:, None, None]) & (u < layout.positions[:, None, None])


def row_is_cell(layout: Layout, packed_rows: int) -> Tensor:
    """In the shape of the tensor of rows, less its last dimension."""
    if layout.ends is None:
        return is_cell(layout)
    return torch.arange(packed_rows, device=layout.ends.device) < pad(layout.ends, (1, 0))[-1:]


def cells_of_packed_rows(ends: Tensor, positions: Tensor, packed_rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's sample, t and u. A spare row's sample is the one after the last."""
    rows = torch.arange(packed_rows, device=ends.device)
    samples = torch.searchsorted(ends, rows, right=True)
    within, stride = rows - pad(ends, (1, 0))[samples], pad(positions, (0, 1), value=1)[samples]
    return samples, within.div(stride, rounding_mode="floor"), within % stride


def packed_rows_of_cells(layout: Layout) -> Tensor:
    """[batch, max_frames, max_positions], with row 0 wherever there is no cell."""
    t, u = grid(layout)
    cells = layout.frames * layout.positions
    rows = (cells.cumsum(0) - cells)[:, None, None] + t * layout.positions[:, None, None] + u
    return rows.masked_fill(~is_cell(layout), 0)
