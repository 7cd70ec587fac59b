"""A stand-in for apex._graphs.pool.Pool, with the ways of CUDA graphs that matter, on the CPU.

A graph is a list of operators on fixed memory. Capturing changes nothing, reading a value under capture fails, and a
replay first fills all of the pool with NaN.
"""

import contextlib
import ctypes
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from apex._graphs import pool
from apex._ops import capture


def _view(tensor, storage):
    return torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _fixed(tree):
    with torch.inference_mode(False):
        return tree_map_only(torch.Tensor, lambda tensor: _view(tensor, tensor.untyped_storage()), tree)


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


class Graph:
    def __init__(self, spoils):
        self.operators, self.spoils = [], spoils

    def __call__(self):
        for storage in self.spoils.values():
            storage.fill_(255)
        with torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, places in self.operators:
                for place, result in zip(places, tree_leaves(operator(*args, **kwargs)), strict=True):
                    if place is not None:
                        place.copy_(result)


class CpuPool(TorchDispatchMode):
    device_type = "cpu"
    is_open = False
    is_available = staticmethod(lambda: True)
    is_capturing = staticmethod(lambda: CpuPool.is_open)
    trim = staticmethod(lambda: None)
    generator = staticmethod(lambda device: torch.default_generator)

    def __init__(self, device):
        super().__init__()
        self.device, self.memory = device, {}

    @contextlib.contextmanager
    def session(self):
        self.undo, self.is_first = [], True
        try:
            with torch.random.fork_rng(devices=[]), self:
                yield
        finally:
            CpuPool.is_open = False
            for tensor, before in reversed(self.undo):
                tensor.copy_(before)

    def begin(self):
        self.graph, CpuPool.is_open = Graph(self.memory if self.is_first else {}), True

    def end(self):
        CpuPool.is_open = False
        self.is_first &= not self.graph.operators
        return self.graph if self.graph.operators else None

    def alias(self, tensor):
        if not tensor.numel():
            return torch.empty_like(tensor, requires_grad=False)
        storage = tensor.untyped_storage()
        span = (ctypes.c_byte * storage.nbytes()).from_address(storage.data_ptr())
        span.anchor = storage
        return _view(tensor, torch.frombuffer(span, dtype=torch.uint8).untyped_storage())

    def owns(self, tensor):
        return _address(tensor) in self.memory

    def is_in_the_way(self):
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not CpuPool.is_open or operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        is_sized_by_data = (
            torch.Tag.dynamic_output_shape in operator.tags and operator is not torch.ops.aten.index.Tensor
        )
        if torch.Tag.data_dependent_output in operator.tags or is_sized_by_data:
            raise RuntimeError("operation not permitted when stream is capturing")
        if operator.namespace == "profiler":
            return operator(*args, **kwargs)
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        outside = [(each, each.clone()) for each in _fixed(given) if not self.owns(each)]
        result = operator(*args, **kwargs)
        self.undo += [(each, before) for each, before in outside if not torch.equal(each, before)]
        known = set(map(_address, given))
        new = [
            each if isinstance(each, torch.Tensor) and _address(each) not in known else None
            for each in tree_leaves(result)
        ]
        self.memory.update((_address(each), each.untyped_storage()) for each in new if each is not None)
        if "empty" not in operator.name():
            self.graph.operators.append((operator, *_fixed((args, kwargs, new))))
        return result


def _may_read(tensor):
    return not CpuPool.is_open


@contextlib.contextmanager
def graphs_on(device):
    with contextlib.ExitStack() as stack:
        if torch.device(device).type == "cpu":
            stack.enter_context(mock.patch.object(pool, "Pool", CpuPool))
            stack.enter_context(mock.patch.object(torch.cuda, "is_current_stream_capturing", CpuPool.is_capturing))
            stack.enter_context(mock.patch.object(capture, "may_read", _may_read))
        yield
