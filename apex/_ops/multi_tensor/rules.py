"""Update rules: the portable forms of csrc/optim/rules.h, with fields in the order in which those are read.

Calling one takes an element's parameter, gradient, state and step count. It returns the direction u of
`param -= lr * u`, followed by the new state.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from apex._ops.multi_tensor.table import Scalar


def decay(weight_decay: Scalar, decoupled: object) -> tuple[Scalar, Scalar]:
    """The first two fields of every rule."""
    return (0.0, weight_decay) if decoupled else (weight_decay, 0.0)


def _decayed(rate: Scalar, param: Tensor) -> Scalar:
    """Zero times an infinite weight, such as a masked logit's, would be NaN."""
    if isinstance(rate, Tensor):
        return (rate * param).where(rate != 0, 0.0)
    return rate * param if rate else 0.0


def _log(beta: float, corrected: object) -> float:
    """Zero stands for no bias correction, which is also what a beta of zero needs."""
    return math.log(beta) if corrected and beta > 0 else 0.0


def _correction(log_beta: float, step: Scalar) -> Scalar:
    if log_beta == 0 or (not isinstance(step, Tensor) and step == 0):  # a first step that is skipped
        return 1.0
    return -torch.expm1(log_beta * step) if isinstance(step, Tensor) else -math.expm1(log_beta * step)


def checked_betas(owner: str, betas: Sequence[Scalar]) -> tuple[float, float]:
    values = tuple(map(float, betas)) if isinstance(betas, (tuple, Iterable)) else ()
    if len(values) != 2 or not (0 <= values[0] < 1 and 0 <= values[1] < 1):
        raise ValueError(f"{owner}: betas is {betas!r}; give two numbers, each at least 0 and below 1")
    return values[0], values[1]


def check_norm_type(owner: str, norm_type: object) -> None:
    if norm_type not in (0, 2):
        raise RuntimeError(f"{owner}: norm_type is {norm_type!r}; use 2 for the L2 norm or 0 for the largest magnitude")


class Adam(NamedTuple):
    l2_decay: Scalar
    decoupled_decay: Scalar
    beta1: float
    grad_weight: float
    beta2: float
    square_weight: float
    eps: Scalar
    eps_inside_root: Scalar
    log_beta1: float
    log_beta2: float

    @classmethod
    def of(
        cls,
        decays: tuple[Scalar, Scalar],
        betas: tuple[float, float],
        eps: Scalar,
        corrected: object,
        averaged: object = True,
    ) -> "Adam":
        beta1, beta2 = map(float, betas)
        logs = _log(beta1, corrected), _log(beta2, corrected)
        return cls(*decays, beta1, 1 - beta1 if averaged else 1.0, beta2, 1 - beta2, eps, 0.0, *logs)

    def __call__(self, param: Tensor, grad: Tensor, state: Sequence[Tensor], step: Scalar) -> Sequence[Tensor]:
        grad = grad + _decayed(self.l2_decay, param)
        mean = self.beta1 * state[0] + self.grad_weight * grad
        mean_square = self.beta2 * state[1] + self.square_weight * grad * grad
        root = (mean_square / _correction(self.log_beta2, step) + self.eps_inside_root).sqrt()
        direction = mean / _correction(self.log_beta1, step) / (root + self.eps)
        return direction + _decayed(self.decoupled_decay, param), mean, mean_square


class Sgd(NamedTuple):
    l2_decay: Scalar = 0.0
    decoupled_decay: Scalar = 0.0
    momentum: Scalar = 0.0
    grad_weight: Scalar = 1.0
    nesterov: bool = False
    is_new: Scalar = True

    def __call__(self, param: Tensor, grad: Tensor, state: Sequence[Tensor], step: Scalar) -> Sequence[Tensor]:
        buffer = grad = grad + _decayed(self.l2_decay, param)
        if isinstance(self.is_new, Tensor) or not self.is_new:
            buffer = self.momentum * state[0] + self.grad_weight * grad
        if isinstance(self.is_new, Tensor):
            buffer = buffer.where(self.is_new == 0, grad)
        direction = grad + self.momentum * buffer if self.nesterov else buffer
        return direction + _decayed(self.decoupled_decay, param), buffer


class Adagrad(NamedTuple):
    l2_decay: Scalar
    decoupled_decay: Scalar
    eps: Scalar

    def __call__(self, param: Tensor, grad: Tensor, state: Sequence[Tensor], step: Scalar) -> Sequence[Tensor]:
        grad = grad + _decayed(self.l2_decay, param)
        total = state[0] + grad * grad
        return grad / (total.sqrt() + self.eps) + _decayed(self.decoupled_decay, param), total


class NovoGrad(NamedTuple):
    l2_decay: Scalar
    decoupled_decay: Scalar
    beta1: float
    grad_weight: float
    log_beta1: float
    log_beta2: float
    norm: Scalar
    eps: Scalar
    divide_input: bool

    @classmethod
    def of(
        cls,
        weight_decay: Scalar,
        mode: int,
        betas: tuple[float, float],
        norm: Scalar,
        eps: Scalar,
        corrected: object,
        averaged: object,
    ) -> "NovoGrad":
        beta1, beta2 = map(float, betas)
        logs = _log(beta1, corrected), _log(beta2, corrected)
        return cls(*decay(weight_decay, mode), beta1, 1 - beta1 if averaged else 1.0, *logs, norm, eps, not mode)

    def __call__(self, param: Tensor, grad: Tensor, state: Sequence[Tensor], step: Scalar) -> Sequence[Tensor]:
        divisor = self.norm / _correction(self.log_beta2, step) ** 0.5 + self.eps
        grad = grad / divisor if self.divide_input else grad
        mean = self.beta1 * state[0] + self.grad_weight * (grad + _decayed(self.l2_decay, param))
        direction = (mean if self.divide_input else mean / divisor) / _correction(self.log_beta1, step)
        return direction + _decayed(self.decoupled_decay, param), mean


def blend_norms(running: Tensor, current: Tensor, beta2: float, norm_type: int) -> Tensor:
    """NovoGrad's running norms after one more gradient."""
    if norm_type == 0:
        return beta2 * running + (1 - beta2) * current
    return torch.hypot(beta2**0.5 * running, (1 - beta2) ** 0.5 * current)


Rule = Adam | Sgd | Adagrad | NovoGrad
