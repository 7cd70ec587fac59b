"""The loader: each way that an installation can be wrong gives one message, with its cure."""

import functools
import hashlib
import sys
import warnings

import pytest
import torch

import apex
from apex import _library, _native
from tests.subprocesses import output_of

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
LIBRARY = "Library/bin/apex.dll" if sys.platform == "win32" else "lib/libapex.so"


def marker(variant="cpu", version=apex.__version__):
    driver = {"cpu": "0.0", "cuda129": "12.1", "cuda130": "13.0"}[variant]
    architectures = "" if variant == "cpu" else "75,80,90,100,120"
    return f"apex-library version={version} variant={variant} driver={driver} architectures={architectures};".encode()


@pytest.fixture
def genuine():
    library = _native.load()
    if library is None:
        pytest.skip("no native library")
    return library.path.read_bytes()


@pytest.fixture
def installed(monkeypatch, tmp_path):
    """Where the library belongs in an empty environment, as seen by a loader that has not run yet."""
    for name in ("_serves", "load", "_warn_of_portable_cuda"):
        monkeypatch.setattr(_native, name, functools.cache(getattr(_native, name).__wrapped__))
    prefix = tmp_path / "моя среда"
    monkeypatch.delenv("APEX_NATIVE_LIBRARY", raising=False)
    monkeypatch.setattr(sys, "prefix", str(prefix))
    monkeypatch.setattr(sys, "base_prefix", str(prefix))
    monkeypatch.setattr(_library, "WHEEL_FOLDER", tmp_path / "target/apex/_lib")
    (prefix / LIBRARY).parent.mkdir(parents=True)
    return prefix / LIBRARY


@pytest.fixture
def machine(monkeypatch, installed):
    """Pretends to be a machine with a GPU, on which `variant` is installed and links."""

    def pretend(variant, driver=(13, 0), capability=(9, 0), torch_cuda="13.0"):
        installed.write_bytes(marker(variant))
        monkeypatch.setattr(torch.ops, "load_library", lambda path: None)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(_library, "driver_version", lambda: driver)

    return pretend


def failure(device=CPU):
    """The message of a first use, after checking that a second does not fall back and that no traceback is chained."""
    for _ in range(2):
        with pytest.raises(_native.InstallationError) as caught:
            _native.serves(device)
    assert caught.value.__context__ is None or caught.value.__suppress_context__
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_without_a_library_everything_is_portable_and_cuda_warns_once(installed):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not _native.serves(CPU)
        assert not caught
        assert not _native.serves(CUDA)
        assert not _native.serves(torch.device("cuda", 1))
    assert len(caught) == 1
    assert "conda install" in str(caught[0].message)


def test_the_cpu_build_serves_the_cpu_alone(machine):
    machine("cpu")
    assert _native.serves(CPU)
    assert not _native.serves(torch.device("meta"))
    with pytest.warns(UserWarning, match=r"apex=\*=cuda\*"):
        assert not _native.serves(CUDA)


@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (10, 3), (12, 0), (12, 1), (15, 0)])
def test_built_and_newer_gpus_are_served(machine, capability):
    machine("cuda130", capability=capability)
    assert _native.serves(CUDA)


@pytest.mark.parametrize("capability", [(6, 1), (7, 0), (11, 0)])
def test_a_gpu_without_kernels_is_named(machine, capability):
    machine("cuda129", capability=capability)
    assert f"compute capability {capability[0]}.{capability[1]}" in failure(CUDA)
    assert _native.serves(CPU)


@pytest.mark.parametrize(("variant", "driver", "cure"), [("cuda130", (12, 9), "cuda129"), ("cuda129", (12, 0), "cpu")])
def test_too_old_a_driver(machine, variant, driver, cure):
    machine(variant, driver=driver)
    message = failure(CUDA)
    assert f"CUDA {driver[0]}.{driver[1]}; update the driver" in message
    assert f"apex=*={cure}*" in message


@pytest.mark.parametrize(("driver", "torch_cuda"), [((12, 1), "12.6"), ((13, 2), "13.0")])
def test_other_cuda_versions_are_accepted(machine, driver, torch_cuda):
    machine("cuda129", driver=driver, torch_cuda=torch_cuda)
    assert _native.serves(CUDA)


def test_a_cuda_library_beside_a_cpu_torch(machine):
    machine("cuda129", torch_cuda=None)
    assert "has no CUDA; install a CUDA build of torch" in failure()


