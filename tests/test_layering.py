"""Imports and includes point one way, as docs/reference/architecture.md draws them."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

import apex

PACKAGE = Path(apex.__file__).parent
CSRC = Path(__file__).parent.parent / "csrc"

# From the bottom. A module imports from its own layer and those below; a name that is not listed is in `None`'s.
LAYERS = [
    {"__init__", "_library"},
    {"_torch"},
    {"_native"},
    {"_ops", "_autocast_utils"},
    {"_step"},
    {"optimizers", "normalization", "multi_tensor_apply"},
    {None},
    {"contrib", "_extensions", "__main__"},
]


def layer_of(module):
    parts = module.split(".")
    if parts[0] != "apex":
        name = "_extensions"
    elif len(parts) > 1 and importlib.util.find_spec(f"apex.{parts[1]}"):
        name = parts[1]
    else:
        name = "__init__"
    ranks = {member: rank for rank, layer in enumerate(LAYERS) for member in layer}
    return ranks.get(name, ranks[None])


def imports_of(path, package):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{origin}.{alias.name}" for alias in node.names)


def is_ours(module):
    top = module.partition(".")[0]
    return top in ("apex", "amp_C", "apex_C", "fast_layer_norm", "syncbn") or top.endswith(("_cuda", "_embedding"))


def import_edges():
    edges = []
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        edges += [(".".join(parts), target) for target in imports_of(path, ".".join(parts[:-1])) if is_ours(target)]
    return edges


def test_no_imports_go_in_a_circle():
    """Imports inside functions, and those for type checking, count too."""
    edges = [(source.removesuffix(".__init__"), target) for source, target in import_edges()]
    files = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts) for path in PACKAGE.rglob("*.py")}
    modules = {name.removesuffix(".__init__") for name in files}
    sorter = graphlib.TopologicalSorter()
    for source, target in edges:
        if (module := target if target in modules else target.rpartition(".")[0]) != source:
            sorter.add(source, module)
    order = list(sorter.static_order())  # raises a CycleError that lists the circle
    assert order.index("apex._library") < order.index("apex._native")


def test_imports_point_down():
    edges = import_edges()
    assert ("apex._native", "apex._library") in edges
    upward = [
        (source, target)
        for source, target in edges
        if layer_of(target) > layer_of(source)
        # Its FastLayerNorm must be a subclass of contrib's.
        and not (source.startswith("apex.transformer.layers") and target.startswith("apex.contrib.layer_norm"))
    ]
    assert not upward


def may_include(folder, header):
    owner = header.partition("/")[0]
    if owner in ("torch", "ATen", "c10", "pybind11", "Python.h"):
        return folder == "bindings" and header.startswith(("torch/csrc/stable/", "torch/headeronly/"))
    if not (CSRC / header).is_file():
        return not (header.startswith("cuda") and folder in ("core", "cpu", "bindings"))
    if folder in ("core", "cpu", "cuda"):
        return owner in (folder, "core")
    return folder == "bindings" or owner in (folder, "core", "cpu", "cuda")


def test_includes_point_down_and_only_bindings_know_torch():
    edges = [
        (path.relative_to(CSRC), header)
        for path in CSRC.glob("*/**/*.*")
        for header in re.findall(r'^\s*#\s*include\s*[<"](.+?)[>"]', path.read_text(encoding="utf-8"), re.MULTILINE)
    ]
    assert (Path("bindings/common.h"), "core/dtype.h") in edges
    assert not [(path, header) for path, header in edges if not may_include(path.parts[0], header)]


def test_sources_avoid_what_msvc_lacks():
    """mingw accepts all of these, so the cross compile does not find them. `__builtin_assume` is nvcc's own."""
    lacking = re.compile(
        r"\b(__int128|__builtin_(?!assume)\w+|__attribute__|uint|ushort|ssize_t|M_PI\w*|long|small|near|far)\b"
    )
    not_code = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|\blong long\b', re.DOTALL)
    found = {
        str(path.relative_to(CSRC)): words
        for path in CSRC.glob("*/**/*.*")
        if path.name != "portability.h"
        and (words := lacking.findall(not_code.sub("", path.read_text(encoding="utf-8"))))
    }
    assert not found
