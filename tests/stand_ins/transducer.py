import torch

from apex._ops.transducer import joint, layout, loss
from tests.stand_ins.operands import check, gradients, read, require, stand_in, write


def _check_layout(cells, frames, positions, ends, max_frames, max_positions):
    batch = frames.numel()
    fits = cells.shape[:-1] == (batch, max_frames, max_positions) if ends is None else cells.dim() == 2
    require(fits, "cells [batch, frames, positions, width], or [rows, width] with ends")
    require(ends is None or batch > 0 or len(cells) == 0, "a sample, if there are packed rows")
    check(batch, torch.int64, frames=frames, positions=positions, ends=ends)
    check(cells.numel(), cells=cells)


def _joint(cells, f, g, frames, positions, ends, relu, keep, scale):
    """As a function of f and g."""
    require(f.dim() == g.dim() == 3, "3-D f and g")
    _check_layout(cells, frames, positions, ends, f.shape[1], g.shape[1])
    for term in (f, g):
        check(len(frames) * term.shape[1] * cells.shape[-1], cells.dtype, term=term)
    check(cells.numel(), torch.bool, keep=keep)
    return lambda f, g: joint.portable(joint.Spec(len(cells), relu, scale), f, g, keep, frames, positions, ends)


@stand_in
def transducer_joint_forward(f, g, *rest):
    *problem, output = rest
    write(output, _joint(output, f, g, *problem)(read(f), read(g)))


@stand_in
def transducer_joint_backward(f, g, *rest):
    *problem, grad_output, grad_f, grad_g = rest
    check(f.numel(), f.dtype, grad_f=grad_f)
    check(g.numel(), f.dtype, grad_g=grad_g)
    grads = gradients(_joint(grad_output, f, g, *problem), [f, g], grad_output)
    write(grad_f, grads[0])
    write(grad_g, grads[1])


def _loss(logits, labels, frames, positions, ends, blank, scores, paths, with_paths):
    """As a function of the logits; and which cells there are."""
    require(paths.dim() == 4 and paths.shape[3] > 0, "paths [2, batch, frames, positions], with a position")
    lattice = paths.shape[2:]
    _check_layout(logits, frames, positions, ends, *lattice)
    require(0 <= blank < logits.shape[-1], "a blank that is a class")
    check(len(frames) * (lattice[1] - 1), torch.int64, labels=labels)
    check(4 * len(frames) * lattice.numel(), torch.float32, scores=scores)
    check(2 * len(frames) * lattice.numel(), torch.float32, paths=paths)
    spec, lengths = loss.Spec(*lattice, blank, with_paths), (frames, positions, ends)
    return lambda x: loss.portable(spec, x, labels, *lengths), layout.is_cell(layout.Layout(*lengths, *lattice))


@stand_in
def transducer_loss_forward(logits, *rest):
    *problem, scores, paths, losses = rest
    function, is_cell = _loss(logits, *problem, scores, paths, with_paths=True)
    check(len(is_cell), losses=losses)
    each, alpha_and_beta = function(read(logits))
    write(losses, each)
    # Only cells are written. The scores are the kernels' own affair, so a mark stands for them.
    write(paths, alpha_and_beta.masked_fill(~is_cell, torch.nan))
    scores[is_cell] = 1


@stand_in
def transducer_loss_backward(logits, *rest):
    *problem, scores, paths, grad_losses, grad_logits = rest
    function, is_cell = _loss(logits, *problem, scores, paths, with_paths=False)
    check(len(is_cell), grad_losses=grad_losses)
    check(logits.numel(), logits.dtype, grad_logits=grad_logits)
    require((scores[is_cell] == 1).all() and (paths[0, :, 0, 0] == 0).all(), "the forward's scores and paths")
    write(grad_logits, *gradients(lambda x: function(x)[0], [logits], grad_losses))
