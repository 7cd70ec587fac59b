"""Reorders a model's channels so that 2:4 pruning keeps more, and the dense model computes what it did."""

import itertools
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from apex.contrib.sparsity._search import better_order, kept_magnitude
from apex.contrib.sparsity._shadows import Shadows
from apex.contrib.sparsity._trace import Untraceable, channel_sets

_NARROWEST = 8


@torch.no_grad()
def permute(model: nn.Module, sparse: Mapping[Tensor, list[Tensor]], shadows: Shadows) -> list[dict[str, Any]]:
    """`sparse` maps each weight that will be pruned to its buffers. Returns a description of each set they read."""
    if not shadows.can_move():
        _warn("the optimizer's state is flat or sharded; call compute_sparse_masks before building the optimizer")
        return []
    try:
        sets = channel_sets(model)
    except Untraceable as error:
        _warn(f"torch.fx cannot trace the model ({error}); pass allow_permutation=False to silence this")
        return []
    names = {tensor: name for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers())}
    report, moves = [], []
    for channels in sets:
        period = channels.period
        readers = [tensor for tensor, dim in channels.axes if dim == 1 and tensor in sparse]
        if not readers:
            continue
        entry: dict[str, Any] = {"axes": [[names.get(tensor), dim] for tensor, dim in channels.axes], "order": None}
        report.append(entry)
        if period < _NARROWEST or period % 4:
            continue
        rows = [weight.movedim(1, -1).reshape(-1, period).to(readers[0].device) for weight in readers]
        magnitudes = torch.cat(rows).abs()
        if (order := better_order(magnitudes)) is not None:
            entry.update(
                order=order.tolist(), gain=kept_magnitude(magnitudes[:, order]) / kept_magnitude(magnitudes) - 1
            )
            moves += [(tensor, dim, order) for tensor, dim in channels.axes]
    # The searches come first, so that interrupting one leaves the model whole.
    for tensor, dim, order in moves:
        width = tensor.shape[dim]
        index = (torch.arange(0, width, len(order), device=order.device)[:, None] + order).flatten()
        for each in (*shadows.everything(tensor), *sparse.get(tensor, ())):
            if each.dim() == tensor.dim() and each.shape[dim] == width:  # factored state lacks some axes
                each.copy_(each.index_select(dim, index.to(each.device)))
    return report


def _warn(reason: str) -> None:
    warnings.warn(f"ASP prunes without permuting channels: {reason}", stacklevel=2)
