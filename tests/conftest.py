import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from apex import _native
from apex._ops import small
from tests import stand_ins as _stand_ins
from tests.processes import Pool

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# Tests are small, and are meant for our kernels, in other processes too. See the fixture `small_calls`.
os.environ["APEX_ALWAYS_KERNELS"], small.always_kernels = "1", True


def pytest_addoption(parser):
    parser.addoption("--nccl", action="store_true", help="run the distributed tests alone, on NCCL ranks of one GPU")
    parser.addoption("--rank-timeout", type=float, default=120, help="seconds that a test's ranks may take")


def pytest_configure(config):
    if config.getoption("--nccl") and not (torch.cuda.is_available() and torch.distributed.is_nccl_available()):
        raise pytest.UsageError("--nccl needs a GPU and a torch that was built with NCCL")


def _can_run_on_nccl(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    is_on_cpu = any(params.get(name) in ("cpu", "stand-in") for name in ("device", "kernel_device"))
    return "processes" in item.fixturenames and not is_on_cpu


def _is_a_wanted_device(item):
    device = item.callspec.params.get("device") if hasattr(item, "callspec") else None
    marks = list(item.iter_markers("kernels"))
    if device == "cpu":
        return not any(mark.kwargs.get("skip_plain_cpu") for mark in marks)
    return device != "stand-in" or bool(marks)


def pytest_collection_modifyitems(config, items):
    items[:] = filter(_is_a_wanted_device, items)
    if config.getoption("--nccl"):
        config.hook.pytest_deselected(items=[item for item in items if not _can_run_on_nccl(item)])
        items[:] = filter(_can_run_on_nccl, items)
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def small_calls(monkeypatch):
    """Small calls take torch's operators, as they do for users."""
    monkeypatch.setattr(small, "always_kernels", False)


@pytest.fixture
def stand_ins():
    """CPU tensors take the kernel branches of every op: see tests/stand_ins."""
    with _stand_ins.active():
        yield


def _device(request):
    if request.param == "stand-in":
        request.getfixturevalue("stand_ins")
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(params=["cpu", "stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Only tests with the mark `kernels` run on the stand-ins."""
    return _device(request)


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request):
    """For a test that makes sense only where the kernel branches run."""
    return _device(request)


@pytest.fixture(params=["native", "portable"])
def backend(request, device, monkeypatch):
    """Runs a test on the native library, then on the portable PyTorch form."""
    if request.param == "portable":
        monkeypatch.setattr(_native, "serves", lambda device: False)
    elif not _native.serves(device):
        pytest.skip(f"no native library for {device}")
    return request.param


@pytest.fixture(scope="session")
def _pool(tmp_path_factory, pytestconfig):
    backend = "nccl" if pytestconfig.getoption("--nccl") else "gloo"
    pool = Pool(tmp_path_factory.mktemp("stores"), backend, pytestconfig.getoption("--rank-timeout"))
    yield pool
    pool.close()


@pytest.fixture
def processes(_pool, request):
    """Runs a function on several ranks: see tests/processes.py."""
    _pool.test_names_device = "device" in request.fixturenames
    return _pool
