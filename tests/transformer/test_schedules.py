"""What the schedules promise beyond a model's gradients, which test_gpt.py checks."""

import contextlib
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from apex.transformer import parallel_state
from apex.transformer.enums import ModelType
from apex.transformer.pipeline_parallel import build_model, get_forward_backward_func, schedules
from tests.processes import rank_device
from tests.transformer.support import run, use_microbatches


class Scale(nn.Module):
    """Multiplies by its one weight."""

    def __init__(self, pre_process, post_process):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def set_input_tensor(self, tensors):
        assert isinstance(tensors, list)
        (self.received,) = tensors

    def forward(self, rows):
        return (rows if self.received is None else self.received) * self.weight


def plain_step(microbatch, model):
    return model(microbatch[0]), lambda output: (output.sum(), output.sum().item())


def play(model, microbatches, step=plain_step, **options):
    """Microbatch i is the number i + 1, plus the replica's rank."""
    use_microbatches(microbatches)
    schedule = get_forward_backward_func(
        parallel_state.get_virtual_pipeline_model_parallel_world_size(),
        parallel_state.get_pipeline_model_parallel_world_size(),
    )
    batch = [torch.arange(1.0, microbatches + 1)[:, None] + parallel_state.get_data_parallel_rank()]
    return schedule(step, batch, model, **{"forward_only": False, "tensor_shape": (1, 1), **options})


def build(ddp=False):
    return build_model(Scale, ddp, parallel_state.get_virtual_pipeline_model_parallel_world_size())


def history(microbatches, with_sync_funcs):
    """F and B with the chunk for passes, brackets for the context, P and G for the sync functions, * to checkpoint."""
    model, events = build(), []

    @contextlib.contextmanager
    def context():
        events.append("[")
        yield
        events.append("]")

    def step(microbatch, chunk, checkpoints=False):
        index = model.index(chunk)
        assert index == (parallel_state.get_virtual_pipeline_model_parallel_rank() or 0)
        events.append(f"F{index}{'*' * checkpoints}")
        output, loss_func = plain_step(microbatch, chunk)
        output.register_hook(lambda _: events.append(f"B{index}"))
        return output, loss_func

    def sync(letter):
        owners = {chunk.weight: str(index) for index, chunk in enumerate(model)}
        return lambda parameters=(): events.append(letter + "".join(map(owners.get, parameters)))

    options = {"custom_sync_context_handler": context, "unknown": 1}
    if with_sync_funcs:
        options |= {"custom_grad_sync_func": sync("G"), "custom_param_sync_func": sync("P")}
    else:
        options["num_micro_batches_with_partial_activation_checkpoints"] = 1
    reports = play(model, microbatches, step, **options)
    assert reports == (list(range(1, microbatches + 1)) if parallel_state.is_pipeline_last_stage(True) else [])
    assert [chunk.weight.grad.item() for chunk in model] == pytest.approx([(microbatches + 1) / 2] * len(model))
    return " ".join(events)


@pytest.mark.parametrize(
    ("layout", "microbatches", "with_sync_funcs", "expected"),
    [
        ({}, 3, True, ["[ F0 B0 F0 B0 ] F0 B0"]),
        ({"pipeline": 2}, 3, True, ["[ F0 F0 B0 F0 B0 ] B0", "[ F0 B0 F0 B0 F0 B0 ] G"]),
        ({"pipeline": 2}, 3, False, ["[ F0 F0* B0 F0 B0 ] B0", "[ F0 B0 F0 B0 F0 B0 ]"]),
        ({"pipeline": 3}, 1, False, ["[ F0 ] B0", "[ F0 B0 ]", "[ F0 B0 ]"]),
        ({"pipeline": 2, "chunks": 2}, 2, True, ["[ P0 F0 F0 P1 F1 F1 B1 B1 ] G1 [ B0 B0 ] G0"] * 2),
        ({"pipeline": 2, "chunks": 2}, 2, False, ["[ F0 F0* F1* F1* B1 ] B1 [ B0 ] B0"] * 2),
    ],
)
def test_order_of_events(processes, layout, microbatches, with_sync_funcs, expected):
    assert run(processes, history, microbatches, with_sync_funcs, **layout) == expected


