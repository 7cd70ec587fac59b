import itertools

import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from apex.transformer import parallel_state as state
from apex.transformer._layout import Group, rank_groups
from tests.subprocesses import output_of
from tests.transformer.support import clean_state, run

pytestmark = pytest.mark.usefixtures("no_groups")


def test_layout_of_sixteen_ranks():
    assert {kind: groups[0] for kind, groups in rank_groups(16, 2, 4, 2).items()} == {
        Group.TENSOR: (0, 1),
        Group.DATA: (0, 2),
        Group.PIPELINE: (0, 4, 8, 12),
        Group.MODEL: (0, 1, 4, 5, 8, 9, 12, 13),
        Group.AMAX: (0, 1, 2, 3),
        Group.EMBEDDING: (0, 8, 12),
        Group.POSITION_EMBEDDING: (0, 8),
        Group.ENCODER_RELATIVE_POSITION: (0, 4),
        Group.DECODER_RELATIVE_POSITION: (8, 12),
    }


@pytest.mark.parametrize(
    ("stages", "split", "expected"),
    [
        (3, None, [[(0, 2)], [(0,)], [(0,)], [(0,)]]),
        (3, 0, [[(0, 2)], [(0,)], [], [(0, 1, 2)]]),
        (3, 2, [[(0, 2)], [(0, 2)], [(0, 1)], [(2,)]]),
        (1, 0, [[(0,)]] * 4),
    ],
)
def test_embedding_groups(stages, split, expected):
    assert list(rank_groups(stages, 1, stages, split).values())[-4:] == expected


@given(st.integers(1, 8), st.integers(1, 8), st.integers(1, 8))
def test_a_group_is_the_ranks_that_agree_on_the_other_coordinates(tensor, data, pipeline):
    places = [dict(zip("pdt", each, strict=True)) for each in itertools.product(*map(range, (pipeline, data, tensor)))]
    layout = rank_groups(len(places), tensor, pipeline, None)
    for kind, fixed in {"TENSOR": "pd", "DATA": "pt", "PIPELINE": "dt", "MODEL": "d", "AMAX": "p"}.items():
        expected = {}
        for rank, place in enumerate(places):
            expected.setdefault(tuple(place[name] for name in fixed), []).append(rank)
        assert sorted(map(list, layout[Group[kind]])) == sorted(expected.values())


def describe():
    return (
        state.get_rank_info(),
        dist.get_process_group_ranks(state.get_model_parallel_group()),
        (state.get_tensor_model_parallel_src_rank(), state.get_data_parallel_src_rank()),
        (state.get_pipeline_model_parallel_first_rank(), state.get_pipeline_model_parallel_last_rank()),
    )


def test_two_stages_of_two_replicas(processes):
    assert run(processes, describe, pipeline=2, data=2) == [
        ((0, 0, 0, None), [0, 2], (0, 0), (0, 2)),
        ((1, 0, 0, None), [1, 3], (1, 0), (1, 3)),
        ((0, 0, 1, None), [0, 2], (2, 2), (0, 2)),
        ((1, 0, 1, None), [1, 3], (3, 2), (1, 3)),
    ]


def roles():
    answers = {
        "ring": (state.get_pipeline_model_parallel_prev_rank(), state.get_pipeline_model_parallel_next_rank()),
        "split": (
            state.is_pipeline_stage_before_split(),
            state.is_pipeline_stage_at_split(),
            state.is_pipeline_stage_after_split(),
        ),
        "embedding by chunk": [],
    }
    for name in ("embedding", "position_embedding", *(f"{x}coder_relative_position_embedding" for x in ("en", "de"))):
        arguments = [True] if name == "embedding" else []
        answers[name] = getattr(state, f"is_rank_in_{name}_group")(*arguments)
        if answers[name]:
            assert dist.get_rank() in dist.get_process_group_ranks(getattr(state, f"get_{name}_group")())
        else:
            with pytest.raises(AssertionError, match=f"rank {dist.get_rank()} is in no"):
                getattr(state, f"get_{name}_group")()
    for chunk in range(2):
        state.set_virtual_pipeline_model_parallel_rank(chunk)
        answers["embedding by chunk"].append(state.is_rank_in_embedding_group())
    return answers


