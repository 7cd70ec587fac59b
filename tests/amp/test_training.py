"""Whole runs: convergence, several processes and threads, host syncs, memory and the examples."""

import functools
import importlib
import statistics
from pathlib import Path

import pytest
import torch
from torch import distributed, nn

from apex import amp
from apex.optimizers import FusedAdam
from tests.amp.support import (
    OPTIMIZERS,
    assert_equal,
    backward,
    batch,
    initialize,
    loss_of,
    network,
    prepared,
    train,
)
from tests.subprocesses import output_of

ROOT = Path(__file__).parent.parent.parent
STEPS = 60
both_levels = pytest.mark.parametrize("level", ["O1", "O2"])


@functools.cache
def fp32_losses(device, name):
    model = network(device)
    optimizer, losses = OPTIMIZERS[name](model.parameters()), []
    for index in range(STEPS):
        optimizer.zero_grad()
        losses.append(loss_of(model, index))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


@pytest.mark.parametrize(
    ("level", "dtype", "tolerance"),
    [
        ("O0", None, 0),
        ("O1", None, 0.01),
        ("O2", None, 0.01),
        ("O3", None, 0.03),
        ("O1", torch.bfloat16, 0.05),
        ("O2", torch.bfloat16, 0.05),
        ("O3", torch.bfloat16, 0.3),
    ],
)
@pytest.mark.parametrize("name", ["FusedAdam", "FusedSGD", "Adagrad"])
def test_each_level_converges_as_fp32_does(device, name, level, dtype, tolerance):
    expected = fp32_losses(device, name)
    assert expected[-10:].mean() < expected[0] / 5
    losses = train(*prepared(device, level, name, cast_model_type=dtype), range(STEPS))
    torch.testing.assert_close(losses.view(-1, 10).mean(1), expected.view(-1, 10).mean(1), rtol=tolerance, atol=0)


def run_rank(rank, rendezvous, device):
    """Two ranks must match one process that takes both their batches."""
    distributed.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    cases = [("O1", True, ""), ("O1", False, "delay"), ("O2", True, ""), ("O2", True, "delay")]
    for level, as_views, holding in [*cases, ("O1", True, "no flag"), ("O2", False, "no flag")]:
        model, optimizer = prepared(device, level, "FusedSGD")
        for step in range(3):
            for index in range(4):
                backward(loss_of(model, 4 * step + index) / 4, optimizer)
            optimizer.step()
            model.zero_grad()
        expected = list(amp.master_params(optimizer))

        model, optimizer = prepared(device, level, "FusedSGD", seed=rank)
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=as_views)
        for step in (0, None, 1, 2):
            first = 4 * (step or 0) + 2 * rank
            factor = torch.inf if step is None and rank == 1 else 0.5
            with model.no_sync() if holding else torch.enable_grad():
                backward(loss_of(model, first) * factor, optimizer, delay_unscale=holding == "delay")
            backward(loss_of(model, first + 1) / 2, optimizer)
            optimizer.step()
            model.zero_grad()
        torch.testing.assert_close(list(amp.master_params(optimizer)), expected, atol=5e-4, rtol=0)
        assert amp.state_dict()["loss_scaler0"]["loss_scale"] == 512
    for factor in (1.0, torch.inf):  # a step on each rank's own gradients
        with model.no_sync():
            backward(loss_of(model, rank) * factor, optimizer)
        optimizer.step()
    assert all(param.isfinite().all() for param in model.parameters())
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] == 256
    with pytest.raises(RuntimeError, match="first, then wrap"):
        initialize(model)
    distributed.destroy_process_group()


@pytest.mark.skipif(not distributed.is_available(), reason="torch has no distributed")
def test_distributed_data_parallel(device, tmp_path):
    program = """
import sys
sys.path.append(sys.argv[1])
import torch
from tests.amp.test_training import run_rank
method = "spawn" if sys.platform == "win32" else "fork"
torch.multiprocessing.start_processes(run_rank, (sys.argv[2], torch.device(sys.argv[3])), 2, start_method=method)
print("agreed")
"""
    assert "agreed" in output_of("-c", program, ROOT, (tmp_path / "rendezvous").as_uri(), device)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@both_levels
