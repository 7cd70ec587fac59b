"""Tests of the packaging itself. `.ci/run` runs them, under a Python that has conda-build."""

import contextlib
import functools
import http.server
import os
import subprocess
import sys
import threading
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


@pytest.fixture(scope="session")
def serve():
    """Gives the URL of a folder."""

    def serve(folder):
        handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
        server = servers.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=server.serve_forever).start()
        servers.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}"

    with contextlib.ExitStack() as servers:
        yield serve


@pytest.fixture(scope="session")
def render():
    """The recipe's outputs on a builder, by name or, for apex's, by variant."""
    from conda_build import api

    @functools.cache
    def render(builder, target=None, driver="13.0"):
        platform, arch = builder.split("-")
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("APEX_VARIANTS", raising=False)
            patch.setenv("CONDA_OVERRIDE_CUDA", driver)
            rendered = api.render(
                str(CHECKOUT / "recipe"),
                platform=platform,
                arch=arch,
                variants=target and {"target_platform": target},
                finalize=False,
                bypass_env_check=True,
            )
        outputs = [output for output, _, _ in rendered]
        return {each.build_id().partition("_")[0] if each.name() == "apex" else each.name(): each for each in outputs}

    return render
