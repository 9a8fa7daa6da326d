"""A tiny language model whose sizes divide evenly among no number of ranks."""

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCAB, WIDTH, HIDDEN, CONTEXT = 53, 13, 29, 7


class Block(nn.Module):
    """Single-head causal attention and an MLP, with prime-sized weights."""

    def __init__(self, dropout: float, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, hidden)
        self.down = nn.Linear(hidden, WIDTH)
        self.gate = nn.Parameter(torch.ones(1))  # leaves most ranks an empty shard
        self.drop = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).chunk(3, dim=-1)
        x = x + functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + self.gate * self.drop(self.down(functional.gelu(self.up(x))))


class TinyLM(nn.Module):
    """A causal LM with tied embeddings and a buffer that changes in ``forward``."""

    tokens_seen: Tensor

    def __init__(
        self, dropout: float = 0.1, hidden: int = HIDDEN, depth: int = 2
    ) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.pos = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(Block(dropout, hidden) for _ in range(depth))
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.1)
        self.register_buffer("tokens_seen", torch.zeros((), dtype=torch.int64))

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the next-token loss for ``tokens`` of shape (batch, CONTEXT + 1)."""
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        self.tokens_seen += inputs.numel()
        x = self.embed(inputs) + self.pos(torch.arange(CONTEXT))
        for block in self.blocks:
            x = block(x)
        logits = self.head(x).float()
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
