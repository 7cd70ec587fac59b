"""The way in which ops are declared, and that none escapes the contract or lacks a stand-in."""

import re
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad

import apex
from apex._ops import backend, op
from apex.normalization import FusedLayerNorm
from tests import stand_ins as every_stand_in
from tests.stand_ins.operands import STAND_INS


def found(pattern, folder):
    return {name for path in Path(folder).rglob("*.py") for name in re.findall(pattern, path.read_text("utf-8"))}


def test_every_kernel_has_a_stand_in():
    every_stand_in.load()
    assert found(r'op\.kernel\(\s*f?"(\w+)\(', *apex.__path__) == op.KERNELS.keys() == STAND_INS.keys()


def test_every_op_is_under_the_contract():
    uncovered = found(r'op\.Op\(\s*"(\w+)"', *apex.__path__) - found(r'\n    node = "(\w+)"', Path(__file__).parent)
    assert uncovered == {"ParallelLinear"}  # it needs several ranks: see tests/transformer/test_layers.py


def test_only_one_file_declares_operators():
    assert len([path for path in Path(*apex.__path__).rglob("*.py") if b"library.Library(" in path.read_bytes()]) == 1


def test_each_reason_against_the_kernels(kernel_device):
    class Subclass(torch.Tensor):
        pass

    x = torch.ones(2, device=kernel_device)
    assert backend.why_not_kernels(x, None, x.half(), x.long()) is None
    for tensors, reason in [
        ((x.to("meta"),), "not on a CUDA device"),
        ((x, x.to("meta")), "different devices"),
        ((x.long(),), "not float32"),
        ((x, x.double()), "not float32"),
        ((x.as_subclass(Subclass),), "subclass"),
        ((x, x.as_subclass(Subclass)), "subclass"),
    ]:
        assert reason in backend.why_not_kernels(*tensors)
    with forward_ad.dual_level():
        assert "forward-mode" in backend.why_not_kernels(x)


def test_autocast_dtype(device):
    x = torch.ones(1, device=device)
    assert backend.autocast_dtype(x) is None
    with torch.autocast(device.type, torch.bfloat16):
        dtypes = [backend.autocast_dtype(each) for each in (x, x.half(), x.double(), x.long(), x.to("meta"))]
    assert dtypes == [torch.bfloat16, torch.bfloat16, None, None, None]


def test_an_output_that_a_stand_in_skips_is_nan(stand_ins, monkeypatch):
    monkeypatch.setitem(STAND_INS, "norm_forward", lambda *operands: None)
    assert FusedLayerNorm(4)(torch.ones(2, 4)).isnan().all()
    assert torch.empty(3).isnan().all()


def test_stand_ins_end_with_their_test():
    with pytest.raises(ZeroDivisionError), every_stand_in.active():
        1 / 0  # noqa: B018
    assert not backend.on_kernel(torch.ones(1))
    assert not torch.are_deterministic_algorithms_enabled()
