"""Without Transformer Engine, megatron-core takes apex's norms, optimizers and amp_C by itself."""

import importlib.util

import pytest
import torch
import torch.nn.functional as F

from tests.clients.support import reports_of, require
from tests.processes import ON_LOOPBACK

require("megatron-core", "0.16.1")
if importlib.util.find_spec("transformer_engine"):
    pytest.skip("megatron-core prefers Transformer Engine", allow_module_level=True)


def test_it_picks_apex():
    import amp_C
    from megatron.core import optimizer
    from megatron.core.fusions import fused_layer_norm
    from megatron.core.models import backends

    from apex.optimizers import FusedAdam, FusedSGD

    assert (optimizer.Adam, optimizer.SGD) == (FusedAdam, FusedSGD)
    assert optimizer.clip_grads.l2_norm_impl is amp_C.multi_tensor_l2norm
    assert backends.LNImpl is fused_layer_norm.FusedLayerNorm
    assert fused_layer_norm.HAVE_PERSIST_LAYER_NORM


@pytest.mark.parametrize("memory_efficient", [False, True])
@pytest.mark.parametrize("width", [64, 1024])  # which decides between apex's two Functions
def test_its_layer_norm(device, width, memory_efficient):
    from megatron.core.fusions.fused_layer_norm import FusedLayerNorm
    from megatron.core.transformer import TransformerConfig

    config = TransformerConfig(
        num_layers=1,
        hidden_size=width,
        num_attention_heads=4,
        persist_layer_norm=True,
        memory_efficient_layer_norm=memory_efficient,
    )
    layer = FusedLayerNorm(config, width).to(device)
    x, dy = torch.randn(2, 5, 3, width, device=device)
    inputs = [x.requires_grad_(), *layer.parameters()]
    ours, expected = layer(x), F.layer_norm(x, (width,), layer.weight, layer.bias)
    assert ours._base is None
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(torch.autograd.grad(ours, inputs, dy), torch.autograd.grad(expected, inputs, dy))


@pytest.mark.parametrize(("kind", "masked"), [("causal", True), ("padding", True), ("padding", False)])
def test_its_fused_softmax_agrees_with_its_plain_one(device, kind, masked):
    from megatron.core.fusions.fused_softmax import FusedScaleMaskSoftmax
    from megatron.core.transformer.enums import AttnMaskType

    layer = FusedScaleMaskSoftmax(False, True, AttnMaskType[kind], True, lambda x, m: x.masked_fill(m, -1e4), True, 0.5)
    x, dy = torch.randn(2, 2, 4, 32, 32, device=device, dtype=torch.bfloat16)
    mask = torch.ones(2, 1, 32, 32, device=device, dtype=torch.bool).triu(1) if masked else None
    assert layer.is_kernel_available(mask, *x.shape)
    ours, expected = layer(x.requires_grad_(), mask), layer.forward_torch_softmax(x, mask)
    torch.testing.assert_close(ours, expected)
    gradients = (torch.autograd.grad(y, x, dy) for y in (ours, expected))
    torch.testing.assert_close(*gradients, rtol=0.02, atol=0.004)


@pytest.fixture(scope="module")
def reports():
    # Compiling Megatron's own small fusions would take most of the time.
    return reports_of("megatron_gpt.py", TORCHDYNAMO_DISABLE="1", **ON_LOOPBACK)


@pytest.mark.gpu
@pytest.mark.parametrize(("run", "tolerance"), [("fp32", 1e-3), ("bf16 sharded", 0.1), ("fp16 wide sgd", 0.02)])
def test_a_gpt_trains_clips_and_resumes(reports, run, tolerance):
    ours, plain = (report[run] for report in reports)
    assert (ours["optimizer"].split(".")[0], plain["optimizer"].split(".")[0]) == ("apex", "torch")
    history, resumed = torch.tensor(ours["history"]), torch.tensor(ours["resumed"])
    losses, norms = history.unbind(1)
    assert losses[-1] < 0.9 * losses[0]
    assert norms.min() > 0.5, "every step is meant to be clipped"
    torch.testing.assert_close(history, torch.tensor(plain["history"]), rtol=tolerance, atol=0)
    torch.testing.assert_close(losses, torch.tensor(plain["history"])[:, 0], rtol=tolerance / 5, atol=0)
    torch.testing.assert_close(resumed, history[-len(resumed) :], rtol=1e-4, atol=0)
