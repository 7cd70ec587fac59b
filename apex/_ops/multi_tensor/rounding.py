"""The portable forms of csrc/optim/rounding.h and csrc/core/random.h, equal to them bit for bit."""

import functools
from typing import TypeVar

import torch
from torch import Tensor

from apex._ops.multi_tensor import layout

_Bits = TypeVar("_Bits", int, Tensor)
_LOW_32 = 0xFFFFFFFF


def _mix(bits: _Bits) -> _Bits:
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B & _LOW_32
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35 & _LOW_32
    return bits ^ (bits >> 16)


def random_bits(key: Tensor | int, counter: Tensor) -> Tensor:
    return _mix((counter * 0x9E3779B9 + key) & _LOW_32)


@functools.lru_cache
def short_seed(seed: int) -> int:
    """Folds a seed into the 24 bits that a kernel's fp32 scalar holds exactly."""
    return _mix(_mix(seed & _LOW_32) ^ (seed >> 32 & _LOW_32)) >> 8


def _truncate_after_adding(value: Tensor, carry: Tensor | int) -> Tensor:
    bits = (value.view(torch.int32) + carry) & -0x10000
    return bits.view(torch.float32).masked_fill(value.isnan(), torch.nan)


def key_of(seed: int, step: Tensor, stream: tuple[int, ...]) -> Tensor:
    """`stream` tells the step's tensors apart."""
    key = random_bits(_mix(seed), step.float().view(torch.int32).long())
    for counter in stream:
        key = random_bits(key, torch.full_like(key, counter))
    return key


def round_stochastically(value: Tensor, like: Tensor, seed: int, step: Tensor, stream: tuple[int, ...]) -> Tensor:
    """Elements are numbered in the memory order of `like`."""
    key = key_of(seed, step, stream)
    index = torch.empty_like(like, dtype=torch.int64)
    torch.arange(index.numel(), out=layout.flat_view(index))
    return _truncate_after_adding(value.float(), (random_bits(key, index) >> 16).int())


def split(value: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest bf16, still as fp32, and the int16 remainder."""
    value = value.float()
    return _truncate_after_adding(value, 0x8000), value.view(torch.int32).to(torch.int16)


def join(rounded: Tensor, remainder: Tensor) -> Tensor:
    offset = remainder.masked_fill((rounded == 0) & (remainder < 0), 0)
    return (rounded.float().view(torch.int32) + offset.int()).view(torch.float32)
