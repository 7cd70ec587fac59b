"""Finds an order of a matrix's columns in which 2:4 pruning keeps more magnitude.

Two groups of four can be split anew by trading one column (16 ways) or two (18 ways). With t₁ ≥ t₂ the two largest
entries of a triple in one row, and hi ≥ lo those of a pair, that row keeps

    triple + column x:   t₁ + max(t₂, x)
    pair p + pair q:     max(hi_p, lo_q) + max(hi_q, lo_p)

and Σ max(a, b) = (Σa + Σb + ‖a − b‖₁) / 2. So tables of L1 distances score every trade between every two groups.

The magnitudes are first rounded to integers so small that every sum is exact. The result then does not depend on the
order of summation, so ranks that hold the same weights agree without communicating, whatever their devices.
"""

import itertools
import math
import random

import torch
from torch import Tensor

_LEAST_COST = 1e-3
# The work grows with the square of the width. Above the first figure, columns trade within windows of the second.
_WIDEST, _WINDOW = 2048, 256
_ESCAPES, _SWAPS_PER_ESCAPE = 10, 10
_EXACT_IN_FP32 = 1 << 24

_PAIRS = list(itertools.combinations(range(4), 2))  # pair 5 − p is the rest of pair p's group
_TRIPLES = [[other for other in range(4) if other != member] for member in range(4)]
# The members that a trade takes from one group and from the other, in the order in which `_gains` scores them.
_TRADES: list[tuple[tuple[int, ...], tuple[int, ...]]] = [((i,), (j,)) for i in range(4) for j in range(4)]
_TRADES += [(_PAIRS[5 - p], _PAIRS[q]) for p in range(3) for q in range(6)]


def kept_magnitude(magnitudes: Tensor) -> float:
    """The sum of the two largest entries in each group of four."""
    a, b, c, d = magnitudes.unflatten(1, (-1, 4)).unbind(2)
    halves = (torch.maximum(a.maximum(b), c.minimum(d)), torch.maximum(c.maximum(d), a.minimum(b)))
    return sum(float(half.sum(dtype=torch.float64)) for half in halves)


def better_order(magnitudes: Tensor) -> Tensor | None:
    """Column indices that raise `kept_magnitude`; None if pruning costs next to nothing, or no order is better."""
    total, kept = float(magnitudes.sum(dtype=torch.float64)), kept_magnitude(magnitudes)
    if not math.isfinite(total) or total - kept <= _LEAST_COST * total:
        return None
    columns = _as_integers(magnitudes).T.contiguous()
    if len(columns) <= _WIDEST:
        order = _search(columns, _ESCAPES)
    else:
        starts = range(0, len(columns), _WINDOW)
        order = [start + index for start in starts for index in _search(columns[start : start + _WINDOW], 0)]
    index = torch.tensor(order, device=magnitudes.device)
    # The margin is far above the rounding of these sums, in which devices differ.
    return index if kept_magnitude(magnitudes[:, index]) > kept * (1 + 1e-9) else None


def _as_integers(magnitudes: Tensor) -> Tensor:
    """Scales by a power of two, so that the rows' largest entries add up to an integer that fp32 holds exactly."""
    _, exponent = math.frexp(math.fsum(magnitudes.amax(1).tolist()))
    return (magnitudes.double() * 2.0**-exponent * _EXACT_IN_FP32).floor().float()


