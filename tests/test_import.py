"""Importing apex is cheap, silent and safe, since many libraries try it unasked."""

import importlib.metadata
import pkgutil
from pathlib import Path

import pytest
import torch

import apex
from tests.subprocesses import output_of, run_python

PACKAGE = Path(apex.__file__).parent
FROM_SOURCE = (PACKAGE / "_extensions").is_dir()
SUBPACKAGES = [module.name for module in pkgutil.iter_modules(apex.__path__) if not module.name.startswith("_")]


def import_everything():
    """A program that imports every module of the distribution, the top-level ones such as amp_C included."""
    if FROM_SOURCE:
        files = [path.relative_to(PACKAGE.parent) for path in PACKAGE.rglob("*.py")]
    else:
        files = [path for path in importlib.metadata.files("apex") if path.suffix == ".py"]
    names = {".".join(path.with_suffix("").parts).removeprefix("apex._extensions.") for path in files}
    names = {name.removesuffix(".__init__") for name in names} - {"__init__"}
    assert {"apex", "apex.optimizers", "amp_C"} <= names
    return "".join(f"import {name}\n" for name in sorted(names))


def test_import_is_quick_and_loads_no_subpackage():
    program = """
import sys, time, torch
start = time.thread_time()
import apex
print(time.thread_time() - start, *(name for name in sys.modules if name.startswith("apex.")))
"""
    seconds, *loaded = output_of("-c", program).split()
    assert not loaded
    assert float(seconds) < 0.05


def test_every_module_imports_in_silence_without_cuda_or_a_working_library(tmp_path):
    forbid_cuda = """
import torch
def forbidden(*args):
    raise SystemExit("an import touched CUDA")
torch.cuda._lazy_init = torch.cuda.current_device = forbidden
"""
    program = forbid_cuda + import_everything() + "assert not torch.cuda.is_initialized()"
    done = run_python("-c", program, APEX_NATIVE_LIBRARY=str(tmp_path / "absent"))
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_every_module_imports_where_torch_has_no_distributed():
    # torch asks its C extension what it was built with, so hiding these makes the real torch take that path.
    hide_distributed = """
import sys
class Hider:
    def find_spec(self, name, path, target=None):
        if name == "torch.distributed":
            for entry in ("_c10d_init", "_rpc_init", "_dist_autograd_init", "_faulty_agent_init"):
                vars(sys.modules["torch._C"]).pop(entry, None)
sys.meta_path.insert(0, Hider())
import torch
assert not torch.distributed.is_available()
"""
    program = hide_distributed + import_everything() + "apex.deprecated_warning('on the only rank')"
    done = run_python("-c", program)
    assert done.returncode == 0, done.stderr
    assert "on the only rank" in done.stderr


def test_imports_and_a_step_raise_no_warning():
    # torch's own imports may warn, on a new Python above all.
    strict = "import torch, torch._dynamo, warnings\nwarnings.simplefilter('error')\n"
    step = """
weight = torch.nn.Parameter(torch.ones(3))
optimizer = apex.optimizers.FusedAdam([weight], lr=0.5)
weight.sum().backward()
optimizer.step()
print(weight[0].item())
"""
    assert float(output_of("-c", strict + import_everything() + step)) == pytest.approx(0.5, abs=1e-5)


def test_subpackages_are_attributes_after_a_bare_import():
    program = f"import apex\nprint(*(getattr(apex, name).__name__ for name in {SUBPACKAGES}))"
    assert output_of("-c", program).split() == [f"apex.{name}" for name in SUBPACKAGES]
    assert {"contrib", "optimizers"} <= set(SUBPACKAGES) <= set(dir(apex))


def test_contrib_packages_are_attributes_too():
    program = "import apex\nprint(apex.contrib.optimizers.FP16_Optimizer.__name__, hasattr(apex.contrib, 'absent'))"
    assert output_of("-c", program).split() == ["FP16_Optimizer", "False"]


@pytest.mark.parametrize("name", ["absent", "optimizers.absent", "", "__wrapped__"])
def test_other_names_are_attribute_errors(name):
    assert not hasattr(apex, name)


@pytest.mark.skipif(FROM_SOURCE, reason="apex is not installed")
def test_the_metadata_names_the_distribution():
    assert importlib.metadata.version("apex") == apex.__version__ == "1.1.0"


@pytest.mark.parametrize(("rank", "count"), [(0, 1), (1, 0)])
def test_deprecated_warning_is_for_rank_zero(monkeypatch, recwarn, rank, count):
    monkeypatch.setattr(torch.distributed, "is_available", lambda: True)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True, raising=False)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: rank, raising=False)
    apex.deprecated_warning("old")
    assert [(each.category, each.filename) for each in recwarn] == [(apex.DeprecatedFeatureWarning, __file__)] * count
    assert issubclass(apex.DeprecatedFeatureWarning, FutureWarning)


@pytest.mark.parametrize(("found", "enough"), [(None, False), (8399, False), (8400, True), (91002, True)])
def test_check_cudnn_version_and_warn(monkeypatch, recwarn, found, enough):
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: found is not None)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: found)
    assert apex.check_cudnn_version_and_warn("--fast_thing", 8400) is enough
    assert ["--fast_thing" in str(each.message) for each in recwarn] == ([] if enough else [True])
