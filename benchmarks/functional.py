"""The gated activations, and rotary embeddings with and without a QK-norm. The floor leaves the tables out."""

from collections.abc import Callable, Iterator

from torch import Tensor
from torch.nn import functional as torch_functional

from apex import functional
from benchmarks.compare import Case, main
from benchmarks.rotary import activation, angles, rotate

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": torch_functional.silu,
    "gelu": torch_functional.gelu,
    "gelu_tanh": lambda x: torch_functional.gelu(x, approximate="tanh"),
}


def gated(rows: int, width: int, name: str, compile: bool = False) -> Case:
    def eager(merged: Tensor) -> Tensor:
        gate, up = merged.chunk(2, -1)
        return ACTIVATIONS[name](gate) * up

    return Case(
        f"gated {name}, {rows}×(2·{width})",
        activation(rows, 2 * width),
        (1.5, 4),
        lambda merged: functional.gated_activation(merged, activation=name),  # type: ignore[arg-type]
        eager,
        compile=compile,
    )


def rotary(heads: tuple[int, int], channels: int, width: int, has_norm: bool, compile: bool = False) -> Case:
    batch, positions = 8, 2048
    freqs = angles(positions, width)[:, 0, 0]
    cos, sin = freqs.cos().bfloat16(), freqs.sin().bfloat16()
    keys = activation(batch, positions, heads[1], channels).requires_grad_()
    weights = [activation(channels).requires_grad_() for _ in range(2 * has_norm)]

    def ours(queries: Tensor) -> tuple[Tensor, Tensor | None]:
        function = functional.qk_norm_rotary_embedding if has_norm else functional.rotary_embedding
        return function(queries, keys, cos, sin, *weights, layout="bshd", rotary_dim=width)

    def eager(queries: Tensor) -> tuple[Tensor, ...]:
        inputs = [queries, keys]
        if has_norm:
            inputs = [torch_functional.rms_norm(x, (channels,), w, 1e-6) for x, w in zip(inputs, weights, strict=True)]
        return tuple(rotate(x, cos[:, None], sin[:, None]) for x in inputs)

    both = sum(heads) / heads[0]
    return Case(
        f"{'QK-norm and ' * has_norm}rotary, {batch}×{positions}×({heads[0]} + {heads[1]})×{channels}, r = {width}",
        activation(batch, positions, heads[0], channels),
        (2 * both, (4 + has_norm) * both),
        ours,
        eager,
        parameters=[keys, *weights],
        compile=compile,
    )


def cases() -> Iterator[Case]:
    yield gated(8192, 8192, "silu", compile=True)
    yield gated(8192, 6912, "gelu_tanh")
    yield gated(16384, 1152, "gelu")
    yield rotary((32, 8), 64, 64, False)
    yield rotary((32, 32), 80, 32, False)
    yield rotary((32, 32), 96, 96, False)
    yield rotary((32, 8), 32, 32, True)
    yield rotary((32, 8), 80, 80, True)
    yield rotary((32, 8), 128, 128, True, compile=True)
    yield rotary((8, 4), 256, 256, True)


if __name__ == "__main__":
    title = "Speed of gated activations, rotary embeddings and QK-norm"
    main("functional", lambda: (case._replace(targets=(0.85, 0.85)) for case in cases()), title, "bf16.")
