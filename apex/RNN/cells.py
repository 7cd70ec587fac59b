"""The cells that torch lacks: an LSTM with a projected state, and the multiplicative LSTM."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from apex.RNN.RNNBackend import RNNCell


def _elman_cell(
    activation: Callable[[Tensor], Tensor],
    input: Tensor,
    hidden: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
) -> Tensor:
    """torch's own cell does the same, but in some versions refuses a projected state."""
    return activation(functional.linear(input, w_ih, b_ih) + functional.linear(hidden, w_hh, b_hh))


def _lstm_cell(
    input: Tensor, hidden: Sequence[Tensor], w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None, b_hh: Tensor | None
) -> tuple[Tensor, Tensor]:
    h, c = hidden
    if 4 * w_hh.shape[1] == w_hh.shape[0]:  # torch's cell, which is fused on a GPU, needs states of one width
        return torch.lstm_cell(input, (h, c), w_ih, w_hh, b_ih, b_hh)
    gates = functional.linear(input, w_ih, b_ih) + functional.linear(h, w_hh, b_hh)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    c = keep.sigmoid() * c + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * c.tanh(), c


class mLSTMRNNCell(RNNCell):
    """An LSTM whose gates see (w_mih·x) ⊙ (w_mhh·h) in place of h."""

    def __init__(self, input_size: int, hidden_size: int, bias: bool = False, output_size: int | None = None) -> None:
        super().__init__(4, input_size, hidden_size, _lstm_cell, 2, bias, output_size)
        self.w_mih = self._drawn(self.output_size, input_size)
        self.w_mhh = self._drawn(self.output_size, self.output_size)

    def new_like(self, new_input_size: int | None = None) -> "mLSTMRNNCell":
        inputs = self.input_size if new_input_size is None else new_input_size
        return type(self)(inputs, self.hidden_size, self.bias, self.output_size)

    def _step(self, input: Tensor) -> Sequence[Tensor]:
        h, c = self.hidden
        mixed = functional.linear(input, self.w_mih) * functional.linear(h, self.w_mhh)
        return self.cell(input, [mixed, c], self.w_ih, self.w_hh, b_ih=self.b_ih, b_hh=self.b_hh)
