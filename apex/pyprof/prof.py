"""``python -m apex.pyprof.prof [FILE]``: the output of `apex.pyprof.parse` as a table or as CSV."""

import argparse
import csv
import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

_COLUMNS = {
    "idx": "row number",
    "seq": "autograd's number, shared by an operator and its backward",
    "altseq": "the operator's number in the trace",
    "tid": "host thread",
    "layer": "the ranges around the operator",
    "trace": "file and line of the call",
    "dir": "fprop or bprop",
    "sub": "the kernel's number within its operator",
    "mod": "the innermost marked module, else the operator's namespace",
    "op": "operator",
    "kernel": "kernel name",
    "params": "dtypes and shapes",
    "sil": "time in ns",
    "tc": "1 if the kernel's name shows tensor cores",
    "device": "GPU index",
    "stream": "stream id",
    "grid": "grid size",
    "block": "block size",
    "flops": "floating-point operations; a multiply-add is 2",
    "bytes": "least memory traffic",
}
_DEFAULT_COLUMNS = "idx,dir,sub,mod,op,kernel,params,sil"
# Only these are cut to fit a width: a number with digits missing would mislead.
_TEXTS = ("layer", "trace", "mod", "op", "kernel", "params")


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return "na" if value is None else str(value)


def _cells(lines: Iterable[str], columns: list[str]) -> list[list[str]]:
    rows = []
    for index, line in enumerate(filter(str.strip, lines), 1):
        record = json.loads(line)
        if not isinstance(record, dict):
            raise ValueError(f"record {index} is not a dict")
        rows.append([_cell(index if column == "idx" else record.get(column)) for column in columns])
    return rows


def _aligned(columns: list[str], rows: list[list[str]], limit: int | None) -> Iterable[str]:
    widths = [max(map(len, cells)) for cells in zip(columns, *rows, strict=True)]
    while limit and sum(widths) + len(widths) - 1 > limit:
        spare = [at for at, name in enumerate(columns) if name in _TEXTS and widths[at] > len(name)]
        if not spare:
            break
        widths[max(spare, key=widths.__getitem__)] -= 1
    for row in (columns, *rows):
        cells = zip(columns, row, widths, strict=True)
        yield " ".join(
            f"{cell:{'<' if name in _TEXTS else '>'}{width}.{width}}" for name, cell, width in cells
        ).rstrip()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m apex.pyprof.prof",
        description=__doc__,
        epilog="columns:\n" + "\n".join(f"  {name:8}{meaning}" for name, meaning in _COLUMNS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("file", nargs="?", default="-", help="the output of apex.pyprof.parse; by default, stdin")
    parser.add_argument("-c", default=_DEFAULT_COLUMNS, metavar="COLUMNS", help=f"default: {_DEFAULT_COLUMNS}")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--csv", action="store_true", help="print CSV")
    form.add_argument("-w", type=int, metavar="WIDTH", help="cut the text columns to fit this many characters")
    options = parser.parse_args(argv)
    columns = [name.strip() for name in options.c.split(",")]
    if unknown := [name for name in columns if name not in _COLUMNS]:
        parser.error(f"there is no column {unknown[0]!r}; choose from {','.join(_COLUMNS)}")
    try:
        # As bytes, since PowerShell redirects to UTF-16.
        data = sys.stdin.buffer.read() if options.file == "-" else Path(options.file).read_bytes()
        rows = _cells(data.decode(json.detect_encoding(data)).splitlines(), columns)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {options.file} ({error}); pass the output of python -m apex.pyprof.parse")
    if options.csv:
        csv.writer(sys.stdout, lineterminator="\n").writerows([columns, *rows])
    else:
        print(*_aligned(columns, rows, options.w), sep="\n")


if __name__ == "__main__":
    main()
