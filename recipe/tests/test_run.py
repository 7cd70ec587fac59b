"""run.py's messages, and what it decides to rebuild."""

import json
import sys
from pathlib import Path

import pytest
from conda_package_handling.api import create

import driver
import run


@pytest.fixture
def run_py(checkout, call):
    return lambda *arguments, **options: call(sys.executable, checkout / "recipe/run.py", *arguments, **options)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["test"], 1, "install Miniforge"),
        (["demo", "absent.txt"], 1, "cannot read absent.txt"),
        (["build", "cuda11"], 1, "choose from cpu, cuda129, cuda130"),
        (["wheel", "cu130"], 1, "choose from cpu, cuda129, cuda130"),
        (["build", "--platform", "win-64", "cuda130"], 1, "run this on a win-64 machine"),
        (["wheel", "cpu", "--platform", "osx-arm64"], 2, "invalid choice: 'osx-arm64'"),
        (["exec"], 1, "exec needs a command"),
        (["tset"], 2, "there is no command 'tset'"),
    ],
)
def test_mistakes_on_a_machine_without_conda(run_py, tmp_path, arguments, status, message):
    done = run_py(*arguments, status=status, PATH=str(tmp_path), APEX_BUILD_HOME=str(tmp_path / "home"))
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_work_stays_outside_the_checkout(run_py, checkout):
    assert "inside the checkout" in run_py("build", status=1, APEX_BUILD_HOME=str(checkout / "work")).stderr


def test_exec_passes_on_arguments_output_and_status(workspace, run_py, tmp_path):
    program = "import sys, apex; print(apex.__file__, sys.argv[1]); sys.exit(7)"
    done = run_py("exec", "python", "-c", program, "$HOME; мой текст", cwd=tmp_path, status=7)
    assert done.stdout.startswith(str(workspace.environment))
    assert done.stdout.endswith("__init__.py $HOME; мой текст\n")
    assert done.stderr == ""


@pytest.mark.parametrize(
    ("declared", "best"),
    [("", "cpu"), ("11.8", "cpu"), ("12", "cpu"), ("12.1", "cuda129"), ("12.10", "cuda129"), ("13", "cuda130")],
)
def test_the_best_variant_for_a_driver(monkeypatch, declared, best):
    monkeypatch.setenv("CONDA_OVERRIDE_CUDA", declared)
    assert driver.runnable_variants()[-1] == best


def test_only_what_changed_is_rebuilt(monkeypatch, tmp_path):
    source = tmp_path / "checkout"
    run.copy_from_checkout([*run.PYTHON_FILES, *run.NATIVE_FILES, *run.TEST_FILES], source)
    monkeypatch.setattr(run, "CHECKOUT", source)
    monkeypatch.setenv("APEX_BUILD_HOME", str(tmp_path / "home"))
    workspace, builds = run.Workspace(), []

    def run_recipe(variants, target):
        builds.append(" ".join([target, *variants]))
        compiled = [f"{target}/apex-1.1.0-{variant}_h0_0.conda" for variant in variants]
        for name in ["noarch/apex-python-1.1.0-py_0.conda", *compiled]:
            (workspace.channel / name).parent.mkdir(parents=True, exist_ok=True)
            (workspace.channel / name).touch()

    def builds_after_adding(name, variants, target=None):
        (source / name).write_text("new")
        builds.clear()
        workspace.build(variants, target)
        return builds

    monkeypatch.setattr(workspace, "run_recipe", run_recipe)
    monkeypatch.setattr(workspace, "conda", lambda title, command, *arguments: builds.append(command))
    assert builds_after_adding("README.md", ["cpu"], "win-64") == ["linux-64", "win-64 cpu"]
    assert builds_after_adding("README.md", ["cpu"]) == ["linux-64 cpu"]
    assert builds_after_adding("tests/test_new.py", ["cpu"]) == []
    assert builds_after_adding("apex/.new.py.swp", ["cpu", "cuda130"]) == ["linux-64 cuda130"]
    assert builds_after_adding("apex/new.py", ["cpu"], "win-64") == ["linux-64"]
    assert workspace.packages("cuda130")
    assert builds_after_adding("csrc/new.h", ["cpu"]) == ["index", "linux-64 cpu"]
    assert not workspace.packages("cuda130")
    assert not workspace.packages("cpu", "win-64")


def test_a_rebuilt_package_replaces_the_installed_one_of_the_same_name(monkeypatch, tmp_path):
    monkeypatch.setenv("APEX_BUILD_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("CONDA_PKGS_DIRS", str(tmp_path / "cache"))
    monkeypatch.setattr(run, "runnable_variants", lambda: ["cpu"])
    monkeypatch.setattr(run, "COMPANIONS", [])
    workspace = run.Workspace()
    workspace.tools, conda = Path(sys.prefix), workspace.conda
    monkeypatch.setattr(workspace, "make_tools", lambda: None)
    monkeypatch.setattr(workspace, "build", lambda variants: None)
    monkeypatch.setattr(workspace, "newest_torch", lambda variant: "apex-python")
    local = workspace.channel.as_uri()
    monkeypatch.setattr(workspace, "conda", lambda *words: conda(*(local if w == "conda-forge" else w for w in words)))

    for text in ("old", "newer"):
        for name, build, subdir in (("apex", "cpu_h0_0", workspace.platform), ("apex-python", "py_0", "noarch")):
            index = {"name": name, "version": "1.1.0", "build": build, "build_number": 0, "subdir": subdir}
            files = {name: text, "info/files": name, "info/index.json": json.dumps(index)}
            for folder in (tmp_path / "info", workspace.channel / subdir):
                folder.mkdir(parents=True, exist_ok=True)
            for path, content in files.items():
                (tmp_path / path).write_text(content)
            create(str(tmp_path), list(files), f"{name}-1.1.0-{build}.conda", str(workspace.channel / subdir))
        workspace.conda("indexing", "index", workspace.channel)
        workspace.install()
        assert [(workspace.environment / name).read_text() for name in ("apex", "apex-python")] == [text, text]
