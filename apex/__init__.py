"""apex: fused optimizers, fused kernels and mixed precision for PyTorch.

Subpackages load at their first use, so importing apex costs nothing and cannot start CUDA.
"""

import importlib
import importlib.util
import warnings
from typing import Any

__version__ = "1.1.0"

_HOMES = {"fuse": "_fuse", "fusion_report": "_fuse", "capture": "_graphs.step"}


class DeprecatedFeatureWarning(FutureWarning):
    """The category of `deprecated_warning`."""


def deprecated_warning(msg: str) -> None:
    """Issues a `DeprecatedFeatureWarning`; in a distributed run, on rank 0 alone."""
    from torch import distributed

    if not (distributed.is_available() and distributed.is_initialized()) or distributed.get_rank() == 0:
        warnings.warn(msg, DeprecatedFeatureWarning, stacklevel=2)


def check_cudnn_version_and_warn(global_option: str, required_cudnn_version: int) -> bool:
    """Whether cuDNN is present at this version (such as 8400) or later. If not, warns about `global_option`."""
    from torch.backends import cudnn

    found = cudnn.version() if cudnn.is_available() else None
    if found is not None and found >= required_cudnn_version:
        return True
    warnings.warn(
        f"`{global_option}` needs cuDNN {required_cudnn_version} or later, and this torch has {found or 'none'}",
        stacklevel=2,
    )
    return False


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return _submodule(__name__, name)


def _submodule(package: str, name: str) -> Any:
    if name.isidentifier() and not name.startswith("__") and importlib.util.find_spec(f"{package}.{name}"):
        return importlib.import_module(f"{package}.{name}")
    raise AttributeError(f"module {package!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    import pkgutil

    public = (module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_"))
    return sorted({*globals(), *_HOMES, *public})
