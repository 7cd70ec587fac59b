"""`python -m apex`."""

import pytest
import torch

import apex
from apex import __main__ as self_test
from apex import _conflicts, _native, _torch
from tests.subprocesses import run_python


def test_reports_versions_and_the_back_end(device, backend, capsys):
    assert self_test.main() == 0
    report = capsys.readouterr().out
    assert f"apex {apex.__version__}" in report
    assert f"torch {torch.__version__}" in report
    assert f"variant: {_native.load().variant if _native.load() else 'Python layer'}" in report
    [line] = [line for line in report.splitlines() if line.startswith(str(device))]
    assert f": {backend}, " in line


@pytest.mark.parametrize("value", [1.0, torch.nan])
def test_a_wrong_step_is_a_fault(monkeypatch, capsys, value):
    monkeypatch.setattr(apex.optimizers.FusedAdam, "step", lambda self: self.param_groups[0]["params"][0].fill_(value))
    assert self_test.main() == 1
    assert "cpu: FAILED" in capsys.readouterr().err


def test_a_damaged_library_is_one_message(tmp_path):
    (tmp_path / "library").write_bytes(b"\x7fELF")
    done = run_python("-m", "apex", APEX_NATIVE_LIBRARY=str(tmp_path / "library"))
    assert done.returncode == 1
    assert "is damaged" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(("module", "check"), [(_conflicts, "faults"), (_torch, "failures")])
def test_conflicts_and_changes_in_torch_are_faults(monkeypatch, capsys, module, check):
    monkeypatch.setattr(module, check, lambda: ["one", "another"])
    assert self_test.main() == 1
    assert capsys.readouterr().err == "FAILED: one\nFAILED: another\n"
