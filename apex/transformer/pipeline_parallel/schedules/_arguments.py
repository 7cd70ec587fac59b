"""Checks that the schedules share. They give the same verdict on every stage, before any stage waits for another."""

from collections.abc import Sequence

from torch import nn

from apex.transformer.pipeline_parallel.utils import get_num_microbatches, listify_model
from apex.transformer.utils import _share


def single_chunk(model: nn.Module | list[nn.Module]) -> list[nn.Module]:
    chunks = listify_model(model)
    if len(chunks) != 1:
        raise RuntimeError(f"the model has {len(chunks)} chunks; pass 1, or use the interleaved schedule")
    return chunks


def interleavable_microbatches(stages: int) -> int:
    microbatches = get_num_microbatches()
    if microbatches % stages:
        raise RuntimeError(
            f"interleaving needs a multiple of the {stages} stages as its number of microbatches, not {microbatches};"
            " change the global batch size or the microbatch size"
        )
    return microbatches


def exchanged_shape(
    tensor_shape: Sequence[int] | None, sequence_parallel: bool, length: int | None = None
) -> tuple[int, ...]:
    """The shape of one rank's part of an activation, at the sequence `length` if that is given."""
    if not tensor_shape:
        raise RuntimeError(f"tensor_shape is {tensor_shape}; a pipeline needs it, as (sequence, microbatch, hidden)")
    length = tensor_shape[0] if length is None else length
    return _share("the sequence length", length) if sequence_parallel else length, *tensor_shape[1:]
