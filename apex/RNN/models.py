"""The five kinds of recurrent layer. Arguments are `nn.LSTM`'s, and `output_size` is its `proj_size`."""

from functools import partial

import torch

from apex.RNN.cells import _elman_cell, _lstm_cell, mLSTMRNNCell
from apex.RNN.RNNBackend import RNNCell, bidirectionalRNN, stackedRNN


def _layers(
    cell: RNNCell, num_layers: int, batch_first: bool, dropout: float, bidirectional: bool
) -> stackedRNN | bidirectionalRNN:
    return (bidirectionalRNN if bidirectional else stackedRNN)(cell, num_layers, dropout, batch_first=batch_first)


def LSTM(
    input_size: int,
    hidden_size: int,
    num_layers: int,
    bias: bool = True,
    batch_first: bool = False,
    dropout: float = 0,
    bidirectional: bool = False,
    output_size: int | None = None,
) -> stackedRNN | bidirectionalRNN:
    """Long short-term memory."""
    cell = RNNCell(4, input_size, hidden_size, _lstm_cell, 2, bias, output_size)
    return _layers(cell, num_layers, batch_first, dropout, bidirectional)


def GRU(
    input_size: int,
    hidden_size: int,
    num_layers: int,
    bias: bool = True,
    batch_first: bool = False,
    dropout: float = 0,
    bidirectional: bool = False,
    output_size: int | None = None,
) -> stackedRNN | bidirectionalRNN:
    """Gated recurrent units."""
    if output_size not in (None, hidden_size):
        raise ValueError(
            f"apex.RNN: a GRU cannot project its state to output_size={output_size}; add a Linear after it"
        )
    cell = RNNCell(3, input_size, hidden_size, torch.gru_cell, 1, bias, output_size)
    return _layers(cell, num_layers, batch_first, dropout, bidirectional)


def ReLU(
    input_size: int,
    hidden_size: int,
    num_layers: int,
    bias: bool = True,
    batch_first: bool = False,
    dropout: float = 0,
    bidirectional: bool = False,
    output_size: int | None = None,
) -> stackedRNN | bidirectionalRNN:
    """Elman's network with ReLU."""
    cell = RNNCell(1, input_size, hidden_size, partial(_elman_cell, torch.relu), 1, bias, output_size)
    return _layers(cell, num_layers, batch_first, dropout, bidirectional)


def Tanh(
    input_size: int,
    hidden_size: int,
    num_layers: int,
    bias: bool = True,
    batch_first: bool = False,
    dropout: float = 0,
    bidirectional: bool = False,
    output_size: int | None = None,
) -> stackedRNN | bidirectionalRNN:
    """Elman's network with tanh."""
    cell = RNNCell(1, input_size, hidden_size, partial(_elman_cell, torch.tanh), 1, bias, output_size)
    return _layers(cell, num_layers, batch_first, dropout, bidirectional)


def mLSTM(
    input_size: int,
    hidden_size: int,
    num_layers: int,
    bias: bool = True,
    batch_first: bool = False,
    dropout: float = 0,
    bidirectional: bool = False,
    output_size: int | None = None,
) -> stackedRNN | bidirectionalRNN:
    """Multiplicative long short-term memory."""
    cell = mLSTMRNNCell(input_size, hidden_size, bias, output_size)
    return _layers(cell, num_layers, batch_first, dropout, bidirectional)
