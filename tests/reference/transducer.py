"""The transducer's joint and loss in float64, a sample at a time."""

import itertools

import torch


def pack(padded, frames, positions):
    lattices = [cells[:t, :u] for cells, t, u in zip(padded, frames.tolist(), positions.tolist(), strict=True)]
    return torch.cat([lattice.flatten(0, 1) for lattice in lattices])


def joint(f, g, frames, positions, relu):
    output = f.new_full((*f.shape[:2], *g.shape[1:]), -1)
    for sample, (t, u) in enumerate(zip(frames.tolist(), positions.tolist(), strict=True)):
        sums = f[sample, :t, None] + g[sample, None, :u]
        output[sample, :t, :u] = sums * (sums > 0) if relu else sums
    return output


def _scores(logits, labels, blank):
    log_probabilities = logits - logits.logsumexp(2, keepdim=True)
    return log_probabilities[:, :, blank], log_probabilities[:, torch.arange(len(labels)), labels.long()]


def alpha(logits, labels, blank):
    """For one sample's own cells [T, U, V]. A frame is entered at some position, and the rest is a run of labels."""
    blanks, emits = _scores(logits, labels, blank)
    runs = torch.nn.functional.pad(emits.cumsum(1), (1, 0))
    rows = [runs[0]]
    for t in range(1, len(logits)):
        rows.append(runs[t] + (rows[-1] + blanks[t - 1] - runs[t]).logcumsumexp(0))
    return torch.stack(rows)


def by_recursion(logits, labels, blank):
    return -alpha(logits, labels, blank)[-1, -1] - logits[-1, -1].log_softmax(0)[blank]


def by_enumeration(logits, labels, blank):
    """An alignment gives each label a frame, in order; every frame then ends with a blank."""
    blanks, emits = _scores(logits, labels, blank)
    alignments = []
    for frames in itertools.combinations_with_replacement(range(len(logits)), len(labels)):
        of_labels = sum(emits[t, u] for u, t in enumerate(frames))
        alignments.append(of_labels + sum(blanks[t, sum(at <= t for at in frames)] for t in range(len(logits))))
    return -torch.stack(alignments).logsumexp(0)


def loss(x, labels, f_len, y_len, blank, method=by_recursion):
    samples = zip(x, labels, f_len.tolist(), y_len.tolist(), strict=True)
    return torch.stack([method(logits[:t, : y + 1], label[:y], blank) for logits, label, t, y in samples])
