"""Masks that keep two of every four consecutive input channels."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

# The pairs that a group may keep. Among ties the first wins.
_PAIRS = [(1, 3), (0, 1), (1, 2), (0, 2), (0, 3), (2, 3)]
_ROWS = [[column in pair for column in range(4)] for pair in _PAIRS]
# Every candidate of a slice is scored at once, so slices bound the memory.
_WEIGHTS_PER_SLICE = 1 << 22


def create_mask(tensor: Tensor, pattern: str = "m4n2_1d", density: float = 0.5) -> Tensor:
    """Zeros and ones like `tensor`. Groups run along dim 1, or along a vector. As upstream, `density` is not read."""
    choose = _chooser(pattern)
    if tensor.dim() == 0:
        raise ValueError("create_mask: a 0-dim tensor has no channels to prune; pass a weight")
    if tensor.numel() == 0:
        return torch.zeros_like(tensor)
    # Dim 1 goes last. The 2-D patterns take rows four at a time, so the order of the others matters too.
    order = {1: [0], 3: [0, 2, 1]}.get(tensor.dim(), [*range(2, tensor.dim()), 0, 1])
    arranged = tensor.detach().permute(order)
    matrix = arranged.reshape(-1, arranged.shape[-1])
    rows = 4 * math.ceil(_WEIGHTS_PER_SLICE / (4 * matrix.shape[1]))
    kept = torch.cat([choose(part.abs().nan_to_num(math.inf)) for part in matrix.split(rows)])
    mask = torch.empty_like(tensor)
    mask.permute(order).copy_(kept.reshape(arranged.shape))
    return mask


def _chooser(pattern: str) -> Callable[[Tensor], Tensor]:
    choosers = {"m4n2_1d": _largest_pairs, "m4n2_2d_best": _best_blocks, "m4n2_2d_greedy": _greedy_blocks}
    if pattern not in choosers:
        raise ValueError(f"apex.contrib.sparsity: there is no pattern {pattern!r}; choose from {', '.join(choosers)}")
    return choosers[pattern]


def _largest_pairs(magnitudes: Tensor) -> Tensor:
    columns = magnitudes.shape[1]
    members = functional.pad(magnitudes, (0, -columns % 4)).unflatten(1, (-1, 4)).unbind(2)
    # Comparisons are exact, where sums could round two pairs to a tie.
    fits = [
        torch.minimum(*(members[i] for i in pair)) >= torch.maximum(*(members[i] for i in range(4) if i not in pair))
        for pair in _PAIRS
    ]
    first = torch.stack(fits, 2).to(torch.uint8).argmax(2)
    return torch.tensor(_ROWS, device=magnitudes.device)[first].flatten(1)[:, :columns]


def _by_blocks(magnitudes: Tensor, choose: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies `choose` to [blocks, 16] values, after zeros have filled the edge blocks."""
    rows, columns = magnitudes.shape
    padded = functional.pad(magnitudes, (0, -columns % 4, 0, -rows % 4))
    blocks = padded.unflatten(1, (-1, 4)).unflatten(0, (-1, 4)).transpose(1, 2)
    kept = choose(blocks.reshape(-1, 16)).reshape(blocks.shape)
    return kept.transpose(1, 2).reshape(padded.shape)[:rows, :columns]


def _best_blocks(magnitudes: Tensor) -> Tensor:
    stacks = torch.tensor(list(itertools.product(_ROWS, repeat=4)), device=magnitudes.device)
    candidates = stacks[(stacks.sum(1) == 2).all(1)].flatten(1)

    def choose(blocks: Tensor) -> Tensor:
        finite = blocks.double().clamp(max=torch.finfo(torch.float64).max / 16)
        return candidates[(finite @ candidates.double().T).argmax(1)]

    return _by_blocks(magnitudes, choose)


def _greedy_blocks(magnitudes: Tensor) -> Tensor:
    def choose(blocks: Tensor) -> Tensor:
        kept = torch.zeros_like(blocks, dtype=torch.bool)
        in_row, in_column = blocks.new_zeros(2, len(blocks), 4, dtype=torch.int64)
        for cell in blocks.argsort(dim=1, descending=True, stable=True).split(1, 1):
            row, column = cell // 4, cell % 4
            room = (in_row.gather(1, row) < 2) & (in_column.gather(1, column) < 2)
            kept.scatter_(1, cell, room)
            in_row.scatter_add_(1, row, room.long())
            in_column.scatter_add_(1, column, room.long())
        return kept

    kept = _by_blocks(magnitudes, choose)
    rows, columns = kept.shape
    kept[rows - rows % 4 :] = True
    kept[:, columns - columns % 4 :] = True
    return kept
