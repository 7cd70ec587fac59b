"""Modules without children that are a norm or an activation."""

from typing import Any

from torch import jit, nn
from torch.nn.modules.lazy import LazyModuleMixin

from apex import _torch
from apex._fuse import match
from apex._fuse.patterns import activation, norm


def _find(subject: match.Subject, x: Any) -> norm.Match | activation.Match:
    if not subject.tensors and not hasattr(subject.module, "normalized_shape"):
        try:
            return activation.find(subject, x)
        except match.Mismatch:
            pass
    return norm.find(subject, x)


#: Given such a module, its input and autocast's dtype: what it computes, or why that is not known.
identify = match.Matcher(_find)


def is_candidate(module: nn.Module) -> bool:
    """Whether a trace is worth its time. torch's other layers are known to be neither."""
    return not (_torch.children_of(module) or isinstance(module, (_OTHER_LAYERS, jit.ScriptModule)))


_OTHER_LAYERS = (nn.Linear, nn.Embedding, nn.Dropout, nn.Identity, nn.Conv1d, nn.Conv2d, nn.Conv3d, LazyModuleMixin)
