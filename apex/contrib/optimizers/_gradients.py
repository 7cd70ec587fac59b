"""One bucket's gradients, from autograd's tensors to this rank's shard of their sum."""

import torch
from torch import Tensor

from apex import _torch
from apex._ops.multi_tensor.table import Scalar
from apex.contrib.optimizers._buckets import Batch, Bucket, Slot, copy


class Gradients:
    """Autograd's tensors are held as they come, and packed in one launch when the bucket is sent.

    A second gradient for a parameter moves them all to a flat buffer, to add up in the dtype of the reduction. On a
    single rank nothing is sent, and the update reads them wherever they lie.

    With `keeps_buffer` the flat buffer is permanent and holds this rank's whole sum, which callers may add to. Each
    reduction then replaces the shard instead of adding to it.
    """

    def __init__(self, bucket: Bucket, keeps_buffer: bool) -> None:
        self.bucket, self.keeps_buffer = bucket, keeps_buffer
        self._dtype = bucket.dtypes.grad_sync
        self._exact_dtypes = {bucket.param_dtype} if _holds(self._dtype, bucket.param_dtype) else set()
        self._held: dict[Slot, Tensor] = {}
        self._buffer: Tensor | None = None
        self._views: dict[Slot, Tensor] = {}
        self._shard: Tensor | None = None
        self._has_news, self._version_sent = False, 0
        #: Once a caller has a view of the buffer: the same memory as 64-bit words, and their sum when it was sent.
        self._words: Tensor | None = None
        self._checksum: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.bucket.device

    @property
    def has_news(self) -> bool:
        """Whether anything has been added since `mark_sent`."""
        return self._has_news or (self._buffer is not None and _torch.version(self._buffer) != self._version_sent)

    def mark_sent(self) -> None:
        self._has_news, self._version_sent = False, 0 if self._buffer is None else _torch.version(self._buffer)

    def lend(self, slot: Slot) -> Tensor:
        """`view`, for a caller who may write to it in ways that torch does not count, as collectives do."""
        view = self.view(slot)
        if self._words is None and self.bucket.ranks.size > 1:
            self._words = view.new_empty(0, dtype=torch.int64).set_(view.untyped_storage())
            self._checksum = self._words.sum()
        return view

    def differs_from_sent(self) -> Tensor | None:
        """On the device, whether a lent buffer has changed since it was sent. None if that cannot be."""
        return None if self._words is None or self._checksum is None else self._words.sum() != self._checksum

    def view(self, slot: Slot) -> Tensor:
        """The parameter's span of the flat buffer."""
        if self._buffer is None:
            size = self.bucket.size
            self._buffer = self.bucket.empty(size + -size % 4, self._dtype).zero_()[:size]  # whole 64-bit words
            self._views = {slot: slot.within(self._buffer) for slot in self.bucket.slots}
            copy(list(self._held.values()), [self._views[slot] for slot in self._held])
            self._held = {}
        return self._views[slot]

    def is_view(self, slot: Slot, grad: Tensor | None) -> bool:
        return grad is not None and grad is self._views.get(slot)

    def add(self, slot: Slot, grad: Tensor) -> None:
        self._has_news = True
        if grad.requires_grad or grad.is_sparse:
            grad = grad.detach().to_dense()
        if self.keeps_buffer or self._views or slot in self._held:
            view = self.view(slot)
            if grad.data_ptr() != view.data_ptr():  # else autograd has added it in place
                view.add_(grad)
        else:
            self._held[slot] = grad if grad.dtype in self._exact_dtypes else grad.to(self._dtype)

    def unsent(self) -> list[Tensor]:
        return list(self._held.values()) if self._buffer is None else [self._buffer]

    def pack(self, factor: Scalar) -> Tensor:
        """Hands over what is to be reduced, times `factor`. Dividing first keeps a 16-bit sum from overflowing."""
        bucket, buffer = self.bucket, self._buffer
        if buffer is None:
            packed = bucket.empty(bucket.size, self._dtype)
            if len(self._held) < len(bucket.slots):
                packed.zero_()
            copy(list(self._held.values()), [slot.within(packed) for slot in self._held], factor)
        else:
            packed = torch.empty_like(buffer) if self.keeps_buffer else buffer
            copy([buffer], [packed], factor)
            self._checksum = None if self._words is None else self._words.sum()
        self._drop_local()
        self.mark_sent()
        return packed

    def receive(self, shard: Tensor) -> None:
        self._shard = shard if self._shard is None or self.keeps_buffer else self._shard.add_(shard)

    def of(self, batch: Batch) -> list[Tensor]:
        """The reduced gradient of each piece."""
        if self.bucket.ranks.size > 1:
            if self._shard is None:
                self._shard = self.bucket.empty(self.bucket.shard_size, self._dtype).zero_()
            return [piece.within(self._shard) for piece in batch.pieces]
        tensors = self._views or self._held
        try:
            return list(map(tensors.__getitem__, batch.slots))
        except KeyError:
            return [tensors[slot] if slot in tensors else torch.zeros_like(slot.param) for slot in batch.slots]

    def clear(self) -> None:
        self._drop_local()
        self._shard = self._checksum = None
        self.bucket.thawed.clear()
        if self._buffer is not None:
            self._buffer.zero_()
        self.mark_sent()

    def forget(self, slots: set[Slot]) -> None:
        """`clear`, for some of the parameters."""
        self.bucket.thawed -= slots
        for slot in slots:
            self._held.pop(slot, None)
            if slot in self._views:
                self._views[slot].zero_()
        if self._shard is not None:
            for piece in self.bucket.pieces:
                if piece.slot in slots:
                    piece.within(self._shard).zero_()

    def _drop_local(self) -> None:
        self._held = {}
        if not self.keeps_buffer:
            self._buffer, self._views = None, {}


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return torch.promote_types(wide, narrow) == wide
