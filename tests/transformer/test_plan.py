"""Schedules as data, played on a simulated clock where a send blocks until its receive is posted."""

import itertools
from collections import defaultdict

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from apex.transformer.pipeline_parallel._plan import Exchange, Pass, Schedule, plan

STAGES = st.integers(1, 64)
PLAIN = st.builds(Schedule, STAGES, st.integers(1, 80), st.booleans(), st.none())
INTERLEAVED = st.builds(
    lambda stages, laps, forward_only, chunks: Schedule(stages, laps * stages, forward_only, chunks),
    STAGES,
    st.integers(1, 2),
    st.booleans(),
    st.integers(1, 2),
)


def messages(schedule, stage, exchange):
    """Its sends and its receives, each as (source, target, backward, piece of the model that takes it, microbatch)."""
    size, sends, receives = schedule.stages, [], []
    for backward, chunk, microbatch in exchange.sends:
        way = -1 if backward else 1
        sends.append((stage, (stage + way) % size, backward, chunk * size + stage + way, microbatch))
    for backward, chunk, microbatch in exchange.receives:
        receives.append(((stage + (1 if backward else -1)) % size, stage, backward, chunk * size + stage, microbatch))
    return sends, receives


def check_dataflow(schedule):
    """Every pass runs once, after its input and before its result leaves; every channel's two ends agree on order."""
    sent, received, last_piece = defaultdict(list), defaultdict(list), schedule.stages * schedule.chunks - 1
    ways = [False] if schedule.forward_only else [False, True]
    for stage, steps in enumerate(plan(schedule)):
        arrived, done = set(), set()
        for step in steps:
            if isinstance(step, Exchange):
                assert done.issuperset(step.sends)
                arrived.update(step.receives)
                for log, posted in zip((sent, received), messages(schedule, stage, step), strict=True):
                    for message in posted:
                        log[message[:2]].append(message)
                continue
            assert step not in done
            assert (step in arrived) != (step.chunk * schedule.stages + stage == (last_piece if step.backward else 0))
            assert not step.backward or step._replace(backward=False) in done
            done.add(step)
        assert done == set(itertools.product(ways, range(schedule.chunks), range(schedule.microbatches)))
    assert sent == received


def duration(schedule, forward_time, backward_time):
    """When the last stage finishes. Fails on a deadlock."""
    steps = plan(schedule)
    clocks, places, posted = [0] * len(steps), [0] * len(steps), {}
    while any(place < len(own) for place, own in zip(places, steps, strict=True)):
        before = list(places), len(posted)
        for stage, own in enumerate(steps):
            while places[stage] < len(own):
                step = own[places[stage]]
                if isinstance(step, Exchange):
                    sends, receives = messages(schedule, stage, step)
                    ends = [(message, True) for message in sends] + [(message, False) for message in receives]
                    posted.update(dict.fromkeys(ends, clocks[stage]))
                    others = [posted.get((message, not is_send)) for message, is_send in ends]
                    if None in others:
                        break
                    clocks[stage] = max(clocks[stage], *others)
                else:
                    clocks[stage] += backward_time if step.backward else forward_time
                places[stage] += 1
        assert (places, len(posted)) != before, "deadlock"
    return max(clocks)


@settings(max_examples=15)
@given(PLAIN | INTERLEAVED, st.integers(1, 3), st.integers(1, 7))
@example(Schedule(64, 70), 1, 2)
@example(Schedule(64, 128, interleaved=2), 1, 2)
@example(Schedule(2, 6, interleaved=4), 1, 2)
@example(Schedule(7, 28, interleaved=3), 2, 7)
@example(Schedule(5, 15, True, interleaved=3), 1, 1)
def test_every_send_meets_its_receive_and_the_bubble_is_the_minimum(schedule, forward_time, backward_time):
    check_dataflow(schedule)
    per_microbatch = forward_time + (0 if schedule.forward_only else backward_time)
    work = schedule.microbatches * schedule.chunks * per_microbatch
    assert duration(schedule, forward_time, backward_time) - work == (schedule.stages - 1) * per_microbatch


@settings(max_examples=10)
@given(STAGES, st.integers(1, 80))
def test_1f1b_holds_no_more_microbatches_than_there_are_stages_left(stages, microbatches):
    for stage, steps in enumerate(plan(Schedule(stages, microbatches))):
        live = itertools.accumulate(-1 if step.backward else 1 for step in steps if isinstance(step, Pass))
        assert max(live) == min(stages - stage, microbatches)


@pytest.mark.parametrize(
    ("schedule", "stage", "order"),
    [
        (Schedule(1, 2), 0, "F00 B00 F01 B01"),
        (Schedule(3, 4), 0, "F00 F01 F02 B00 F03 B01 B02 B03"),
        (Schedule(2, 2, interleaved=2), 1, "F00 F01 F10 F11 B10 B11 B00 B01"),
        (Schedule(2, 4, interleaved=2), 1, "F00 F01 F10 B10 F11 B11 F02 B00 F03 B01 F12 B12 F13 B13 B02 B03"),
    ],
)
def test_order_of_passes(schedule, stage, order):
    passes = [step for step in plan(schedule)[stage] if isinstance(step, Pass)]
    assert " ".join(f"{'FB'[backward]}{chunk}{microbatch}" for backward, chunk, microbatch in passes) == order
