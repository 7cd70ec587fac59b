from torch.nn.functional import silu

import apex._ops.swiglu  # noqa: F401
from tests.stand_ins.operands import check, read, stand_in, write


@stand_in
def swiglu_forward(gate, up, output):
    check(gate.numel(), gate=gate)
    check(gate.numel(), gate.dtype, up=up, output=output)
    write(output, silu(read(gate, -1)) * read(up, -1))


@stand_in
def swiglu_backward(gate, up, grad_output, grad_gate, grad_up, output):
    check(gate.numel(), gate=gate)
    check(gate.numel(), gate.dtype, up=up, grad_output=grad_output, grad_gate=grad_gate, grad_up=grad_up, output=output)
    gate, up, grad = read(gate, -1), read(up, -1), read(grad_output, -1)
    write(grad_gate, grad * up * gate.sigmoid() * (1 + gate * (-gate).sigmoid()))
    write(grad_up, grad * silu(gate))
    write(output, silu(gate) * up)