def peak_activations(microbatches, **options):
    """The most activations, and the most outputs, that are alive when a forward starts, counting its own."""
    activations, outputs, peaks = weakref.WeakSet(), weakref.WeakSet(), []

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            if tensor.dim():  # not the weight
                activations.add(self)

    def step(microbatch, model):
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            output, loss_func = plain_step(microbatch, model)
        outputs.add(output.untyped_storage())
        peaks.append((len(activations), len(outputs)))
        return output, loss_func

    play(build(), microbatches, step, **options)
    return max(peaks)


def peaks():
    freed = peak_activations(8, deallocate_pipeline_outputs=True)
    return peak_activations(4), peak_activations(40), freed, peak_activations(8, forward_only=True)


def test_1f1b_bounds_live_activations(processes):
    expected = [((live, live), (live, live), (live, 1), (1, 1)) for live in (4, 3, 2, 1)]
    assert run(processes, peaks, pipeline=4) == expected


def longer_ring():
    model = build()
    model[0].requires_grad_(dist.get_rank() > 0)  # a frozen start has no backward
    for chunk in model:
        chunk.weight.detach().fill_(2)
    reports = play(model, 9, grad_scaler=torch.amp.GradScaler(rank_device(), 4.0))
    assert reports == ([2**9 * (index + 1) for index in range(9)] if dist.get_rank() == 2 else [])
    for chunk in model:
        assert not chunk.weight.requires_grad or chunk.weight.grad.item() == pytest.approx(4 * 5 * 2**8)


def test_three_chunks_on_three_stages_with_a_scaler(processes):
    run(processes, longer_ring, pipeline=3, chunks=3)


def carry_large_messages():
    """NCCL buffers a small message, and so hides a send that waits for its receive. These are 8 MB."""
    model, microbatches, width = build(), 2 * dist.get_world_size(), 2**21
    ramp = torch.linspace(0, 2, width)

    def step(microbatch, chunk):
        return chunk(microbatch[0] * ramp), lambda output: (output.mean(), output.mean().item())

    for forward_only in (True, False):
        reports = play(model, microbatches, step, tensor_shape=(1, width), forward_only=forward_only)
        is_last = parallel_state.is_pipeline_last_stage(True)
        assert reports == pytest.approx(list(range(1, microbatches + 1)) if is_last else [], rel=1e-4)
    assert [chunk.weight.grad.item() for chunk in model] == pytest.approx(
        [(microbatches + 1) / 2] * len(model), rel=1e-4
    )


@pytest.mark.parametrize(("stages", "chunks"), [(2, None), (4, None), (2, 2), (3, 2)])
def test_large_messages_do_not_deadlock(processes, stages, chunks):
    run(processes, carry_large_messages, pipeline=stages, chunks=chunks)


def averaging():
    (model,) = build(ddp=True)
    weight, replica = model.module.weight, parallel_state.get_data_parallel_rank()
    for options in ({}, {"custom_sync_context_handler": model.no_sync}, {}):
        weight.grad = None
        play(model, 3, **options)
        assert weight.grad.item() == pytest.approx(2.5)
    weight.grad = None
    with model.no_sync():
        play(model, 3)
    assert weight.grad.item() == pytest.approx(2 + replica)
    play(model, 1)
    assert weight.grad.item() == pytest.approx(2.5 + 1.5)

    (module,) = build()
    module.unused = nn.Parameter(torch.ones(1))
    group = parallel_state.get_data_parallel_group()
    model = nn.parallel.DistributedDataParallel(module, process_group=group, find_unused_parameters=True)
    for count in (1, 2):
        play(model, 3, deallocate_pipeline_outputs=True)
        assert (module.weight.grad.item(), module.unused.grad) == (pytest.approx(2.5 * count), None)


@pytest.mark.parametrize("stages", [1, 2])
def test_ddp_averages_on_every_stage_unless_told_not_to(processes, stages):
    run(processes, averaging, pipeline=stages, data=2)


def encoder_layer(weight, x):
    return (x * weight).sin()


def decoder_layer(weight, x, memory):
    return (x * weight + memory.sum(0)).sin()


class Translator(nn.Module):
    def __init__(self, weight, pre_process, post_process, add_encoder, add_decoder):
        super().__init__()
        self.weight = nn.Parameter(weight.clone())
        self.roles = pre_process, post_process, add_encoder, add_decoder

    def set_input_tensor(self, tensors):
        self.received = tensors

    def forward(self, source, target):
        is_start, _, is_encoder, _ = self.roles
        if is_encoder:
            return encoder_layer(self.weight, source if is_start else self.received[0])
        return decoder_layer(self.weight, target if is_start else self.received[0], self.received[-1])


