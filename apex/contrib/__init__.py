"""Upstream's contrib paths. Like apex's own subpackages, each loads at its first use."""

from typing import Any

from apex import _submodule


def __getattr__(name: str) -> Any:
    return _submodule(__name__, name)
