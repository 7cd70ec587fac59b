"""pip installs the Python layer, and never looks for torch or a compiler to do it."""

import shutil
import sys
import zipfile

import pytest

import run

CONDA_COMMAND = "conda install -c CHANNEL -c conda-forge apex"


@pytest.fixture
def source(checkout, tmp_path):
    """Named apex, so that from the folder above Python could take it for the package."""
    return shutil.copytree(checkout, tmp_path / "apex", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))


@pytest.mark.parametrize("way", ["folder", "git", "editable"])
def test_the_python_layer_installs_and_works(workspace, source, call, tmp_path, way):
    # The venv borrows torch, which build isolation then hides from the build.
    venv = tmp_path / "моя среда"
    call(run.python_in(workspace.environment), "-m", "venv", "--system-site-packages", venv)
    tools = venv / "bin"
    if way == "git":
        (tools / "git").symlink_to(shutil.which("git"))
        call("git", "init", cwd=source)
        call("git", "add", ".", cwd=source)
        call("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All", cwd=source)
    # Given a URL, pip would be content with the borrowed apex.
    url = ["--ignore-installed", "--no-deps", f"git+{source.as_uri()}"]
    target = {"folder": ["."], "git": url, "editable": ["-e", "."]}[way]
    installing = call(tools / "python", "-m", "pip", "install", "-v", *target, cwd=source, PATH=str(tools))
    assert CONDA_COMMAND not in installing.stdout + installing.stderr

    report = call(tools / "python", "-m", "apex", cwd=tmp_path, PATH=str(tools)).stdout
    home = source if way == "editable" else venv
    assert f"apex 1.1.0 in {home}" in report
    assert "cpu: portable" in report
    assert f"`{CONDA_COMMAND}`" in report
    assert call(tools / "python", "-c", "import amp_C; print(amp_C.__file__)", cwd=tmp_path).stdout.startswith(
        str(home)
    )


@pytest.mark.parametrize(
    ("options", "variables"),
    [
        (["--config-settings", "--build-option=--cpp_ext", "--config-settings", "--build-option=--cuda_ext"], {}),
        (["--config-settings", "--build-option=--cpp_ext --cuda_ext --xentropy --parallel 8"], {}),
        (["--config-settings", "--global-option=--cpp_ext", "--config-settings", "--global-option=--fmha"], {}),
        ([], {"APEX_CPP_EXT": "1", "APEX_CUDA_EXT": "1"}),
    ],
)
def test_upstreams_install_scripts_give_a_whole_wheel_and_the_conda_command(source, call, tmp_path, options, variables):
    pip = [sys.executable, "-m", "pip", "wheel", "-v", "--no-deps", "--no-build-isolation", "-w", tmp_path]
    done = call(*pip, *options, ".", cwd=source, **variables)
    assert CONDA_COMMAND in done.stdout + done.stderr

    with zipfile.ZipFile(tmp_path / "apex-1.1.0-py3-none-any.whl") as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    modules = {path.relative_to(source).as_posix() for path in source.glob("apex/**/*.py")}
    assert packed == {name.removeprefix("apex/_extensions/") for name in modules} - {"__init__.py"}


def test_setup_py_run_by_hand_takes_upstreams_flags(source, call):
    done = call(sys.executable, "setup.py", "build", "--cpp_ext", "--cuda_ext", cwd=source)
    assert CONDA_COMMAND in done.stderr
    assert (source / "build/lib/amp_C.py").exists()
