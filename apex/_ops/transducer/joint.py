"""The joint: f + g in every cell, with ReLU and dropout."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from apex._ops import backend
from apex._ops.transducer import layout as layouts
from apex._ops.transducer.layout import Layout

_PROBLEM = f"Tensor f, Tensor g, {layouts.SCHEMA}, bool relu, Tensor? keep, float scale"
_library = torch.library.Library("apex", "FRAGMENT")
_library.define(f"transducer_joint_forward({_PROBLEM}, Tensor(a!) output) -> ()")
_library.define(
    f"transducer_joint_backward({_PROBLEM}, Tensor grad_output, Tensor(a!) grad_f, Tensor(b!) grad_g) -> ()"
)
_library.impl("transducer_joint_forward", lambda *args: None, "Meta")
_library.impl("transducer_joint_backward", lambda *args: None, "Meta")

_NO_CELL = -1


def output_shape(f: Tensor, layout: Layout, packed_rows: int) -> tuple[int, ...]:
    rows = (f.shape[0], layout.max_frames, layout.max_positions) if layout.ends is None else (packed_rows,)
    return *rows, f.shape[2]


def joint(
    f: Tensor, g: Tensor, layout: Layout, packed_rows: int, relu: bool, keep: Tensor | None, scale: float
) -> Tensor:
    """Dropout keeps the elements that `keep` marks, times `scale`."""
    if backend.on_kernel(f, g, *layout[:3]) and f.shape[0] > 0:
        return _Joint.apply(f, g, *layout[:3], packed_rows, relu, keep, scale)
    return _portable(f, g, layout, packed_rows, relu, keep, scale)


def _portable(
    f: Tensor, g: Tensor, layout: Layout, packed_rows: int, relu: bool, keep: Tensor | None, scale: float
) -> Tensor:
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


class _Joint(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        f: Tensor,
        g: Tensor,
        frames: Tensor,
        positions: Tensor,
        ends: Tensor | None,
        packed_rows: int,
        relu: bool,
        keep: Tensor | None,
        scale: float,
    ) -> Tensor:
        output = f.new_empty(output_shape(f, Layout(frames, positions, ends, f.shape[1], g.shape[1]), packed_rows))
        torch.ops.apex.transducer_joint_forward.default(
            f.contiguous(), g.contiguous(), frames, positions, ends, relu, keep, scale, output
        )
        ctx.save_for_backward(f, g, frames, positions, ends, keep)
        ctx.relu, ctx.scale = relu, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        f, g, frames, positions, ends, keep = ctx.saved_tensors
        options = (ctx.relu, keep, ctx.scale)
        if not backend.backward_on_kernel(grad_output):
            layout = Layout(frames, positions, ends, f.shape[1], g.shape[1])
            grads = backend.portable_gradients(
                lambda f, g: _portable(f, g, layout, grad_output.shape[0], *options), (f, g), grad_output
            )
        else:
            grads = f.new_empty(f.shape), g.new_empty(g.shape)
            torch.ops.apex.transducer_joint_backward.default(
                f.contiguous(), g.contiguous(), frames, positions, ends, *options, grad_output.contiguous(), *grads
            )
        return *grads, *[None] * 7
