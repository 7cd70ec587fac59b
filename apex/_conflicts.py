"""Finds what hides apex's modules or mixes with them, such as the leftovers of NVIDIA's apex.

It needs neither torch nor the rest of apex, which may be what is broken.
"""

import base64
import csv
import hashlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from importlib import machinery, metadata
from pathlib import Path

PACKAGE = Path(__file__).parent

# The files of apex/_extensions, which are installed beside the package.
EXTENSIONS = (
    "amp_C",
    "apex_C",
    "fast_layer_norm",
    "fused_adam_cuda",
    "fused_layer_norm_cuda",
    "fused_rotary_positional_embedding",
    "fused_weight_gradient_mlp_cuda",
    "generic_scaled_masked_softmax_cuda",
    "scaled_masked_softmax_cuda",
    "scaled_softmax_cuda",
    "scaled_upper_triang_masked_softmax_cuda",
    "syncbn",
    "xentropy_cuda",
)

_MODULE_SUFFIXES = (".py", ".so", ".pyd")
_SHOWN = 5


def faults() -> list[str]:
    """A message, with its cure, for each thing that makes programs run other code than this apex's."""
    return [*_other_distributions(), *_hidden_extensions(), *_mixed_files()]


def hidden_copies() -> list[Path]:
    """The other packages named apex that this one hides. They do no harm, but the user may have meant one of them."""
    folders = dict.fromkeys(Path(entry, "apex").resolve() for entry in sys.path)
    return [folder for folder in folders if folder != PACKAGE.resolve() and _holds(folder, "__init__.py")]


def _holds(folder: Path, name: str) -> bool:
    try:
        return (folder / name).is_file()
    except OSError:  # an entry of sys.path may be unreadable
        return False


def _listed(paths: Iterable[object]) -> str:
    names = [str(path) for path in paths]
    return ", ".join(names[:_SHOWN]) + (f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else "")


def _hashes(distribution: metadata.Distribution) -> dict[str, str]:
    """By path. Not `distribution.files`, which leaves out those that are missing."""
    rows = csv.reader((distribution.read_text("RECORD") or "").splitlines())
    return {row[0]: row[1] for row in rows if len(row) > 1}


def _own_hashes() -> list[dict[str, str]]:
    """The records of this installation: none in a checkout, and several where one was laid over another."""
    beside = metadata.distributions(name="apex", path=[str(PACKAGE.parent)])
    return [hashes for hashes in map(_hashes, beside) if "apex/_native.py" in hashes]


def _other_distributions() -> Iterator[str]:
    """Those whose files lie among ours, or that put compiled modules on the path, which clients import unasked."""
    found = ((project, each) for project in ("apex", "nvidia-apex") for each in metadata.distributions(name=project))
    for project, distribution in found:
        folder = Path(str(distribution.locate_file(""))).resolve()
        if "apex/_native.py" in _hashes(distribution):
            continue
        names = (distribution.read_text("top_level.txt") or "").split()
        files = (folder / f"{name}{suffix}" for name in names for suffix in machinery.EXTENSION_SUFFIXES)
        compiled = [file.name for file in files if _holds(folder, file.name)]
        if compiled or (folder == PACKAGE.parent.resolve() and _own_hashes()):
            yield (
                f"another {project}, version {distribution.version}, is installed in {folder}"
                + (f", with {_listed(compiled)}" if compiled else "")
                + f"; run `python -m pip uninstall {project}` until none is left "
                "(`conda remove nvidia-apex` if conda installed it), then install this apex again"
            )


def _hidden_extensions() -> Iterator[str]:
    for name in EXTENSIONS:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:  # a missing one is in `_mixed_files`; a checkout has none
            continue
        found = Path(spec.origin)
        beside_our_package = _holds(found.parent, "apex/_native.py") or _holds(found.parent.parent, "_native.py")
        if found.name != f"{name}.py" or not beside_our_package:
            culprit = found.parent if spec.submodule_search_locations else found
            yield (
                f"`import {name}` finds {culprit}, which hides apex's module; delete it if NVIDIA's apex left it, "
                "or else rename it or take its folder off PYTHONPATH"
            )


def _mixed_files() -> Iterator[str]:
    records = _own_hashes()
    if not records:
        return
    site = PACKAGE.parent
    cure = f"uninstall apex, delete {PACKAGE} if it remains, and install apex again"
    # pip's --target keeps the records of earlier versions, so the best match counts.
    changed, record = min(((_changed(site, each), each) for each in records), key=lambda pair: len(pair[0]))
    present = (path.relative_to(site).as_posix() for path in sorted(PACKAGE.rglob("*")))
    if foreign := [name for name in present if name.endswith(_MODULE_SUFFIXES) and name not in record]:
        yield f"{site} holds modules that are not this apex's ({_listed(foreign)}); {cure}"
    if changed:
        yield f"in {site}, files of apex are missing or were overwritten ({_listed(changed)}); {cure}"


def _changed(site: Path, record: dict[str, str]) -> list[str]:
    def matches(name: str, recorded: str) -> bool:
        algorithm, _, expected = recorded.partition("=")
        if not _holds(site, name):
            return False
        digest = hashlib.new(algorithm, (site / name).read_bytes()).digest()
        return expected in (base64.urlsafe_b64encode(digest).rstrip(b"=").decode(), digest.hex())

    return [name for name, hashed in record.items() if name.endswith(".py") and hashed and not matches(name, hashed)]
