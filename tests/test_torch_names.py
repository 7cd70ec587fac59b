"""apex/_torch.py: the private names of torch that apex leans on."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch

import apex
from apex import _torch

each_name = pytest.mark.parametrize("name", _torch.NAMES, ids=lambda name: name.path)


@each_name
def test_this_torch_has_it_and_it_does_what_we_expect(name):
    assert name.used is None or _torch._find(name.path) is not None
    assert name.check(name.used)


@pytest.mark.parametrize("name", [name for name in _torch.NAMES if name.public], ids=lambda name: name.path)
def test_the_public_path_does_the_same(name):
    assert name.check(name.public)


def test_a_missing_name_takes_the_public_path_or_names_the_torch_to_install(monkeypatch):
    monkeypatch.setattr(_torch, "NAMES", [])
    assert _torch._private("torch._gone", lambda used: used(-1) == 1, abs) is abs
    missing = _torch._private("torch._C._gone.too", lambda used: used())
    with pytest.raises(RuntimeError, match=r"needs torch._C._gone.too, .* a torch from 2.10 to 2.\d+"):
        missing()
    _torch._private("torch._foreach_zero_", lambda used: False)
    assert [message.split()[2] for message in _torch.failures()] == ["torch._C._gone.too,", "torch._foreach_zero_,"]


def test_checks_pass_and_draw_no_random_number():
    state = torch.get_rng_state()
    with torch.no_grad():
        assert _torch.failures() == []
    assert torch.equal(torch.get_rng_state(), state)


PACKAGE = Path(apex.__file__).parent
NOT_TORCHS = {"_replace", "_asdict", "_fields", "_make", "_getframe"}  # Python's
NOT_TORCHS |= {"_attn_implementation", "_loss_function", "_custom_amp_unscale_grads"}  # transformers', and upstream's
NOT_TORCHS |= {"_apply_gate"}  # of transformers' experts


def is_private(name):
    return re.fullmatch(r"_[a-zA-Z]\w*", name) is not None


def defined_in(nodes):
    for node in nodes:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            yield getattr(node.slice, "value", None)


def is_stored_on_self(node):
    return isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"


def foreign_names(nodes, ours):
    """Private names that are reached through torch's modules, and private attributes that are not `ours`."""
    modules, stored = set(), {ast.unparse(node) for node in nodes if is_stored_on_self(node)}
    stored |= {f"self.{node.name}" for node in nodes if isinstance(node, ast.FunctionDef)}
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                parts = [*(getattr(node, "module", None) or "").split("."), *alias.name.split(".")]
                if next(filter(None, parts)) == "torch":
                    modules.add(alias.asname or alias.name.partition(".")[0])
                    yield from filter(is_private, parts)
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr) and ast.unparse(node) not in stored:
            if node.attr not in ours or re.match(r"\w*", ast.unparse(node))[0] in modules:
                yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("getattr", "hasattr", "attrgetter")):
            names = [arg.value for arg in node.args[:2] if isinstance(arg, ast.Constant) and isinstance(arg.value, str)]
            yield from (name for name in names if is_private(name) and name not in ours)


def test_the_search_finds_each_way_to_a_private_name():
    source = "import torch as t\nfrom torch.utils import _a\nt._C.f(x._version, getattr(x, '_b'), x._ours, t._ours)"
    assert sorted(foreign_names(list(ast.walk(ast.parse(source))), {"_ours"})) == [
        "_C",
        "_a",
        "_b",
        "_ours",
        "_version",
    ]


def test_no_other_file_uses_one():
    paths = [path for path in PACKAGE.rglob("*.py") if path != Path(_torch.__file__)]
    nodes = {path.relative_to(PACKAGE).as_posix(): list(ast.walk(ast.parse(path.read_bytes()))) for path in paths}
    of_instances = {name for each in (torch.ones(1), torch.nn.Identity()) for name in dir(each)}
    overridden = {name.path.rpartition(".")[2] for name in _torch.NAMES if name.path.startswith("torch.nn.Module")}
    ours = NOT_TORCHS.union(*map(defined_in, nodes.values())) - (of_instances - overridden)
    found = sorted({f"{path}: {name}" for path, each in nodes.items() for name in foreign_names(each, ours)})
    assert not found, "\n".join(["these belong in apex/_torch.py", *found])


def test_each_private_method_that_we_override_is_declared():
    declared, overridden = {name.path.rpartition(".")[2] for name in _torch.NAMES}, set()
    for path in PACKAGE.rglob("*.py"):
        if path.parent.name != "_extensions" and re.search(r"^class \w+\(", path.read_text("utf-8"), re.MULTILINE):
            name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
            for kind in vars(importlib.import_module(name)).values():
                if isinstance(kind, type) and kind.__module__ == name:
                    bases = [base for base in kind.__mro__ if base.__module__.partition(".")[0] == "torch"]
                    methods = (
                        key for key, value in vars(kind).items() if is_private(key) and inspect.isfunction(value)
                    )
                    overridden.update(key for key in methods if any(key in vars(base) for base in bases))
    assert "_unscale_grads_" in overridden
    assert overridden - declared == set()
