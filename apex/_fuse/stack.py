"""Keeps a model's many small calls clear of a cliff in CPython.

From 3.11 on, frames live in chunks of 16 KB. A call that does not fit maps a new chunk from the system, and unmaps it
on return. Where a chunk happens to end inside a block's code, each step does that thousands of times, which was
measured to slow a small model's step by a quarter. Which programs it hits depends on their depth of calls alone.
"""

from collections.abc import Callable
from typing import Any

# In words. A frame of this size gets a chunk of twice that, and leaves the rest to the calls below it.
_FRAME_SIZE = 4096


def call_with_room(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


call_with_room.__code__ = call_with_room.__code__.replace(co_stacksize=_FRAME_SIZE)
