"""Tests of the packaging itself. `.ci/run` runs them, under a Python that has conda-build."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(CHECKOUT / "recipe"))


@pytest.fixture(scope="session")
def checkout():
    return CHECKOUT


@pytest.fixture(scope="session")
def workspace():
    """run.py's channel and environment, up to date with the checkout."""
    import run

    workspace = run.Workspace()
    workspace.install()
    return workspace


@pytest.fixture(scope="session")
def call():
    """Runs a command with `variables` added to the environment, and checks its exit status."""

    def call(*command, cwd=None, status=0, **variables):
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(
            list(map(str, command)), cwd=cwd, env={**inherited, **variables}, capture_output=True, encoding="utf-8"
        )
        assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
        return done

    return call
