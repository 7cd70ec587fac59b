"""The example's GPT, in every layout, against the same model written plainly for one process."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from apex.transformer import parallel_state, tensor_parallel
from apex.transformer.pipeline_parallel import build_model, get_forward_backward_func, utils
from tests.subprocesses import output_under_torchrun
from tests.transformer.support import own_shard, run

SIZES = {"vocabulary": 22, "context": 6, "width": 8, "heads": 2, "layers": 4}
VOCABULARY, CONTEXT, WIDTH, HEADS, LAYERS = SIZES.values()
BATCH, MICROBATCH = 16, 2


def whole_weights():
    shapes = {"embedding.weight": (VOCABULARY, WIDTH), "positions": (CONTEXT, 1, WIDTH)}
    layers = {"final_norm": (WIDTH,)}
    for index in range(LAYERS):
        block = {
            "attention_norm": (WIDTH,),
            "query_key_value": (3 * WIDTH, WIDTH),
            "projection": (WIDTH, WIDTH),
            "feed_forward_norm": (WIDTH,),
            "widen": (4 * WIDTH, WIDTH),
            "narrow": (WIDTH, 4 * WIDTH),
        }
        layers |= {f"blocks.{index}.{name}": shape for name, shape in block.items()}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    generator = torch.Generator().manual_seed(1)
    options = {"generator": generator, "dtype": torch.float64, "device": "cpu"}
    return {name: 0.4 * torch.randn(shape, **options) for name, shape in shapes.items()}


def windows_of(step):
    return torch.randint(VOCABULARY, (BATCH, CONTEXT + 1), generator=torch.Generator().manual_seed(step), device="cpu")


def reference(windows):
    """The loss and the gradients."""
    weights = {name: weight.requires_grad_() for name, weight in whole_weights().items()}

    def linear(name, x):
        return x @ weights[f"{name}.weight"].t() + weights[f"{name}.bias"]

    def norm(name, x):
        return F.layer_norm(x, [WIDTH], weights[f"{name}.weight"], weights[f"{name}.bias"])

    x = weights["embedding.weight"][windows[:, :-1]] + weights["positions"][:, 0]
    for block in (f"blocks.{index}" for index in range(LAYERS)):
        packed = linear(f"{block}.query_key_value", norm(f"{block}.attention_norm", x))
        query, key, value = packed.unflatten(-1, (HEADS, 3, -1)).transpose(1, 2).unbind(3)
        scores = query @ key.mT / query.shape[-1] ** 0.5 + x.new_full((CONTEXT, CONTEXT), -torch.inf).triu(1)
        x = x + linear(f"{block}.projection", (scores.softmax(-1) @ value).transpose(1, 2).flatten(2))
        x = x + linear(f"{block}.narrow", F.gelu(linear(f"{block}.widen", norm(f"{block}.feed_forward_norm", x))))
    logits = norm("final_norm", x) @ weights["embedding.weight"].t()
    loss = F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
    return loss.detach(), dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))


def part_for(parameter, whole):
    return own_shard(whole, parameter.partition_dim) if parameter.tensor_model_parallel else whole


class Trainer:
    def __init__(self, dtype=torch.float64, **options):
        from examples import parallel_gpt  # only the workers have the examples on their path

        self.gpt, self.config = parallel_gpt, parallel_gpt.Config(**SIZES, **options)
        self.replicas = parallel_state.get_data_parallel_world_size()
        utils._reconfigure_microbatch_calculator(0, None, BATCH, MICROBATCH, self.replicas)
        chunks = parallel_state.get_virtual_pipeline_model_parallel_world_size()
        self.model = build_model(
            lambda **roles: parallel_gpt.ParallelGPT(self.config, **roles).to(dtype), self.replicas > 1, chunks
        )
        self.schedule = get_forward_backward_func(chunks, parallel_state.get_pipeline_model_parallel_world_size())
        self.parameters = [each for chunk in utils.unwrap_model(self.model) for each in chunk.named_parameters()]
        weights = whole_weights()
        for name, parameter in self.parameters:
            parameter.detach().copy_(part_for(parameter, weights[name]))

    def step(self, windows, dtype=torch.float64, forward_only=False, **options):
        """The mean loss, on the last stage."""
        for chunk in self.model:
            chunk.zero_grad()
        own = windows.chunk(self.replicas)[parallel_state.get_data_parallel_rank()].to(self.parameters[0][1].device)
        losses = self.schedule(
            self.gpt.forward_step,
            [own],
            self.model,
            forward_only=forward_only,
            tensor_shape=(CONTEXT, MICROBATCH, WIDTH),
            dtype=dtype,
            sequence_parallel_enabled=self.config.sequence_parallel,
            **options,
        )
        if not forward_only:
            self.gpt.finish_gradients(utils.unwrap_model(self.model))
        is_last = parallel_state.is_pipeline_last_stage(ignore_virtual=True)
        assert len(losses) == (utils.get_num_microbatches() if is_last else 0)
        return utils.average_losses_across_data_parallel_group(losses).mean().cpu() if losses else None


def matches_one_process(options):
    trainer = Trainer(**options)
    # DDP rebuilds its buckets in the second step, and must survive an evaluation between steps.
    for step, forward_only in enumerate([False, True, False]):
        loss = trainer.step(windows_of(step), forward_only=forward_only, deallocate_pipeline_outputs=step == 2)
        expected_loss, gradients = reference(windows_of(step))
        if loss is not None:
            torch.testing.assert_close(loss, expected_loss, rtol=1e-10, atol=0)
        for name, parameter in trainer.parameters:
            if forward_only:
                assert parameter.grad is None
            else:
                torch.testing.assert_close(
                    parameter.grad.cpu(), part_for(parameter, gradients[name]), rtol=0, atol=1e-10
                )
    norm = torch.cat([weight.flatten() for weight in whole_weights().values()]).norm().item()
    assert utils.calc_params_l2_norm(trainer.model, False) == pytest.approx(norm)
    return {name for name, _ in trainer.parameters}


SEQUENCE = {"sequence_parallel": True}
LAYOUTS = {
    "one process": ({}, {}),
    "TP 2": ({"tensor": 2}, {}),
    "TP 2, sequence": ({"tensor": 2}, SEQUENCE),
    "DP 2": ({"data": 2}, {}),
    "PP 2": ({"pipeline": 2}, {}),
    "PP 4": ({"pipeline": 4}, {}),
    "interleaved": ({"pipeline": 2, "chunks": 2}, {}),
    "TP 2 x PP 2": ({"tensor": 2, "pipeline": 2}, {}),
    "PP 2 x DP 2": ({"pipeline": 2, "data": 2}, {}),
    "interleaved x DP 2, checkpoints": ({"pipeline": 2, "chunks": 2, "data": 2}, {"checkpoint": True}),
    "interleaved x TP 2, sequence": ({"tensor": 2, "pipeline": 2, "chunks": 2}, SEQUENCE),
}


@pytest.mark.parametrize(("layout", "options"), LAYOUTS.values(), ids=LAYOUTS)
def test_loss_and_every_gradient(processes, layout, options):
    assert set().union(*run(processes, matches_one_process, options, **layout)) == set(whole_weights())


def near_one_process_in_bf16(options):
    trainer = Trainer(torch.float32, **options)
    loss = trainer.step(windows_of(0), torch.bfloat16)
    expected_loss, gradients = reference(windows_of(0))
    assert loss is None or loss.item() == pytest.approx(expected_loss.item(), rel=0.02)
    found = torch.cat([parameter.grad.flatten() for _, parameter in trainer.parameters]).cpu()
    expected = torch.cat([part_for(parameter, gradients[name]).flatten() for name, parameter in trainer.parameters])
    assert 1e-4 < (found - expected).norm() / expected.norm() < 0.1


@pytest.mark.parametrize("name", ["TP 2, sequence", "interleaved"])
def test_autocast(processes, device, name):
    layout, options = LAYOUTS[name]
    run(processes, near_one_process_in_bf16, options, **layout, device=device)


def checkpoints_change_nothing(options):
    def outcome(**more):
        trainer = Trainer(**options, **more)
        tensor_parallel.model_parallel_cuda_manual_seed(3)
        for step in range(2):  # the second shows that recomputing left the streams where they were
            trainer.step(windows_of(step))
        return torch.cat([parameter.grad.flatten() for _, parameter in trainer.parameters])

    plain = outcome(dropout=0.3)
    torch.testing.assert_close(outcome(dropout=0.3, checkpoint=True), plain, rtol=0, atol=1e-12)
    assert (outcome(dropout=0.0) - plain).abs().max() > 1e-3


@pytest.mark.parametrize("name", ["TP 2, sequence", "TP 2 x PP 2"])
def test_checkpointing_with_dropout(processes, name):
    layout, options = LAYOUTS[name]
    run(processes, checkpoints_change_nothing, options, **layout)


def test_the_example_trains_under_torchrun(tmp_path):
    (tmp_path / "text").write_text("The quick brown fox jumps over the lazy dog.\n" * 40, encoding="utf-8")
    printed = output_under_torchrun(
        2,
        Path(__file__).parents[2] / "examples" / "train_model_parallel.py",
        *["--pipeline=2", "--chunks=2", "--steps=10", "--batch=4", "--corpus", tmp_path / "text"],
        CUDA_VISIBLE_DEVICES="-1",
    )
    first, last = map(float, re.findall(r"loss (\S+)", printed))
    assert last < 0.6 * first