def test_roles_of_four_stages(processes):
    answers = run(processes, roles, pipeline=4, chunks=2, split=2)
    assert {key: [each[key] for each in answers] for key in answers[0]} == {
        "ring": [(3, 1), (0, 2), (1, 3), (2, 0)],
        "split": [(1, 0, 0), (1, 1, 0), (0, 0, 1), (0, 0, 1)],
        "embedding": [1, 0, 1, 1],
        "embedding by chunk": [[1, 0], [0, 0], [1, 1], [0, 1]],
        "position_embedding": [1, 0, 1, 0],
        "encoder_relative_position_embedding": [1, 1, 0, 0],
        "decoder_relative_position_embedding": [0, 0, 1, 1],
    }


def life_cycle():
    refusals = [
        ((2,), RuntimeError, "world size 3 .* size 2 .* size 1"),
        ((0,), ValueError, "are 0 and 1"),
        ((1, 3, None, 3), ValueError, "split rank is 3"),
        ((1, 1, 2), AssertionError, "virtual size is 2 and the pipeline size 1"),
    ]
    if not dist.is_mpi_available():
        refusals.append(((1, 1, None, None, False, True), RuntimeError, "MPI"))
    with clean_state():
        for arguments, error, message in refusals:
            with pytest.raises(error, match=message):
                state.initialize_model_parallel(*arguments)
            assert state.is_unitialized()
        state.initialize_model_parallel(1, 8, 2, 1, p2p_backend="gloo")
        assert (state.get_pipeline_model_parallel_world_size(), state.get_rank_info()[3]) == (3, 0)
        with pytest.raises(AssertionError, match="use_fp8_"):
            state.get_amax_reduction_group()
        with pytest.raises(AssertionError, match="already"):
            state.initialize_model_parallel()
        state.set_tensor_model_parallel_rank(5)
        state.destroy_model_parallel()
        state.initialize_model_parallel(use_fp8_=True, default_backend="gloo")
        assert (state.get_rank_info(), state.get_pipeline_model_parallel_split_rank()) == (
            (dist.get_rank(), 0, 0, None),
            None,
        )
        assert state.get_amax_reduction_group().size() == 3


def test_life_cycle_and_errors_on_every_rank(processes):
    processes.run(3, life_cycle)


def test_use_before_initialization():
    assert state.get_rank_info() == (0, 0, 0, 0)
    with pytest.raises(AssertionError, match="init_process_group"):
        state.initialize_model_parallel()
    names = [name for name in vars(state) if name.startswith(("get_", "is_rank", "is_pipeline"))]
    for name in names:
        if not any(word in name for word in ("virtual", "split_rank", "rank_info")):
            with pytest.raises(AssertionError, match="initialize_model_parallel"):
                getattr(state, name)()


def test_overrides_need_no_groups():
    state.set_pipeline_model_parallel_world_size(4)
    state.set_pipeline_model_parallel_rank(3)
    assert (state.is_pipeline_first_stage(), state.is_pipeline_last_stage()) == (False, True)
    assert state.is_pipeline_stage_before_split() is state.is_pipeline_stage_after_split() is True
    state.set_virtual_pipeline_model_parallel_world_size(2)
    state.set_virtual_pipeline_model_parallel_rank(0)
    assert (state.is_pipeline_last_stage(), state.is_pipeline_last_stage(ignore_virtual=True)) == (False, True)
    state.set_pipeline_model_parallel_rank(None)
    with pytest.raises(AssertionError):
        state.get_pipeline_model_parallel_rank()


def test_parallel_modules_load_at_first_use_and_log_with_ranks():
    program = """
import sys
sys.stderr = sys.stdout
import apex.transformer.enums, apex.transformer.functional
assert "apex.transformer.parallel_state" not in sys.modules
assert apex.transformer.pipeline_parallel.build_model and not hasattr(apex.transformer, "absent")
logger = apex.transformer.log_util.get_transformer_logger("apex.transformer.module")
logger.info("unheard")
apex.transformer.log_util.set_logging_level("INFO")
logger.info("heard")
"""
    printed = output_of("-c", program)
    assert printed.endswith("INFO apex.transformer, ranks (0, 0, 0, 0): heard\n")
    assert "unheard" not in printed
