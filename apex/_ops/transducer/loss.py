"""The loss: minus the log of the probability of all alignments."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from apex._ops import backend, indices, op
from apex._ops.transducer import layout as layouts
from apex._ops.transducer.layout import Layout

_PROBLEM = f"Tensor logits, Tensor labels, {layouts.SCHEMA}, int blank"
_forward_kernel = op.kernel(
    f"transducer_loss_forward({_PROBLEM}, Tensor(a!) scores, Tensor(b!) paths, Tensor(c!) losses) -> ()"
)
_backward_kernel = op.kernel(
    f"transducer_loss_backward({_PROBLEM}, Tensor scores, Tensor paths, Tensor grad_losses, Tensor(a!) grad_logits)"
    " -> ()"
)

_SCORES_PER_CELL = 4  # the floats of CellScores

# The portable form's log of zero. With -inf, the derivatives of a sum of impossible paths would be NaN.
_IMPOSSIBLE = -1e30


class Spec(NamedTuple):
    max_frames: int
    max_positions: int
    blank: int
    with_paths: bool


def loss(logits: Tensor, labels: Tensor, layout: Layout, blank: int, with_paths: bool) -> tuple[Tensor, list[Tensor]]:
    """Each sample's loss; and if asked, α and β [batch, max_frames, max_positions], with -inf outside the lattice."""
    losses, paths = LOSS(Spec(*layout[3:], blank, with_paths), logits, labels, *layout[:3])
    if not with_paths:
        return losses, []
    return losses, list(paths.detach().masked_fill(~layouts.is_cell(layout), -torch.inf).unbind())


def _why_not(spec: Spec, logits: Tensor, labels: Tensor, *lengths: Any) -> str | None:
    return backend.why_not_kernels(logits, labels, *lengths) or ("the batch is empty" if labels.shape[0] == 0 else None)


def portable(
    spec: Spec, logits: Tensor, labels: Tensor, frames: Tensor, positions: Tensor, ends: Tensor | None
) -> tuple[Tensor, Any]:
    """Works through the diagonals t + u = d, each of which depends only on its neighbour."""
    layout, (blank, with_paths) = Layout(frames, positions, ends, spec.max_frames, spec.max_positions), spec[2:]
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


def _forward(spec: Spec, logits: Tensor, labels: Tensor, *lengths: Any) -> tuple[Any, op.Saved]:
    cells = (labels.shape[0], spec.max_frames, labels.shape[1] + 1)
    scores = logits.new_empty(*cells, _SCORES_PER_CELL, dtype=torch.float32)
    paths, losses = logits.new_empty(2, *cells, dtype=torch.float32), logits.new_empty(cells[0])
    _forward_kernel(logits.contiguous(), labels, *lengths, spec.blank, scores, paths, losses)
    return (losses, paths), (logits, labels, *lengths, scores, paths)


def _backward(spec: Spec, saved: op.Saved, wanted: Sequence[bool], grad: Tensor | None, _: Any) -> op.Gradients:
    if grad is None:
        return [None] * 5
    logits, *integers, scores, paths = saved
    grad_logits = backend.new_contiguous(logits)
    _backward_kernel(logits.contiguous(), *integers, spec.blank, scores, paths, grad.contiguous(), grad_logits)
    return grad_logits, None, None, None, None


def _portable_backward(spec: Spec, saved: op.Saved, wanted: Sequence[bool], grad: Tensor, _: Any) -> op.Gradients:
    spec = spec._replace(with_paths=False)
    return backend.portable_gradients(lambda *tensors: portable(spec, *tensors)[0], saved[:5], grad)


LOSS = op.Op(
    "TransducerLoss",
    portable=portable,
    forward=_forward,
    backward=_backward,
    portable_backward=_portable_backward,
    why_not=_why_not,
    has_many_outputs=True,
)
