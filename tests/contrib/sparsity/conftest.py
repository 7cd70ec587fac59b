import pytest

from apex.contrib.sparsity import ASP


@pytest.fixture(autouse=True)
def _fresh_asp():
    yield
    ASP.reset()