def test_data_parallel_threads(level, dtype):
    device = torch.device("cuda", 0)
    model, optimizer = prepared(device, level, cast_model_type=dtype)
    seen = []
    model[0].register_forward_hook(lambda module, inputs, output: seen.append((module is model[0], output.dtype)))
    parallel = nn.DataParallel(model, device_ids=[0, min(1, torch.cuda.device_count() - 1)])
    losses = train(parallel, optimizer, range(20))
    assert set(seen) == {(False, dtype or torch.float16)}
    assert losses[-1] < losses[0] / 2


@pytest.mark.gpu
@both_levels
def test_a_model_split_over_cpu_and_gpu(level):
    model = nn.ModuleList([nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False).cuda()])
    for layer in model:
        nn.init.ones_(layer.weight)
    _, optimizer = initialize(model, FusedAdam(model.parameters(), lr=0.25), opt_level=level, max_loss_scale=8)
    for first in (torch.inf, 1):
        optimizer.zero_grad()
        backward(model[0].weight.sum().cuda() * first + model[1].weight.sum(), optimizer)
        optimizer.step()
    assert [layer.weight.item() for layer in model] == pytest.approx([0.75, 0.75], abs=1e-5)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@both_levels
@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("name", ["FusedAdam", "FusedSGD", "FusedLAMB"])
def test_the_loop_never_waits_for_the_device(capsys, level, name, clip):
    device = torch.device("cuda", 0)
    model, optimizer = prepared(device, level, name, verbosity=1)
    if clip:
        optimizer.register_step_pre_hook(
            lambda *_: nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1).dim() or None
        )
    for index in range(4):
        batch(device, index)
    torch.cuda.set_sync_debug_mode("error")
    try:
        train(model, optimizer, range(4), overflows=[1])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert amp.state_dict()["loss_scaler0"] == {"loss_scale": 512, "unskipped": 2}
    assert capsys.readouterr().out.count("Gradient overflow.") == 1


@pytest.mark.gpu
@both_levels
def test_a_captured_step_equals_eager_ones(level):
    device, results = torch.device("cuda", 0), []
    for capture in (False, True):
        model = network(device)
        optimizer = FusedAdam(model.parameters(), lr=0.01, capturable=True)
        amp.initialize(model, optimizer, opt_level=level, max_loss_scale=2**18)  # the first steps overflow
        amp._amp_state.loss_scalers[0]._loss_scale = 2**20
        batch(device, 0)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            train(model, optimizer, [0] * (2 if capture else 12))
        if capture:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
                train(model, optimizer, [0])
            for _ in range(10):
                graph.replay()
        torch.cuda.synchronize()
        results.append((list(model.parameters()), amp.state_dict()))
    assert 0 < results[0][1]["loss_scaler0"]["unskipped"] < 10
    assert_equal(*results)


@pytest.mark.gpu
@both_levels
def test_memory_does_not_grow(level):
    model, optimizer = prepared(torch.device("cuda", 0), level, verbosity=1)
    train(model, optimizer, [0] * 5)
    before = torch.cuda.memory_allocated()
    train(model, optimizer, [0] * 100)
    assert torch.cuda.memory_allocated() <= before


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


@both_levels
def test_the_language_model_example_learns_and_resumes(example, device, tmp_path, level):
    (text := tmp_path / "text").write_text("The quick brown fox jumps over the lazy dog.\n" * 40)
    common = [str(text), "--opt-level", level, "--device", device.type, "--width", "32", "--batch", "2"]
    main = example("amp_gpt").main
    unbroken = main([*common, "--steps", "12"])
    assert unbroken[-1] < 0.9 * unbroken[0]
    resumable = [*common, "--checkpoint", str(tmp_path / "checkpoint.pt")]
    losses = main([*resumable, "--steps", "6"]) + main([*resumable, "--steps", "12"])
    # Attention's backward pass on a GPU adds in any order.
    assert losses == pytest.approx(unbroken, rel=0 if device.type == "cpu" else 1e-3, abs=0)


@both_levels
def test_the_gan_example_nears_its_data(example, device, level):
    distances = example("amp_gan").main(["--opt-level", level, "--device", device.type, "--steps", "150"])
    assert statistics.fmean(distances[-3:]) < distances[0] / 2
