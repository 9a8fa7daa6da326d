"""A small causal language model that needs nothing but torch."""

from __future__ import annotations

from torch import Tensor, nn
from torch.nn import functional

HEAD_WIDTH = 64


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, HEAD_WIDTH))
        query, key, value = heads.transpose(1, 2).chunk(3, dim=1)
        mixed = functional.scaled_dot_product_attention(
            query, key, value, is_causal=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class Decoder(nn.Module):
    _no_split_modules = ("Block",)  # accelerate makes each an FSDP unit

    def __init__(
        self, width: int, depth: int, vocabulary: int, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Embedding(vocabulary, width), nn.Dropout(dropout))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """The next-token loss."""
        logits = self.head(self.norm(self.blocks(self.embed(tokens[:, :-1]))))
        targets = tokens[:, 1:].flatten()
        return functional.cross_entropy(logits.flatten(0, 1).float(), targets)
