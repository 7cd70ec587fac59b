"""Exact division, and flat shards over the tensor-parallel group."""

from torch import Tensor

from apex.transformer import _collectives, parallel_state


def ensure_divisibility(numerator: int, denominator: int) -> None:
    if numerator % denominator:
        raise AssertionError(f"{numerator} is not divisible by {denominator}")


def divide(numerator: int, denominator: int) -> int:
    """The quotient, which must be whole."""
    ensure_divisibility(numerator, denominator)
    return numerator // denominator


def _share(what: str, total: int) -> int:
    """One tensor-parallel rank's part of a size that the user knows as `what`."""
    ranks = parallel_state.get_tensor_model_parallel_world_size()
    if total % ranks:
        raise AssertionError(
            f"{what} {total} is not divisible by the tensor-parallel size {ranks}; pad it to a multiple of {ranks}"
        )
    return total // ranks


def split_tensor_into_1d_equal_chunks(tensor: Tensor) -> Tensor:
    """This rank's run of the flattened tensor. Elements that do not divide among the ranks are left out."""
    length = tensor.numel() // parallel_state.get_tensor_model_parallel_world_size()
    return tensor.reshape(-1).narrow(0, parallel_state.get_tensor_model_parallel_rank() * length, length)


def gather_split_1d_tensor(tensor: Tensor) -> Tensor:
    """Every rank's run, joined and flat. The result has no gradient."""
    return _collectives.gather_rows(tensor.detach().reshape(-1))
