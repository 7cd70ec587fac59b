"""Upstream's lists of the functions that O1 casts. Edit them before `initialize`.

Autocast chooses for every function whose entry is left alone; an added, moved or removed name takes effect.
"""

from apex.amp.lists import functional_overrides, tensor_overrides, torch_overrides

__all__ = ["functional_overrides", "tensor_overrides", "torch_overrides"]
