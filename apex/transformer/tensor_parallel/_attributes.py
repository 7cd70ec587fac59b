"""The attributes that say how a parameter is cut among the tensor-parallel ranks."""

from typing import Any

from torch import Tensor

from apex.transformer import parallel_state


def partition_tags(is_parallel: bool, dim: int, stride: int) -> dict[str, Any]:
    return {"tensor_model_parallel": is_parallel, "partition_dim": dim, "partition_stride": stride}


_DEFAULTS = partition_tags(False, -1, 1)


def set_tensor_model_parallel_attributes(tensor: Tensor, is_parallel: bool, dim: int, stride: int) -> None:
    """For a tensor that has none of them yet."""
    for name in _DEFAULTS:
        if hasattr(tensor, name):
            raise AssertionError(f"the tensor already has {name}={getattr(tensor, name)}; assign to it to change it")
    for name, value in partition_tags(is_parallel, dim, stride).items():
        setattr(tensor, name, value)


def set_defaults_if_not_set_tensor_model_parallel_attributes(tensor: Tensor) -> None:
    for name, default in _DEFAULTS.items():
        setattr(tensor, name, getattr(tensor, name, default))


def copy_tensor_model_parallel_attributes(destination_tensor: Tensor, source_tensor: Tensor) -> None:
    for name in _DEFAULTS:
        if hasattr(source_tensor, name):
            setattr(destination_tensor, name, getattr(source_tensor, name))


def param_is_not_tensor_parallel_duplicate(param: Tensor) -> bool:
    """True for every shard, and for the first rank's copy of a parameter that is not cut."""
    return getattr(param, "tensor_model_parallel", False) or parallel_state.get_tensor_model_parallel_rank() == 0
