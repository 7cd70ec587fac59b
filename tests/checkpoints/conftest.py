from tests.amp.conftest import _fresh_amp  # noqa: F401
