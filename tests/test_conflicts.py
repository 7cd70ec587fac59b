"""What `python -m apex` says of an installation that has met another apex."""

import base64
import hashlib
import importlib.util
import json
import os
import shutil
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest

from apex import _conflicts
from tests.subprocesses import output_of, run_python

COMPILED = EXTENSION_SUFFIXES[0]


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding="utf-8")


def upstream(*modules):
    return {
        "apex-0.1.dist-info/METADATA": "Name: apex\nVersion: 0.1\n",
        "apex-0.1.dist-info/top_level.txt": "\n".join(["apex", *modules]),
        **{name + COMPILED: "built for another torch" for name in modules},
    }


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A site-packages with the part of apex that the check needs, as pip would leave it."""
    site = tmp_path / "моя среда"
    write(site, {"amp_C.py": "", "apex/_native.py": "", "apex/mlp/__init__.py": ""})
    for name in ("__init__.py", "__main__.py", "_conflicts.py", "_library.py"):
        shutil.copy(_conflicts.PACKAGE / name, site / "apex")
    digests = {path.relative_to(site).as_posix(): hashlib.sha256(path.read_bytes()) for path in site.rglob("*.py")}
    encoded = {name: base64.urlsafe_b64encode(each.digest()).decode().rstrip("=") for name, each in digests.items()}
    record = "".join(f"{name},sha256={digest},\n" for name, digest in encoded.items())
    write(site / "apex-9.dist-info", {"METADATA": "Name: apex\nVersion: 9\n", "RECORD": record})
    monkeypatch.chdir(tmp_path)
    return site


def ask(question, *path):
    program = f"import json; from apex import _conflicts; print(json.dumps(list(map(str, _conflicts.{question}()))))"
    return json.loads(output_of("-S", "-c", program, PYTHONPATH=os.pathsep.join(map(str, path))))


def test_this_installation_is_sound():
    assert _conflicts.faults() == []


def test_every_extension_module_is_checked():
    folder = Path(importlib.util.find_spec("amp_C").origin).parent
    if folder.name == "_extensions":
        installed = [path.stem for path in folder.glob("[!_]*.py")]
    else:
        installed = [name.removesuffix(".py") for name in _conflicts._own_hashes()[0] if "/" not in name]
    assert sorted(installed) == sorted(_conflicts.EXTENSIONS)


@pytest.mark.parametrize(
    ("files", "named", "cure"),
    [
        ({"amp_C" + COMPILED: ""}, "amp_C" + COMPILED, "delete it"),
        ({"amp_C/__init__.py": ""}, "amp_C, which hides", "delete it"),
        ({"apex/mlp/older.py": "", "apex/notes.txt": ""}, "(apex/mlp/older.py)", "install apex again"),
        ({"apex/mlp/__init__.py": "import mlp_cuda"}, "(apex/mlp/__init__.py)", "install apex again"),
        (upstream(), "another apex, version 0.1", "pip uninstall apex"),
    ],
)
def test_what_lies_among_our_files_is_named(site, files, named, cure):
    assert ask("faults", site) == []
    write(site, files)
    [fault] = ask("faults", site)
    assert named in fault
    assert cure in fault


def test_a_file_that_another_uninstall_took_is_named(site):
    (site / "amp_C.py").unlink()
    [fault] = ask("faults", site)
    assert "missing or were overwritten (amp_C.py)" in fault


def test_a_users_module_that_comes_first_is_named(site, tmp_path):
    write(tmp_path, {"amp_C.py": ""})
    [fault] = ask("faults", site)
    assert str(tmp_path / "amp_C.py") in fault


def test_a_hidden_apex_is_a_fault_only_if_its_compiled_modules_show(site, tmp_path):
    later = tmp_path / "later"
    write(later, {"apex/__init__.py": "", **upstream()})
    assert ask("hidden_copies", site, later) == [str((later / "apex").resolve())]
    assert ask("faults", site, later) == []
    write(later, upstream("mlp_cuda"))
    [fault] = ask("faults", site, later)
    assert f"with mlp_cuda{COMPILED}" in fault


def test_the_report_survives_upstream_installed_on_top(site):
    write(site, {"apex/__init__.py": "", **upstream("amp_C")})
    done = run_python("-m", "apex", PYTHONPATH=str(site))
    assert done.returncode == 1
    assert done.stderr.count("FAILED: ") == 3
    assert "Traceback" not in done.stderr
