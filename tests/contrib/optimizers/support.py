"""Helpers that run on each rank. All ranks share a seed, so each can work out what the others have."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

from apex import _native
from tests.optimizers.table import make_params

TINY_BUCKETS = {"bucket_cap_mb": 0.0002}
RULE = {"lr": 0.05, "weight_decay": 0.1}
F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
REMAINDERS = {"store_params": False, "store_param_remainders": True, "param_sync_dtype": BF16}
BUFFERS = {"contiguous_grad_buffer": True, "contiguous_param_buffer": True}

# The parameters' dtypes, the options, and a tolerance where it is not that of those dtypes.
STORAGE = [
    ([F32], {}, None),
    ([F32], {**TINY_BUCKETS, "pipeline_size": 1, "overlap_param_sync": True}, None),
    ([F32], {"overlap_grad_sync": False, "store_params": False, "capturable": True}, None),
    ([F32, BF16, F16], {**TINY_BUCKETS, **BUFFERS}, None),
    ([F64], {"dtype": F64}, None),
    ([BF16], {"grad_sync_dtype": BF16, "param_sync_dtype": BF16}, None),
    ([BF16], {"dtype": BF16}, None),
    ([BF16, F32], {**REMAINDERS, **TINY_BUCKETS}, 3e-2),
    ([BF16], {**REMAINDERS, **BUFFERS}, None),
    ([F32], {"param_sync_dtype": F16, "contiguous_param_buffer": True}, 1e-3),
    ([F32], {"dtype": F16, "with_scaled_states": True, "param_sync_dtype": F32, **TINY_BUCKETS}, 3e-3),
    ([BF16], {"dtype": BF16, "with_scaled_states": True}, None),
]


def awkward_params(device, dtypes=(torch.float32,)):
    """The usual sizes, and a channels-last, a transposed and a gapped weight."""
    with torch.device("cpu"):  # the same values on any device
        laid_out = [
            torch.randn(6, 5, 7, 9).to(device, dtypes[0], memory_format=torch.channels_last),
            torch.randn(50, 70).to(device, dtypes[0]).t(),
            torch.randn(30, 200).to(device, dtypes[0])[:, ::2],
        ]
        return make_params(device, dtypes) + [param.requires_grad_() for param in laid_out]


def draw_grads(params):
    """This rank's gradients, and their mean over the ranks in float64. Sums of them are exact in 16 bits."""
    every = [torch.randint(-8, 9, (dist.get_world_size(), *param.shape)) / 8 for param in params]
    own = [grads[dist.get_rank()].to(param) for grads, param in zip(every, params, strict=True)]
    return own, [grads.double().mean(0) for grads in every]


def backward(params, grads, scale=lambda loss: loss):
    pairs = zip(params, grads, strict=True)
    scale(sum((param.double() * grad).sum() for param, grad in pairs if grad is not None)).backward()


def train(optimizer, params, steps, model=None):
    for _ in range(steps):
        own, mean = draw_grads(params)
        optimizer.zero_grad()
        backward(params, own)
        optimizer.step()
        if model:
            model.step(mean)


def assert_same_on_all_ranks(tensors):
    flat = torch.cat([tensor.detach().double().flatten() for tensor in tensors])
    first = flat.clone()
    dist.broadcast(first, 0)
    assert torch.equal(flat, first)


def twin_networks(device=None, layers=4):
    network = nn.Sequential(*(nn.Linear(6, 6) for _ in range(layers))).to(device)
    return network, copy.deepcopy(network)


@contextlib.contextmanager
def on_backend(name):
    with pytest.MonkeyPatch.context() as patch:
        if name == "portable":
            patch.setattr(_native, "serves", lambda device: False)
        yield


@contextlib.contextmanager
def recording(events):
    """Notes each reduce-scatter in `events`."""
    name = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"
    real = getattr(dist, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, name, lambda *args, **kwargs: events.append("send") or real(*args, **kwargs))
        yield


def held_bytes(optimizer, params):
    """The size of every storage that can be reached from the optimizer, but for the parameters'."""
    storages, seen, waiting = {}, set(), [optimizer]
    while waiting:
        item = waiting.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor):
            storages[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        elif isinstance(item, dict):
            waiting += [*item, *item.values()]
        elif isinstance(item, (list, tuple, set)):
            waiting += item
        elif type(item).__module__.startswith("apex."):
            waiting += vars(item).values()
    for param in params:
        storages.pop(param.untyped_storage().data_ptr(), None)
    return sum(storages.values())
