"""The wheels, and installing them as a user would. Needs `run.py build cpu cuda129` first."""

import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from wheel.wheelfile import WheelFile

import run
import wheels

[VERSION] = re.findall(r'__version__ = "(.+)"', (run.CHECKOUT / "apex/__init__.py").read_text())
LINUX = "py3-none-manylinux_2_28_x86_64"


@pytest.fixture(scope="module")
def index(workspace, checkout, call):
    before = run.digest(workspace.channel, ["."])
    printed = call(sys.executable, checkout / "recipe/run.py", "wheel").stdout
    assert run.digest(workspace.channel, ["."]) == before, "something was built"
    return Path(printed.splitlines()[-1])


@pytest.fixture(scope="module")
def decoy(serve, tmp_path_factory):
    """Stands for PyPI: an index with another project named apex, at this version and a later one."""
    folder = tmp_path_factory.mktemp("decoy")
    for version in (VERSION, "99.0"):
        with WheelFile(folder / f"apex-{version}-py3-none-any.whl", "w") as wheel:
            info = f"apex-{version}.dist-info"
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: apex\nVersion: {version}\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    wheels.write_page(folder / "apex/index.html", {path.name: f"../{path.name}" for path in folder.glob("*.whl")})
    return serve(folder)


@pytest.fixture
def install(workspace, call, decoy, tmp_path):
    """The manual's command, with the decoy in place of PyPI."""
    python = run.python_in(workspace.environment)

    def install(tool, index, variant, *options, **keywords):
        start = {"pip": [python, "-m", "pip", "install"], "uv": ["uv", "pip", "install", "--python", python]}[tool]
        indexes = ["--no-cache-dir", "--index-url", decoy, "--extra-index-url", index]
        return call(*start, *indexes, "--no-deps", *options, f"apex=={VERSION}+{variant}", cwd=tmp_path, **keywords)

    return install


@pytest.mark.parametrize(("variant", "local"), [("cpu", "cpu"), ("cuda129", "cu129")])
def test_a_wheel_is_the_conda_packages_repacked_and_manylinux(workspace, index, call, tmp_path, variant, local):
    path = index / f"apex-{VERSION}+{local}-{LINUX}.whl"
    with WheelFile(path) as wheel:  # which checks each file against RECORD
        packed = {name: wheel.read(name) for name in wheel.namelist()}
    for package, before, after in (("python", "site-packages/", ""), (variant, "lib/", "apex/_lib/")):
        for name, content in wheels.contents(*workspace.packages(package)).items():
            assert ".dist-info" in str(name) or packed.pop(str(name).replace(before, after, 1)) == content
    assert {name.partition("/")[0] for name in packed} == {f"apex-{VERSION}+{local}.dist-info"}

    # It fails if a symbol is too new for the tag, and adds any library that the tag does not promise.
    audit = ["auditwheel", "repair", "--plat", "manylinux_2_28_x86_64", "--only-plat", "--exclude", "libtorch_*.so"]
    call(*audit, "--wheel-dir", tmp_path, path)
    with zipfile.ZipFile(tmp_path / path.name) as audited:
        assert [name for name in audited.namelist() if re.search(r"\.so[.\d]*$", name)] == ["apex/_lib/libapex.so"]


@pytest.mark.parametrize(("tool", "source"), [("pip", "folder"), ("pip", "http"), ("uv", "folder"), ("uv", "http")])
def test_it_installs_from_the_index_and_runs_its_own_library(
    workspace, index, install, serve, call, tmp_path, tool, source
):
    target = tmp_path / "моя цель"
    folder = index.as_uri() if tool == "uv" else index  # as the manual says of a path with a space
    install(tool, serve(index) if source == "http" else folder, "cpu", "--target", target)
    report = call(run.python_in(workspace.environment), "-m", "apex", cwd=tmp_path, PYTHONPATH=str(target)).stdout
    assert f"variant: cpu, from {target}/apex/_lib/libapex.so" in report
    assert "cpu: native" in report


def test_it_installs_for_one_user(workspace, index, install, call, tmp_path):
    install("pip", index, "cpu", "--user", "--ignore-installed", PYTHONUSERBASE=str(tmp_path))
    done = call(run.python_in(workspace.environment), "-m", "apex", cwd=tmp_path, PYTHONUSERBASE=str(tmp_path))
    assert f"variant: cpu, from {tmp_path}/lib/" in done.stdout


@pytest.mark.parametrize("tool", ["pip", "uv"])
def test_a_wrong_index_does_not_fetch_the_other_apex(install, serve, tmp_path, tool):
    install(tool, serve(tmp_path), "cpu", "--target", tmp_path / "target", status=1)
    assert not list(tmp_path.glob("target/apex*"))


def test_the_index_keeps_earlier_variants_while_the_channel_has_them(workspace, tmp_path):
    channel, index = tmp_path / "channel", tmp_path / "index"
    for subdir in ("noarch", "linux-64"):
        shutil.copytree(workspace.channel / subdir, channel / subdir)

    def after(*variants):
        wheels.write_index(channel, index, list(variants))
        listed = re.findall(r">(apex-.*)</a>", (index / "apex/index.html").read_text())
        assert listed == sorted(path.name for path in index.glob("*.whl"))
        return [re.split("[+-]", name)[2] for name in listed]

    assert after("cuda129") == ["cu129"]
    assert after("cpu") == ["cpu", "cu129"]
    next(channel.glob("linux-64/apex-*-cuda129_*")).unlink()
    assert after("cpu") == ["cpu"]
    with pytest.raises(SystemExit, match="has no apex package for cuda129"):
        after("cuda129")
