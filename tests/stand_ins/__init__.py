"""CPU stand-ins for the native operators, so that a machine without a GPU runs the Python around the kernels.

A stand-in checks its operands as its binding in csrc/bindings does, and computes in float64. There is a file for each
family, which `active` finds by itself.
"""

import contextlib
import importlib
import pkgutil
import types
from unittest import mock

import torch

from apex import _native
from apex._ops import backend, fp8_kept


def load():
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")


@contextlib.contextmanager
def active():
    """To apex's ops a CPU is now a GPU with kernels, its autocast included. ``torch.empty`` is full of NaN."""
    load()
    with_kernels = types.SimpleNamespace(KERNEL_DTYPES=_native.KERNEL_DTYPES, serves=lambda device: True)
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills what is uninitialised
    try:
        with (
            mock.patch.multiple(backend, GPU="cpu", is_on_gpu=lambda x: x.is_cpu, _native=with_kernels),
            mock.patch.multiple(fp8_kept, _spare_bytes=lambda device: 2**30, _reused={}),
        ):
            yield
    finally:
        torch.use_deterministic_algorithms(was_deterministic)
