"""A pipeline schedule as data: for each stage, a list of passes and exchanges. Nothing here knows torch.

A schedule only puts each stage's passes in turns. The exchanges follow from playing all stages on a common
clock: at each tick a stage takes its next turn if its inputs have come, and the results of the tick are then exchanged.
Both ends of a message thus post it at the same point of one global order, which rules out deadlock even when a send
waits for its receive.
"""

import functools
from collections import defaultdict, deque
from typing import NamedTuple


class Pass(NamedTuple):
    """One microbatch through one of a stage's chunks of the model."""

    backward: bool
    chunk: int
    microbatch: int


class Exchange(NamedTuple):
    """Messages that travel together. Forward ones come first in each list, so a single peer can match by order."""

    sends: tuple[Pass, ...]  # this stage's passes whose results leave
    receives: tuple[Pass, ...]  # this stage's passes whose inputs arrive


Step = Pass | Exchange


class Schedule(NamedTuple):
    """One forward, one backward (1F1B) after a warm-up. Chunk v of stage p is piece v·stages + p of the model."""

    stages: int
    microbatches: int
    forward_only: bool = False
    #: Chunks per stage for the interleaved order, whose microbatches are a multiple of its stages; else None.
    interleaved: int | None = None

    @property
    def chunks(self) -> int:
        return self.interleaved or 1

    def warmup(self, stage: int) -> int:
        """How many forwards a stage runs before it starts to alternate."""
        later_stages, total = self.stages - stage - 1, self.microbatches * self.chunks
        if self.interleaved is None:
            return min(later_stages, total)
        if self.forward_only or self.microbatches == self.stages:
            return total
        return min(2 * later_stages + (self.chunks - 1) * self.stages, total)

    def turns(self, stage: int) -> list[tuple[Pass, ...]]:
        """A stage's passes in order, in runs that no exchange interrupts."""
        forwards, backwards = [], []
        for index in range(self.microbatches * self.chunks):
            # One chunk after another takes as many microbatches as there are stages.
            group, place = divmod(index, self.stages)
            lap, chunk = divmod(group, self.chunks)
            forwards.append(Pass(False, chunk, lap * self.stages + place))
            backwards.append(Pass(True, self.chunks - 1 - chunk, lap * self.stages + place))
        if self.forward_only:
            return [(each,) for each in forwards]
        warmup = self.warmup(stage)
        steady: list[tuple[Pass, ...]] = list(zip(forwards[warmup:], backwards, strict=False))
        # Interleaved stages must exchange once per pair, or they wait out the difference between a forward and a
        # backward. Plain 1F1B cannot: its shorter warm-up needs each forward to leave at once.
        if self.interleaved is None:
            steady = [(each,) for pair in steady for each in pair]
        cooldown = backwards[len(backwards) - warmup :]
        return [*((each,) for each in forwards[:warmup]), *steady, *((each,) for each in cooldown)]

    def neighbour(self, stage: int, own: Pass, downstream: bool) -> tuple[int, Pass] | None:
        """The stage and pass that take a pass's result, or if not `downstream` give its input. None at an end."""
        piece = own.chunk * self.stages + stage + (-1 if own.backward == downstream else 1)
        if not 0 <= piece < self.stages * self.chunks:
            return None
        chunk, other_stage = divmod(piece, self.stages)
        return other_stage, Pass(own.backward, chunk, own.microbatch)


@functools.lru_cache(maxsize=4)
def plan(schedule: Schedule) -> tuple[tuple[Step, ...], ...]:
    """Every stage's steps."""
    stages = range(schedule.stages)
    waiting = [deque(schedule.turns(stage)) for stage in stages]
    arrived: set[tuple[int, Pass]] = set()
    steps: list[list[Step]] = [[] for _ in stages]

    def has_input(stage: int, own: Pass) -> bool:
        return (stage, own) in arrived or schedule.neighbour(stage, own, downstream=False) is None

    while any(waiting):
        ready = [
            stage for stage in stages if waiting[stage] and all(has_input(stage, own) for own in waiting[stage][0])
        ]
        if not ready:
            raise RuntimeError(f"every stage of {schedule} would wait for another")
        sends, receives = defaultdict(list), defaultdict(list)
        for stage in ready:
            for own in waiting[stage].popleft():
                steps[stage].append(own)
                if taker := schedule.neighbour(stage, own, downstream=True):
                    sends[stage].append(own)
                    receives[taker[0]].append(taker[1])
                    arrived.add(taker)
        for stage in sends.keys() | receives.keys():
            steps[stage].append(Exchange(tuple(sends[stage]), tuple(sorted(receives[stage]))))
    return tuple(map(tuple, steps))
