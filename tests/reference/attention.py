"""Attention in float64, one sequence and one head at a time."""

import itertools
import math

import torch


def weights(scores):
    """Softmax, with zeros in a row that is wholly at −inf."""
    powers = (scores - scores.detach().amax(-1, keepdim=True).clamp(min=-1e300)).exp()
    return powers / powers.sum(-1, keepdim=True).clamp(min=1e-30)


def head(q, k, v, bias=0.0):
    return weights(q @ k.T / math.sqrt(q.shape[1]) + bias) @ v


def packed(qkv, bounds):
    output = torch.zeros_like(qkv[:, 0])
    for start, end in itertools.pairwise(bounds):
        for index in range(qkv.shape[2] if end > start else 0):
            output[start:end, index] = head(*qkv[start:end, :, index].unbind(1))
    return output


def _projection(params, role, index, width):
    """The weight and bias of one head's queries (role 0), keys (1) or values (2)."""
    if "q_weight" in params:
        name, block = "qkv"[role] + "_{}", index
    elif "in_proj_weight" in params:
        name, block = "in_proj_{}", 3 * index + role
    else:
        name, block = ("in_proj_{}_kv", 2 * index + role - 1) if role else ("in_proj_{}_q", index)
    rows = slice(block * width, (block + 1) * width)
    return params[name.format("weight")][rows], params[name.format("bias")][rows] if "out_proj_bias" in params else 0


def multihead(params, heads, query, key, bias):
    """`key` is None for self-attention; `bias` is [batch, queries, keys]."""
    source = query
    norm = [value for name, value in params.items() if name.startswith("lyr_nrm")]
    if norm:
        centred = query - query.mean(-1, keepdim=True)
        source = centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * norm[0] + norm[1]
    inputs = (source, *[source if key is None else key] * 2)
    samples = []
    for sample in range(query.shape[1]):
        results = []
        for index in range(heads):
            projections = [_projection(params, role, index, query.shape[2] // heads) for role in range(3)]
            operands = [x[:, sample] @ weight.T + shift for x, (weight, shift) in zip(inputs, projections, strict=True)]
            results.append(head(*operands, bias[sample]))
        samples.append(torch.cat(results, 1) @ params["out_proj_weight"].T + params.get("out_proj_bias", 0))
    return torch.stack(samples, 1) + (query if norm else 0)
