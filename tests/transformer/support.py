"""Runs test functions inside an initialized `parallel_state`."""

import contextlib

import pytest
import torch

from apex.transformer import _device, parallel_state, tensor_parallel
from apex.transformer.pipeline_parallel import utils
from tests.processes import rank_device


@contextlib.contextmanager
def clean_state(device="cpu"):
    """With "the device" of apex.transformer being this one, even on a machine that has a GPU."""
    with pytest.MonkeyPatch.context() as patch:
        if torch.device(device).type == "cpu":
            patch.setattr(_device, "_has_cuda", lambda: False)
        patch.setattr(utils, "_GLOBAL_NUM_MICROBATCHES_CALCULATOR", None)
        try:
            yield
        finally:
            parallel_state.destroy_model_parallel()
            tensor_parallel.get_cuda_rng_tracker().reset()


def _within(function, args, device, sizes):
    with clean_state(device or rank_device()):
        parallel_state.initialize_model_parallel(*sizes)
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        return function(*args)


def run(processes, function, *args, tensor=1, pipeline=1, data=1, chunks=None, split=None, device=None, **options):
    """The results of `function(*args)` on each rank of this layout."""
    sizes = tensor, pipeline, chunks, split
    return processes.run(tensor * pipeline * data, _within, function, args, device, sizes, **options)


def own_shard(whole, dim):
    ranks = parallel_state.get_tensor_model_parallel_world_size()
    return whole.chunk(ranks, dim)[parallel_state.get_tensor_model_parallel_rank()]


def use_microbatches(count, size=1):
    utils._reconfigure_microbatch_calculator(0, None, count * size, size, 1)
