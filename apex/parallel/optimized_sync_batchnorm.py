"""Batch norm over the batches of several ranks."""

import copy
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from apex import _torch
from apex._ops import batch_norm
from apex._ops import batch_norm_passes as passes
from apex._step import bucketer
from apex.parallel import _groups

__all__ = ["SyncBatchNorm", "convert_syncbn_model", "create_syncbn_process_group"]


class SyncBatchNorm(_torch.BatchNorm):
    """y = batch_norm(input) + z, with training statistics taken over every rank's batch, whatever their sizes.

    Args:
        process_group: the ranks that share statistics; by default all. Without torch.distributed the layer is local.
        channel_last: the input's shape is [N, ..., C], not [N, C, ...].
        fuse_relu: applies ReLU last.
    """

    _averages_grads = False

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-05,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.process_group, self.channel_last, self.fuse_relu = process_group, channel_last, fuse_relu

    def _specify_process_group(self, process_group: Any) -> None:
        self.process_group = process_group

    def _specify_channel_last(self, channel_last: bool) -> None:
        self.channel_last = channel_last

    def __deepcopy__(self, memo: dict[int, Any]) -> "SyncBatchNorm":
        memo[id(self.process_group)] = self.process_group  # shared, since a group cannot be copied
        duplicate = memo[id(self)] = type(self).__new__(type(self))
        duplicate.__setstate__(copy.deepcopy(vars(self), memo))
        return duplicate

    def forward(self, input: Tensor, z: Tensor | None = None) -> Tensor:
        name = type(self).__name__
        x = passes.channels_second(name, input, self.channel_last)
        if z is not None and z.shape != input.shape:
            raise ValueError(f"{name}: z has shape {tuple(z.shape)}; it needs the input's, {tuple(input.shape)}")
        y = self._normalize(name, x)
        if z is not None:
            y = y.add_(passes.channels_second(name, z, self.channel_last))
        return passes.shaped_like(y.relu_() if self.fuse_relu else y, input, self.channel_last)

    def _normalize(self, name: str, x: Tensor) -> Tensor:
        if x.shape[1] != self.num_features:
            raise ValueError(
                f"{name}: the input has {x.shape[1]} channels in its {'last' if self.channel_last else 'second'}"
                f" dimension, and num_features is {self.num_features}; check that, and the order of the dimensions"
            )
        updates = self.training and self.track_running_stats
        stored = (self.running_mean, self.running_var) if updates or not self.training else (None, None)
        weight, bias, mean, var = passes.vectors(
            name, x, weight=self.weight, bias=self.bias, running_mean=stored[0], running_var=stored[1]
        )
        batches = self.num_batches_tracked if updates else None
        momentum = self.momentum
        if momentum is None:
            momentum = 0.0 if batches is None else 1 / (int(batches) + 1)

        if self.training and (group := self._peers()) is not None:
            bucketer.mark_busy(group)
            settings = batch_norm.Spec(mean, var, momentum, self.eps, group, self._averages_grads)
            y = batch_norm.synchronized(x, weight, bias, settings)
        else:
            few = x.flatten(4) if x.dim() > 5 else x  # cuDNN takes five dimensions at most
            y = functional.batch_norm(few, mean, var, weight, bias, self.training or mean is None, momentum, self.eps)
            y = y if few is x else y.reshape(x.shape)

        if batches is not None:
            batches.add_(1)
        for buffer, updated in zip(stored, (mean, var), strict=True):
            if updates and buffer is not None and buffer is not updated:
                buffer.copy_(updated)
        return y

    def _peers(self) -> Any:
        """The group to synchronise with, or None if this rank is alone."""
        if not _groups.is_running():
            return None
        size = dist.get_world_size(self.process_group)
        if size < 1:
            raise ValueError(f"SyncBatchNorm: rank {dist.get_rank()} is not in process_group; give each rank its own")
        return None if size == 1 else self.process_group or dist.group.WORLD


class _BlockBatchNorm(SyncBatchNorm):
    """Over blocks of consecutive ranks, whose mean gradient the weight and bias get. Construction is collective."""

    _averages_grads = True

    def __init__(self, block_size: int, num_features: int, **options: Any) -> None:
        super().__init__(num_features, **options)
        self._block_size = block_size
        self._peers()

    def _peers(self) -> Any:
        return None if self._block_size == 1 else _groups.block_of(type(self).__name__, self._block_size)


def convert_syncbn_model(module: nn.Module, process_group: Any = None, channel_last: bool = False) -> nn.Module:
    """Replaces every batch norm in `module`, or `module` itself, by a `SyncBatchNorm` that holds the same tensors.

    A layer that is already a `SyncBatchNorm` keeps its ReLU and its order of dimensions.
    """
    converted: dict[nn.Module, nn.Module] = {}  # a layer used in two places stays one layer

    def convert(old: nn.Module) -> nn.Module:
        if old not in converted:
            new = _synchronized_twin(old, process_group, channel_last) if isinstance(old, _torch.BatchNorm) else old
            converted[old] = new
            for name, child in list(_torch.children_of(old).items()):
                if child is not None and (convert(child) is not child or new is not old):
                    new.add_module(name, convert(child))
        return converted[old]

    return convert(module)


def _synchronized_twin(old: _torch.BatchNorm, process_group: Any, channel_last: bool) -> SyncBatchNorm:
    if isinstance(old, nn.modules.lazy.LazyModuleMixin):
        raise ValueError(
            f"convert_syncbn_model: a {type(old).__name__} has no size yet; run one batch through it first"
        )
    new = SyncBatchNorm(
        old.num_features, old.eps, old.momentum, old.affine, old.track_running_stats, process_group, channel_last
    )
    if isinstance(old, SyncBatchNorm):
        new.channel_last, new.fuse_relu = channel_last or old.channel_last, old.fuse_relu
    for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
        setattr(new, name, getattr(old, name))
    return new.train(old.training)


def create_syncbn_process_group(group_size: int) -> Any:
    """This rank's block of `group_size` consecutive ranks, or for 0 None, the whole world. Every rank must call it."""
    return None if group_size == 0 else _groups.block_of("create_syncbn_process_group", group_size)
