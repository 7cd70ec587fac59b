"""The name of a range. `nvtx` writes it, and `parse` reads it back from a trace."""

import re
from typing import NamedTuple

_PREFIX = "pyprof"
_SEPARATOR = " | "
# Some versions of torch.profiler write names into their JSON unescaped.
_UNSAFE = re.compile(r'["|\x00-\x1f]')


class Marker(NamedTuple):
    mod: str
    op: str
    params: str
    site: str

    def label(self) -> str:
        return _SEPARATOR.join([_PREFIX, *(_UNSAFE.sub("_", field.replace("\\", "/")) for field in self)])

    @classmethod
    def read(cls, label: str) -> "Marker | None":
        prefix, *fields = label.split(_SEPARATOR)
        return cls(*fields) if prefix == _PREFIX and len(fields) == len(cls._fields) else None
