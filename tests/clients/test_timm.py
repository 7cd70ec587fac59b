"""timm takes apex's norms under `set_fast_norm`, and its optimizers by name."""

import copy

import pytest
import torch
import torch.nn.functional as F

from apex import amp, optimizers
from tests.clients.support import require

require("timm", "1.0")

import timm  # noqa: E402
import timm.optim  # noqa: E402
import timm.utils  # noqa: E402
from timm.layers import fast_norm  # noqa: E402


@pytest.fixture
def fast_norms():
    """Yields a function that builds a layer on apex's norms or on timm's own."""

    def build(make, fast):
        torch.manual_seed(0)
        timm.layers.set_fast_norm(fast)
        return make()

    yield build
    timm.layers.set_fast_norm(False)


def convnext():
    return timm.create_model("convnext_atto", num_classes=5, depths=(1, 1, 1, 1), dims=(16,) * 4, ls_init_value=1.0)


def vit():
    return timm.create_model("vit_tiny_patch16_224", num_classes=5, img_size=32, depth=1, embed_dim=48)


def batch_on(device):
    return torch.randn(4, 3, 32, 32, device=device), torch.arange(4, device=device)


LAYERS = {
    "LayerNorm": lambda: timm.layers.LayerNorm(32),
    "LayerNorm without parameters": lambda: timm.layers.LayerNorm(32, affine=False),
    "LayerNorm2d": lambda: timm.layers.LayerNorm2d(3),
    "RmsNorm": lambda: timm.layers.RmsNorm(32),
    "RmsNorm without parameters": lambda: timm.layers.RmsNorm(32, affine=False),
    "RmsNorm2d": lambda: timm.layers.RmsNorm2d(3),
    "convnext": convnext,
    "vit": vit,
}


@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_fast_norms_are_apex_and_agree_with_timm(make, device, fast_norms, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    calls = []
    for name in ("fused_layer_norm_affine", "fused_rms_norm_affine", "fused_rms_norm"):
        function = getattr(fast_norm, name)
        monkeypatch.setattr(fast_norm, name, lambda *args, function=function: calls.append(1) or function(*args))

    def results(fast):
        layer, x = fast_norms(make, fast).to(device), batch_on(device)[0].requires_grad_()
        y = layer(x)
        return y, *torch.autograd.grad(y, [x, *layer.parameters()], torch.randn(y.shape, device=device))

    expected = results(fast=False)
    assert not calls
    for ours, theirs in zip(results(fast=True), expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3 * theirs.abs().max().item())
    assert calls


def trained(model, optimizer, batch, steps=4):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(F.cross_entropy(model(batch[0]), batch[1]))
        losses[-1].backward()
        optimizer.step()
    return [loss.item() for loss in losses]


@pytest.mark.gpu  # timm's factory insists
@pytest.mark.parametrize(
    ("name", "kind", "peer"),
    [
        ("fusedsgd", optimizers.FusedSGD, "sgd"),
        ("fusedadam", optimizers.FusedAdam, "adam"),
        ("fusedadamw", optimizers.FusedAdam, "adamw"),
        ("fusedlamb", optimizers.FusedLAMB, "lamb"),
        ("fusednovograd", optimizers.FusedNovoGrad, None),  # timm's own has no bias correction
    ],
)
def test_fused_optimizers_follow_timm_and_resume(name, kind, peer, fast_norms):
    def start(name, model):
        model = copy.deepcopy(model)
        return model, timm.optim.create_optimizer_v2(model, name, lr=2e-3, weight_decay=0.05, layer_decay=0.9)

    initial, batch = fast_norms(vit, True).to("cuda"), batch_on("cuda")
    model, optimizer = start(name, initial)
    assert type(optimizer) is kind
    losses = trained(model, optimizer, batch)
    assert losses[-1] < losses[0]
    if peer:
        assert losses == pytest.approx(trained(*start(peer, initial), batch), rel=1e-3)

    second_model, second_optimizer = start(name, model)
    second_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert trained(second_model, second_optimizer, batch) == pytest.approx(trained(model, optimizer, batch), rel=1e-4)


def test_apex_scaler_trains_clips_and_saves_the_loss_scale(device, fast_norms):
    model, (images, labels) = fast_norms(vit, True).to(device), batch_on(device)
    model, optimizer = amp.initialize(model, timm.optim.create_optimizer_v2(model, "adamw", lr=2e-3), opt_level="O1")
    scaler, losses = timm.utils.ApexScaler(), []
    for _ in range(12):
        optimizer.zero_grad()
        logits = model(images)
        losses.append(F.cross_entropy(logits, labels))
        scaler(losses[-1], optimizer, clip_grad=0.01)
    assert logits.dtype == torch.float16
    assert losses[-1] < 0.7 * losses[0]
    assert torch.cat([param.grad.flatten() for param in model.parameters()]).norm().item() == pytest.approx(0.01, 1e-3)

    saved = {"loss_scaler0": {"loss_scale": 128.0, "unskipped": 7}}
    scaler.load_state_dict(saved)
    assert scaler.state_dict() == saved
