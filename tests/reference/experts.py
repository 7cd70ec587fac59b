"""A mixture of experts, one expert at a time."""

import torch
from torch.nn.functional import linear


def experts(x, chosen, weights, gate_up, down, activation=torch.nn.functional.silu):
    output = torch.zeros_like(x)
    for expert in range(len(gate_up)):
        tokens, choices = (chosen == expert).nonzero(as_tuple=True)
        gate, up = linear(x[tokens], gate_up[expert]).chunk(2, -1)
        result = linear(activation(gate) * up, down[expert]) * weights[tokens, choices, None]
        output = output.index_add(0, tokens, result.to(x.dtype))
    return output
