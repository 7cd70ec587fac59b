"""The step benchmark's scheduler, on jobs that only sleep, and its page."""

import itertools
import os
import sys
import time

import pytest

from benchmarks.training_step import report
from benchmarks.training_step.scheduler import Job, NeedsMoreMemory, Scheduler

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="it forks, and stops processes by a signal"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]


def run(jobs, memory=10, timeout=20):
    ended = []
    Scheduler(memory, cores=12, timeout=timeout).run(jobs, ended.append)
    assert sorted(map(id, ended)) == sorted(map(id, jobs))


def test_jobs_that_do_not_fit_together_take_turns():
    def work(turns):
        turns.work()
        began = time.monotonic()
        time.sleep(0.05)
        turns.report(span=(began, time.monotonic()))

    # If all six were started, none could ever get its working memory.
    jobs = [Job(work, resting=1.5, working=6, slow=True) for _ in range(6)]
    run(jobs)
    spans = sorted(job.figures["span"] for job in jobs)
    assert all(first[1] <= second[0] for first, second in itertools.pairwise(spans))


def test_others_stand_still_and_their_clocks_too_while_one_is_alone(tmp_path):
    ticks, finished = tmp_path / "ticks", tmp_path / "finished"

    def tick(turns):
        began = time.monotonic(), turns.clock()
        with ticks.open("ab", buffering=0) as file:
            while not finished.exists():
                file.write(b".")
                time.sleep(0.002)
        turns.report(uncounted=time.monotonic() - began[0] - (turns.clock() - began[1]))

    def watch(turns):
        while not ticks.exists():
            time.sleep(0.002)
        with turns.alone():
            time.sleep(0.1)
            before = ticks.stat().st_size
            time.sleep(0.2)
            turns.report(ticks=ticks.stat().st_size - before)
        finished.touch()

    ticker, watcher = Job(tick, 1, 1, slow=True), Job(watch, 1, 1)
    run([ticker, watcher])
    assert watcher.figures == {"ticks": 0}
    assert ticker.figures["uncounted"] > 0.25


def test_a_failure_loses_no_other_job():
    def fail(turns):
        turns.report(early=1)
        raise ValueError("no\nmore")

    def die_alone(turns):
        with turns.alone():
            os._exit(3)

    def outgrow(turns):
        if turns.allowance < 3:
            raise NeedsMoreMemory
        turns.report(allowance=turns.allowance)

    jobs = [Job(fail, 1, 2), Job(die_alone, 1, 2), Job(outgrow, 1, 2), Job(outgrow, 1, 1), Job(fail, 1, 11)]
    run(jobs)
    assert [(job.error, job.figures) for job in jobs] == [
        ("ValueError: no", {"early": 1}),
        ("its process ended with status 3", {}),
        (None, {"allowance": 3}),
        ("needs more than 2 GB", {}),
        ("needs 11 GB, and 10 are free", {}),
    ]


def test_a_job_runs_out_of_time():
    job = Job(lambda turns: time.sleep(60), 1, 1)
    run([job], timeout=0.1)
    assert job.error == "timed out"


def test_rows_of_two_runs_are_marked_and_a_failure_replaces_no_figure():
    def rows(**times):
        figures = {setup: {"wall_ms": ms} if ms else {"error": "timed out"} for setup, ms in times.items()}
        return {"rows": [{"workload": "gpt2", "setup": setup, **rest} for setup, rest in figures.items()]}

    table = report.table_of([rows(eager=60, compile=30, fuse=35), rows(compile=None, fuse=25)])["gpt2"]
    marked = {setup: (row["wall_ms"], row["run"]) for setup, row in table.items()}
    assert marked == {"eager": (60, "A"), "compile": (30, "A"), "fuse": (25, "B")}
    assert not report.table_of([rows(eager=60)])["gpt2"]["eager"]["run"]
