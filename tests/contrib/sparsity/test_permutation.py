"""Each model is permuted with masks that keep everything, and must compute what it did."""

import copy
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from apex.contrib.sparsity import ASP, _search, create_mask
from apex.normalization import FusedLayerNorm

IMAGE, TOKENS = (2, 8, 8, 8), (8, 8, 8)  # equal sizes, so that a permutation of the wrong axis raises no error


@pytest.fixture(autouse=True)
def _short_search(monkeypatch):
    monkeypatch.setattr(_search, "_ESCAPES", 0)


class Net(nn.Module):
    """`last(between(self, first(x)))`, with further members by keyword."""

    def __init__(self, first, between, last, **members):
        super().__init__()
        self.first, self.between, self.last = first, between, last
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.last(self.between(self, self.first(x)))


def conv(inputs=8, outputs=8, **options):
    return nn.Conv2d(inputs, outputs, 3, padding=1, **options)


def convs(between, last=conv, **members):
    return Net(conv(), between, last(), **members), IMAGE


def linear(inputs=8):
    return nn.Linear(inputs, 8)


def linears(between, last=linear, **members):
    return Net(linear(), between, last(), **members), TOKENS


def through(layer, build=convs, **options):
    return build(lambda m, x: m.layer(x), layer=layer, **options)


def param(*shape):
    return nn.Parameter(torch.randn(shape))


def hooked(layer):
    layer.register_forward_hook(lambda module, args, result: result.roll(1, 1))
    return layer


def with_buffer(persistent):
    model, shape = linears(lambda m, x: x * m.scale.exp())
    model.register_buffer("scale", torch.randn(8), persistent)
    return model, shape


def sharing_memory():
    model, shape = linears(lambda m, x: x.relu(), twin=param(8))
    model.double()
    model.twin.data = model.first.weight.data[1]
    return model, shape


def normalised_rows(to_rows, shape=(5, 2, 4)):
    model, _ = through(nn.Sequential(nn.BatchNorm1d(8), nn.PReLU(8)), linears)
    model.first = Net(nn.Identity(), lambda m, x: to_rows(x), linear())
    return model, shape


def storing(m, x):
    m.kept = {"features": [x]}
    return x


