import pytest
import torch
import torch.nn.functional as F

from apex.transformer import parallel_state
from apex.transformer.tensor_parallel import checkpoint, get_cuda_rng_tracker, model_parallel_cuda_manual_seed


def stream(seed, device):
    generator = torch.Generator(device).manual_seed(seed)
    return lambda: torch.rand(4, device=device, generator=generator)


def test_streams_take_turns(one_rank):
    parallel_state.set_tensor_model_parallel_rank(3)
    model_parallel_cuda_manual_seed(10)
    tracker, outer, inner = get_cuda_rng_tracker(), stream(10, one_rank), stream(10 + 2718 + 3, one_rank)
    tracker.add("other", 5)
    saved = tracker.get_states()

    def draw_and_fail():
        with tracker.fork():
            assert torch.equal(torch.rand(4, device=one_rank), inner())
            raise ZeroDivisionError

    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            draw_and_fail()
        assert torch.equal(torch.rand(4, device=one_rank), outer())
    tracker.set_states(saved)
    for name, seed in (("model-parallel-rng", 2731), ("other", 5)):
        with tracker.fork(name):
            assert torch.equal(torch.rand(4, device=one_rank), stream(seed, one_rank)())


def test_tracker_refuses(one_rank):
    tracker = get_cuda_rng_tracker()
    with pytest.raises(RuntimeError, match="seed 2718"):
        tracker.add("new", 2718)
    with pytest.raises(RuntimeError, match="already named"):
        tracker.add("model-parallel-rng", 1)
    tracker.add("new", 1)  # neither refusal used up its name or seed
    tracker.reset()
    with pytest.raises(RuntimeError, match="model_parallel_cuda_manual_seed"), tracker.fork():
        pass


def test_checkpoint_replays_every_stream_and_autocast(one_rank):
    calls = []

    def function(x, rate, nothing):
        calls.append((torch.is_grad_enabled(), torch.is_autocast_enabled(one_rank.type), nothing))
        with get_cuda_rng_tracker().fork():
            x = F.dropout(x @ x, rate)
        return F.dropout(x, rate) * torch.rand(8).to(x), "text"

    def outcome(call):
        torch.manual_seed(1)
        model_parallel_cuda_manual_seed(2)
        x = torch.ones(8, 8, device=one_rank, requires_grad=True)
        with torch.autocast(one_rank.type, torch.bfloat16, cache_enabled=False):
            first, text = call(x, 0.5, None)
            second, _ = call(x, 0.5, None)
        first.sum().backward()
        grad, x.grad = x.grad, None
        second.sum().backward()
        with get_cuda_rng_tracker().fork():
            forked = torch.rand(2, device=one_rank)
        return text, [each.tolist() for each in (first, grad, x.grad, forked, torch.rand_like(forked), torch.rand(2))]

    assert outcome(function) == outcome(lambda *args: checkpoint(function, True, *args))
    assert calls[2:] == [(False, True, None)] * 2 + [(True, True, None)] * 2
