"""`python -m apex.parallel.multiproc script.py ARGS` runs the script once per GPU, or `--world-size N` times.

Each process is given `--world-size N` and its own `--rank`. New programs should use torchrun.
"""

import argparse
import contextlib
import signal
import subprocess
import sys
import time

import torch

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 10


def _commands(arguments: list[str]) -> list[list[str]]:
    parser = argparse.ArgumentParser(
        "apex.parallel.multiproc",
        "python -m %(prog)s script.py [--world-size N] ARGS",
        add_help=False,
        allow_abbrev=False,
    )
    parser.add_argument("--world-size", type=int)
    parser.add_argument("--rank")
    options, script = parser.parse_known_args(arguments)
    if not script:
        parser.error("name the script to run")
    size = torch.cuda.device_count() if options.world_size is None else options.world_size
    if size < 1:
        fault = "there is no GPU to count" if options.world_size is None else f"--world-size is {size}"
        parser.error(f"{fault}; pass --world-size 1 or more")
    return [[sys.executable, *script, "--world-size", str(size), "--rank", str(rank)] for rank in range(size)]


def _stop(worker: subprocess.Popen) -> None:
    worker.terminate()
    try:
        worker.wait(_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        worker.kill()
        worker.wait()


def _main(arguments: list[str]) -> str | None:
    """Returns what went wrong. The first failure stops the other ranks, which would wait for it in vain."""
    with contextlib.ExitStack() as stack:
        workers = []
        for rank, command in enumerate(_commands(arguments)):
            log = stack.enter_context(open(f"GPU_{rank}.log", "wb")) if rank else None
            workers.append(subprocess.Popen(command, stdout=log))
            stack.callback(_stop, workers[-1])
        while True:
            codes = [worker.poll() for worker in workers]
            for rank, code in enumerate(codes):
                if code:
                    return f"apex.parallel.multiproc: rank {rank} ended with status {code}"
            if None not in codes:
                return None
            time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the workers are stopped too
    sys.exit(_main(sys.argv[1:]))
