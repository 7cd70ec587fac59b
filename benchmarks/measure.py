"""The clocks and the table format that every benchmark uses. Times are in microseconds."""

import argparse
import contextlib
import functools
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import torch

import apex
from benchmarks.scheduler import Turns

Job = Callable[[], object]

PUBLISHED = Path("docs/results")
COMMIT_VARIABLE = "APEX_BENCHMARK_COMMIT"
_CYCLES_PER_MICROSECOND = 2000

#: Set by `python -m benchmarks`, under which other benchmarks import and compile while this one has the GPU.
turns: Turns | None = None


def alone() -> contextlib.AbstractContextManager[None]:
    """For timing by the host's clock: other benchmarks stand still meanwhile."""
    return turns.alone() if turns else contextlib.nullcontext()


@contextlib.contextmanager
def without_gpu() -> Iterator[None]:
    """For seconds of work on the host: another benchmark has the GPU meanwhile."""
    if turns:
        turns.rest()
    yield
    if turns:
        turns.work()


def now() -> float:
    """The host's clock, once the GPU has finished all that it was sent."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() * 1e6


@functools.cache
def copy_bandwidth() -> float:
    """Bytes read plus bytes written per microsecond by a large copy. A job's floor is its least traffic over this."""
    source = torch.rand(1 << 29, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / device_time(lambda: target.copy_(source))


def device_time(job: Job, repeats: int = 15) -> float:
    """The median GPU time of one call, with L2 flushed and the host running ahead."""
    scratch = torch.zeros(1 << 26, device="cuda")
    job()
    job()
    began = now()
    job()
    host_time = time.perf_counter() * 1e6 - began
    spans = []
    for _ in range(repeats):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # Reading leaves L2 full of clean lines; writing would bill their write-back to the job.
        scratch.sum()
        torch.cuda._sleep(int((1.5 * host_time + 100) * _CYCLES_PER_MICROSECOND))
        start.record()
        job()
        end.record()
        spans.append((start, end))
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in spans) * 1e3


def wall_time(job: Job, calls: int = 50, repeats: int = 5, warm_up: int = 3) -> float:
    """The median host-clock time per call of a loop that is synchronised at both ends."""

    def loop(count: int) -> float:
        began = now()
        for _ in range(count):
            job()
        return now() - began

    loop(warm_up)
    with alone():
        return statistics.median(loop(calls) for _ in range(repeats)) / calls


def peak_bytes(job: Job) -> int:
    """The most that one call allocates on the GPU, beyond what was held before it."""
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    job()
    return torch.cuda.max_memory_allocated() - held


def release() -> str:
    """apex's version and the checkout's commit. A copy without .git is told its commit by a variable."""

    def git(*arguments: str) -> str:
        root = Path(__file__).parents[1]
        return subprocess.run(["git", *arguments], cwd=root, check=True, capture_output=True, text=True).stdout.strip()

    commit = os.environ.get(COMMIT_VARIABLE)
    if not commit:
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            if git("ls-files", "benchmarks/measure.py"):  # and not a copy inside some other repository
                is_changed = git("status", "--porcelain", "--", "apex", "csrc", "benchmarks", "examples")
                commit = git("rev-parse", "--short", "HEAD") + (" with changes" if is_changed else "")
    return f"apex {apex.__version__} at {f'commit {commit}' if commit else 'an unknown commit'}"


def conditions() -> str:
    """The card and the versions, for a table's caption."""
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU"
    bandwidth = f" (copy bandwidth {copy_bandwidth() / 1e6:.2f} TB/s)" if torch.cuda.is_available() else ""
    return f"{card}{bandwidth}, torch {torch.__version__}, {release()}"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """The first column is set left, the others right."""
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def output_folder(description: str | None, needs_gpu: bool = True) -> Path:
    """Reads a benchmark's command line, and returns the folder for its results."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--output", type=Path, default=PUBLISHED, metavar="DIR", help="default: %(default)s")
    folder = parser.parse_args().output
    if needs_gpu and not torch.cuda.is_available():
        parser.error("torch finds no GPU, and this benchmark needs one")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def publish(
    folder: Path, name: str, title: str, *sections: str, measured_on: str | None = None, page: str | None = None
) -> None:
    """Prints the page of `benchmarks.<name>`, and writes it to the folder."""
    caption = f"{measured_on or conditions()}.\nWritten by `python -m benchmarks.{name}`; [the method](method.md)."
    text = "\n\n".join([f"# {title}", caption, *(section.strip() for section in sections)]) + "\n"
    print(text)
    (folder / f"{page or name.replace('_', '-')}.md").write_text(text, encoding="utf-8")


def check_target(target: str, met: bool) -> None:
    """Targets are for whoever works on the code, so they go to the terminal and never to a page."""
    print(f"target {'met' if met else 'MISSED'}: {target}")
