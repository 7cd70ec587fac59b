"""Installs the Python layer. It never compiles: the conda recipe builds the native library."""

import os
import re
import sys
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
EXTENSIONS = "apex/_extensions"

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
            "apex:     conda install -c CHANNEL -c conda-forge apex",
            file=sys.stderr,
        )


drop_upstream_options()

# The metadata is here, not in pyproject.toml, because --no-build-isolation may bring a setuptools of any age.
setup(
    name="apex",
    version=re.findall(r'__version__ = "(.+)"', (ROOT / "apex/__init__.py").read_text(encoding="utf-8"))[0],
    description="Fused optimizers, fused kernels and mixed precision for PyTorch; independent of NVIDIA",
    license="BSD-3-Clause",
    python_requires=">=3.10",
    install_requires=["torch>=2.10"],
    packages=find_packages(include=["apex", "apex.*"], exclude=["apex._extensions"]),
    py_modules=sorted(path.stem for path in (ROOT / EXTENSIONS).glob("[!_]*.py")),
    package_dir={"": EXTENSIONS, "apex": "apex"},
    options={"egg_info": {"egg_base": "."}},
)
