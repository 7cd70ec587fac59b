import pytest

from apex.parallel import multiproc
from tests.subprocesses import run_python


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "мой script.py"


def test_each_rank_gets_its_arguments_and_its_log(script, monkeypatch, capfd):
    script.write_text("import sys; print(sys.argv[1:])")
    monkeypatch.setattr(multiproc.torch.cuda, "device_count", lambda: 2)
    assert multiproc._main([str(script), "--rank", "9", "a; b", "--world", "-h"]) is None
    outputs = [capfd.readouterr().out.strip(), script.with_name("GPU_1.log").read_text().strip()]
    assert outputs == [str(["a; b", "--world", "-h", "--world-size", "2", "--rank", rank]) for rank in "01"]


def test_a_failed_rank_stops_the_others_and_the_launcher(script):
    script.write_text("import sys, time; sys.exit(3) if sys.argv[-1] == '1' else time.sleep(3600)")
    done = run_python("-m", "apex.parallel.multiproc", script, "--world-size=2")
    assert done.returncode == 1
    assert "rank 1 ended with status 3" in done.stderr


@pytest.mark.parametrize(("arguments", "message"), [([], "name the script"), (["a.py", "--world-size", "0"], "is 0")])
def test_bad_arguments(capsys, arguments, message):
    with pytest.raises(SystemExit):
        multiproc._main(arguments)
    assert message in capsys.readouterr().err
