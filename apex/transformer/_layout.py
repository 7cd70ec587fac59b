"""Which ranks form which groups. Pure arithmetic: nothing here communicates."""

import enum
from collections.abc import Iterable


class Group(enum.Enum):
    """The kinds of process group, with the names that errors give them."""

    TENSOR = "tensor-parallel"
    DATA = "data-parallel"
    MODEL = "model-parallel"
    AMAX = "amax reduction"
    PIPELINE = "pipeline"
    EMBEDDING = "embedding"
    POSITION_EMBEDDING = "position embedding"
    ENCODER_RELATIVE_POSITION = "encoder relative position embedding"
    DECODER_RELATIVE_POSITION = "decoder relative position embedding"


#: The kinds whose members are stages of one pipeline.
ALONG_PIPELINE = frozenset(Group) - {Group.TENSOR, Group.DATA, Group.MODEL, Group.AMAX}

Ranks = tuple[int, ...]


def rank_groups(world_size: int, tensor_size: int, pipeline_size: int, split: int | None) -> dict[Group, list[Ranks]]:
    """Every group of every kind, as ascending global ranks.

    With sizes T, D, P, the process of tensor rank t, data rank d and stage p has the global rank (p·D + d)·T + t.
    `split` is the decoder's first stage.
    """
    if min(tensor_size, pipeline_size) < 1:
        raise ValueError(
            f"the tensor and pipeline sizes are {tensor_size} and {pipeline_size}; each must be at least 1"
        )
    data_size, spare = divmod(world_size, tensor_size * pipeline_size)
    if spare:
        raise RuntimeError(
            f"the world size {world_size} is not a multiple of the tensor-parallel size {tensor_size} times the"
            f" pipeline size {pipeline_size}; change a size or the number of processes"
        )
    if pipeline_size == 1:
        split = None
    if split is not None and not 0 <= split < pipeline_size:
        raise ValueError(f"the split rank is {split}; it must be one of the stages 0 to {pipeline_size - 1}")
    stages, replicas, shards = range(pipeline_size), range(data_size), range(tensor_size)

    def ranks(ps: Iterable[int], ds: Iterable[int], ts: Iterable[int]) -> Ranks:
        return tuple(sorted((p * data_size + d) * tensor_size + t for p in ps for d in ds for t in ts))

    def in_each_pipeline(members: Iterable[int]) -> list[Ranks]:
        return [ranks(members, [d], [t]) for d in replicas for t in shards] if members else []

    return {
        Group.TENSOR: [ranks([p], [d], shards) for p in stages for d in replicas],
        Group.DATA: [ranks([p], replicas, [t]) for p in stages for t in shards],
        Group.MODEL: [ranks(stages, [d], shards) for d in replicas],
        Group.AMAX: [ranks([p], replicas, shards) for p in stages],
        Group.PIPELINE: in_each_pipeline(stages),
        Group.EMBEDDING: in_each_pipeline({0, split or 0, pipeline_size - 1}),
        Group.POSITION_EMBEDDING: in_each_pipeline({0, split or 0}),
        Group.ENCODER_RELATIVE_POSITION: in_each_pipeline([0] if split is None else stages[:split]),
        Group.DECODER_RELATIVE_POSITION: in_each_pipeline([0] if split is None else stages[split:]),
    }
