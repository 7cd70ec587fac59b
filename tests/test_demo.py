"""The demo in examples/."""

import importlib
import math
import re
import statistics
from pathlib import Path

import pytest
import torch

import apex
from tests.graphs.cpu_pool import graphs_on
from tests.graphs.runs import counting
from tests.subprocesses import output_of

EXAMPLES = Path(__file__).parent.parent / "examples"
TEXT = "Съешь же ещё этих мягких французских булок.\nThe quick brown fox jumps over the lazy dog.\n" * 20


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_text_is_the_same_however_it_was_saved(example, tmp_path, encoding, newline):
    (tmp_path / "text").write_bytes(("\ufeff" + TEXT.replace("\n", newline)).encode(encoding))
    assert example("corpus").load(tmp_path / "text") == TEXT.encode()


@pytest.mark.parametrize("encoding", ["utf-8", "cp1251"])
def test_unmarked_text_keeps_its_bytes(example, tmp_path, encoding):
    (tmp_path / "text").write_bytes(TEXT.encode(encoding))
    assert example("corpus").load(tmp_path / "text") == TEXT.encode(encoding)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot read"), (b"", "has 0 bytes"), (b"a" * 1023, "needs 1024"), (b"a\0" * 1024, "not plain text")],
    ids=["missing", "empty", "short", "binary"],
)
def test_a_bad_file_is_named(example, tmp_path, content, message):
    corpus, path = example("corpus"), tmp_path / "мой текст.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(corpus.CorpusError, match=message) as caught:
        corpus.load(path)
    assert str(path) in str(caught.value)


def test_the_default_text_is_pythons_docstrings(example):
    text = example("corpus").load()
    assert len(text) > 300_000
    assert statistics.__doc__.strip()[:40].encode() in text


def test_the_model_cannot_see_the_future(example):
    model = example("byte_gpt").ByteGPT(width=16, layers=1)
    tokens = torch.randint(255, (1, 10)).repeat(2, 1)
    tokens[1, 6] += 1
    first, second = model(tokens)
    torch.testing.assert_close(first[:6], second[:6])
    assert not torch.allclose(first[7], second[7])


@pytest.mark.parametrize("precision", ["fp32", "bf16", "bf16-remainder", "bf16-stochastic"])
def test_training_lowers_the_loss(example, device, precision):
    model = example("byte_gpt").ByteGPT(context=8, width=32, layers=1)
    model.to(device, torch.float32 if precision == "fp32" else torch.bfloat16)
    losses = example("train_gpt").train(
        TEXT.encode(), precision=precision, steps=60, lr=0.02, device=device, model=model
    )
    assert len(losses) == 60
    assert losses[0] == pytest.approx(math.log(256), abs=0.5)
    assert statistics.fmean(losses[-5:]) < 1.5


@pytest.mark.filterwarnings("error:apex.capture")
@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_the_step_is_replayed_on_a_gpu(example, device, name):
    with graphs_on(device), counting("_replay") as replays:
        model = apex.fuse(example("byte_gpt").ByteGPT(context=8, width=32, layers=1).to(device))
        losses = example("train_gpt").train(
            TEXT.encode(), optimizer_name=name, steps=6, lr=0.02, device=device, model=model
        )
    assert len(replays) == 3
    assert losses[-1] < losses[2]


def test_muon_learns_in_fewer_steps(example, device):
    def final_loss(name):
        torch.manual_seed(0)
        model = example("byte_gpt").ByteGPT(context=8, width=32, layers=1).to(device)
        losses = example("train_gpt").train(
            TEXT.encode(), optimizer_name=name, steps=40, lr=0.02, device=device, model=model
        )
        return statistics.fmean(losses[-5:])

    assert final_loss("muon") < final_loss("adamw")


def test_the_seed_decides_the_run(example):
    first, again, other = (example("train_gpt").train(TEXT.encode(), steps=2, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_the_script_shows_progress_a_sample_and_timings(tmp_path):
    path = tmp_path / "мой текст.txt"
    path.write_text(TEXT, encoding="utf-8")
    # Like a pipe on Windows, whose code page lacks most of what the demo prints.
    report = output_of(EXAMPLES / "train_gpt.py", path, "--steps", 10, PYTHONIOENCODING="ascii")
    losses = [float(loss) for loss in re.findall(r"\] step .* loss +(\S+)", report)]
    assert len(losses) == 10
    assert losses[-1] < losses[0]
    assert "Sample:" in report
    assert re.search(r"apex FusedAdam +\d+ us\n +torch AdamW, fused +\d+ us", report)
