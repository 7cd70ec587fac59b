"""This process's place among the tensor-, pipeline- and data-parallel groups."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import torch.distributed as dist

from apex.transformer._layout import ALONG_PIPELINE, Group, Ranks, rank_groups


class _Membership(NamedTuple):
    group: dist.ProcessGroup
    ranks: Ranks
    own_index: int


@dataclasses.dataclass
class _State:
    memberships: dict[Group, _Membership] = dataclasses.field(default_factory=dict)
    #: What the setters have put in place of a group's true rank or size.
    ranks: dict[Group, int | None] = dataclasses.field(default_factory=dict)
    sizes: dict[Group, int | None] = dataclasses.field(default_factory=dict)
    virtual_rank: int | None = None
    virtual_size: int | None = None
    split_rank: int | None = None


_state = _State()


def initialize_model_parallel(
    tensor_model_parallel_size_: int = 1,
    pipeline_model_parallel_size_: int = 1,
    virtual_pipeline_model_parallel_size_: int | None = None,
    pipeline_model_parallel_split_rank_: int | None = None,
    use_fp8_: bool = False,
    init_mpi_proc_group: bool = False,
    *,
    default_backend: str | None = None,
    p2p_backend: str | None = None,
) -> None:
    """Creates the groups. Every process must call it, with the same arguments.

    A size above the world's is cut down to it. `p2p_backend` serves the groups that run along a pipeline, and
    `default_backend` the others; None is the default group's backend.
    """
    if not (dist.is_available() and dist.is_initialized()):
        raise AssertionError("torch.distributed is not initialized; call torch.distributed.init_process_group first")
    if model_parallel_is_initialized():
        raise AssertionError("model parallelism is already initialized; call destroy_model_parallel first")
    world_size, rank = dist.get_world_size(), dist.get_rank()
    tensor_size = min(tensor_model_parallel_size_, world_size)
    pipeline_size = min(pipeline_model_parallel_size_, world_size)
    layout = rank_groups(world_size, tensor_size, pipeline_size, pipeline_model_parallel_split_rank_)
    virtual_size = virtual_pipeline_model_parallel_size_
    if virtual_size is not None and (virtual_size < 1 or pipeline_size < 2):
        raise AssertionError(
            f"the virtual size is {virtual_size} and the pipeline size {pipeline_size}; interleaving needs at least"
            " 1 chunk and 2 stages, so pass None to go without"
        )
    if init_mpi_proc_group:
        if not dist.is_mpi_available():
            raise RuntimeError("init_mpi_proc_group=True needs a torch that was built with MPI, and this one was not")
        dist.new_group(backend="mpi")
    if not use_fp8_:
        del layout[Group.AMAX]

    memberships = {}
    for kind, groups in layout.items():
        for ranks in groups:
            # torch wants every process to create every group, in one order.
            group = dist.new_group(list(ranks), backend=p2p_backend if kind in ALONG_PIPELINE else default_backend)
            if rank in ranks:
                memberships[kind] = _Membership(group, ranks, ranks.index(rank))
    _state.memberships = memberships
    if virtual_size is not None:
        _state.virtual_size, _state.virtual_rank = virtual_size, 0
    if pipeline_model_parallel_split_rank_ is not None:
        _state.split_rank = pipeline_model_parallel_split_rank_


def destroy_model_parallel() -> None:
    """Forgets the groups and all that the setters have set. A group stays usable by whatever still holds it."""
    global _state
    _state = _State()


def model_parallel_is_initialized() -> bool:
    return bool(_state.memberships)


def is_unitialized() -> bool:
    return not model_parallel_is_initialized()


def _is_member(kind: Group) -> bool:
    if not _state.memberships:
        raise AssertionError(
            f"there is no {kind.value} group yet; call apex.transformer.parallel_state.initialize_model_parallel first"
        )
    return kind in _state.memberships


def _membership(kind: Group) -> _Membership:
    if not _is_member(kind):
        cure = "initialize with use_fp8_=True" if kind is Group.AMAX else "ask its is_rank_in_... function first"
        raise AssertionError(f"rank {dist.get_rank()} is in no {kind.value} group; {cure}")
    return _state.memberships[kind]


def _rank(kind: Group) -> int:
    override = _state.ranks.get(kind)
    return _membership(kind).own_index if override is None else override


def _size(kind: Group) -> int:
    override = _state.sizes.get(kind)
    return len(_membership(kind).ranks) if override is None else override


# Groups


def get_tensor_model_parallel_group() -> dist.ProcessGroup:
    return _membership(Group.TENSOR).group


def get_pipeline_model_parallel_group() -> dist.ProcessGroup:
    return _membership(Group.PIPELINE).group


def get_data_parallel_group() -> dist.ProcessGroup:
    return _membership(Group.DATA).group


def get_model_parallel_group() -> dist.ProcessGroup:
    return _membership(Group.MODEL).group


def get_amax_reduction_group() -> dist.ProcessGroup:
    return _membership(Group.AMAX).group


def get_embedding_group() -> dist.ProcessGroup:
    return _membership(Group.EMBEDDING).group


def get_position_embedding_group() -> dist.ProcessGroup:
    return _membership(Group.POSITION_EMBEDDING).group


def get_encoder_relative_position_embedding_group() -> dist.ProcessGroup:
    return _membership(Group.ENCODER_RELATIVE_POSITION).group


def get_decoder_relative_position_embedding_group() -> dist.ProcessGroup:
    return _membership(Group.DECODER_RELATIVE_POSITION).group


def is_rank_in_embedding_group(ignore_virtual: bool = False) -> bool:
    """Unless `ignore_virtual`, the first and last stages count only while their outermost chunk is the current one."""
    if not _is_member(Group.EMBEDDING):
        return False
    _, ranks, own_index = _membership(Group.EMBEDDING)
    if ignore_virtual or 0 < own_index < len(ranks) - 1:
        return True
    return is_pipeline_first_stage() if own_index == 0 else is_pipeline_last_stage()


def is_rank_in_position_embedding_group() -> bool:
    return _is_member(Group.POSITION_EMBEDDING)


def is_rank_in_encoder_relative_position_embedding_group() -> bool:
    return _is_member(Group.ENCODER_RELATIVE_POSITION)


def is_rank_in_decoder_relative_position_embedding_group() -> bool:
    return _is_member(Group.DECODER_RELATIVE_POSITION)


# Ranks and sizes within a group. A setter overrides its getter, even without groups, until it is given None.


def get_tensor_model_parallel_rank() -> int:
    return _rank(Group.TENSOR)


def get_tensor_model_parallel_world_size() -> int:
    return _size(Group.TENSOR)


def set_tensor_model_parallel_rank(rank: int | None) -> None:
    _state.ranks[Group.TENSOR] = rank


def set_tensor_model_parallel_world_size(world_size: int | None) -> None:
    _state.sizes[Group.TENSOR] = world_size


def get_pipeline_model_parallel_rank() -> int:
    return _rank(Group.PIPELINE)


def get_pipeline_model_parallel_world_size() -> int:
    return _size(Group.PIPELINE)


def set_pipeline_model_parallel_rank(rank: int | None) -> None:
    _state.ranks[Group.PIPELINE] = rank


def set_pipeline_model_parallel_world_size(world_size: int | None) -> None:
    _state.sizes[Group.PIPELINE] = world_size


def get_data_parallel_rank() -> int:
    return _rank(Group.DATA)


def get_data_parallel_world_size() -> int:
    return _size(Group.DATA)


def get_rank_info() -> tuple[int, int, int, int | None]:
    """The data, tensor, pipeline and virtual ranks, or zeros before initialization."""
    if not model_parallel_is_initialized():
        return 0, 0, 0, 0
    return _rank(Group.DATA), _rank(Group.TENSOR), _rank(Group.PIPELINE), _state.virtual_rank


# Global ranks


def get_tensor_model_parallel_src_rank() -> int:
    return _membership(Group.TENSOR).ranks[0]


def get_data_parallel_src_rank() -> int:
    return _membership(Group.DATA).ranks[0]


def get_pipeline_model_parallel_first_rank() -> int:
    return _membership(Group.PIPELINE).ranks[0]


def get_pipeline_model_parallel_last_rank() -> int:
    return _membership(Group.PIPELINE).ranks[-1]


def get_pipeline_model_parallel_next_rank() -> int:
    return _membership(Group.PIPELINE).ranks[(_rank(Group.PIPELINE) + 1) % _size(Group.PIPELINE)]


def get_pipeline_model_parallel_prev_rank() -> int:
    return _membership(Group.PIPELINE).ranks[(_rank(Group.PIPELINE) - 1) % _size(Group.PIPELINE)]


# Stages. With interleaving a stage holds several chunks of the model, and the virtual rank is the current one.


def get_virtual_pipeline_model_parallel_rank() -> int | None:
    return _state.virtual_rank


def set_virtual_pipeline_model_parallel_rank(rank: int | None) -> None:
    _state.virtual_rank = rank


def get_virtual_pipeline_model_parallel_world_size() -> int | None:
    return _state.virtual_size


def set_virtual_pipeline_model_parallel_world_size(size: int | None) -> None:
    _state.virtual_size = size


def is_pipeline_first_stage(ignore_virtual: bool = False) -> bool:
    in_first_chunk = ignore_virtual or _state.virtual_size is None or _state.virtual_rank == 0
    return _rank(Group.PIPELINE) == 0 and in_first_chunk


def is_pipeline_last_stage(ignore_virtual: bool = False) -> bool:
    in_last_chunk = ignore_virtual or _state.virtual_size is None or _state.virtual_rank == _state.virtual_size - 1
    return _rank(Group.PIPELINE) == _size(Group.PIPELINE) - 1 and in_last_chunk


def get_pipeline_model_parallel_split_rank() -> int | None:
    """The first stage of an encoder-decoder model's decoder."""
    return _state.split_rank


def set_pipeline_model_parallel_split_rank(pipeline_model_parallel_split_rank: int | None) -> None:
    _state.split_rank = pipeline_model_parallel_split_rank


def is_pipeline_stage_before_split(rank: int | None = None) -> bool:
    """Whether a stage, by default this one, holds part of the encoder. Without a split, every stage does."""
    if _size(Group.PIPELINE) == 1 or _state.split_rank is None:
        return True
    return (_rank(Group.PIPELINE) if rank is None else rank) < _state.split_rank


def is_pipeline_stage_after_split(rank: int | None = None) -> bool:
    """Whether a stage, by default this one, holds part of the decoder. Without a split, every stage does."""
    if _size(Group.PIPELINE) == 1 or _state.split_rank is None:
        return True
    return not is_pipeline_stage_before_split(rank)


def is_pipeline_stage_at_split() -> bool:
    """Whether this stage holds the encoder's end."""
    rank = _rank(Group.PIPELINE)
    return is_pipeline_stage_before_split(rank) and is_pipeline_stage_after_split(rank + 1)
