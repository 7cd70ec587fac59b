"""Runs other projects' code, unchanged, with apex and without it."""

import importlib.metadata
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.subprocesses import output_of

# A module that is None in sys.modules fails to import.
_HIDE_APEX = "sys.modules.update(dict.fromkeys(['apex', 'amp_C', 'fused_weight_gradient_mlp_cuda']))"
_RUN = "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"


def require(distribution, version=""):
    """Skips the calling module unless that version, or one of that series, is installed."""
    try:
        found = importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        found = None
    if found is None or (version and not f"{found}.".startswith(f"{version}.")):
        pytest.skip(f"needs {distribution} {version}, found {found}", allow_module_level=True)


def reports_of(program, *arguments, **variables):
    """The JSON that a program prints last, with apex and without. Libraries look for it once, hence two processes."""

    def report(preamble):
        code = f"import runpy, sys; {preamble}; {_RUN}"
        output = output_of("-c", code, Path(__file__).parent / "programs" / program, *arguments, **variables)
        return json.loads([line for line in output.splitlines() if line.startswith('{"')][-1])

    with ThreadPoolExecutor() as pool:
        return list(pool.map(report, ["pass", _HIDE_APEX]))
