"""FP8's casts against their memory floor, and the sizes from which a layer gains by FP8."""

import functools
import math
from collections.abc import Iterator

import torch

from apex._fuse import fp8_costs
from apex._fuse.fp8 import RECIPES
from apex._ops import activation, fp8, fp8_casts, gated
from benchmarks import measure

FLOOR_SHARE = 0.85
MATRICES = [(8192, 2048), (8192, 4096), (16384, 4096), (14336, 4096)]
WEIGHTS = [(16384, 2048), (28672, 4096)]
PRODUCTS = [(8192, 8192), (8192, 14336)]
LAYERS = [(768, 3072), (1024, 1024), (1024, 4096), (1536, 1536), (2048, 2048), (2048, 8192), (4096, 1024), (4096, 4096)]
TOKENS = [1024, 2048, 4096, 8192, 16384]


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def casts(recipe: str) -> Iterator[tuple[str, int, measure.Job]]:
    """Each job's title, the bytes that its passes move, and the job."""
    spec, kind = fp8.Spec(recipe == "rowwise", torch.bfloat16, False), gated.Spec(activation.SILU)
    for shape in MATRICES:
        x, size = _random(*shape), "×".join(map(str, shape))
        both, one = spec.of_input(True, True), spec.of_input(False, True)
        cast = functools.partial(fp8_casts.cast, [x])
        maxima = cast(both).maxima
        yield f"{size}, maxima and both layouts", 6 * x.numel(), functools.partial(cast, both)
        yield f"{size}, both layouts", 4 * x.numel(), functools.partial(cast, both, maxima=maxima)
        yield f"{size}, transposed", 3 * x.numel(), functools.partial(cast, one, maxima=maxima)
    for shape in WEIGHTS:
        weight, kept = _random(*shape), fp8_casts.new_kept([torch.Size(shape)], x.device, spec.rowwise, True)
        refresh = functools.partial(fp8_casts.refresh, kept._replace(hash=kept.stamps.new_empty(1)), [weight])
        title = f"{'×'.join(map(str, shape))}, the check of a kept cast"
        yield title, 2 * weight.numel(), functools.partial(refresh, spec.rowwise, True)
    for shape in PRODUCTS:
        (gate, up, grad), size = (_random(*shape) for _ in range(3)), "×".join(map(str, shape))
        forward = functools.partial(fp8_casts.cast_gated, gate, up, kind, not spec.rowwise)
        arguments = grad, gate, up, kind, spec.of_gradient(True, True), forward().maxima, True
        yield f"{size}, SwiGLU", 5 * gate.numel(), forward
        yield (
            f"{size}, SwiGLU's backward",
            (17 if spec.rowwise else 13) * gate.numel(),
            functools.partial(fp8_casts.cast_gated_gradients, *arguments),
        )


def layer_time(
    tokens: int, width: int, features: int, recipe: str | None, is_trained: bool, repeats: int = 15
) -> float:
    """The GPU time of a layer's forward and backward, with every cast."""
    x, weights, grad = _random(tokens, width), [_random(features, width)], _random(tokens, features)
    spec = fp8.Spec(recipe == "rowwise", torch.bfloat16, False)

    def wide() -> object:
        return x @ weights[0].t(), grad @ weights[0], is_trained and grad.t() @ x

    def narrow() -> object:
        of_x = fp8_casts.cast([x], spec.of_input(True, is_trained))
        _, maxima = fp8.forward(spec, of_x, weights, [None])
        of_grad = fp8_casts.cast([grad], spec.of_gradient(True, is_trained))
        grad_x = fp8.input_gradient(spec, of_grad, weights, maxima)
        return grad_x, is_trained and fp8.weight_gradients(spec, of_grad, of_x, weights)

    return measure.device_time(narrow if recipe else wide, repeats)


def table_of_casts() -> str:
    rows, shares = {}, []  # type: ignore[var-annotated]
    for recipe in RECIPES:
        for title, traffic, job in casts(recipe):
            time = measure.device_time(job)
            shares.append(traffic / measure.copy_bandwidth() / time)
            rows.setdefault(title, [title]).extend([f"{time:.0f}", f"{shares[-1]:.0%}"])
    measure.check_target(f"every cast reaches {FLOOR_SHARE:.0%} of its floor", min(shares) >= FLOOR_SHARE)
    return measure.markdown_table(
        ["Cast of bf16", "Tensorwise, µs", "Of the floor", "Rowwise, µs", "Of the floor"], rows.values()
    )


def table_of_layers(repeats: int = 15) -> str:
    rows, chosen = [], []
    for is_trained in (True, False):
        for width, features in LAYERS:
            wide = [layer_time(tokens, width, features, None, is_trained, repeats) for tokens in TOKENS]
            for recipe in RECIPES:
                least = fp8_costs.tokens_to_gain(width, features, recipe, is_trained)
                times = [layer_time(tokens, width, features, recipe, is_trained, repeats) for tokens in TOKENS]
                gains = [theirs / ours for theirs, ours in zip(wide, times, strict=True)]
                chosen += [gain for gain, tokens in zip(gains, TOKENS, strict=True) if tokens >= least]
                title = f"{width} to {features}, {recipe}{'' if is_trained else ', frozen'}"
                rows.append([title, *(f"{gain:.2f}×" for gain in gains), "never" if least == math.inf else least])
    measure.check_target("no layer that the rule chooses is slower", min(chosen) >= 1)
    return measure.markdown_table(["Layer", *map(str, TOKENS), "In FP8 from"], rows)


def main() -> None:
    measure.publish(
        measure.output_folder(__doc__),
        "fp8_casts",
        "FP8's casts",
        "A cast that must first find its maxima has two passes, and its floor counts the bytes of both.",
        table_of_casts(),
        "## Where a layer gains",
        "bf16's GPU time over FP8's, for one layer's forward and backward with all its casts, by the number of tokens.",
        table_of_layers(),
    )


if __name__ == "__main__":
    main()
