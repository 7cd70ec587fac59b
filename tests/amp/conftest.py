import pytest

from apex import amp
from apex.amp import _optimizers, _overrides


@pytest.fixture(autouse=True)
def _fresh_amp():
    """O1 would otherwise stay on for every later test."""
    yield
    amp.initialize([], enabled=False)
    _overrides._registered.clear()
    vars(amp._amp_state).clear()
    amp._amp_state.__init__()


@pytest.fixture
def flag_on_device(monkeypatch):
    """Sends a CPU run down the GPU's route, where the step itself reads the overflow flag."""
    monkeypatch.setattr(_optimizers, "is_on_host", lambda flag: False)