@pytest.mark.parametrize("version", ["2.9.1+cu128", "1.13.0", "2.2.0a0+git1234"])
def test_too_old_a_torch(installed, monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    assert f"needs torch 2.10 or later, and this is {version}; upgrade" in failure()


@pytest.mark.parametrize("version", ["2.10.0a0+git1234", "2.100.0", "3.0.0.dev20280101+cpu"])
def test_later_torch_versions_are_accepted(machine, monkeypatch, version):
    machine("cpu")
    monkeypatch.setattr(torch, "__version__", version)
    assert _native.serves(CPU)


def test_a_library_of_another_version(installed):
    installed.write_bytes(marker(version="0.9.0"))
    assert f"is version 0.9.0, but the Python layer is {apex.__version__}" in failure()


def test_a_library_that_will_not_link(installed):
    installed.write_bytes(marker())
    message = failure()
    assert f"{installed} does not load beside torch" in message
    assert "conda remove --force apex apex-python" in message


@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.999])
def test_a_library_cut_short(genuine, installed, kept):
    installed.write_bytes(genuine[: int(kept * len(genuine))])
    assert "conda remove --force apex apex-python" in failure()


def test_one_wrong_bit_fails_the_checksum(genuine, installed):
    content = bytearray(genuine)
    content[len(content) // 2] ^= 1
    installed.write_bytes(content)
    installed.with_name(f"{installed.name}.sha256").write_text(hashlib.sha256(genuine).hexdigest())
    assert "is damaged" in failure()


def test_a_deleted_library_is_no_reason_to_fall_back(installed):
    installed.with_name(f"{installed.name}.sha256").write_text("0" * 64)
    assert "cannot be read" in failure()


@pytest.mark.parametrize("name", ["absent.so", "."])
def test_a_named_library_that_is_no_file(installed, monkeypatch, name):
    monkeypatch.setenv("APEX_NATIVE_LIBRARY", str(installed.parent / name))
    assert "set APEX_NATIVE_LIBRARY to" in failure()


def test_a_venv_takes_the_library_from_where_it_takes_apex(machine, installed, monkeypatch, tmp_path):
    machine("cpu")
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "venv"))
    monkeypatch.setattr(_native, "__file__", str(tmp_path / "venv/apex/_native.py"))
    assert _native.load.__wrapped__() is None
    monkeypatch.setattr(_native, "__file__", f"{sys.base_prefix}/apex/_native.py")
    assert _native.load().path == installed


@pytest.fixture
def in_wheel(installed):
    _library.WHEEL_FOLDER.mkdir(parents=True)
    return _library.WHEEL_FOLDER / installed.name


def test_a_wheels_library_comes_before_the_environments(machine, in_wheel):
    machine("cuda130")
    in_wheel.write_bytes(marker("cpu"))
    assert _native.load().path == in_wheel


def test_a_damaged_wheel_is_cured_with_pip(in_wheel):
    in_wheel.with_name(f"{in_wheel.name}.sha256").write_text("0" * 64)
    message = failure()
    assert "pip install --extra-index-url INDEX --force-reinstall" in message
    assert "conda" not in message


@pytest.mark.parametrize(
    ("wanted", "driver", "local"),
    [("", None, "cpu"), ("", (12, 4), "cu129"), ("cuda", (13, 2), "cu130"), ("cuda129", (13, 0), "cu129")],
)
def test_the_pip_cure_names_a_wheel_that_pypi_cannot_have(in_wheel, monkeypatch, wanted, driver, local):
    monkeypatch.setattr(_library, "driver_version", lambda: driver)
    assert f'INDEX "apex=={apex.__version__}+{local}"`' in _library.install_command(wanted)


def test_first_use_inside_a_compiled_graph_with_a_library_named_by_path(genuine, tmp_path):
    path = tmp_path / "моя библиотека" / _native.load().path.name
    path.parent.mkdir()
    path.write_bytes(genuine)
    program = """
import sys, torch
from apex import _native
assert "torch._dynamo" not in sys.modules

@torch.compile(fullgraph=True, backend="eager")
def served(x):
    return x + (1 if _native.serves(x.device) else 0) + (10 if _native.serves(torch.device("meta")) else 0)

print(served(torch.tensor(0)).item(), _native.load().path)
"""
    assert output_of("-c", program, APEX_NATIVE_LIBRARY=str(path)).strip() == f"1 {path}"


def test_a_failed_check_in_the_library_raises(genuine):
    """In a process of its own, which has a time limit: an exception that torch cannot catch hangs on Windows."""
    program = """
import torch
from apex import _native
from apex._ops.multi_tensor import table
_native.load()
for unknown_pass in (998, 999):
    try:
        torch.ops.apex._multi_tensor(unknown_pass, 0, 0, -1, [], [], 0, None, None, None, False)
    except RuntimeError as error:
        print(error)
"""
    messages = [line.partition("apex: ")[2] for line in output_of("-c", program).splitlines()]
    assert messages == ["there is no multi-tensor pass 998", "there is no multi-tensor pass 999"]
