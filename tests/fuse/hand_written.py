"""A small GPT as people write their own, with a choice of each part. Nothing in it is known to apex by name."""

import copy

import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import apex
from tests.op_contract import NativeCalls

WIDTH, HEADS, VOCABULARY = 32, 2, 61


class Scaled(nn.Module):
    """An RMSNorm whose weight is stored less one."""

    def __init__(self, width):
        super().__init__()
        self.gamma, self.tiny = nn.Parameter(torch.zeros(width)), 1e-4

    def forward(self, x):
        unit = x.float() / (x.float().pow(2).mean(-1, keepdim=True) + self.tiny).sqrt()
        return (unit * (1 + self.gamma.float())).type_as(x)


def turn(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos + second * sin, second * cos - first * sin], -1).type_as(x)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.q_norm, self.k_norm = Scaled(WIDTH // HEADS), Scaled(WIDTH // HEADS)
        angles = torch.arange(16.0)[:, None] * torch.linspace(0.1, 1, WIDTH // HEADS // 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, x):
        batch, length, width = x.size()
        q, k, v = [part.view(batch, length, HEADS, -1).transpose(1, 2) for part in self.qkv(x).split(width, dim=2)]
        q = turn(self.q_norm(q), self.cos[:length], self.sin[:length])
        k = turn(self.k_norm(k), self.cos[:length], self.sin[:length])
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(y.transpose(1, 2).reshape(batch, length, width))


class Plain(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, 40), nn.GELU(), nn.Linear(40, WIDTH))


class Apart(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w3, self.w2 = nn.Linear(WIDTH, 40), nn.Linear(WIDTH, 40, bias=False), nn.Linear(40, WIDTH)

    def forward(self, x):
        return self.w2(functional.silu(self.w1(x)) * self.w3(x))


class Merged(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.act, self.down = nn.Linear(WIDTH, 80), nn.GELU("tanh"), nn.Linear(40, WIDTH)

    def forward(self, x):
        up, gate = self.both(x).chunk(2, dim=-1)
        return self.down(up * self.act(gate))


class PreNorm(nn.Module):
    def __init__(self, feed, rate):
        super().__init__()
        self.mixer, self.feed, self.drop = Mixer(), feed(), nn.Dropout(rate)
        self.a, self.b = nn.LayerNorm(WIDTH), Scaled(WIDTH)

    def forward(self, x):
        x = x + self.drop(self.mixer(self.a(x)))
        return x + self.drop(self.feed(self.b(x)))


class PostNorm(PreNorm):
    def forward(self, x):
        x = self.a(self.drop(self.mixer(x)) + x)
        return self.b(x + functional.dropout(self.feed(x), self.drop.p, self.training))


class Sandwich(PreNorm):
    def __init__(self, feed, rate):
        super().__init__(feed, rate)
        self.c, self.d = nn.RMSNorm(WIDTH), nn.LayerNorm(WIDTH, bias=False)

    def forward(self, x):
        x = x + 0.5 * self.c(self.mixer(self.a(x)))
        return x + self.d(self.feed(self.b(x)))


class GPT(nn.Module):
    def __init__(self, block=PreNorm, feed=Apart, rate=0.0):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(VOCABULARY, WIDTH), nn.ModuleList(block(feed, rate) for _ in range(2))
        self.last, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens, targets=None):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        logits = self.head(self.last(x))
        return logits, None if targets is None else self.loss_of(logits, targets)

    def loss_of(self, logits, targets):
        return functional.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)


def pair(model, device="cpu", **options):
    """A fused copy of the model with perturbed weights, and the model."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(0.5).add_(0.1 * torch.randn_like(parameter))
    return apex.fuse(copy.deepcopy(model.to(device)), **options), model


def batch(device="cpu"):
    tokens, targets = torch.randint(VOCABULARY, (2, 3, 11), generator=torch.Generator().manual_seed(0)).to(device)
    return tokens, targets.masked_fill(targets % 7 == 0, -1)


def step(model, *inputs):
    """The loss and the gradients. The loss is the model's second result, or else made from its only one."""
    model.zero_grad()
    torch.manual_seed(1)
    result = model(*inputs)
    loss = result[1] if isinstance(result, tuple) else result.sin()
    (loss * torch.linspace(1, 2, loss.numel(), device=loss.device).view(loss.shape)).sum().backward()
    return [loss.detach(), *(parameter.grad for parameter in model.parameters())]


def assert_same_step(fused, plain, *inputs):
    assert_close(step(fused, *inputs), step(plain, *inputs), rtol=2e-4, atol=2e-4)


def kernels_of(function, *args):
    """The names of our operators that a call runs, in order."""
    with NativeCalls() as native:
        function(*args)
    return [op.overloadpacket.__name__ for op, _ in native.calls]
