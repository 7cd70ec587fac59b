import csv
import gzip
import json

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from apex.pyprof import nvtx, parse, prof
from tests.subprocesses import output_of

pytestmark = pytest.mark.filterwarnings("ignore:.*Profiler clears events")


@pytest.fixture
def marked():
    nvtx.init()
    nvtx.init()
    yield
    while nvtx._hooks:
        nvtx._hooks.pop().remove()


@pytest.fixture
def rows_of(tmp_path, capsys):
    def run(job, device="cpu", shapes=True):
        kinds = torch.profiler.ProfilerActivity
        activities = [kinds.CPU, kinds.CUDA] if str(device) != "cpu" else [kinds.CPU]
        with torch.profiler.profile(activities=activities, record_shapes=shapes) as profile:
            job()
        profile.export_chrome_trace(str(tmp_path / "trace.json"))
        parse.main([str(tmp_path / "trace.json")])
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


def test_a_training_step(marked, rows_of, device):
    model, x = nn.Sequential(nn.Linear(16, 8), nn.ReLU()).to(device), torch.randn(4, 16, device=device)
    assert torch.equal(model(x), nn.functional.linear(x, *model[0].parameters()).relu())
    rows = rows_of(lambda: model(x).sum().backward(), device)
    (forward,), (backward,) = ([row for row in rows if row.get("op") == op and row["flops"]] for op in ("addmm", "mm"))
    assert forward["params"] == "float32[8], float32[4,16], float32[16,8]"
    assert forward["bytes"] == 4 * (8 + 64 + 128 + 32)
    assert forward["seq"] == backward["seq"]
    for row, direction in ((forward, "fprop"), (backward, "bprop")):
        assert (row["dir"], row["mod"], row["layer"], row["flops"]) == (direction, "Linear", "Sequential/Linear", 1024)
        assert "test_pyprof.py:" in row["trace"]
        assert row["sil"] > 0
        assert ("kernel" in row) == (device.type == "cuda")


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(4, 6, (3, 2), 2, 1, 2), (2, 4, 9, 8)),
        (lambda: nn.ConvTranspose1d(4, 6, 3, 2, 1, 1), (2, 4, 5)),
        (lambda: nn.Linear(5, 3), (2, 4, 5)),
        (lambda: lambda x: x @ x.mT, (2, 4, 5)),
    ],
)
def test_flops_equal_torchs_count(layer, shape, rows_of):
    module, x = layer(), torch.randn(shape, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        module(x).sum().backward()
    rows = rows_of(lambda: module(x).sum().backward())
    heavy = [row["flops"] for row in rows if "mm" in row["op"] or "convolution" in row["op"]]
    assert sum(heavy) == counter.get_total_flops() > 0


def test_costs_of_other_operators(rows_of):
    x, y = torch.randn(1, 2, 8, 4), torch.randn(2, 4)
    attention = nn.functional.scaled_dot_product_attention
    rows = rows_of(lambda: (attention(x, x, x), x.sum((1, -1)), x.add_(y[0]), x.sort()))
    costs = [(row.get("flops"), row.get("bytes")) for row in rows]
    assert costs == [(2 * 2 * 2 * 8 * 8 * 4, 1024), (64, 288), (0, 0), (64, 528), (None, None)]
    (unshaped,) = rows_of(lambda: torch.add(y, y), shapes=False)
    assert not unshaped.keys() & {"params", "flops"}


def test_products_in_place_or_with_an_epilogue_are_counted(rows_of):
    total, left, right = torch.zeros(2, 5), torch.ones(2, 3), torch.ones(3, 5)
    rows = rows_of(lambda: (total.addmm_(left, right), torch._addmm_activation(total, left, right)))
    assert [row.get("flops") for row in rows] == [2 * 2 * 3 * 5] * 2


@pytest.mark.parametrize("script", ["/дом/my 训练.py", '/a | b/"100%41"\t.py', "/caf\udce9/train.py"])
def test_any_path_comes_back_as_it_was(marked, rows_of, script):
    code, layer = compile("layer(x)", script, "exec"), nn.Linear(4, 4)
    row = rows_of(lambda: exec(code, {"layer": layer, "x": torch.ones(2, 4)}))[-1]
    assert (row["layer"], row["trace"]) == ("Linear", f"{script}:1")


def test_a_failing_forward_closes_its_range(marked, rows_of):
    def job():
        with pytest.raises(RuntimeError):
            nn.Sequential(nn.Linear(2, 2))(torch.ones(3))
        torch.ones(3).cumsum(0)

    assert "layer" not in rows_of(job)[-1]


def test_marks_stay_out_of_compiled_graphs(marked):
    relu = nn.ReLU()
    assert torch.compile(lambda x: relu(x), fullgraph=True, backend="eager")(torch.tensor(-1.0)) == 0


def test_wrap_keeps_each_kind_of_method(rows_of):
    class Tool:
        def plain(self, x):
            return x + 1

        @staticmethod
        def static(x):
            return x + 2

        @classmethod
        def shared(cls, x):
            return x + 3

    names = ["plain", "static", "shared"]
    for name in names * 2:
        nvtx.wrap(Tool, name)
    x, results = torch.zeros(()), []
    rows = rows_of(lambda: results.extend(getattr(Tool(), name)(x) for name in names))
    assert results == [1, 2, 3]
    assert [row["layer"] for row in rows] == ["Tool"] * 3
    with pytest.raises(TypeError, match="name a function"):
        nvtx.wrap(nn, "Linear")


@pytest.fixture
def kernel_trace(tmp_path):
    def event(category, name, start, duration, **args):
        return {"ph": "X", "cat": category, "name": name, "ts": start, "dur": duration, "tid": 1, "args": args}

    product = {"External id": 2, "Input Dims": [[2, 3], [3, 4]], "Input type": ["c10::Half"] * 2}
    launch = {"device": 0, "stream": 7, "grid": [2, 1, 1], "block": [128, 1, 1]}
    events = [
        event("cpu_op", "aten::matmul", 0, 10, **{"External id": 1}),
        event("cpu_op", "aten::mm", 1, 8, **product),
        event("kernel", "sm90_xmma_gemm<a, b>", 20, 5.5, **launch, **{"External id": 2}),
        event("kernel", "reduce", 30, 1, **launch, **{"External id": 2}),
        event("kernel", "stray", 40, 2),
    ]
    path = tmp_path / "a trace.json.gz"
    path.write_bytes(gzip.compress(json.dumps({"traceEvents": events}).encode()))
    return path


def test_a_row_per_kernel(kernel_trace, tmp_path, capsys):
    parsed = tmp_path / "net.dict"
    parsed.write_text(output_of("-W", "error::RuntimeWarning", "-m", "apex.pyprof.parse", kernel_trace), "utf-16")
    prof.main(["--csv", "-c", "idx,sub,op,kernel,sil,tc,grid,flops,bytes", str(parsed)])
    assert list(csv.reader(capsys.readouterr().out.splitlines()))[1:] == [
        ["1", "0", "mm", "sm90_xmma_gemm<a, b>", "5500", "1", "2,1,1", "48", "52"],
        ["2", "1", "mm", "reduce", "1000", "0", "2,1,1", "0", "0"],
        ["3", "na", "na", "stray", "2000", "0", "na", "na", "na"],
    ]
    prof.main(["-w", "50", str(parsed)])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].split() == ["idx", "dir", "sub", "mod", "op", "kernel", "params", "sil"]
    assert max(map(len, lines)) == 50
    assert lines[1].endswith(" 5500")


@pytest.mark.parametrize("content", [b"SQLite format 3\0", b"[1]", b"{", b"\x1f\x8b", None])
@pytest.mark.parametrize("tool", [parse, prof])
def test_bad_files_are_named(tool, content, tmp_path, capsys):
    path = tmp_path / "input"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        tool.main([str(path)])
    assert "cannot read" in capsys.readouterr().err


def test_an_unknown_column_is_named(capsys):
    with pytest.raises(SystemExit, match="2"):
        prof.main(["-c", "idx,speed"])
    assert "'speed'" in capsys.readouterr().err
