"""The built packages, and installing them as a user would. Needs `run.py build cpu cuda129` first."""

import json
import re
import sys

import pytest
from conda_package_handling.api import extract

import run

CONDA = [sys.executable, "-m", "conda"]


def channels(channel):
    return ["--override-channels", "-c", channel, "-c", "conda-forge"]


@pytest.fixture(scope="module")
def cuda_library(workspace, tmp_path_factory):
    [package] = workspace.packages("cuda129")
    folder = tmp_path_factory.mktemp("cuda129")
    extract(str(package), str(folder))
    return folder / "lib/libapex.so"


@pytest.mark.parametrize(("driver", "variant"), [("", "cpu"), ("12.0", "cpu"), ("12.4", "cuda129")])
def test_the_solver_follows_the_driver(workspace, call, tmp_path, driver, variant):
    command = [*CONDA, "create", "--dry-run", "--json", "-p", tmp_path / "env", *channels(workspace.channel), "apex"]
    plan = json.loads(call(*command, CONDA_OVERRIDE_CUDA=driver).stdout)
    builds = {package["name"]: package["build_string"] for package in plan["actions"]["LINK"]}
    assert builds["apex"].startswith(f"{variant}_")
    assert builds["pytorch"].startswith(f"{variant}_")


@pytest.mark.parametrize(
    ("source", "versions"), [("folder", ["python=3.14"]), ("http", ["python=3.10", "pytorch=2.10"])]
)
def test_it_installs_and_runs_with_no_compiler(workspace, serve, call, tmp_path, source, versions):
    prefix = tmp_path / "моя папка" / "среда"  # conda itself refuses a space in the last part
    channel = serve(workspace.channel) if source == "http" else workspace.channel
    call(*CONDA, "create", "-y", "-p", prefix, *channels(channel), "apex", *versions, CONDA_OVERRIDE_CUDA="")
    assert not [path for path in (prefix / "bin").iterdir() if re.search(r"(gcc|g\+\+|nvcc|ninja)$", path.name)]
    report = call(run.python_in(prefix), "-m", "apex", cwd=tmp_path, PATH=str(prefix / "bin")).stdout
    assert f"variant: cpu, from {prefix}" in report
    assert "cpu: native" in report


def test_a_cuda_package_is_small_and_holds_every_architecture(workspace, cuda_library, call):
    assert workspace.packages("cuda129")[0].stat().st_size < 40e6
    listing = call("cuobjdump", "--list-elf", "--list-ptx", cuda_library).stdout
    assert set(re.findall(r"sm_(\d+)\.cubin", listing)) == {"75", "80", "90", "100", "120"}
    assert set(re.findall(r"sm_(\d+)\.ptx", listing)) == {"120"}
    assert b"variant=cuda129 driver=12.1 architectures=75,80,90,100,120;" in cuda_library.read_bytes()


def test_the_toolkit_leaves_no_pin_on_a_cuda_package(workspace):
    records = json.loads((workspace.channel / "linux-64/repodata.json").read_text())["packages.conda"]
    depends = records[workspace.packages("cuda129")[0].name]["depends"]
    assert sorted(spec for spec in depends if "cuda" in spec) == ["__cuda >=12.1", "pytorch >=2.10 cuda12*"]


def test_the_library_needs_only_torchs_stable_abi(cuda_library, call):
    dynamic = call("readelf", "--dynamic", "--dyn-syms", "--wide", "--demangle", cuda_library).stdout
    assert not re.findall(r"NEEDED.*(?:python|cudart|libcuda|stdc).*", dynamic)
    assert re.findall(r"UND aoti_torch_\w+", dynamic)
    assert not re.findall(r"UND (?:c10::|at::|torch::|_?Py).*", dynamic)
    assert re.findall(r"Library r(?:un)?path: \[(.*)\]", dynamic) == ["$ORIGIN"]


def test_a_real_cuda_library_beside_a_cpu_torch(workspace, cuda_library, call, tmp_path):
    if run.runnable_variants() != ["cpu"]:
        pytest.skip("the environment has a CUDA torch")
    python = run.python_in(workspace.environment)
    done = call(python, "-m", "apex", cwd=tmp_path, status=1, APEX_NATIVE_LIBRARY=str(cuda_library))
    assert "has no CUDA; install a CUDA build of torch" in done.stderr
    assert "Traceback" not in done.stderr