def _search(columns: Tensor, escapes: int) -> list[int]:
    groups = _Groups(columns)
    best = groups.climb(), groups.order()
    chance = random.Random(0)
    count = len(groups.members)
    for _ in range(escapes if count > 2 else 0):  # two groups have no local optimum
        chosen = chance.sample(range(count), 2 * min(count // 2, _SWAPS_PER_ESCAPE))
        groups.trade([(a, b, chance.randrange(16)) for a, b in zip(chosen[::2], chosen[1::2], strict=True)])
        best = max(best, (groups.climb(), groups.order()))
    return best[1]


def _sums_of_maxima(first: Tensor, second: Tensor) -> Tensor:
    """[a, i, rows] and [b, j, rows] give Σ max over the rows, as integers of shape [a, i, b, j]."""
    left, right = first.flatten(0, 1), second.flatten(0, 1)
    doubled = torch.cdist(left, right, p=1).int() + left.sum(1).int()[:, None] + right.sum(1).int()
    return (doubled >> 1).view(*first.shape[:2], *second.shape[:2])


class _Groups:
    """The present split of [width, rows] columns into fours, with what every trade would keep."""

    def __init__(self, columns: Tensor) -> None:
        self.columns = columns
        count = len(columns) // 4
        self.members = [list(range(4 * group, 4 * group + 4)) for group in range(count)]
        self.pairs, self.triples = self._index(_PAIRS), self._index(_TRIPLES)
        # [a, i, b, j]: what group a keeps with column j of b in place of its column i.
        self.singles = columns.new_empty(count, 4, count, 4, dtype=torch.int32)
        # [a, p, b, q]: Σ max(hi, lo), for hi of pair p in group a and lo of pair q in group b.
        self.doubles = columns.new_empty(count, 6, count, 6, dtype=torch.int32)
        self._rescore(list(range(count)))

    def order(self) -> list[int]:
        return [column for group in self.members for column in group]

    def climb(self) -> int:
        """Makes the best trades, no group in two at once, until none gains. Returns the kept magnitude."""
        while True:
            gains, choices = self._gains()
            first, second = gains.triu(1).clamp(min=0).nonzero().unbind(1)
            if len(first) == 0:
                return int(self._kept().sum())
            ranking = gains[first, second].argsort(descending=True, stable=True)
            offers = torch.stack([first, second, choices[first, second]])[:, ranking].tolist()
            busy, trades = [False] * len(self.members), []
            for a, b, choice in zip(*offers, strict=True):
                if not (busy[a] or busy[b]):
                    busy[a] = busy[b] = True
                    trades.append((a, b, choice))
            self.trade(trades)

    def trade(self, trades: list[tuple[int, int, int]]) -> None:
        """Each is two groups and an index into `_TRADES`."""
        for a, b, choice in trades:
            for i, j in zip(*_TRADES[choice], strict=True):
                self.members[a][i], self.members[b][j] = self.members[b][j], self.members[a][i]
        self._rescore([group for a, b, _ in trades for group in (a, b)])

    def _index(self, values: list) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.columns.device)

    def _rescore(self, groups: list[int]) -> None:
        """Refreshes the entries that involve these groups."""
        values = self.columns[self._index(self.members)]
        low, high = values[:, self.pairs].aminmax(dim=2)
        x, y, z = values[:, self.triples].unbind(2)
        largest = x.maximum(y).maximum(z).sum(2).int()
        middle = x.maximum(y).minimum(z).maximum(x.minimum(y))
        changed, others = self._index(groups), self._index(sorted({*range(len(values))} - {*groups}))
        for a, b in ((changed, self._index(list(range(len(values))))), (others, changed)):
            if len(a):
                singles = _sums_of_maxima(middle[a], values[b]) + largest[a][:, :, None, None]
                self.singles[a[:, None], :, b] = singles.transpose(1, 2)
                self.doubles[a[:, None], :, b] = _sums_of_maxima(high[a], low[b]).transpose(1, 2)

    def _kept(self) -> Tensor:
        return self.singles[:, 0, :, 0].diagonal()

    def _gains(self) -> tuple[Tensor, Tensor]:
        """For every two groups, the best trade's gain and its index in `_TRADES`."""
        singles = self.singles + self.singles.permute(2, 3, 0, 1)
        joined = self.doubles + self.doubles.permute(2, 3, 0, 1)
        doubles = joined[:, :3] + joined[:, 3:].flip(1, 3)
        best, choices = torch.cat([table.transpose(1, 2).flatten(2) for table in (singles, doubles)], 2).max(2)
        kept = self._kept()
        return best - kept[:, None] - kept, choices
