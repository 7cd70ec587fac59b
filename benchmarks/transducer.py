"""The transducer's loss against torchaudio's, and its joint against eager torch. Lengths vary by up to a quarter."""

from collections.abc import Callable

import torch
from torch import Tensor

from apex.contrib.transducer import TransducerJoint, TransducerLoss
from benchmarks.measure import check_target, copy_bandwidth, device_time, markdown_table
from benchmarks.versus import dtype_name, main, training_step

LOSSES = [  # B, T, U, V
    ((16, 250, 60, 1024), torch.float16),
    ((16, 250, 60, 1024), torch.float32),
    ((16, 250, 60, 1025), torch.float16),
    ((32, 400, 150, 29), torch.float32),
]
JOINTS = [((16, 250, 60, 640), torch.float16)]  # B, T, U, H
DROPOUT = 0.2


def lengths(batch: int, most: int) -> Tensor:
    return torch.linspace(most, most * 0.75, batch, device="cuda").round().int()


def baseline(x: Tensor, labels: Tensor, f_len: Tensor, y_len: Tensor) -> tuple[str, Callable[[], Tensor]]:
    """torchaudio's loss; without it, the log-softmax with which any loss in eager torch begins."""
    try:
        from torchaudio.functional import rnnt_loss  # type: ignore[import-not-found]

        rnnt_loss(x, labels, f_len, y_len, blank=0, reduction="none")
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        print(f"torchaudio's rnnt_loss is not available: {error}")
        return "log_softmax alone", lambda: x.log_softmax(-1, dtype=torch.float32)
    return "torchaudio", lambda: rnnt_loss(x, labels, f_len, y_len, blank=0, reduction="none")


def loss_row(shape: tuple[int, ...], dtype: torch.dtype) -> list[str]:
    batch, frames, positions, classes = shape
    x = torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True)
    labels = torch.randint(1, classes, (batch, positions - 1), device="cuda", dtype=torch.int32)
    rest = (labels, lengths(batch, frames), lengths(batch, positions - 1))
    ends = (rest[1] * (rest[2] + 1)).cumsum(0)
    rows = torch.randn(int(ends[-1]), classes, device="cuda", dtype=dtype, requires_grad=True)
    padded_loss, packed_loss = TransducerLoss(), TransducerLoss(packed_input=True)

    floor = (2 * rows.nbytes + x.nbytes) / copy_bandwidth()
    padded = device_time(training_step(lambda: padded_loss(x, *rest, 0), [x]))
    packed = device_time(training_step(lambda: packed_loss(rows, *rest, 0, ends, frames), [rows]))
    peer, peer_loss = baseline(x, *rest)
    theirs = device_time(training_step(peer_loss, [x]), repeats=5)
    times = (f"{time:.0f}" for time in (floor, padded, packed, theirs))
    name = f"{'×'.join(map(str, shape))}, {dtype_name(dtype)}"
    check_target(f"{name}: 2× {peer}", theirs >= 2 * padded)
    return [name, *times, peer, f"{theirs / padded:.1f}×"]


def joint_row(shape: tuple[int, ...], dtype: torch.dtype, dropout: float) -> list[str]:
    batch, frames, positions, width = shape
    f, g = (torch.randn(batch, n, width, device="cuda", dtype=dtype, requires_grad=True) for n in (frames, positions))
    f_len, g_len = lengths(batch, frames), lengths(batch, positions)
    ends = (f_len * g_len).cumsum(0)
    rest = (f_len, g_len, ends, int(ends[-1]))
    padded, packed = (TransducerJoint(pack, True, dropout > 0, dropout_prob=dropout) for pack in (False, True))
    functions = (
        lambda: padded(f, g, *rest),
        lambda: packed(f, g, *rest),
        lambda: torch.nn.functional.dropout((f[:, :, None] + g[:, None]).relu(), dropout),
    )
    name = f"{'×'.join(map(str, shape))}, {dtype_name(dtype)}, ReLU, dropout {dropout}"
    return [name, *(f"{device_time(training_step(function, [f, g])):.0f}" for function in functions)]


def losses() -> str:
    header = ["Loss, B×T×U×V", "Floor", "apex", "apex, packed", "Baseline", "which is", "Speed-up"]
    return markdown_table(header, [loss_row(*case) for case in LOSSES])


def joints() -> str:
    rows = [joint_row(*case, dropout) for case in JOINTS for dropout in (0, DROPOUT)]
    return markdown_table(["Joint, B×T×U×H", "apex", "apex, packed", "torch"], rows)


if __name__ == "__main__":
    main("transducer", "Transducer", losses, joints)
