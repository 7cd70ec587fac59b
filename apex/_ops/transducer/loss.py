"""The loss: minus the log of the probability of all alignments."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from apex._ops import backend, indices
from apex._ops.transducer import layout as layouts
from apex._ops.transducer.layout import Layout

_PROBLEM = f"Tensor logits, Tensor labels, {layouts.SCHEMA}, int blank"
_library = torch.library.Library("apex", "FRAGMENT")
_library.define(f"transducer_loss_forward({_PROBLEM}, Tensor(a!) scores, Tensor(b!) paths, Tensor(c!) losses) -> ()")
_library.define(
    f"transducer_loss_backward({_PROBLEM}, Tensor scores, Tensor paths, Tensor grad_losses, Tensor(a!) grad_logits)"
    " -> ()"
)
_library.impl("transducer_loss_forward", lambda *args: None, "Meta")
_library.impl("transducer_loss_backward", lambda *args: None, "Meta")

_SCORES_PER_CELL = 4  # the floats of CellScores

# The portable form's log of zero. With -inf, the derivatives of a sum of impossible paths would be NaN.
_IMPOSSIBLE = -1e30


def loss(logits: Tensor, labels: Tensor, layout: Layout, blank: int, with_paths: bool) -> tuple[Tensor, list[Tensor]]:
    """Each sample's loss; and if asked, α and β [batch, max_frames, max_positions], with -inf outside the lattice."""
    if backend.on_kernel(logits, labels, *layout[:3]) and labels.shape[0] > 0:
        losses, paths = _Loss.apply(logits, labels, *layout[:3], layout.max_frames, blank)
    else:
        losses, paths = _portable(logits, labels, layout, blank, with_paths)
    return losses, list(paths.masked_fill(~layouts.is_cell(layout), -torch.inf).unbind()) if with_paths else []


def _portable(logits: Tensor, labels: Tensor, layout: Layout, blank: int, with_paths: bool) -> tuple[Tensor, Any]:
    """Works through the diagonals t + u = d, each of which depends only on its neighbour."""
    blanks, emits = (_by_diagonal(scores, layout) for scores in _scores(logits, labels, layout, blank))
    t, u = layouts.grid(layout)
    last_u = (layout.positions - 1)[:, None]
    last_diagonal = (layout.frames - 1)[:, None] + last_u

    betas = [torch.full_like(blanks[0], _IMPOSSIBLE)]
    for diagonal in reversed(range(len(blanks))):
        after_blank = betas[-1].masked_fill((last_diagonal == diagonal) & (last_u == u), 0)
        after_emit = pad(betas[-1][:, 1:], (0, 1), value=_IMPOSSIBLE)
        betas.append(_log_add_exp(after_blank + blanks[diagonal], after_emit + emits[diagonal]))
    total = betas[-1][:, 0]
    losses = (-total).masked_fill(total < _IMPOSSIBLE / 2, torch.inf).to(logits.dtype)
    if not with_paths:
        return losses, None

    alphas = [torch.full_like(blanks[0], _IMPOSSIBLE).masked_fill(u == 0, 0)]
    for blank_scores, emit_scores in zip(blanks[:-1], emits[:-1], strict=True):
        by_emit = pad((alphas[-1] + emit_scores)[:, :-1], (1, 0), value=_IMPOSSIBLE)
        alphas.append(_log_add_exp(alphas[-1] + blank_scores, by_emit))
    paths = torch.stack([torch.stack(alphas, 1), torch.stack(betas[:0:-1], 1)]).detach()[:, :, t + u, u]
    return losses, paths.masked_fill(paths < _IMPOSSIBLE / 2, -torch.inf)


def _scores(logits: Tensor, labels: Tensor, layout: Layout, blank: int) -> tuple[Tensor, ...]:
    """The log-probabilities of blank and of the next label, each [batch, max_frames, max_positions]."""
    layouts.require_valid("TransducerLoss", layout, logits.shape[0], has_labels=True)
    _, u = layouts.grid(layout)
    labels = pad(labels, (0, 1)).masked_fill(u + 1 >= layout.positions[:, None], 0)
    indices.require((labels >= 0) & (labels < logits.shape[-1]), labels, "TransducerLoss: a label must lie in [0, V)")
    ways = torch.stack([torch.full_like(labels, blank), labels], -1)[:, None].expand(-1, layout.max_frames, -1, -1)

    # Whatever the other rows hold, NaN included, must not reach a gradient.
    logits = logits.masked_fill(~layouts.row_is_cell(layout, logits.shape[0]).unsqueeze(-1), 0)
    log_probabilities = logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)
    if layout.ends is None:
        scores = log_probabilities.gather(3, ways)
    else:
        scores = log_probabilities[layouts.packed_rows_of_cells(layout).unsqueeze(-1), ways]
    return scores.clamp(min=_IMPOSSIBLE).masked_fill(~layouts.is_cell(layout).unsqueeze(-1), _IMPOSSIBLE).unbind(-1)


def _by_diagonal(scores: Tensor, layout: Layout) -> tuple[Tensor, ...]:
    """For each d, the scores [batch, max_positions] of the cells (d − u, u)."""
    _, u = layouts.grid(layout)
    t = torch.arange(layout.max_frames + layout.max_positions - 1, device=u.device)[:, None] - u
    t = t.masked_fill((t < 0) | (t >= layout.max_frames), -1)
    return pad(scores, (0, 0, 0, 1), value=_IMPOSSIBLE)[:, t, u].unbind(1)


def _log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    return torch.stack([a, b]).logsumexp(0)  # the second derivative of torch.logaddexp overflows


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        labels: Tensor,
        frames: Tensor,
        positions: Tensor,
        ends: Tensor | None,
        max_frames: int,
        blank: int,
    ) -> tuple[Tensor, Tensor]:
        cells = (labels.shape[0], max_frames, labels.shape[1] + 1)
        scores = logits.new_empty(*cells, _SCORES_PER_CELL, dtype=torch.float32)
        paths, losses = logits.new_empty(2, *cells, dtype=torch.float32), logits.new_empty(cells[0])
        torch.ops.apex.transducer_loss_forward.default(
            logits.contiguous(), labels, frames, positions, ends, blank, scores, paths, losses
        )
        ctx.save_for_backward(logits, labels, frames, positions, ends, scores, paths)
        ctx.mark_non_differentiable(paths)
        ctx.blank = blank
        return losses, paths

    @staticmethod
    def backward(ctx: Any, grad_losses: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        logits, labels, frames, positions, ends, scores, paths = ctx.saved_tensors
        if not backend.backward_on_kernel(grad_losses):
            layout = Layout(frames, positions, ends, *paths.shape[2:])
            (grad_logits,) = backend.portable_gradients(
                lambda logits: _portable(logits, labels, layout, ctx.blank, False)[0], (logits,), grad_losses
            )
        else:
            grad_logits = logits.new_empty(logits.shape)
            problem = (logits.contiguous(), labels, frames, positions, ends, ctx.blank)
            torch.ops.apex.transducer_loss_backward.default(
                *problem, scores, paths, grad_losses.contiguous(), grad_logits
            )
        return grad_logits, *[None] * 6
