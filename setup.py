"""Installs the Python layer. It never compiles: the conda recipe builds the native library."""

import os
import re
import sys
from pathlib import Path
from typing import Any

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
EXTENSIONS = "apex/_extensions"
VERSION = re.findall(r'__version__ = "(.+)"', (ROOT / "apex/__init__.py").read_text(encoding="utf-8"))[0]

# Upstream's extension flags: setuptools' own have no underscores, and the rest are single words.
UPSTREAM_FLAG = re.compile(r"--(\w+_\w+|bnp|fmha|pyprof|transducer|xentropy)")
UPSTREAM_VARIABLE = re.compile(r"APEX_\w+_EXT")


def drop_upstream_options() -> None:
    """Lets install scripts that were written for upstream succeed, and tells them where the kernels come from."""
    asked = [name for name, value in os.environ.items() if UPSTREAM_VARIABLE.fullmatch(name) and value not in ("", "0")]
    kept = []
    arguments = iter(sys.argv)
    for argument in arguments:
        if UPSTREAM_FLAG.fullmatch(argument):
            asked.append(argument)
        elif argument == "--parallel":
            next(arguments, None)
        elif not argument.startswith("--parallel="):
            kept.append(argument)
    sys.argv[:] = kept
    if asked:
        print(
            f"apex: ignoring {', '.join(asked)}: pip installs the Python layer, which runs without compiled code.\n"
            "apex: for the kernels, run `python recipe/run.py build` in apex's source to make CHANNEL, then\n"
            "apex:     conda install -c CHANNEL -c conda-forge apex\n"
            "apex: or `python recipe/run.py wheel` to make INDEX, then, with cu130, cu129 or cpu,\n"
            f'apex:     pip install --extra-index-url INDEX "apex=={VERSION}+cu130"',
            file=sys.stderr,
        )


def commands() -> dict[str, Any]:
    """Makes `pip install -e` extend sys.path.

    setuptools would install an import hook, which Python asks last. In the folder that holds a clone named apex, the
    clone would then be imported first, as an empty namespace package.
    """
    try:
        from setuptools.command.editable_wheel import _StaticPth, editable_wheel
    except ImportError:  # before version 64, `develop` extends sys.path itself
        return {}

    class EditableOnPath(editable_wheel):
        def _select_strategy(self, name: str, *arguments: Any) -> Any:
            if self.mode:  # the user has chosen one
                return super()._select_strategy(name, *arguments)
            return _StaticPth(self.distribution, name, [ROOT.resolve(), ROOT.resolve() / EXTENSIONS])

    return {"editable_wheel": EditableOnPath}


drop_upstream_options()

# The metadata is here, not in pyproject.toml, because --no-build-isolation may bring a setuptools of any age.
setup(
    name="apex",
    version=VERSION,
    description="Fused optimizers, fused kernels and mixed precision for PyTorch; independent of NVIDIA",
    license="BSD-3-Clause",
    python_requires=">=3.10",
    install_requires=["torch>=2.10"],
    packages=find_packages(include=["apex", "apex.*"], exclude=["apex._extensions"]),
    py_modules=sorted(path.stem for path in (ROOT / EXTENSIONS).glob("[!_]*.py")),
    package_dir={"": EXTENSIONS, "apex": "apex"},
    cmdclass=commands(),
    options={"egg_info": {"egg_base": "."}},
)
