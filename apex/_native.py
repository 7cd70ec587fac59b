"""Finds and loads the native library, and explains a failure."""

import functools
import os
import sys
import warnings
from pathlib import Path

import torch

from apex import __version__, _library, _torch
from apex._library import Library, dotted, install_command

KERNEL_DTYPES = frozenset({torch.float32, torch.float16, torch.bfloat16})

_PATH_VARIABLE = "APEX_NATIVE_LIBRARY"


class InstallationError(RuntimeError):
    """apex cannot run as it is installed. The message names the cure."""


@_torch.constant_result
def serves(device: torch.device) -> bool:
    """Whether native code runs on this device. The first call loads the library, and raises if that is unusable."""
    return _serves(device)


@functools.cache
def _serves(device: torch.device) -> bool:
    library = load()
    if device.type != "cuda":
        return library is not None and device.type == "cpu"
    if library is None or not library.has_cuda:
        _warn_of_portable_cuda()
        return False
    check_driver(library)
    if torch.cuda.is_available():  # fake CUDA tensors exist without a GPU
        _check_capability(library, device)
    return True


@functools.cache
def load() -> Library | None:
    """The library, with its kernels registered; None where only the Python layer is installed."""
    if _library.parse_version(torch.__version__) < _library.OLDEST_TORCH:
        oldest = dotted(_library.OLDEST_TORCH)
        raise InstallationError(
            f"apex needs torch {oldest} or later, and this is {torch.__version__}; upgrade it with "
            f'`conda install -c conda-forge "pytorch>={oldest}"` or `pip install "torch>={oldest}"`'
        )
    path = _find()
    if path is None:
        return None
    try:
        library = _library.read(path)
    except _library.Unusable as reason:
        raise _broken(path, str(reason)) from None
    if library.version != __version__:
        raise _broken(path, f"is version {library.version}, but the Python layer is {__version__}")
    if library.has_cuda and torch.version.cuda is None:
        raise InstallationError(
            f"apex: {path} is the {library.variant} build, but torch {torch.__version__} has no CUDA; "
            f"install a CUDA build of torch, or apex's cpu build with {install_command('cpu')}"
        )
    try:
        # On Windows the library's imports resolve to the DLLs that torch has loaded, and to those beside it.
        torch.ops.load_library(str(path))
    except OSError as error:
        raise _broken(path, f"does not load beside torch {torch.__version__} ({error.__cause__ or error})") from None
    return library


def _find() -> Path | None:
    if named := os.environ.get(_PATH_VARIABLE):
        return Path(named).absolute()
    name = "apex.dll" if sys.platform == "win32" else "libapex.so"
    # A venv that borrows apex from the conda environment beneath it borrows the library too.
    borrowed = Path(sys.base_prefix) in Path(__file__).parents and Path(sys.prefix) not in Path(__file__).parents
    prefix = Path(sys.base_prefix if borrowed else sys.prefix)
    for folder in (_library.WHEEL_FOLDER, prefix / ("Library/bin" if sys.platform == "win32" else "lib")):
        # A checksum without its library is a damaged installation, not an absent one.
        if (folder / name).exists() or (folder / f"{name}.sha256").exists():
            return folder / name
    return None


def _broken(path: Path, reason: str) -> InstallationError:
    if os.environ.get(_PATH_VARIABLE):
        cure = f"set {_PATH_VARIABLE} to the library out of an apex {__version__} package, or unset it"
    elif path.parent == _library.WHEEL_FOLDER:
        cure = (
            f"run `{_library.PIP_COMMAND} --force-reinstall --no-deps {_library.wheel_requirement('VARIANT')}`, "
            f"where VARIANT is cpu, cu129 or cu130 ({_library.INDEX_HINT})"
        )
    else:
        # conda links installed files to its cache, so the cached copy shares the damage. micromamba's
        # --force-reinstall fails once the channel has been rebuilt.
        cure = (
            "run `conda remove --force apex apex-python`, `conda clean --force-pkgs-dirs`, and then "
            f"`{_library.CONDA_COMMAND} apex` ({_library.CHANNEL_HINT})"
        )
    return InstallationError(f"apex: {path} {reason}; {cure}")


def check_driver(library: Library) -> None:
    driver = _library.driver_version()
    if driver is not None and driver < library.oldest_driver:
        raise InstallationError(
            f"apex: the {library.variant} build needs an NVIDIA driver for CUDA {dotted(library.oldest_driver)} or "
            f"later, and this one is for CUDA {dotted(driver)}; update the driver, or install a build that suits it "
            f"with {install_command('cuda129' if driver >= (12, 1) else 'cpu')}"
        )


def _check_capability(library: Library, device: torch.device) -> None:
    capability = torch.cuda.get_device_capability(device)
    if not library.runs_on(capability):
        raise InstallationError(
            f"apex: {device} has compute capability {dotted(capability)}, and the {library.variant} build has kernels "
            f"for {', '.join(map(dotted, library.architectures))} and later; use another GPU, or run this one on the "
            f"portable PyTorch form by installing the Python layer alone, with `pip install .` in apex's source"
        )


@functools.cache
def _warn_of_portable_cuda() -> None:
    warnings.warn(
        "apex is installed without its CUDA kernels, so CUDA tensors run on the slower portable PyTorch form; "
        f"get the kernels with {install_command('cuda')}",
        stacklevel=4,
    )