class Centred(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return F.conv2d(x, weight - weight.mean(1, keepdim=True).cumsum(0), bias, padding=1)


PASSING = {
    "batch norm": lambda: through(nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2), nn.ZeroPad2d(1))),
    "instance norm": lambda: through(nn.Sequential(nn.InstanceNorm2d(8, affine=True), nn.PReLU(8), nn.Upsample(9))),
    "batch norm of flattened rows": lambda: normalised_rows(lambda x: x.flatten(1)),
    "batch norm of viewed rows": lambda: normalised_rows(lambda x: x.view(x.size(0), -1)),
    "layer norms": lambda: through(nn.Sequential(nn.LayerNorm(8), FusedLayerNorm((8, 8)), nn.RMSNorm(8)), linears),
    "layer norm of an image": lambda: through(nn.Sequential(nn.LayerNorm((8, 8, 8)), nn.LayerNorm(8))),
    "depthwise": lambda: through(conv(groups=8)),
    "grouped": lambda: through(nn.Sequential(conv(8, 16), conv(16, 16, groups=2)), last=lambda: conv(16)),
    "transposed": lambda: through(nn.ConvTranspose2d(8, 8, 2)),
    "residual": lambda: convs(lambda m, x: m.a(m.a(x).relu()).add_(x) / 2, a=conv()),
    "concatenation": lambda: convs(lambda m, x: torch.cat([x, m.a(x)], 1), lambda: conv(24), a=conv(8, 16)),
    "gates": lambda: convs(lambda m, x: x * m.a(x.mean((2, 3), keepdim=True)) * m.b(x), a=conv(), b=conv(8, 1)),
    "pooled": lambda: convs(lambda m, x: torch.flatten(F.adaptive_avg_pool2d(x, 1), 1), linear),
    "viewed": lambda: convs(lambda m, x: (y := F.max_pool2d(x, 8)).view(y.size(0), -1), linear),
    "averaged": lambda: convs(lambda m, x: x.mean([2, 3]), linear),
    "channels last": lambda: convs(lambda m, x: x.permute(0, 2, 3, 1), linear),
    "patches": lambda: convs(lambda m, x: x.flatten(2).transpose(1, 2), linear),
    "attributes": lambda: convs(
        lambda m, x: m.a * x + m.b.view(1, -1, 1, 1) - m.c[:, None, None] + m.d,
        **{"a": param(8, 1, 1), "b": param(8), "c": param(8), "d": param(8)},
    ),
    "buffer": lambda: with_buffer(True),
    "functional": lambda: linears(lambda m, x: F.linear(x, m.a, m.b) * x.shape[-1] ** -0.5, a=param(8, 8), b=param(8)),
    "attention": lambda: linears(lambda m, x: x + m.a(x, x, x)[0], a=nn.MultiheadAttention(8, 2)),
    "embedding": lambda: linears(lambda m, x: x + m.a(torch.arange(8)), a=nn.Embedding(8, 8)),
}
BLOCKED = {
    "group norm": lambda: through(nn.GroupNorm(2, 8)),
    "batch norm over the length": lambda: through(nn.BatchNorm1d(8), linears),
    "batch norm after a view of any rank": lambda: normalised_rows(lambda x: x.view(x.shape), TOKENS),
    "prelu over the length": lambda: through(nn.PReLU(8), linears),
    "stored on the module": lambda: linears(storing),
    "flatten": lambda: through(nn.Flatten(), last=lambda: linear(512)),
    "unknown module": lambda: through(nn.ChannelShuffle(2)),
    "unknown function": lambda: linears(lambda m, x: x.cumsum(-1)),
    "slices": lambda: linears(lambda m, x: torch.cat([x[..., 4:], x[..., :4]], -1)),
    "reshape": lambda: convs(lambda m, x: x.reshape(-1, 8), linear),
    "linear over the width": lambda: convs(lambda m, x: x, linear),
    "transposed": lambda: linears(lambda m, x: x.transpose(-1, -2)),
    "sum with its transpose": lambda: linears(lambda m, x: x + x.transpose(-1, -2)),
    "pooled channels": lambda: through(nn.MaxPool1d(3, 1, 1), linears),
    "padded channels": lambda: linears(lambda m, x: F.pad(x, (1, -1))),
    "constant": lambda: linears(lambda m, x: x * torch.arange(8)),
    "plain attribute": lambda: linears(lambda m, x: x * m.a, a=torch.randn(8)),
    "unsaved buffer": lambda: with_buffer(False),
    "weight used twice": lambda: linears(lambda m, x: x * m.first.weight[0, 1]),
    "hook": lambda: through(hooked(nn.ReLU())),
    "overridden method": lambda: through(Centred(8, 8, 3)),
    "parametrized": lambda: through(nn.utils.parametrizations.weight_norm(linear()), linears),
    "narrow groups": lambda: through(conv(groups=2)),
    "training only": lambda: linears(lambda m, x: x.flip(-1) if m.training else x),
    "shared memory": sharing_memory,
}


def permuted(model, shape, device="cpu"):
    """The model as it was, after checking that the function has not changed."""
    model.to(device, torch.float64).eval()
    for tensor in model.state_dict().values():
        if tensor.dim() == 1:
            tensor.uniform_(0.5, 1.5)
    before = copy.deepcopy(model)
    ASP.reset()
    ASP.init_model_for_pruning(model, torch.ones_like, verbosity=0)
    ASP.compute_sparse_masks()
    assert not model.training
    x = torch.randn(shape, dtype=torch.float64, device=device)
    for training in (False, True):
        torch.testing.assert_close(model.train(training)(x), before.train(training)(x))
    return before


