"""A cell that remembers its state, a stack of cells, and two stacks that run in opposite directions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class RNNCell(nn.Module):
    """One time step of ``cell(input, hidden, w_ih, w_hh, b_ih=, b_hh=)``.

    `hidden` holds the states, with their graph, from call to call. If `output_size` differs from `hidden_size`,
    `w_ho` projects the first state.
    """

    def __init__(
        self,
        gate_multiplier: int,
        input_size: int,
        hidden_size: int,
        cell: Callable[..., Any],
        n_hidden_states: int = 2,
        bias: bool = False,
        output_size: int | None = None,
    ) -> None:
        super().__init__()
        output_size = hidden_size if output_size is None else output_size
        if min(hidden_size, output_size) < 1:
            raise ValueError(f"apex.RNN: hidden_size {hidden_size} and output_size {output_size} must be positive")
        self.gate_multiplier = gate_multiplier
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.cell = cell
        self.n_hidden_states = n_hidden_states
        self.bias = bias
        self.output_size = output_size
        self.hidden: list[Any] = [None] * n_hidden_states

        gates = gate_multiplier * hidden_size
        self.w_ih = self._drawn(gates, input_size)
        self.w_hh = self._drawn(gates, output_size)
        if output_size != hidden_size:
            self.w_ho = self._drawn(output_size, hidden_size)
        self.b_ih = self._drawn(gates) if bias else None
        self.b_hh = self._drawn(gates) if bias else None

    def _drawn(self, *shape: int) -> nn.Parameter:
        return nn.Parameter(self._draw(torch.empty(shape)))

    def _draw(self, tensor: Tensor) -> Tensor:
        bound = self.hidden_size**-0.5
        return nn.init.uniform_(tensor, -bound, bound)

    def new_like(self, new_input_size: int | None = None) -> "RNNCell":
        """A fresh cell with the same settings, but for the input size if one is given."""
        inputs = self.input_size if new_input_size is None else new_input_size
        return type(self)(
            self.gate_multiplier, inputs, self.hidden_size, self.cell, self.n_hidden_states, self.bias, self.output_size
        )

    def reset_parameters(self, gain: float = 1) -> None:
        """Draws every parameter uniformly in ±1/√hidden_size. As upstream, `gain` is not read."""
        for param in self.parameters():
            self._draw(param)

    def init_hidden(self, bsz: int) -> None:
        """Starts from zeros if there is no state for this batch size. A kept state follows the weights' device."""
        widths = [self.output_size] + [self.hidden_size] * (self.n_hidden_states - 1)
        self.hidden = [
            self.w_hh.new_zeros(bsz, width) if state is None or state.shape[0] != bsz else state.to(self.w_hh)
            for state, width in zip(self.hidden, widths, strict=True)
        ]

    def reset_hidden(self, bsz: int) -> None:
        """Starts from zeros."""
        self.hidden = [None] * self.n_hidden_states
        self.init_hidden(bsz)

    def detach_hidden(self) -> None:
        """Keeps the state and cuts its graph."""
        if any(state is None for state in self.hidden):
            raise RuntimeError("apex.RNN: there is no state to detach yet; call forward or init_hidden first")
        self.hidden = [state.detach() for state in self.hidden]

    def forward(self, input: Tensor) -> tuple[Tensor, ...]:
        """Takes [batch, input_size], and returns the new states."""
        if not torch.jit.is_tracing() and (input.dim() != 2 or input.shape[1] != self.input_size):
            raise RuntimeError(f"apex.RNN: one step's input is {tuple(input.shape)}; pass [batch, {self.input_size}]")
        self.init_hidden(input.shape[0])
        stepped = self._step(input)
        states = [stepped] if isinstance(stepped, Tensor) else list(stepped)
        if self.output_size != self.hidden_size:
            states[0] = functional.linear(states[0], self.w_ho)
        self.hidden = states
        return tuple(states)

    def _step(self, input: Tensor) -> Tensor | Sequence[Tensor]:
        hidden = self.hidden[0] if self.n_hidden_states == 1 else self.hidden
        return self.cell(input, hidden, self.w_ih, self.w_hh, b_ih=self.b_ih, b_hh=self.b_hh)

    def __getstate__(self) -> dict[str, Any]:
        # A tensor with a graph cannot be copied.
        hidden = [None if state is None else state.detach() for state in self.hidden]
        return {**super().__getstate__(), "hidden": hidden}


