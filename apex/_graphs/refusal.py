"""Why a call cannot be replayed, and the line that is to blame."""

import sys
import traceback
from collections.abc import Iterable
from types import FrameType

Frames = Iterable[tuple[FrameType, int]]


class Refusal(Exception):
    """Its text says what stands in the way, then the cure."""


def package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def here(reason: str) -> Refusal:
    """A refusal that names the line now running."""
    return Refusal(f"{_line(traceback.walk_stack(sys._getframe()))} {reason}")


def of(error: BaseException) -> Refusal:
    """What to report of an error during capture."""
    if isinstance(error, Refusal):
        return Refusal(str(error))  # without the traceback, which holds the capture's tensors
    line = _line(reversed(list(traceback.walk_tb(error.__traceback__))))
    summary = str(error).strip().partition("\n")[0]
    return Refusal(
        f"{line} failed under capture ({type(error).__name__}: {summary}); a graph can neither wait for the GPU nor"
        " take a shape from data, so move that line out of the step, or use a form with fixed shapes"
    )


def _line(frames: Frames) -> str:
    """The innermost line that is neither torch's nor ours."""
    for frame, number in frames:
        if package_of(frame) not in ("torch", "apex", "contextlib"):
            (entry,) = traceback.StackSummary.extract([(frame, number)])
            return f"{entry.filename}:{number}" + (f" (`{entry.line}`)" if entry.line else "")
    return "the step"
