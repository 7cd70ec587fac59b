"""Marks a model's layers in a profile, and turns the profile into a table: `nvtx`, then `parse`, then `prof`."""

from apex.pyprof import nvtx

__all__ = ["nvtx"]
