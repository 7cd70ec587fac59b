import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import apex
from tests.op_contract import KERNEL_DTYPES, NativeCalls, error_of
from tests.subprocesses import output_of

NORMS = {
    "LayerNorm": lambda: nn.LayerNorm(24),
    "LayerNorm without bias": lambda: nn.LayerNorm((6, 24), eps=0.1, bias=False),
    "LayerNorm without parameters": lambda: nn.LayerNorm(24, elementwise_affine=False),
    "RMSNorm": lambda: nn.RMSNorm(24),
    "RMSNorm without parameters": lambda: nn.RMSNorm((6, 24), eps=0.1, elementwise_affine=False),
    "GroupNorm": lambda: nn.GroupNorm(2, 6),
    "GroupNorm without parameters": lambda: nn.GroupNorm(3, 6, eps=0.1, affine=False),
}


def randomised(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module


def stack():
    return randomised(nn.Sequential(nn.Linear(24, 24), nn.LayerNorm(24), nn.RMSNorm(24), nn.GroupNorm(2, 6)))


def run(module, x):
    x = x.detach().requires_grad_()
    output = module(x)
    cotangent = torch.arange(output.numel(), device=x.device).view(output.shape) % 7 - 3
    return output, *torch.autograd.grad(output, [x, *module.parameters()], cotangent.to(output.dtype))


@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_a_norm_computes_what_it_did(device, kind, dtype):
    module, x = randomised(NORMS[kind]()).to(device, dtype), torch.randn(5, 6, 24).to(device, dtype)
    exact = run(copy.deepcopy(module).double(), x.double())
    for ours, expected in zip(run(apex.fuse(module), x), exact, strict=True):
        assert ours.dtype == dtype
        assert error_of(ours, expected) < max(torch.finfo(dtype).eps, 2e-6)


def test_rms_norm_keeps_torchs_default_eps(device):
    module, x = nn.RMSNorm(8).to(device, torch.bfloat16), torch.full((2, 8), 1e-3).to(device, torch.bfloat16)
    assert_close(module(x), apex.fuse(module)(x))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kernels_run_and_autocast_gives_the_same_dtypes(kind, dtype):
    module, x = randomised(NORMS[kind]()).cuda(), torch.randn(5, 6, 24).to("cuda", dtype)
    with torch.autocast("cuda", torch.bfloat16):
        expected, results = run(module, x), run(apex.fuse(module), x)
        with NativeCalls() as native:
            module(x)
    assert len(native.calls) == 1
    for ours, torchs in zip(results, expected, strict=True):
        assert ours.dtype == torchs.dtype
        assert error_of(ours, torchs) < 0.01


def test_only_the_forward_changes(device):
    model, calls = stack().to(device), []
    model[2].weight = model[1].weight
    model[1].register_forward_hook(lambda module, args, output: calls.append(module))
    before = (list(model.modules()), list(model.parameters()), list(model.state_dict()), repr(model))
    assert apex.fuse(apex.fuse(model)) is model
    model(torch.randn(5, 6, 24, device=device))
    assert (list(model.modules()), list(model.parameters()), list(model.state_dict()), repr(model)) == before
    assert model[2].weight is model[1].weight
    assert calls == [model[1]]
    assert type(model[1]).__bases__ == (nn.LayerNorm,)
    assert apex.fusion_report(model).swapped == {"1": "LayerNorm", "2": "RMSNorm", "3": "GroupNorm"}
    assert not apex.fusion_report(stack()).swapped


def test_what_it_does_not_know_is_left_and_named(monkeypatch):
    class Shifted(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x) + 1

    class Renamed(nn.LayerNorm):
        pass

    model = nn.Sequential(Shifted(4), nn.LayerNorm(4), nn.RMSNorm(4), nn.LayerNorm(4), Renamed(4))
    model[1].forward = lambda x: x
    monkeypatch.setattr(nn.RMSNorm, "forward", lambda self, x: x.clamp(0))
    apex.fuse(model)
    assert [type(module) for module in model[:3]] == [Shifted, nn.LayerNorm, nn.RMSNorm]
    assert str(apex.fusion_report(model)).splitlines() == [
        "swapped 3 and 1 more: LayerNorm",
        "left 0: its results are not a norm's",
        "left 1: its forward has been replaced; call apex.fuse before whatever wraps it",
        "left 2: it also uses clamp",
    ]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fused_and_has_its_own_weights(device, duplicate):
    model, x = apex.fuse(stack().to(device)), torch.randn(5, 6, 24, device=device)
    twin, expected = duplicate(model), model(x)
    randomised(model)
    assert apex.fusion_report(twin) == apex.fusion_report(model)
    assert_close(twin(x), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize(
    "convert",
    [
        lambda model, x: torch.jit.script(model),
        lambda model, x: torch.jit.trace(model, x),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.compile(model, fullgraph=True, backend="aot_eager"),
    ],
    ids=["script", "trace", "fx", "export", "compile"],
)
def test_it_converts_as_before(device, convert):
    model, x = stack().to(device), torch.randn(5, 6, 24, device=device)
    assert_close(model(x), convert(apex.fuse(model), x)(x), rtol=1e-4, atol=1e-4)


class AroundAPart(nn.Module):
    def __init__(self, part):
        super().__init__()
        self.norm, self.layer, self.part = nn.LayerNorm(24), nn.Linear(24, 24), part

    def forward(self, x):
        return x + self.part(self.layer(self.norm(x)))


@pytest.mark.kernels
@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("make", [nn.Tanh, lambda: nn.Sequential(nn.Linear(24, 24), nn.LayerNorm(24))])
def test_a_scripted_part_is_called_as_usual(device, make, is_traced):
    part, x = make().to(device), torch.randn(5, 24, device=device)
    plain = AroundAPart(part).to(device)
    model = copy.deepcopy(plain)
    model.part = torch.jit.trace(part, x) if is_traced else torch.jit.script(part)
    assert apex.fusion_report(apex.fuse(model)).swapped == {"": "block", "norm": "LayerNorm"}
    assert_close(model(x), plain(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm", "GroupNorm"])
def test_a_wrong_shape_is_still_an_error(device, kind):
    with pytest.raises(RuntimeError):
        apex.fuse(NORMS[kind]().to(device))(torch.randn(5, 8, 12, device=device))


def test_it_takes_only_modules():
    with pytest.raises(TypeError, match="not a dict"):
        apex.fuse({})


def test_it_is_callable_after_a_bare_import_and_loads_no_transformers():
    program = "import sys, torch, apex\napex.fuse(torch.nn.LayerNorm(2))\nprint('transformers' in sys.modules)"
    assert output_of("-c", program).strip() == "False"
