"""The name of a range. `nvtx` writes it, and `parse` reads it back from a trace."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

_PREFIX = "pyprof"
_SEPARATOR = " | "
# Some versions of torch.profiler write names into their JSON unescaped, and some drop a name that is not ASCII.
_UNSAFE = re.compile(r'["|%]|[^ -~]')


def _escaped(field: str) -> str:
    return _UNSAFE.sub(lambda found: quote(found[0], errors="surrogatepass"), field.replace("\\", "/"))


def _restored(field: str) -> str:
    try:
        return unquote(field, errors="surrogatepass")
    except UnicodeDecodeError:  # a percent sign that `_escaped` did not write
        return field


class Marker(NamedTuple):
    mod: str
    op: str
    params: str
    site: str

    def label(self) -> str:
        return _SEPARATOR.join([_PREFIX, *map(_escaped, self)])

    @classmethod
    def read(cls, label: str) -> "Marker | None":
        prefix, *fields = label.split(_SEPARATOR)
        return cls(*map(_restored, fields)) if prefix == _PREFIX and len(fields) == len(cls._fields) else None