@pytest.mark.filterwarnings("error:ASP")
@pytest.mark.parametrize("name", PASSING)
def test_channels_pass(name):
    model, shape = PASSING[name]()
    before = permuted(model, shape)
    assert not torch.equal(model.last.weight, before.last.weight)


@pytest.mark.filterwarnings("error:ASP")
@pytest.mark.parametrize("name", BLOCKED)
def test_channels_are_blocked(name):
    model, shape = BLOCKED[name]()
    before = permuted(model, shape)
    assert torch.equal(model.last.weight, before.last.weight)


STEPS = [
    lambda m, x, earlier: m.conv(x),
    lambda m, x, earlier: m.other(x) + earlier,
    lambda m, x, earlier: m.linear(x),
    lambda m, x, earlier: m.norm(x),
    lambda m, x, earlier: m.layer_norm(x),
    lambda m, x, earlier: x.permute(0, 2, 3, 1),
    lambda m, x, earlier: x.transpose(1, 3),
    lambda m, x, earlier: x.tanh() * earlier,
    lambda m, x, earlier: x - x.mean(1, keepdim=True) + earlier.sum(-1, keepdim=True),
    lambda m, x, earlier: x * m.scale,
    lambda m, x, earlier: F.avg_pool2d(x, 3, 1, 1).softmax(1),
]


@pytest.mark.filterwarnings("error:ASP")
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=5))
def test_any_program_keeps_its_function(steps):
    def run(m, x):
        earlier = x
        for step in steps:
            x, earlier = step(m, x, earlier), x
        return x

    torch.manual_seed(0)
    norms = {"norm": nn.BatchNorm2d(8), "layer_norm": nn.LayerNorm(8)}
    members = {"conv": conv(), "other": conv(), "linear": linear(), "scale": param(8), **norms}
    used = {name for step in steps for name in step.__code__.co_names}
    permuted(*convs(run, **{name: member for name, member in members.items() if name in used}))


def test_kept_magnitude_rises_inside_a_wrapper(device):
    model = nn.Sequential(conv(8, 32), nn.BatchNorm2d(32), nn.ReLU(), conv(32))
    wrapper = nn.DataParallel(model, [0]) if device.type == "cuda" else torch.compile(model, backend="eager")
    before = copy.deepcopy(model).to(device)
    ASP.init_model_for_pruning(wrapper)
    ASP.compute_sparse_masks()
    assert model[3].weight.abs().sum() > (before[3].weight * create_mask(before[3].weight)).abs().sum()


def test_optional_arguments_are_traced_both_ways():
    class Optional(Net):
        def forward(self, x, extra=None):
            x = self.first(x)
            return self.last(x.flip(-1) if extra is None else x)

    model = Optional(linear(), None, linear())
    assert torch.equal(permuted(model, TOKENS).last.weight, model.last.weight)


def test_a_layer_that_no_trace_reaches_stops_the_permutation():
    model, shape = linears(lambda m, x: m.a(x) if isinstance(x, torch.Tensor) else x, a=linear())
    with pytest.warns(UserWarning, match="reaches a.weight"):
        permuted(model, shape)


def test_tracing_leaves_no_mark():
    def between(m, x):
        m.seen = x
        m.log.append(x)
        return x * torch.rand(8) * random.random()

    model, _ = linears(between, log=[])
    ASP.init_model_for_pruning(model.double())
    attributes, seeds = set(vars(model)), (torch.get_rng_state().tolist(), random.getstate())
    ASP.compute_sparse_masks()
    assert (set(vars(model)), model.log) == (attributes, [])
    assert (torch.get_rng_state().tolist(), random.getstate()) == seeds


def test_an_untraceable_model_is_pruned_as_it_stands():
    model = Net(linear(), lambda m, x: x if x.sum() > 0 else -x, linear()).double()
    dense = model.last.weight.detach().clone()
    with pytest.warns(UserWarning, match="cannot trace"):
        ASP.prune_trained_model(model, torch.optim.SGD(model.parameters()))
    assert torch.equal(model.last.weight, dense * create_mask(dense))
