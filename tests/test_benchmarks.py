"""The benchmarks' scheduler, on jobs that only sleep; the command that runs them all; and their pages."""

import functools
import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from benchmarks import __main__ as suite
from benchmarks import fp8_loss, linear_cross_entropy, measure
from benchmarks.scheduler import Job, NeedsMoreMemory, Scheduler
from benchmarks.training_step import fp8_report, picture, report, row
from benchmarks.training_step.setups import SETUPS
from benchmarks.training_step.workloads import WORKLOADS

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="it forks, and stops processes by a signal"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]


def run(jobs, memory=10):
    ended = []
    Scheduler(memory, cores=12).run(jobs, ended.append)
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
    job = Job(lambda turns: time.sleep(60), 1, 1, timeout=0.1)
    run([job])
    assert job.error == "timed out"


def wait_for(path):
    while not path.exists():
        time.sleep(0.002)


def test_waiting_for_memory_is_no_part_of_a_jobs_time(tmp_path):
    def work_long(turns):
        turns.work()
        (tmp_path / "working").touch()
        time.sleep(3)

    def wait(turns):
        wait_for(tmp_path / "working")
        turns.work()

    jobs = [Job(work_long, 1, 9, slow=True), Job(wait, 1, 9, slow=True, timeout=2.4)]
    run(jobs)
    assert [job.error for job in jobs] == [None, None]


def test_small_quick_jobs_do_not_keep_a_slow_one_waiting(tmp_path):
    def compile_and_work(turns):
        wait_for(tmp_path / "working")
        (tmp_path / "asking").touch()
        turns.work()
        turns.report(began=time.monotonic())

    def work(seconds, turns):
        turns.work()
        turns.report(began=time.monotonic())
        (tmp_path / "working").touch()
        wait_for(tmp_path / "asking")
        time.sleep(seconds)

    slow = Job(compile_and_work, 0, 9, slow=True)
    quick = [Job(functools.partial(work, 0.1 + 0.03 * index), 0, 3) for index in range(12)]
    run([slow, *quick])
    assert slow.figures["began"] < max(job.figures["began"] for job in quick)


def test_a_job_that_is_alone_neither_rests_nor_asks_again():
    def nest(turns):
        with turns.alone(), turns.alone():
            turns.rest()
            turns.work()

    job = Job(nest, 1, 2)
    run([job])
    assert job.error is None


def test_rows_of_two_runs_are_marked_and_a_failure_replaces_no_figure():
    def rows(**times):
        figures = {setup: {"wall_ms": ms} if ms else {"error": "timed out"} for setup, ms in times.items()}
        return {"rows": [{"workload": "gpt2", "setup": setup, **rest} for setup, rest in figures.items()]}

    table = report.table_of([rows(eager=60, compile=30, fuse=35), rows(compile=None, fuse=25)])["gpt2"]
    marked = {setup: (row["wall_ms"], row["run"]) for setup, row in table.items()}
    assert marked == {"eager": (60, "A"), "compile": (30, "A"), "fuse": (25, "B")}
    assert not report.table_of([rows(eager=60)])["gpt2"]["eager"]["run"]


def run_of(workload, **times):
    rows = [
        {"workload": workload, "setup": setup.replace("_", "-"), "title": workload, "wall_ms": ms, "error": None}
        for setup, ms in times.items()
    ]
    return {"conditions": "A card", "rows": [{**line, "loss": 1.0, "warm_up_s": 1.0} for line in rows]}


def test_the_picture_has_the_compilers_quickest_mode_and_marks_a_loss():
    run = run_of("qwen3", eager=100, reduce_overhead=60, compile_layers=50, fuse=80, graphs=40, torchao_rowwise=10)
    bars = picture.bars(report.table_of([run])["qwen3"])
    assert bars["torch.compile"] == (50, "50 ms", picture.PEER)
    assert bars["apex.fuse"] == (80, "80 ms, 0.62×", picture.BEHIND)
    assert bars["apex.fuse(graphs=True)"] == (40, "40 ms, 1.25×", picture.AHEAD)