class _Group(nn.Module):
    """Passes the calls that manage state on to every member of `rnns`."""

    rnns: Any

    def reset_parameters(self) -> None:
        for member in self.rnns:
            member.reset_parameters()

    def init_hidden(self, bsz: int) -> None:
        for member in self.rnns:
            member.init_hidden(bsz)

    def detach_hidden(self) -> None:
        for member in self.rnns:
            member.detach_hidden()

    def reset_hidden(self, bsz: int) -> None:
        for member in self.rnns:
            member.reset_hidden(bsz)

    def init_inference(self, bsz: int) -> None:
        self.reset_hidden(bsz)


class stackedRNN(_Group):
    """Layers of cells, from a first cell or a list of `num_layers`. `dropout` acts between them, as in `nn.LSTM`."""

    def __init__(
        self,
        inputRNN: RNNCell | Sequence[RNNCell],
        num_layers: int = 1,
        dropout: float = 0,
        *,
        batch_first: bool = False,
    ) -> None:
        super().__init__()
        if num_layers < 1 or not 0 <= dropout <= 1:
            raise ValueError(f"apex.RNN: num_layers {num_layers} must be positive, and dropout {dropout} from 0 to 1")
        if isinstance(inputRNN, RNNCell):
            inputRNN = [inputRNN, *(inputRNN.new_like(inputRNN.output_size) for _ in range(num_layers - 1))]
        if len(inputRNN) != num_layers:
            raise ValueError(f"apex.RNN: got {len(inputRNN)} cells for num_layers={num_layers}; give one per layer")
        self.dropout = dropout
        self.batch_first = batch_first
        self.rnns = nn.ModuleList(inputRNN)

    def forward(self, input: Tensor, collect_hidden: bool = False, reverse: bool = False) -> tuple[Tensor, list[Any]]:
        """Returns the output in time order, and per state [layers, batch, width] or a list of those over time."""
        if input.dim() != 3:
            layout = "batch, time" if self.batch_first else "time, batch"
            raise RuntimeError(f"apex.RNN: the input is {tuple(input.shape)}; pass [{layout}, input_size]")
        time = int(self.batch_first)
        self.init_hidden(input.shape[1 - time])
        frames = input.unbind(time)
        outputs, history = [], []
        for frame in frames[::-1] if reverse else frames:
            for layer, cell in enumerate(self.rnns):
                dropped = functional.dropout(frame, self.dropout, self.training) if layer and self.dropout else frame
                frame = cell(dropped)[0]
            outputs.append(frame)
            if collect_hidden:
                history.append(self._states())
        if reverse:
            outputs.reverse()
            history.reverse()
        last = self.rnns[-1]
        output = torch.stack(outputs, time) if outputs else input.new_zeros(*input.shape[:2], last.output_size)
        if collect_hidden:
            return output, [[states[kind] for states in history] for kind in range(last.n_hidden_states)]
        return output, self._states()

    def _states(self) -> list[Any]:
        """Per state, the layers stacked; a list of them where a caller's cells differ in width."""
        kinds = zip(*(cell.hidden for cell in self.rnns), strict=True)
        return [
            torch.stack(kind) if all(each.shape == kind[0].shape for each in kind) else list(kind) for kind in kinds
        ]


class bidirectionalRNN(_Group):
    """Two independent stacks. Unlike in `nn.LSTM`, only their last layers' outputs are joined."""

    def __init__(
        self,
        inputRNN: RNNCell | Sequence[RNNCell],
        num_layers: int = 1,
        dropout: float = 0,
        *,
        batch_first: bool = False,
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.fwd = stackedRNN(inputRNN, num_layers, dropout, batch_first=batch_first)
        cells = [cell.new_like() for cell in self.fwd.rnns]
        self.bckwrd = stackedRNN(cells, num_layers, dropout, batch_first=batch_first)
        self.rnns = nn.ModuleList([self.fwd, self.bckwrd])  # checkpoints hold each tensor under both names

    def forward(self, input: Tensor, collect_hidden: bool = False) -> tuple[Tensor, list[Any]]:
        """As a stack's, with the two directions side by side in the last dimension."""
        output, hidden = _joined(self.fwd(input, collect_hidden), self.bckwrd(input, collect_hidden, reverse=True))
        return output, hidden


def _joined(first: Any, second: Any) -> Any:
    if isinstance(first, Tensor):
        return torch.cat([first, second], -1)
    return [_joined(*pair) for pair in zip(first, second, strict=True)]
