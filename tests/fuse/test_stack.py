import sys

import pytest

import apex
from tests.fuse.models import batch, build

resource = pytest.importorskip("resource")


def descend(depth, function):
    return descend(depth - 1, function) if depth else function()


def most_page_faults():
    """Of a thousand calls, at the worst of many depths."""

    def count():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for _ in range(1000):
            descend(0, int)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    return max(descend(depth, count) for depth in range(180))


def test_calls_inside_a_fused_model_map_no_memory():
    if sys.platform != "linux" or most_page_faults() < 1000:
        pytest.skip("this Python keeps its frames' memory, or the system does not count page faults")
    model, found = apex.fuse(build("llama")), []
    model.model.embed_tokens.register_forward_hook(lambda *_: found.append(most_page_faults()))
    model(**batch())
    assert found[0] < 100
