"""A small GPT whose tokens are bytes, so it needs no tokenizer and reads any language."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from apex.losses import linear_cross_entropy

VOCABULARY = 256


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        packed = self.query_key_value(self.attention_norm(hidden))
        query, key, value = packed.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.projection(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed_forward(hidden)


class ByteGPT(nn.Module):
    def __init__(self, context: int = 64, width: int = 128, layers: int = 3, heads: int = 4) -> None:
        super().__init__()
        self.context = context
        self.byte_embedding = nn.Embedding(VOCABULARY, width)
        self.position_embedding = nn.Parameter(0.1 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))
        nn.init.normal_(self.byte_embedding.weight, std=0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        """[batch, length] bytes to [batch, length, 256] logits of each next byte."""
        return self.head(self.features(tokens))

    def features(self, tokens: Tensor) -> Tensor:
        return self.blocks(self.byte_embedding(tokens) + self.position_embedding[: tokens.shape[1]])

    def loss(self, windows: Tensor) -> Tensor:
        """The mean cross-entropy, in fp32, of predicting each byte of the windows from those before it."""
        tokens, targets = windows[:, :-1], windows[:, 1:]
        if not windows.is_cuda:  # without the kernels, the fused loss saves only memory
            return F.cross_entropy(self(tokens).float().flatten(0, 1), targets.flatten())
        norm, linear = self.head[0], cast(nn.Linear, self.head[1])
        return linear_cross_entropy(norm(self.features(tokens)), linear.weight, targets, linear.bias)

    @torch.no_grad()
    def generate(self, prompt: bytes, count: int, temperature: float = 0.7) -> bytes:
        """The prompt and `count` further bytes."""
        tokens = torch.tensor([list(prompt)], device=self.position_embedding.device)
        for _ in range(count):
            logits = self(tokens[:, -self.context :])[:, -1].float()
            tokens = torch.cat([tokens, torch.multinomial((logits / temperature).softmax(-1), 1)], dim=1)
        return bytes(tokens[0].tolist())


def as_tokens(text: bytes) -> Tensor:
    return torch.frombuffer(bytearray(text), dtype=torch.uint8)


def random_windows(tokens: Tensor, count: int, context: int, generator: torch.Generator) -> Tensor:
    """[count, context + 1] runs of the text, for `ByteGPT.loss`."""
    starts = torch.randint(len(tokens) - context, (count, 1), generator=generator)
    return tokens[starts + torch.arange(context + 1)].long()
