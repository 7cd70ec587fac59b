"""The joint: f + g in every cell, with ReLU and dropout."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from apex._ops import backend, op
from apex._ops.transducer import layout as layouts
from apex._ops.transducer.layout import Layout

_PROBLEM = f"Tensor f, Tensor g, {layouts.SCHEMA}, bool relu, Tensor? keep, float scale"
_forward_kernel = op.kernel(f"transducer_joint_forward({_PROBLEM}, Tensor(a!) output) -> ()")
_backward_kernel = op.kernel(
    f"transducer_joint_backward({_PROBLEM}, Tensor grad_output, Tensor(a!) grad_f, Tensor(b!) grad_g) -> ()"
)

_NO_CELL = -1


class Spec(NamedTuple):
    packed_rows: int
    relu: bool
    scale: float  # of what dropout keeps


def output_shape(f: Tensor, layout: Layout, packed_rows: int) -> tuple[int, ...]:
    rows = (f.shape[0], layout.max_frames, layout.max_positions) if layout.ends is None else (packed_rows,)
    return *rows, f.shape[2]


def joint(
    f: Tensor, g: Tensor, layout: Layout, packed_rows: int, relu: bool, keep: Tensor | None, scale: float
) -> Tensor:
    """Dropout keeps the elements that `keep` marks, times `scale`."""
    return JOINT(Spec(packed_rows, relu, scale), f, g, keep, *layout[:3])


def _why_not(spec: Spec, f: Tensor, g: Tensor, keep: Tensor | None, *lengths: Any) -> str | None:
    return backend.why_not_kernels(f, g, *lengths) or ("the batch is empty" if f.shape[0] == 0 else None)


def _layout(f: Tensor, g: Tensor, lengths: Sequence[Any]) -> Layout:
    frames, positions, ends = lengths
    return Layout(frames, positions, ends, f.shape[1], g.shape[1])


def portable(spec: Spec, f: Tensor, g: Tensor, keep: Tensor | None, *lengths: Any) -> Tensor:
    (packed_rows, relu, scale), layout = spec, _layout(f, g, lengths)
    layouts.require_valid("TransducerJoint", layout, packed_rows, has_labels=False)
    dtype, wide = f.dtype, torch.promote_types(f.dtype, torch.float32)
    f, g, is_cell = f.to(wide), g.to(wide), layouts.row_is_cell(layout, packed_rows)
    if layout.ends is None:
        output = f[:, :, None] + g[:, None]
    else:
        samples, t, u = layouts.cells_of_packed_rows(layout.ends, layout.positions, packed_rows)
        output = _select(f, samples, t, is_cell) + _select(g, samples, u, is_cell)
    if relu:
        output = output.relu()
    if keep is not None:
        output = (output * scale).masked_fill(~keep, 0)
    return output.masked_fill(~is_cell.unsqueeze(-1), _NO_CELL).to(dtype)


def _select(x: Tensor, samples: Tensor, steps: Tensor, is_cell: Tensor) -> Tensor:
    """``x[samples, steps]``, and zeros for the rows that are no cell."""
    return pad(x.flatten(0, 1), (0, 0, 1, 0)).index_select(0, (samples * x.shape[1] + steps + 1) * is_cell)


def _forward(spec: Spec, f: Tensor, g: Tensor, keep: Tensor | None, *lengths: Any) -> tuple[Tensor, op.Saved]:
    output = f.new_empty(output_shape(f, _layout(f, g, lengths), spec.packed_rows))
    _forward_kernel(f.contiguous(), g.contiguous(), *lengths, spec.relu, keep, spec.scale, output)
    return output, (f, g, keep, *lengths)


def _backward(spec: Spec, saved: op.Saved, wanted: Sequence[bool], grad: Tensor) -> op.Gradients:
    f, g, keep, *lengths = saved
    grads = backend.new_contiguous(f), backend.new_contiguous(g)
    _backward_kernel(f.contiguous(), g.contiguous(), *lengths, spec.relu, keep, spec.scale, grad.contiguous(), *grads)
    return *grads, None, None, None, None


JOINT = op.Op("TransducerJoint", portable=portable, forward=_forward, backward=_backward, why_not=_why_not)
