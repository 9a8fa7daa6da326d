"""Tells whether some code has changed a state, without keeping a copy of it."""

from __future__ import annotations

from torch import Tensor

from asyncckpt import strategies
from asyncckpt.format import hashes, values
from asyncckpt.staging.changes import checksums, word_bytes
from asyncckpt.strategies.subclasses import leaves_of


def digest_of(value: object) -> str:
    """Hash what a save would store of ``value``. Tensors are summed where they lie."""
    sums: list[object] = []

    def take(tensor: Tensor, path: object) -> int:
        for leaf in leaves_of(strategies.shard_of(tensor)).values():
            if leaf.numel() and not leaf.is_meta:
                dense = leaf.detach().contiguous()
                sums.append(checksums(dense, word_bytes(dense)).tolist())
        return 0

    return hashes.digest(repr((values.encode(value, "state", take), sums)).encode())
