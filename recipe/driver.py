"""Which variants the NVIDIA driver of this machine can run. Shared by meta.yaml and run.py."""

from __future__ import annotations

import ctypes
import os
import re
import sys

# The CUDA version of the oldest driver that each variant runs on, as in conda_build_config.yaml.
OLDEST_DRIVER = {"cpu": (0, 0), "cuda129": (12, 1), "cuda130": (13, 0)}


def driver_version() -> tuple[int, int]:
    """The driver's CUDA version, or (0, 0). As in conda, CONDA_OVERRIDE_CUDA declares one; empty, it declares none."""
    declared = os.environ.get("CONDA_OVERRIDE_CUDA")
    if declared is not None:
        match = re.fullmatch(r"(\d+)(?:\.(\d+))?[.\d]*", declared.strip() or "0")
        if not match:
            raise SystemExit(f"CONDA_OVERRIDE_CUDA is {declared!r}; set it to a CUDA version such as 13.0, or unset it")
        return int(match[1]), int(match[2] or 0)
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0, 0
    version = ctypes.c_int()
    # Like conda, count a driver only if it starts: a container may hold the library and no GPU.
    if driver.cuInit(0) == 0:
        driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def runnable_variants() -> list[str]:
    """From the least to the most preferred."""
    version = driver_version()
    return [variant for variant, oldest in OLDEST_DRIVER.items() if version >= oldest]


if __name__ == "__main__":
    # A recipe can run Python only through load_setup_py_data, which hands it the arguments of this call.
    import setuptools

    setuptools.setup(variants=runnable_variants())
