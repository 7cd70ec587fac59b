"""The joint and the loss of an RNN transducer.

Sample b has a lattice of cells (t, u). Padded, all lattices are [T, U]. Packed, each sample's own cells are rows of a
2-D tensor, t-major, and ``batch_offset`` is the cumulative sum of the samples' numbers of cells.
"""

import torch
from torch import Tensor, nn

from apex._ops import indices
from apex._ops.transducer import joint, loss
from apex._ops.transducer.layout import Layout, integers, row_is_cell


class TransducerJoint(nn.Module):
    """Adds the encoder's output at each frame to the predictor's at each position, then applies ReLU and dropout.

    ``opt`` and ``fwd_tile_size`` are tuning hints, and have no effect. With ``probe_mask``, each call that applies ReLU
    or dropout appends to ``mask_probe`` a uint8 mask of the elements that survived.
    """

    def __init__(
        self,
        pack_output: bool = False,
        relu: bool = False,
        dropout: bool = False,
        opt: int = 1,
        fwd_tile_size: int = 4,
        dropout_prob: float = 0,
        probe_mask: bool = False,
    ) -> None:
        super().__init__()
        self.pack_output, self.relu, self.dropout, self.dropout_prob = pack_output, relu, dropout, dropout_prob
        self.opt, self.fwd_tile_size = opt, fwd_tile_size
        self.mask_probe: list[Tensor] | None = [] if probe_mask and (relu or dropout) else None

    def forward(
        self,
        f: Tensor,
        g: Tensor,
        f_len: Tensor,
        g_len: Tensor,
        batch_offset: Tensor | None = None,
        packed_batch: int = 0,
    ) -> Tensor:
        """From f [B, T, H] and g [B, U, H] to [B, T, U, H] or [packed_batch, H], with -1 wherever there is no cell."""
        _check_joint(f, g)
        frames, positions = integers("TransducerJoint", f, f_len=f_len, g_len=g_len)
        ends, packed_rows = None, 0
        if self.pack_output:
            if batch_offset is None or packed_batch <= 0:
                raise RuntimeError(
                    "TransducerJoint: to pack, pass batch_offset = cumsum(f_len * g_len) and its last entry as "
                    f"packed_batch, not {batch_offset} and {packed_batch}"
                )
            (ends,), packed_rows = integers("TransducerJoint", f, batch_offset=batch_offset), _size(packed_batch)
        layout = Layout(frames, positions, ends, f.shape[1], g.shape[1])

        keep, scale = None, 1.0
        if self.dropout and self.training:
            if not 0 <= self.dropout_prob <= 1:
                raise ValueError(f"TransducerJoint: dropout_prob is {self.dropout_prob}; it must lie between 0 and 1")
            kept_share = 1.0 - self.dropout_prob
            keep = f.new_empty(joint.output_shape(f, layout, packed_rows), dtype=torch.bool).bernoulli_(kept_share)
            scale = 1 / kept_share if kept_share else 0.0
        output = joint.joint(f, g, layout, packed_rows, bool(self.relu), keep, scale)

        if self.mask_probe is not None and self.relu:
            self.mask_probe.append((output > 0).byte())
        elif self.mask_probe is not None and keep is not None:
            self.mask_probe.append((keep & row_is_cell(layout, packed_rows).unsqueeze(-1)).byte())
        return output


class TransducerLoss(nn.Module):
    """Minus the log-probability of each sample's labels, summed over all their alignments with its frames.

    ``fuse_softmax_backward`` and ``opt`` are tuning hints, and have no effect.
    """

    def __init__(self, fuse_softmax_backward: bool = True, opt: int = 1, packed_input: bool = False) -> None:
        super().__init__()
        self.fuse_softmax_backward, self.opt, self.packed_input = fuse_softmax_backward, opt, packed_input

    def forward(
        self,
        x: Tensor,
        label: Tensor,
        f_len: Tensor,
        y_len: Tensor,
        blank_idx: int,
        batch_offset: Tensor | None = None,
        max_f_len: int | None = None,
        debug_list: list[Tensor] | None = None,
    ) -> Tensor:
        """From raw logits [B, T, U, V] or packed [N, V], and labels [B, U - 1], to losses [B] in the logits' dtype.

        An empty ``debug_list`` receives the lattices of α and β.
        """
        _check_loss(x, label, blank_idx, self.packed_input)
        frames, labelled = integers("TransducerLoss", label, f_len=f_len, y_len=y_len)
        ends, max_frames = None, x.shape[1]
        if self.packed_input:
            if batch_offset is None or max_f_len is None or max_f_len <= 0:
                raise RuntimeError(
                    "TransducerLoss: with packed input, pass batch_offset = cumsum(f_len * (y_len + 1)) and the "
                    f"greatest f_len as max_f_len, not {batch_offset} and {max_f_len}"
                )
            (ends,), max_frames = integers("TransducerLoss", label, batch_offset=batch_offset), _size(max_f_len)
        layout = Layout(frames, labelled + 1, ends, max_frames, label.shape[1] + 1)
        with_paths = debug_list is not None and not debug_list
        losses, paths = loss.loss(x, label.long().contiguous(), layout, blank_idx, with_paths)
        if debug_list is not None:
            debug_list += paths
        return losses


def _size(size: int) -> int:
    """Callers pass ``batch_offset[-1]`` and ``f_len.max()`` as they are, too."""
    return int(size) if isinstance(size, Tensor) and not torch.jit.is_tracing() else size


def _check_joint(f: Tensor, g: Tensor) -> None:
    if f.dim() != 3 or g.dim() != 3 or (not torch.jit.is_tracing() and f.shape[::2] != g.shape[::2]):
        raise RuntimeError(
            f"TransducerJoint takes f [B, T, H] and g [B, U, H], not {list(f.shape)} and {list(g.shape)}"
        )
    if f.dtype != g.dtype or f.device != g.device or not f.is_floating_point():
        raise RuntimeError(
            f"TransducerJoint: f is {f.dtype} on {f.device} and g is {g.dtype} on {g.device}; "
            "give both one floating dtype and one device"
        )


def _check_loss(x: Tensor, label: Tensor, blank_idx: int, packed: bool) -> None:
    indices.check_integers("TransducerLoss", x.device, label=label)
    if not x.is_floating_point():
        raise RuntimeError(f"TransducerLoss: x is {x.dtype}; pass floating logits")
    if torch.jit.is_tracing():
        return
    fits = label.dim() == 2 and x.dim() == (2 if packed else 4)
    if not fits or not (packed or (x.shape[1] > 0 and label.shape == (x.shape[0], x.shape[2] - 1))):
        expected = "packed x [N, V]" if packed else "x [B, T, U, V], with T > 0,"
        raise RuntimeError(
            f"TransducerLoss takes {expected} and label [B, U - 1], not {list(x.shape)} and {list(label.shape)}"
        )
    if not 0 <= blank_idx < x.shape[-1]:
        raise RuntimeError(f"TransducerLoss: blank_idx is {blank_idx}; it must lie between 0 and {x.shape[-1] - 1}")
