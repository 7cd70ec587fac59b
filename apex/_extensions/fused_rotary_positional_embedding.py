"""Each rotary embedding of `apex.transformer.functional`, and its backward, without autograd."""

from torch import Tensor

from apex._ops import rotary


def forward(input: Tensor, freqs: Tensor, transpose_output: bool) -> Tensor:
    return rotary.rotate_sequences(input.detach(), freqs, None, transpose_output, backward=False)


def backward(output_grads: Tensor, freqs: Tensor, transpose_output: bool) -> Tensor:
    return rotary.rotate_sequences(output_grads.detach(), freqs, None, transpose_output, backward=True)


def forward_cached(input: Tensor, cos: Tensor, sin: Tensor, transpose_output: bool) -> Tensor:
    return rotary.rotate_sequences(input.detach(), cos, sin, transpose_output, backward=False)


def backward_cached(output_grads: Tensor, cos: Tensor, sin: Tensor, transpose_output: bool) -> Tensor:
    return rotary.rotate_sequences(output_grads.detach(), cos, sin, transpose_output, backward=True)


def forward_thd(input: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
    return rotary.rotate_packed(input.detach(), cu_seqlens, freqs, backward=False)


def backward_thd(output_grads: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
    return rotary.rotate_packed(output_grads.detach(), cu_seqlens, freqs, backward=True)


def forward_2d(input: Tensor, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor) -> Tensor:
    """Takes [b, H, W, h, d] and returns [b, H·W, h, d], as does `backward_2d`."""
    return rotary.rotate_images(*_as_tokens(input), cos_h, sin_h, cos_w, sin_w, backward=False)


def backward_2d(output_grads: Tensor, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor) -> Tensor:
    return rotary.rotate_images(*_as_tokens(output_grads), cos_h, sin_h, cos_w, sin_w, backward=True)


def _as_tokens(images: Tensor) -> tuple[Tensor, int, int]:
    if images.dim() != 5:
        raise RuntimeError(f"the 2-D rotary embedding takes [b, H, W, h, d], not {list(images.shape)}")
    return images.detach().flatten(1, 2), images.shape[1], images.shape[2]
