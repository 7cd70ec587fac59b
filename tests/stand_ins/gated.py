import apex._ops.gated  # noqa: F401
from tests.stand_ins.activation import slope, value
from tests.stand_ins.operands import check, read, require, stand_in, write


def _halves(like, first, up, gate_last):
    """Views of the gate and the value, or of their gradients."""
    check(like.numel(), like.dtype, first=first, up=up)
    if up is not None:
        return first.view(like.shape), up.view(like.shape)
    require(like.dim() > 0 and like.shape[-1] % 2 == 0, "rows of two halves")
    return first.view(like.shape).tensor_split(2, -1)[:: -1 if gate_last else 1]


@stand_in
def gated_forward(first, up, activation, gate_last, output):
    gate, gated = map(read, _halves(first, first, up, gate_last))
    check(gate.numel(), first.dtype, output=output)
    write(output, value(activation, gate) * gated)


@stand_in(updates=["output"])
def gated_backward(first, up, activation, gate_last, grad_output, grad_first, grad_up, output):
    require((up is None) == (grad_up is None), "grad_up exactly if there is up")
    require(grad_output is not None or output is not None, "a gradient")
    gate, gated = map(read, _halves(first, first, up, gate_last))
    check(gate.numel(), first.dtype, grad_output=grad_output, output=output)
    grad, activated = read(output if grad_output is None else grad_output, *gate.shape), value(activation, gate)
    of_gate, of_value = _halves(first, grad_first, grad_up, gate_last)
    write(of_gate, grad * gated * slope(activation, gate))
    write(of_value, grad * activated)
    write(output, activated * gated)
