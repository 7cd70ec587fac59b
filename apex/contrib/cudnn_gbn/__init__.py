"""Batch norm of [N, C, H, W] tensors over blocks of ranks."""

from apex.contrib.cudnn_gbn.batch_norm import GroupBatchNorm2d

__all__ = ["GroupBatchNorm2d"]
