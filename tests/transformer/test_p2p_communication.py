import itertools

import pytest
import torch
import torch.distributed as dist

from apex.transformer.pipeline_parallel import p2p_communication as p2p
from tests.transformer.support import run


def check_exchanges(device, rows):
    rank, size = dist.get_rank(), dist.get_world_size()
    previous, following = (rank - 1) % size, (rank + 1) % size

    def message(sender, way):
        return ((torch.arange(3.0 * rows, device=device) % 7).view(3, rows).t() + 10 * sender) * way

    def check(received, sender, way, expected=True):
        if not expected:
            assert received is None
            return
        tensor = received.get() if options["async_comm"] else received
        assert (tensor.is_leaf, tensor.requires_grad, tensor.dtype) == (True, True, options["dtype"] or torch.float32)
        assert torch.equal(tensor.float(), message(sender, way))

    output, grad = message(rank, 1), message(rank, -1)
    for lazy, dtype in itertools.product([False, True], [None, torch.bfloat16]):
        options = {"tensor_shape": (rows, 3), "async_comm": lazy, "dtype": dtype}
        check(p2p.recv_forward(**options), previous, 1, rank > 0)
        p2p.send_forward(output, **options)
        check(p2p.recv_backward(**options), following, -1, rank < size - 1)
        p2p.send_backward(grad, **options)
        check(p2p.send_forward_recv_backward(output, **options), following, -1, rank < size - 1)
        check(p2p.send_backward_recv_forward(grad, **options), previous, 1, rank > 0)

        check(p2p.send_forward_recv_forward(output, True, **options), previous, 1)
        check(p2p.send_backward_recv_backward(grad, True, **options), following, -1)
        ahead, behind = p2p.send_forward_backward_recv_forward_backward(output, grad, True, True, **options)
        check(ahead, previous, 1)
        check(behind, following, -1)

        options["overlap_p2p_comm"] = True
        ahead, first_handles = p2p.send_forward_recv_forward(output, True, **options)
        behind, second_handles = p2p.send_backward_recv_backward(grad, True, **options)
        for handle in first_handles + second_handles:
            handle.wait()
        check(ahead, previous, 1)
        check(behind, following, -1)
        assert p2p.send_forward_backward_recv_forward_backward(None, None, False, False, **options) == (None,) * 3
    with pytest.raises(RuntimeError, match="tensor_shape is None"):
        p2p.send_forward_recv_forward(output, True, None)
    with pytest.raises(RuntimeError, match="pass dtype at both ends"):
        p2p.send_forward_recv_forward(output.half(), True, (rows, 3))
    options = {"tensor_shape": (rows, 3), "async_comm": False, "dtype": torch.half}
    check(p2p.recv_forward(**options), previous, 1, rank > 0)
    if rank < size - 1:
        with pytest.warns(RuntimeWarning, match="pass dtype at both ends"):
            p2p.send_forward(output.half())


@pytest.mark.parametrize(("stages", "rows"), [(1, 2), (2, 2), (3, 2), (2, 2**19), (3, 2**19)])
def test_exchanges(processes, device, stages, rows):
    if rows > 2 and device.type == "cpu":
        pytest.skip("only NCCL treats large messages differently")
    run(processes, check_exchanges, device, rows, pipeline=stages, device=device)
