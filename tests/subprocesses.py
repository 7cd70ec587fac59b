import os
import subprocess
import sys


def run_python(*arguments, **variables):
    """Runs a fresh interpreter, with `variables` added to the environment."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONUTF8": "1", **variables},
        capture_output=True,
        encoding="utf-8",
        timeout=600,
    )


def output_of(*arguments, **variables):
    """What a fresh interpreter prints. It must succeed."""
    done = run_python(*arguments, **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout
