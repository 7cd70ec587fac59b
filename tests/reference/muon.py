"""Muon in float64, by the singular value decomposition: the iterations are a polynomial of each singular value."""

import torch

from tests.reference.optimizers import Adam

GAINS = {
    None: lambda rows, columns: max(1, rows / columns) ** 0.5,
    "match_rms_adamw": lambda rows, columns: 0.2 * max(rows, columns) ** 0.5,
    "spectral_unclamped": lambda rows, columns: (rows / columns) ** 0.5,
}


def orthogonalised(matrix, ns_coefficients=(3.4445, -4.775, 2.0315), ns_steps=5, eps=1e-7, adjust_lr_fn=None):
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm().clamp(min=eps)
    triples = ns_coefficients if isinstance(ns_coefficients, list) else [ns_coefficients]
    for step in range(ns_steps):
        a, b, c = triples[min(step, len(triples) - 1)]
        values = a * values + b * values**3 + c * values**5
    return GAINS[adjust_lr_fn](*matrix.shape) * left * values @ right


def direction(tensor, parts=1, transposed=False, flatten=False, **options):
    if tensor.dim() == 3 and not flatten:
        return torch.stack([direction(matrix, parts, transposed, **options) for matrix in tensor])
    matrix = tensor.flatten(1).T if transposed else tensor.flatten(1)
    pieces = matrix.chunk(parts) if isinstance(parts, int) else matrix.split(parts)
    result = torch.cat([orthogonalised(piece, **options) for piece in pieces])
    return (result.T if transposed else result).reshape(tensor.shape)


class Muon(Adam):
    """Vectors take AdamW."""

    def update(self, p, g, state, lr, weight_decay=0.1, momentum=0.95, nesterov=True, **options):
        if p.dim() < 2:
            super().update(p, g, state, lr, weight_decay=weight_decay)
        elif p.numel():
            state["m"] = momentum * state.get("m", 0) + (1 - momentum) * g
            blend = (1 - momentum) * g + momentum * state["m"] if nesterov else state["m"]
            p -= lr * (weight_decay * p + direction(blend, **options))