def test_fp8_is_compared_like_with_like_and_on_its_own_page(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    run = run_of("llama", eager=180, fuse=132, capture=120, torchao_rowwise=110, rowwise=120, rowwise_capture=100)
    for line in run["rows"][-2:]:
        line["fp8_layers"] = 112
    report.write([run], tmp_path)
    fp8_report.write([run], tmp_path)
    assert "rowwise" not in (tmp_path / "training-step.md").read_text(encoding="utf-8")
    page, printed = (tmp_path / "fp8-step.md").read_text(encoding="utf-8"), capsys.readouterr().out
    assert "| apex.fuse, rowwise | 120.0 | 1.10× | 0.92× | 112 |" in page
    assert "| apex.fuse + apex.capture, rowwise | 100.0 | 1.20× | 1.10× | 112 |" in page
    assert "target met: llama, rowwise-capture: 1.20× capture" in printed
    assert "target MISSED: llama, rowwise-capture: 1.10× torchao-rowwise" in printed


def test_a_compiler_that_gave_up_fails_its_row():
    add = torch.compile(lambda x, text: x + len(text), backend="eager")
    try:
        with torch._dynamo.config.patch(recompile_limit=1):
            torch._dynamo.utils.counters.clear()
            add(torch.ones(1), "a")
            row._check_compiled()
            add(torch.ones(1), "bc")
        with pytest.raises(RuntimeError, match="limit of recompilations"):
            row._check_compiled()
    finally:
        torch._dynamo.utils.counters.clear()


def test_workloads_list_setups_that_exist():
    assert {setup for workload in WORKLOADS.values() for setup in workload.setups} <= set(SETUPS)


def test_the_text_for_fp8_repeats_no_passage():
    text = fp8_loss.read_text(steps=6, held_out=2)
    assert text.training.shape == (6, fp8_loss.BATCH, fp8_loss.LENGTH)
    passages = torch.cat(text).flatten(0, 1)
    assert len(passages.unique(dim=0)) == 8 * fp8_loss.BATCH
    assert 256 <= passages.max() < fp8_loss.VOCABULARY


def test_the_peers_of_linear_cross_entropy_compute_the_same():
    losses = {name: loss for name, loss in linear_cross_entropy.losses().items() if name != "Liger"}
    assert len(losses) == 2 + hasattr(torch.nn, "LinearCrossEntropyOptions")
    hidden, weight, target = torch.randn(24, 8), torch.randn(50, 8), torch.randint(50, (24,))
    for loss in losses.values():
        torch.testing.assert_close(loss(hidden, weight, target), losses["torch, unfused"](hidden, weight, target))


def test_a_copy_without_git_is_told_its_commit(monkeypatch, tmp_path):
    monkeypatch.setattr(measure, "__file__", str(tmp_path / "benchmarks" / "measure.py"))
    monkeypatch.delenv(measure.COMMIT_VARIABLE, raising=False)
    assert measure.release().endswith("at an unknown commit")
    monkeypatch.setenv(measure.COMMIT_VARIABLE, "abc1234")
    assert measure.release().endswith("at commit abc1234")


def test_the_command_finds_programs_and_not_their_helpers():
    found = list(suite.find())
    assert {"norms", "trainer", "fp8_loss"} <= set(found)
    assert not {"measure", "compare", "scheduler", "__main__"} & set(found)
    assert found[-1] == "training_step"


def test_the_command_refuses_an_unknown_name(capsys):
    with pytest.raises(SystemExit):
        suite.main(["nroms"])
    assert "no benchmark is called nroms" in capsys.readouterr().err


def test_the_command_goes_on_past_failures(tmp_path):
    bodies = {
        "compiles.py": (
            "for _ in 'ab': torch.compiler.reset(); "
            "measure.wall_time(lambda: torch.compile(lambda x: x + 1, backend='eager')(torch.ones(1)), 1, warm_up=1)"
        ),
        "crashes.py": "os._exit(3)",
        "raises.py": "raise ValueError('no')",
        "refuses.py": "sys.exit(2)",
        "works.py": "measure.wall_time(print, 1); measure.output_folder('', needs_gpu=False)",
        "whole/__main__.py": "(measure.output_folder('', needs_gpu=False) / 'page').touch(); sys.exit(False)",
    }
    (tmp_path / "mine/whole").mkdir(parents=True)
    for name, body in bodies.items():
        program = f'import os, sys, torch\nfrom benchmarks import measure\nif __name__ == "__main__":\n    {body}\n'
        (tmp_path / "mine" / name).write_text(program)
    script = f"""
import sys, pathlib, torch._dynamo
sys.path += [{str(tmp_path)!r}, {str(Path(suite.__file__).parents[1])!r}]
from benchmarks.__main__ import find, run
print(run("mine", find(pathlib.Path("mine")), pathlib.Path("out"), 120))
"""
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "['crashes', 'raises', 'refuses']", done.stdout + done.stderr
    assert "FAILED: ValueError: no" in done.stdout
    assert (tmp_path / "out/page").exists()
