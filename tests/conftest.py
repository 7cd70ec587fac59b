import pytest
import torch
from hypothesis import HealthCheck, settings

from apex import _native
from tests.processes import Pool

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param, 0 if request.param == "cuda" else None)


@pytest.fixture(params=["native", "portable"])
def backend(request, device, monkeypatch):
    """Runs a test on the native library, then on the portable PyTorch form."""
    if request.param == "portable":
        monkeypatch.setattr(_native, "serves", lambda device: False)
    elif not _native.serves(device):
        pytest.skip(f"no native library for {device}")
    return request.param


@pytest.fixture(scope="session")
def processes(tmp_path_factory):
    """Runs a function on several ranks: see tests/processes.py."""
    pool = Pool(tmp_path_factory.mktemp("stores"))
    yield pool
    pool.close()
