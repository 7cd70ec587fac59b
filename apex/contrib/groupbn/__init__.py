"""Batch norm of [N, H, W, C] tensors over blocks of ranks."""

from apex.contrib.groupbn.batch_norm import BatchNorm2d_NHWC

__all__ = ["BatchNorm2d_NHWC"]
