"""The clocks and the table format that every benchmark uses. Times are in microseconds."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch

import apex

Job = Callable[[], object]

_CYCLES_PER_MICROSECOND = 2000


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
    torch.cuda.synchronize()
    began = time.perf_counter()
    job()
    host_time = (time.perf_counter() - began) * 1e6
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


def wall_time(job: Job, calls: int = 50, repeats: int = 5) -> float:
    """The median host-clock time per call of a loop that is synchronised at both ends."""

    def loop(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            job()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return (time.perf_counter() - began) * 1e6 / count

    loop(3)
    return statistics.median(loop(calls) for _ in range(repeats))


def conditions() -> str:
    """The card and the versions, for a table's caption."""
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU"
    bandwidth = f" (copy bandwidth {copy_bandwidth() / 1e6:.2f} TB/s)" if torch.cuda.is_available() else ""
    return f"{card}{bandwidth}, torch {torch.__version__}, apex {getattr(apex, '__version__', '')}"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """The first column is set left, the others right."""
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def output_folder(description: str | None, needs_gpu: bool = True) -> Path:
    """Reads a benchmark's command line, and returns the folder for its results."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--output", type=Path, default=Path("docs/results"), metavar="DIR", help="default: %(default)s")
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
