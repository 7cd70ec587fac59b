import copy
import pickle

import pytest
import torch
from torch import nn

import apex
from tests.fuse.test_torch_modules import run
from tests.op_contract import error_of

EMBEDDINGS = {
    "squares": (lambda: nn.Conv2d(3, 16, 4, 4), (2, 3, 8, 12)),
    "a margin is left over": (lambda: nn.Conv2d(1, 5, (2, 5), (2, 5), "valid", bias=False), (3, 1, 7, 11)),
    "video": (lambda: nn.Conv3d(3, 8, (2, 4, 4), (2, 4, 4)), (5, 3, 2, 4, 8)),
}


def operators_of(module, x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        module(x)
    return {event.name for event in profile.events()}


@pytest.mark.parametrize("kind", EMBEDDINGS)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("channels_last", [False, True])
def test_it_computes_what_the_convolution_did(device, kind, autocast, channels_last):
    (make, shape), dtype = EMBEDDINGS[kind], torch.float32 if autocast else torch.bfloat16
    plain, x = make().to(device, dtype), torch.randn(shape).to(device, dtype)
    if channels_last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    fused, exact = pickle.loads(pickle.dumps(apex.fuse(copy.deepcopy(plain)))), copy.deepcopy(plain).double()
    assert apex.fusion_report(fused).swapped == {"": "patch embedding"}
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        results, theirs = run(fused, x), run(plain, x)
        assert "aten::convolution" in operators_of(plain, x) - operators_of(fused, x)
    assert results[0].is_contiguous() == x.is_contiguous()
    for ours, same, expected in zip(results, theirs, run(exact, x.double()), strict=True):
        assert (ours.dtype, ours.shape) == (same.dtype, same.shape)
        assert error_of(ours, expected) < 1e-2


def test_the_result_has_torchs_layout(device):
    plain, x = nn.Conv2d(3, 8, 4, 4).to(device).bfloat16(), torch.randn(2, 3, 12, 12).to(device).bfloat16()
    fused, last = apex.fuse(copy.deepcopy(plain)), x.contiguous(memory_format=torch.channels_last)
    for view in (x[..., :8], x[:, :1].expand_as(x), x.mT, last[..., :8]):
        assert fused(view).stride() == plain(view).stride()


@pytest.mark.parametrize(
    "change", [{"stride": (2, 2)}, {"padding": (1, 1)}, {"dilation": (2, 2)}, {"padding": "same", "stride": (1, 1)}]
)
def test_any_other_convolution_is_torchs(device, change):
    plain, x = nn.Conv2d(3, 8, 4, 4).to(device).bfloat16(), torch.randn(2, 3, 9, 9).to(device).bfloat16()
    fused = apex.fuse(copy.deepcopy(plain))
    for module in (plain, fused):
        vars(module).update(change)
    assert torch.equal(fused(x), plain(x))
    assert not apex.fusion_report(apex.fuse(plain)).swapped


def test_odd_inputs_get_torchs_answer(device):
    fused = apex.fuse(nn.Conv2d(3, 8, 4, 4).to(device))
    assert "aten::convolution" in operators_of(fused, torch.randn(2, 3, 9, 9, device=device))
    x = torch.randn(2, 3, 9, 9, device=device).bfloat16()
    assert fused.bfloat16()(x[0]).shape == (8, 2, 2)
    assert fused(x[:0]).shape == (0, 8, 2, 2)
    for bad, words in ((x[:, :2], "channels"), (x[..., :2], "Kernel size"), (x.half(), "type")):
        with pytest.raises(RuntimeError, match=words):
            fused(bad)
