"""What the mixed-precision tests share."""

import functools

import torch
from torch import nn

from apex import amp
from apex.optimizers import FusedAdam, FusedLAMB, FusedSGD
from apex.parallel.LARC import LARC

initialize = functools.partial(amp.initialize, verbosity=0)

OPTIMIZERS = {
    "FusedAdam": lambda params: FusedAdam(params, lr=0.01),
    "FusedSGD": lambda params: FusedSGD(params, lr=0.05, momentum=0.9, dampening=0.1),
    "FusedLAMB": lambda params: FusedLAMB(params, lr=0.02),
    "Adam": lambda params: torch.optim.Adam(params, lr=0.01),
    "Adagrad": lambda params: torch.optim.Adagrad(params, lr=0.05, initial_accumulator_value=0.1),
    "LARC": lambda params: LARC(FusedSGD(params, lr=0.1, momentum=0.9)),
}


def network(device, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1)).to(device)


def prepared(device, level, optimizer="FusedAdam", seed=0, **options):
    """The scale starts low enough not to overflow."""
    model = network(device, seed)
    options = {"max_loss_scale": 1024, **options}
    return initialize(model, OPTIMIZERS[optimizer](model.parameters()), opt_level=level, **options)


@functools.cache
def batch(device, index):
    inputs = torch.randn(32, 8, generator=torch.Generator().manual_seed(index))
    return inputs.to(device), (inputs[:, :1] - inputs[:, 1:2].tanh()).to(device)


def loss_of(model, index=0):
    inputs, targets = batch(next(model.parameters()).device, index)
    return (model(inputs).float() - targets).square().mean()


def backward(loss, optimizer, **options):
    with amp.scale_loss(loss, optimizer, **options) as scaled_loss:
        scaled_loss.backward()


def train(model, optimizer, steps, overflows=()):
    losses = []
    for index in steps:
        optimizer.zero_grad()
        loss = loss_of(model, index)
        backward(loss * torch.inf if index in overflows else loss, optimizer)
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


class Dot(nn.Module):
    """Its gradients are its input exactly: for `weight`, which O2 halves, and for the batch norm's, which it keeps."""

    def __init__(self):
        super().__init__()
        self.weight, self.norm = nn.Parameter(torch.ones(2)), nn.BatchNorm1d(2)

    def forward(self, *values):
        gradient = torch.tensor(values, dtype=torch.float32, device=self.weight.device)
        return ((self.weight.float() + self.norm.weight.float()) * gradient).sum()


def dot(device, level, kind=FusedSGD, **options):
    model = Dot().to(device)
    options = {"max_loss_scale": 1024, **options}
    return initialize(model, kind([model.weight, model.norm.weight], lr=0.125), opt_level=level, **options)


def grads(optimizer):
    return [None if param.grad is None else param.grad.tolist() for param in amp.master_params(optimizer)]


def weights(model):
    return [model.weight.tolist(), model.norm.weight.tolist()]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
