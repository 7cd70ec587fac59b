"""``python -m apex.pyprof.parse TRACE``: a dict per line for each kernel in torch.profiler's Chrome trace.

A trace without kernels gives a dict per operator. Keys whose values the trace lacks are left out.
"""

import argparse
import gzip
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from apex.pyprof import _costs
from apex.pyprof._marker import Marker

_Event = dict[str, Any]
_Row = dict[str, Any]

_BACKWARD = "autograd::engine::evaluate_function"
_TENSOR_CORE_KERNEL = re.compile(r"[hsi](884|1688|16816)|[whxgi]mma|tensorop|nvjet|flash_|fmha_cutlass.*(f16|sm80)")


@dataclass(eq=False)
class _Span:
    """An operator or a range on the host."""

    event: _Event
    parent: "_Span | None"
    kernels: list[_Event] = field(default_factory=list)
    holds_heavy: bool = False

    @property
    def name(self) -> str:
        return self.event["name"]

    @property
    def args(self) -> dict[str, Any]:
        return self.event.get("args", {})

    def lineage(self) -> list["_Span"]:
        """From the outermost span to this one."""
        return [self] if self.parent is None else [*self.parent.lineage(), self]

    def operator(self) -> "_Span | None":
        """The outermost operator around this span that is more than a wrapper of products or convolutions."""
        for span in self.lineage():
            is_operator = span.event["cat"] == "cpu_op" and re.fullmatch(r"\w+::\w+", span.name)
            if is_operator and (span.name in _costs.HEAVY or not span.holds_heavy):
                return span
        return None

    def sequence(self) -> int | None:
        """The number that autograd gives to a forward operator and to its backward alike."""
        spans = self.lineage()
        for span in spans if self.is_backward() else reversed(spans):
            if span.args.get("Sequence number", -1) >= 0:
                return span.args["Sequence number"]
        return None

    def is_backward(self) -> bool:
        return any(span.name.startswith(_BACKWARD) for span in self.lineage())


def _nanoseconds(microseconds: float) -> int:
    return round(1000 * microseconds)


def _spans(events: list[_Event]) -> list[_Span]:
    """The host's events in order of time, each linked to the one around it."""
    spans = []
    stacks: dict[Any, list[_Span]] = defaultdict(list)
    hosted = (event for event in events if event.get("cat") in ("cpu_op", "user_annotation"))
    for event in sorted(hosted, key=lambda event: (event["ts"], -event["dur"])):
        stack = stacks[event.get("pid"), event.get("tid")]
        # The midpoint decides, since the ends of neighbours may round onto each other.
        while stack and stack[-1].event["ts"] + stack[-1].event["dur"] < event["ts"] + event["dur"] / 2:
            stack.pop()
        if event["name"] in _costs.HEAVY:
            for outer in stack:
                outer.holds_heavy = True
        spans.append(_Span(event, stack[-1] if stack else None))
        stack.append(spans[-1])
    return spans


def _operator_row(span: _Span, forwards: dict[int | None, _Span]) -> _Row:
    sequence, backward = span.sequence(), span.is_backward()
    # Ranges surround the forward pass only, so backward takes its layer from the operator that it differentiates.
    origin = forwards.get(sequence, span) if backward and sequence is not None else span
    ranges = [each.name for each in origin.lineage() if each.event["cat"] == "user_annotation"]
    markers = [Marker.read(name) for name in ranges]
    innermost = next((marker for marker in reversed(markers) if marker), None)
    namespace, _, op = span.name.rpartition("::")
    arguments = _costs.arguments_of(span.args)
    cost = _costs.cost_of(span.name, arguments)
    return {
        "seq": sequence,
        "tid": span.event.get("tid"),
        "dir": "bprop" if backward else "fprop",
        "mod": innermost.mod if innermost else namespace or None,
        "op": op,
        "layer": "/".join(marker.mod if marker else name for name, marker in zip(ranges, markers, strict=True)) or None,
        "trace": innermost.site if innermost else None,
        "params": _costs.describe(arguments) or None,
        **(cost._asdict() if cost else {}),
    }


def _kernel_row(kernel: _Event) -> _Row:
    args = kernel.get("args", {})
    return {
        "kernel": kernel["name"],
        "sil": _nanoseconds(kernel["dur"]),
        "tc": int(bool(_TENSOR_CORE_KERNEL.search(kernel["name"]))),
        **{key: args.get(key) for key in ("device", "stream", "grid", "block")},
    }


def _rows(events: list[_Event]) -> Iterator[_Row]:
    events = [event for event in events if event.get("ph") == "X"]
    spans = _spans(events)
    # A number stays current until an operator makes a node with it, so the last to carry it is that one.
    forwards = {span.args.get("Sequence number"): span for span in spans if not span.is_backward()}
    kernels = sorted((event for event in events if event.get("cat") == "kernel"), key=lambda event: event["ts"])
    if not kernels:
        for number, span in enumerate(span for span in spans if span.operator() is span):
            yield {**_operator_row(span, forwards), "altseq": number, "sub": 0, "sil": _nanoseconds(span.event["dur"])}
        return

    by_id = {span.args["External id"]: span for span in spans if "External id" in span.args}
    launchers = [by_id.get(kernel.get("args", {}).get("External id")) for kernel in kernels]
    owners = [launcher and (launcher.operator() or launcher) for launcher in launchers]
    for kernel, owner in zip(kernels, owners, strict=True):
        if owner:
            owner.kernels.append(kernel)
    numbers = {owner: number for number, owner in enumerate(dict.fromkeys(filter(None, owners)))}
    for kernel, owner in zip(kernels, owners, strict=True):
        row: _Row = {}
        if owner:
            row = {**_operator_row(owner, forwards), "altseq": numbers[owner], "sub": owner.kernels.index(kernel)}
            # The longest kernel carries the operator's cost, so that the columns add up.
            if "flops" in row and kernel is not max(owner.kernels, key=lambda each: each["dur"]):
                row.update(flops=0, bytes=0)
        yield row | _kernel_row(kernel)


def _load(path: Path) -> list[_Event]:
    data = path.read_bytes()
    if data.startswith(b"SQLite"):
        raise ValueError("it is a database of nvprof or Nsight Systems")
    trace = json.loads(gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data)
    events = trace.get("traceEvents") if isinstance(trace, dict) else trace
    if not isinstance(events, list) or not all(isinstance(event, dict) for event in events):
        raise ValueError("it has no list of events")
    return events


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m apex.pyprof.parse", description=__doc__)
    parser.add_argument("trace", type=Path, help="a file from torch.profiler's export_chrome_trace, gzipped or not")
    path = parser.parse_args(argv).trace
    try:
        rows = list(_rows(_load(path)))
    except (OSError, EOFError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot read {path} ({error}); pass a file written by torch.profiler's export_chrome_trace")
    for row in rows:
        print(json.dumps({key: value for key, value in row.items() if value is not None}))


if __name__ == "__main__":
    main()
