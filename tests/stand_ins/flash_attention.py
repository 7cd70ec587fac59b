"""torch's variable-length flash attention, without dropout. Like the kernel, it leaves spare rows unwritten."""

import itertools

import torch

from tests.stand_ins.operands import check, gradients, read, require

_library = torch.library.Library("aten", "IMPL")


def _attention(query, starts, key_starts, longest, longest_key, dropout, is_causal, scale):
    """As a function of the query, key and value."""
    require(query.element_size() == 2 and query.shape[2] % 8 == 0, "16-bit heads of whole packs")
    require(query.data_ptr() % 16 == 0, "an aligned query")
    check(len(starts), torch.int32, starts=starts, key_starts=key_starts)
    require(starts.diff().max() <= min(longest, longest_key), "the greatest length")
    require(not dropout and not is_causal, "neither dropout nor a causal mask")

    def attend(query, key, value):
        outputs = []
        for rows in itertools.starmap(slice, itertools.pairwise(starts.tolist())):
            weights = (scale * torch.einsum("qhd,khd->hqk", query[rows], key[rows])).softmax(-1)
            outputs.append(torch.einsum("hqk,khd->qhd", weights, value[rows]))
        return torch.cat([*outputs, torch.full_like(query[starts[-1] :], torch.nan)])

    return attend


def _forward(query, key, value, *rest, scale):
    output = _attention(query, *rest[:-1], scale)(read(query), read(key), read(value))
    log_sums, seed = torch.zeros(query.shape[1], len(query)), torch.zeros(2, dtype=torch.uint64)
    return output.to(query.dtype), log_sums, seed, seed.new_zeros(()), query.new_empty(0)


def _backward(grad, query, key, value, output, log_sums, *rest, scale):
    require(output.shape == grad.shape and log_sums.shape == (query.shape[1], len(query)), "the forward's results")
    grads = gradients(_attention(query, *rest[:-2], scale), (query, key, value), grad)
    is_spare = (torch.arange(len(query)) >= rest[0][-1]).view(-1, 1, 1)
    return tuple(each.to(query.dtype).masked_fill(is_spare, torch.nan) for each in grads)


_library.impl("_flash_attention_forward", _forward, "CPU")
_library.impl("_flash_attention_backward", _backward, "CPU")