def translate(split):
    weights, source, target = torch.randn(4, 2, requires_grad=True), torch.randn(5, 3, 2), torch.randn(5, 4, 2)
    memory, x = source.transpose(0, 1), target.transpose(0, 1)
    for weight in weights[:split]:
        memory = encoder_layer(weight, memory)
    for weight in weights[split:]:
        x = decoder_layer(weight, x, memory)
    (x.sum() / 5).backward()

    def step(microbatch, model):
        return model(*(each.transpose(0, 1) for each in microbatch)), lambda output: (output.sum(), None)

    use_microbatches(5)
    (model,) = build_model(Translator, False, None, ModelType.encoder_and_decoder, weights[dist.get_rank()].detach())
    schedule = schedules.forward_backward_pipelining_without_interleaving
    options = {"forward_only": False, "tensor_shape": (3, 1, 2)}
    with pytest.raises(RuntimeError, match="decoder_sequence_length"):
        schedule(step, [source, target], model, **options)
    schedule(step, [source, target], model, decoder_sequence_length=4, **options)
    assert_close(model.weight.grad, weights.grad[dist.get_rank()])
    return "".join(letter for letter, role in zip("<>ED", model.roles, strict=True) if role)


@pytest.mark.parametrize(("split", "roles"), [(1, ["<>E", "<D", "D", ">D"]), (2, ["<E", ">E", "<D", ">D"])])
def test_encoder_and_decoder(processes, split, roles):
    assert run(processes, translate, split, pipeline=4, split=split) == roles


def refusals():
    model = build()
    plain = schedules.forward_backward_pipelining_without_interleaving
    interleaved = schedules._forward_backward_pipelining_with_interleaving
    options = {"forward_only": False, "tensor_shape": (1, 1)}
    for attempt, error, message in [
        (lambda: play(model, 3), RuntimeError, "2 stages .* not 3"),
        (lambda: interleaved(plain_step, None, model, **options), RuntimeError, "2 stages .* not 3"),
        (lambda: play(model, 2, tensor_shape=None), RuntimeError, "tensor_shape is None"),
        (lambda: play(model, 2, tensor_shape=(5, 1), sequence_parallel_enabled=True), AssertionError, "5 .* size 2"),
        (lambda: play(model[0], 2), RuntimeError, "list of chunks"),
        (lambda: play(model[:1], 2), RuntimeError, "1 chunks, .* is 2"),
        (lambda: plain(plain_step, None, model, **options), RuntimeError, "2 chunks"),
        (lambda: plain(plain_step, None, nn.Identity(), **options), RuntimeError, "Identity needs a set_input_tensor"),
        (lambda: plain(plain_step, [torch.ones(1, 1)], model[0], **options), AssertionError, "has 1 rows"),
        (lambda: build_model(Scale, False, 3), RuntimeError, "is 3, .* is 2"),
        (lambda: build_model(Translator, model_type=ModelType.encoder_and_decoder), RuntimeError, "split_rank"),
    ]:
        with pytest.raises(error, match=message):
            attempt()
    if parallel_state.is_pipeline_first_stage(ignore_virtual=True):
        with pytest.raises(RuntimeError, match=r"returned \(1, 1\), .* shape \(2, 1\)"):
            play(model, 2, tensor_shape=(2, 1))


def test_every_rank_refuses_before_any_waits(processes):
    run(processes, refusals, tensor=2, pipeline=2, chunks=2)


@pytest.mark.usefixtures("no_groups")
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"dtype": torch.bfloat16}, torch.bfloat16),
        ({"dtype": torch.bfloat16, "disable_autocast": True}, torch.float32),
        ({"dtype": torch.float32}, torch.float32),
    ],
)
def test_autocast_covers_the_loss_and_forward_only_keeps_grad_mode(options, expected):
    def step(batch, model):
        return model(batch), lambda output: (None, (output.dtype, model(batch).dtype, output.requires_grad))

    use_microbatches(2)
    model = nn.Linear(2, 2)
    reports = schedules.forward_backward_no_pipelining(step, torch.ones(2), model, forward_only=True, **options)
    assert (reports, model.weight.grad) == ([(expected, expected, True)] * 2, None)
