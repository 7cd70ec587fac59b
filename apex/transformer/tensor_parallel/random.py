"""Random streams that differ between tensor-parallel ranks, and checkpointing that replays them.

All of it drives the generator of the current CUDA device, or the CPU's if there is none.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from apex.transformer import parallel_state
from apex.transformer._device import current_device

_MODEL_PARALLEL_RNG_TRACKER_NAME = "model-parallel-rng"
_MODEL_PARALLEL_SEED_OFFSET = 2718  # Megatron's, so that a seed gives the weights that it gives there


def _generator() -> torch.Generator:
    device = current_device()
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@contextlib.contextmanager
def _drawing_from(state: Tensor) -> Iterator[torch.Generator]:
    generator = _generator()
    outer = generator.get_state()
    generator.set_state(state.cpu())  # loading a checkpoint may have moved it
    try:
        yield generator
    finally:
        generator.set_state(outer)


class CudaRNGStatesTracker:
    """Named generator states, each of which can stand in for the device's own."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.states_: dict[str, Tensor] = {}
        self.seeds_: set[int] = set()

    def get_states(self) -> dict[str, Tensor]:
        return dict(self.states_)

    def set_states(self, states: dict[str, Tensor]) -> None:
        self.states_ = dict(states)

    def add(self, name: str, seed: int) -> None:
        """Starts a stream, and leaves the device's generator alone."""
        if seed in self.seeds_:
            raise RuntimeError(f"the seed {seed} already has a random stream; choose another, or reset the tracker")
        if name in self.states_:
            raise RuntimeError(f"a random stream is already named {name!r}; choose another, or reset the tracker")
        self.states_[name] = torch.Generator(current_device()).manual_seed(seed).get_state()
        self.seeds_.add(seed)

    @contextlib.contextmanager
    def fork(self, name: str = _MODEL_PARALLEL_RNG_TRACKER_NAME) -> Iterator[None]:
        """Within it, the device draws from the named stream."""
        if name not in self.states_:
            raise RuntimeError(
                f"no random stream is named {name!r}; call tensor_parallel.model_parallel_cuda_manual_seed first,"
                " or the tracker's `add` for a stream of your own"
            )
        with _drawing_from(self.states_[name]) as generator:
            try:
                yield
            finally:
                self.states_[name] = generator.get_state()


_CUDA_RNG_STATE_TRACKER = CudaRNGStatesTracker()


def get_cuda_rng_tracker() -> CudaRNGStatesTracker:
    return _CUDA_RNG_STATE_TRACKER


def model_parallel_cuda_manual_seed(seed: int) -> None:
    """Seeds the device alike on all tensor-parallel ranks, and the tracker's default stream differently on each."""
    own_seed = seed + _MODEL_PARALLEL_SEED_OFFSET + parallel_state.get_tensor_model_parallel_rank()
    _generator().manual_seed(seed)
    tracker = get_cuda_rng_tracker()
    tracker.reset()
    tracker.add(_MODEL_PARALLEL_RNG_TRACKER_NAME, own_seed)


def checkpoint(function: Callable[..., Any], distribute_saved_activations: bool, *args: Any) -> Any:
    """`function(*args)`, run without a graph now and again in backward, with the same random numbers and autocast.

    `distribute_saved_activations` has no effect.
    """
    tracker = get_cuda_rng_tracker()
    device_state, streams = _generator().get_state(), tracker.get_states()
    has_run = False

    # torch replays autocast, the CPU's generator, and the generators of the devices that hold an argument.
    def run(*inputs: Any) -> Any:
        nonlocal has_run
        if not has_run:
            has_run = True
            return function(*inputs)
        later_streams = tracker.get_states()
        tracker.set_states(streams)
        try:
            with _drawing_from(device_state):
                return function(*inputs)
        finally:
            tracker.set_states(later_streams)

    return torch.utils.checkpoint.checkpoint(run, *args, use_reentrant=True)


def init_checkpointed_activations_memory_buffer(
    micro_batch_size: int,
    max_position_embeddings: int,
    hidden_size: int,
    num_layers: int,
    tensor_model_parallel_size: int,
    checkpoint_num_layers: int,
    fp16: bool,
) -> None:
    """Does nothing: `checkpoint` needs no buffer."""


def reset_checkpointed_activations_memory_buffer() -> None:
    """Does nothing: `checkpoint` needs no buffer."""
