"""This rank's share of one bucket's optimizer state, and the way of the new weights back to the parameters."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from apex._ops.capture import is_capturing
from apex._ops.multi_tensor import rounding
from apex._ops.multi_tensor.operands import Operands
from apex._ops.multi_tensor.table import Scalar
from apex._step import masters
from apex._step.state import HALF_DTYPES, REMAINDER, check_not_capturing
from apex.contrib.optimizers._buckets import Batch, Dtypes, Selection, copy, norms
from apex.contrib.optimizers._gradients import Gradients
from apex.contrib.optimizers._ranks import wait

MASTER, MOMENTS = "param", ("exp_avg", "exp_avg_sq")
KEYS = (MASTER, *MOMENTS)

# The largest magnitude in a scaled piece: half the dtype's maximum. bf16's is shifted by a power of two, which rounds
# alike, since the factor to reach it would overflow fp32.
_PEAKS = {torch.float16: torch.finfo(torch.float16).max / 2, torch.bfloat16: torch.finfo(torch.bfloat16).max / 2**128}
_LEAST_PEAK = 1e-30

_ROLES = ("the gradient of ", "the master of ", "", "the exp_avg of ", "the exp_avg_sq of ")

Columns = dict[str, list[Tensor]]


class Storage(NamedTuple):
    masters: bool = True
    remainders: bool = False
    scaled: bool = False

    def check(self, owner: str, dtypes: Dtypes) -> None:
        if self.remainders and (self.masters or (dtypes.state, dtypes.param_sync) != (torch.float32, torch.bfloat16)):
            raise RuntimeError(
                f"{owner}: store_param_remainders came with store_params={self.masters}, dtype={dtypes.state} and"
                f" param_sync_dtype={dtypes.param_sync}; it needs False, torch.float32 and torch.bfloat16"
            )
        if self.scaled and not (self.masters and dtypes.state in HALF_DTYPES):
            raise RuntimeError(
                f"{owner}: with_scaled_states came with store_params={self.masters} and dtype={dtypes.state};"
                " it needs True and a 16-bit dtype"
            )


class Shard:
    """A parameter that a master would only repeat is its own master, which saves a third of the state."""

    def __init__(self, gradients: Gradients, storage: Storage) -> None:
        self.gradients, self.bucket, self._storage = gradients, gradients.bucket, storage
        self._watch = masters.Watch()
        self._start_afresh()

    def _start_afresh(self) -> None:
        own, dtypes, storage = self.bucket.param_dtype, self.bucket.dtypes, self._storage
        # Passing through a wider dtype changes no weight, so they travel in their own.
        is_wider = dtypes.param_sync.itemsize > own.itemsize
        self._wire_dtype = own if is_wider else dtypes.param_sync
        self._is_scaled = storage.scaled and dtypes.state in HALF_DTYPES
        self._is_precise = storage.masters or storage.remainders
        self._has_remainders = (
            storage.remainders and own == self._wire_dtype == torch.bfloat16 and dtypes.state == torch.float32
        )
        is_own_master = self._has_remainders or (own == self._wire_dtype == dtypes.state and not self._is_scaled)
        self._has_master = self._is_precise and not is_own_master
        self._plain_dtype = torch.float32 if self._is_scaled else dtypes.state
        #: Flat state by name; empty until the bucket is trained.
        self.tensors: dict[str, Tensor] = {}
        self._views: Columns = {}
        self._scales: dict[str, Tensor] = {}
        self._loaded_master: Tensor | None = None
        self._home: Tensor | None = None

    def allocate(self) -> None:
        if self.tensors:
            return
        bucket = self.bucket
        check_not_capturing(bucket.ranks.owner, bucket.params[0])
        weights = self._current_weights() if self._has_master else None
        dtypes = dict.fromkeys(KEYS if self._has_master else MOMENTS, bucket.dtypes.state)
        if self._has_remainders:
            dtypes[REMAINDER] = torch.int16
        self.tensors = {key: bucket.empty(bucket.shard_size, dtype).zero_() for key, dtype in dtypes.items()}
        self._views = {key: bucket.views(tensor) for key, tensor in self.tensors.items()}
        if self._is_scaled:
            self._scales = {key: bucket.empty(len(bucket.pieces), torch.float32).zero_() for key in KEYS}
        if weights is not None:
            self.write(MASTER, weights)

    def follow_weights(self, compares_all: bool = False) -> None:
        """Brings weights that were changed or cast since the last step into their masters."""
        bucket = self.bucket
        if any(param.dtype != bucket.param_dtype for param in bucket.params):
            self._follow_cast()
        if MASTER not in self.tensors and self._loaded_master is None:
            return
        compares_all = compares_all or is_capturing(bucket.params[0])
        if not (changed := set(map(id, bucket.params if compares_all else self._watch.changed(bucket.params)))):
            return
        master = self.read(MASTER)
        rows = zip(bucket.pieces, self._own_weights(), bucket.views(master), strict=True)
        masters.follow(
            [self._comparable(weight, own) for piece, weight, own in rows if id(piece.slot.param) in changed]
        )
        if self._is_scaled:
            self.write(MASTER, master)
        self._watch.note(bucket.params)

    def read(self, key: str) -> Tensor:
        """One of `KEYS` as a flat shard, unscaled. It may be the live tensor."""
        if key == MASTER and key not in self.tensors:
            return self._current_weights() if self._loaded_master is None else self._loaded_master
        if key in self.tensors and not self._is_scaled:
            return self.tensors[key]
        plain = self.bucket.empty(self.bucket.shard_size, self._plain_dtype).zero_()
        if key in self.tensors:
            copy(self._views[key], self.bucket.views(plain), self._scales[key])
        return plain

    def write(self, key: str, shard: Tensor) -> None:
        """The reverse of `read`. It leaves the parameters alone, and a master outranks the weights as they are now."""
        self.allocate()
        if key not in self.tensors:
            if self._is_precise:
                self._loaded_master = shard.to(self.bucket.device, self._plain_dtype, copy=True)
        elif self._is_scaled:
            self._store_scaled(key, self.bucket.views(shard.to(self.bucket.device, torch.float32).contiguous()))
        else:
            self.tensors[key].copy_(shard)
        if key == MASTER:
            self._watch.note(self.bucket.params)

    def make_home(self, home: Tensor) -> None:
        """Turns the parameters into views of `home`, so that the ranks can gather straight into them."""
        self.follow_weights()
        for slot in self.bucket.slots:
            slot.param.data = slot.within(home).copy_(slot.param)
        self._home = home
        self._watch.note(self.bucket.params)

    def prepare(self, selection: Selection) -> None:
        """Makes the state. A loaded master that has no tensor of its own now goes into the parameters."""
        self.follow_weights()
        self.allocate()
        weights, self._loaded_master = self._loaded_master, None
        if weights is not None:
            if self._has_remainders:
                weights, remainders = rounding.split(weights)
                self.tensors[REMAINDER].copy_(remainders)
            self._unpack(self.bucket.ranks.gathered(weights), selection)

    def operands(self, selection: Selection) -> Iterator[tuple[Batch, Operands]]:
        """For passes that write nothing."""
        return self._operands(selection, self._plain_views(), None)

    def update(
        self, selection: Selection, apply: Callable[[Batch, Operands], None], skip: Scalar
    ) -> Callable[[], None]:
        """Updates this rank's pieces and starts to gather the others. Returns the function that completes it."""
        bucket, ranks = self.bucket, self.bucket.ranks
        if ranks.shards == 1 and self._wire_dtype == bucket.param_dtype:
            whole, outputs = None, self._own_weights()
        else:
            whole = self._home if self._is_at_home() else bucket.empty(bucket.size, self._wire_dtype)
            assert whole is not None
            outputs = bucket.views(ranks.own_part(whole))
            if self._has_remainders and whole is not self._home:
                copy(self._own_weights(), outputs)
        state = self._plain_views()
        for batch, operands in list(self._operands(selection, state, outputs, whole is None)):
            apply(batch, operands)
        for key in self._scales:
            self._store_scaled(key, state[key], skip)
        if whole is None:
            return self._note_weights
        work = ranks.start_all_gather(whole)

        def complete() -> None:
            wait(work)
            if whole is self._home:
                torch.autograd.graph.increment_version(bucket.params)
            else:
                self._unpack(whole, selection, skip)  # a skipped update has left `whole` unwritten
            self._note_weights()

        return complete

    def _note_weights(self) -> None:
        if self._has_master:
            self._watch.note(self.bucket.params)

    def _comparable(self, weight: Tensor, master: Tensor) -> tuple[Tensor, Tensor]:
        """The weight as a cast of its master would give it, if it has not been changed."""
        if self._has_remainders:  # they round a tie away from zero
            weight = torch.where(rounding.split(master)[0] == weight, master.to(weight.dtype), weight)
        return weight.to(self._wire_dtype), master

    def _follow_cast(self) -> None:
        bucket = self.bucket
        first, *others = bucket.slots
        if other := next((slot for slot in others if slot.param.dtype != first.param.dtype), None):
            raise RuntimeError(
                f"{bucket.ranks.owner}: parameters {first.number} and {other.number} shared a dtype and a bucket, and"
                f" are now {first.param.dtype} and {other.param.dtype}; cast the model before the first backward pass"
            )
        state = {key: self.read(key) for key in KEYS} if self.tensors else {}
        bucket.param_dtype = first.param.dtype
        self._start_afresh()
        for key, value in state.items():
            self.write(key, value)
        self._watch.forget()

    def _operands(
        self, selection: Selection, state: Columns, outputs: list[Tensor] | None, are_params: bool = False
    ) -> Iterator[tuple[Batch, Operands]]:
        weights: list[Tensor] | None
        if self._has_master:
            weights, companions = state[MASTER], outputs
        elif self._has_remainders:
            weights, companions = outputs or self._own_weights(), state[REMAINDER]
        else:
            weights, companions = (outputs, None) if are_params else (self._own_weights(), outputs)
        for batch in selection.batches:

            def describe(row: int, column: int, batch: Batch = batch) -> str:
                role = _ROLES[column] if column != 1 or self._has_master else ""
                return f"{self.bucket.ranks.owner}: {role}parameter {batch.slots[row].number}"

            others = (weights, companions, *(state[key] for key in MOMENTS))
            columns = [self.gradients.of(batch), *(column and batch.of(column) for column in others)]
            yield batch, Operands(columns, range(1, 5), describe, self._has_remainders)

    def _own_weights(self) -> list[Tensor]:
        bucket = self.bucket
        if bucket.ranks.shards == 1 and len(bucket.pieces) == len(bucket.params):
            return bucket.params
        return [piece.cut_from(piece.slot.param) for piece in bucket.pieces]

    def _current_weights(self) -> Tensor:
        shard = self.bucket.empty(self.bucket.shard_size, self._plain_dtype).zero_()
        copy(self._own_weights(), self.bucket.views(shard))
        return rounding.join(shard, self.tensors[REMAINDER]) if REMAINDER in self.tensors else shard

    def _plain_views(self) -> Columns:
        if not self._is_scaled:
            return self._views
        return {key: self.bucket.views(self.read(key)) for key in KEYS}

    def _store_scaled(self, key: str, pieces: list[Tensor], skip: Scalar = 0.0) -> None:
        if not pieces:
            return
        scales = norms(pieces, maximum=True).clamp_(min=_LEAST_PEAK) / _PEAKS[self.bucket.dtypes.state]
        copy(pieces, self._views[key], scales.reciprocal(), skip)
        copy([scales], [self._scales[key]], skip=skip)

    def _is_at_home(self) -> bool:
        if self._home is None or self._home.dtype != self._wire_dtype:
            return False
        origin, width = self._home.data_ptr(), self._home.element_size()
        return all(
            slot.start == slot.stop
            or (slot.param.data_ptr() == origin + slot.start * width and slot.param.stride() == slot.strides)
            for slot in self.bucket.slots
        )

    def _unpack(self, whole: Tensor, selection: Selection, skip: Scalar = 0.0) -> None:
        copy([slot.within(whole) for slot in selection.slots], [slot.param for slot in selection.slots], skip=skip)
