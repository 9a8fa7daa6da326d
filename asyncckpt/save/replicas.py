"""Copies other nodes' files of a local checkpoint to this node, checking each."""

from __future__ import annotations

import msgspec
from msgspec import Struct

from asyncckpt.format import hashes
from asyncckpt.format.manifest import Attachment, IndexFile, ShardFile, shards_in
from asyncckpt.save.write import Ack
from asyncckpt.staging.spare import SpareBuffers
from asyncckpt.threads import in_parallel
from asyncckpt.tier.exchange import Exchange
from asyncckpt.tier.placement import Placement
from asyncckpt.tier.state import Tier

_MOST_AT_ONCE = 2  # One file is written while the next one arrives.


class _Offer(Struct, frozen=True):
    index: IndexFile
    attachments: list[Attachment]


def offer(exchange: Exchange, rank: int, ack: Ack) -> None:
    """Say what this rank has written. Others can read that after the next round."""
    files = _Offer(ack.files.index, ack.attachments or [])
    exchange.post(f"files/{rank}", msgspec.json.encode(files))


def fetch(exchange: Exchange, tier: Tier, placement: Placement, folder: str) -> None:
    for rank, node in placement.to_replicate():
        offered = msgspec.json.decode(exchange.posted(f"files/{rank}"), type=_Offer)
        _fetch_rank(exchange, tier, folder, offered, node)
    tier.folder.storage.sync_folder(folder)


def _fetch_rank(
    exchange: Exchange, tier: Tier, folder: str, offered: _Offer, node: int
) -> None:
    storage = tier.folder.storage

    def copy(
        file: ShardFile | Attachment, scratch: SpareBuffers = tier.for_replicas
    ) -> None:
        with scratch.lend(file.size) as data:
            exchange.fetch_blocks(folder, file, 0, data, hashes.BLOCK_BYTES, [node])
            storage.write(f"{folder}/{file.name}", data)

    index = exchange.fetch_index(folder, offered.index, [node])
    shards = sorted(shards_in(index), key=lambda file: -file.size)
    fitting = tier.files_at_once(shards[0].size) if shards else 1
    in_parallel(copy, shards, min(fitting, _MOST_AT_ONCE))
    for attachment in offered.attachments:
        # It may be of any size, so its buffer is not kept.
        copy(attachment, SpareBuffers())
    storage.write(f"{folder}/{offered.index.name}", memoryview(index))
