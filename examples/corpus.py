"""Text to train on, as bytes: a file of the user's, or the documentation strings of Python's standard library.

Run as a program, it reports what it reads. It imports nothing but the standard library.
"""

from __future__ import annotations

import ast
import codecs
import hashlib
import sys
import sysconfig
from pathlib import Path

SHORTEST = 1024  # bytes

# UTF-32 comes first: its little-endian mark starts with UTF-16's.
_MARKED_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


class CorpusError(ValueError):
    """The file cannot be trained on. The message says why, and what to do."""


def load(path: str | Path | None = None) -> bytes:
    """The file's text, or without a file Python's docstrings."""
    return python_docstrings() if path is None else read(Path(path))


def python_docstrings() -> bytes:
    """About a megabyte. The modules are parsed, because importing some of them has side effects."""
    documented = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
    docstrings = []
    for module in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        pending: list[ast.AST] = [ast.parse(module.read_bytes())]
        while pending:
            node = pending.pop()
            if isinstance(node, documented):
                docstrings.append(ast.get_docstring(node))
                pending.extend(reversed(node.body))
    return "\n\n".join(filter(None, docstrings)).encode(errors="replace")


def read(path: Path) -> bytes:
    """The same UTF-8 with LF line ends however a Unicode file was saved. Other encodings keep their own bytes."""
    try:
        content = path.read_bytes()
    except OSError as error:
        cure = "name a text file, or none to train on Python's docstrings"
        raise CorpusError(f"cannot read {path}: {error.strerror}; {cure}") from None
    for mark, encoding in _MARKED_ENCODINGS.items():
        if content.startswith(mark):
            content = content.decode(encoding, errors="replace").encode()
            break
    if b"\0" in content:
        raise CorpusError(f"{path} has zero bytes, so it is not plain text; unpack it, or save it as UTF-8")
    content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if len(content) < SHORTEST:
        raise CorpusError(f"{path} has {len(content)} bytes of text, and training needs {SHORTEST}; name a longer file")
    return content


if __name__ == "__main__":
    try:
        text = load(sys.argv[1] if sys.argv[1:] else None)
    except CorpusError as error:
        sys.exit(f"error: {error}")
    print(f"{len(text):,} bytes, SHA-256 {hashlib.sha256(text).hexdigest()[:16]}")
