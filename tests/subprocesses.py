import os
import subprocess
import sys

from tests.processes import ON_LOOPBACK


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


def output_under_torchrun(ranks, *arguments, **variables):
    """On Windows, by the manual's command: torchrun's own store needs libuv, which PyPI's torch lacks there."""
    if sys.platform == "win32":
        meeting = ["--rdzv-conf=store_type=file"]
        variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    else:
        meeting = ["--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"]
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    return output_of(*torchrun, "--rdzv-backend=c10d", *meeting, *arguments, **ON_LOOPBACK, **variables)
