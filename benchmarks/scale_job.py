"""A job too large to run: real plans and indexes, over shards that are holes."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from pathlib import Path

import torch
from msgspec import Raw

from asyncckpt.format import hashes
from asyncckpt.format.manifest import Index, IndexFile, ShardFile, encode_index
from asyncckpt.format.names import index_name, shard_name
from asyncckpt.format.pieces import Component, Piece, ReadItem, State, TensorInfo
from asyncckpt.format.regions import Shape, whole
from asyncckpt.format.rules import Rule
from asyncckpt.save.holdings import RankSets
from asyncckpt.save.plan import SavePlan, make_plan
from asyncckpt.save.shares import divide
from asyncckpt.save.write import Ack, Uploaded

SHARDED = ("zero3", "fsdp2", "fsdp1")
STRATEGIES = (*SHARDED, "ddp")
# A 70B model does not fit on one GPU. This one has 175 million parameters.
DDP_MODEL = {"layers": 12, "width": 768, "vocabulary": 50_257}
_COMPONENTS = {"model": Component("model"), "optimizer": Component("optimizer")}


@dataclass(frozen=True)
class Rank:
    """What a simulated rank brings to a save."""

    state: State
    sets: RankSets
    ack: Ack


@dataclass(frozen=True)
class Job:
    """By default Llama 3 70B, with fp32 weights and AdamW."""

    strategy: str
    ranks: int
    layers: int = 80
    width: int = 8192
    vocabulary: int = 128_256

    def state(self, rank: int) -> State:
        """What ``rank`` would capture. All of it lies in one flat source."""
        pieces = []
        # FSDP1's ranks have optimizer state only for the weights that they hold.
        scattered = self.strategy == "fsdp1"
        for name, shape, rule in self._weights():
            region = rule.held(shape, rank, self.ranks)
            tensor = TensorInfo(f"model/{name}", "float32", shape, "weight", rule)
            pieces.append(Piece(tensor, region, 0))
            if scattered and not region.numel:
                continue
            flags = {
                "scattered": scattered,
                "announces": scattered and not region.start,
            }
            stem = f"optimizer/model/{name}"
            for key in ("exp_avg", "exp_avg_sq"):
                tensor = TensorInfo(f"{stem}/{key}", "float32", shape, "moment", rule)
                pieces.append(Piece(tensor, region, 0, **flags))
            tensor = TensorInfo(f"{stem}/step", "float32", (), "counter")
            pieces.append(Piece(tensor, whole(()), 0, **flags))
        groups = [tuple(range(self.ranks))]
        return State(self.strategy, 1, groups, _COMPONENTS, pieces=pieces)

    def plan(self, rank: int) -> SavePlan:
        state = self.state(rank)
        return make_plan(state.pieces, [((1 << 60,), None)], state.groups, rank)

    def write(self, folder: Path, planned: set[int], rank: int) -> Rank:
        """A rank that is not ``planned`` takes rank 0's file sizes, to save time."""
        plan = self.plan(rank) if rank in planned else _first_plan(self)
        files, shares = [], plan.shares
        for number, (shard, _) in enumerate(plan.files):
            name = shard_name(rank, number)
            (folder / name).touch()
            os.truncate(folder / name, shard.size)
            blocks = -(-shard.size // hashes.BLOCK_BYTES)
            files.append(ShardFile(name, shard.size, [hashes.digest(b"")] * blocks))
        index, scattered = b"{}", shares
        if rank in planned:
            values = dict.fromkeys(_COMPONENTS, Raw(b"null"))
            index = encode_index(Index(files, plan.pieces, shares.own, values))
        elif self.strategy == "fsdp1":
            state = self.state(rank)
            pieces = [piece for piece in state.pieces if piece.scattered]
            scattered = divide(pieces, state.groups, rank)
        (folder / index_name(rank)).write_bytes(index)
        uploaded = Uploaded(
            IndexFile(index_name(rank), len(index), hashes.digest(index)),
            {file.name: file.size for file in files},
        )
        ack = Ack(
            files=uploaded,
            attachments=None,
            nbytes=plan.tensor_bytes,
            components=_COMPONENTS,
            own_digests={"optimizer": hashes.digest(b"")},
            rules_digest=shares.rules_digest,
            coverage=scattered.coverage,
            announced=scattered.announced,
            stall=0.0,
            waited=0.0,
        )
        state = State(self.strategy, 1, [tuple(range(self.ranks))], _COMPONENTS)
        if rank:  # It needs no more than its digests.
            plan = SavePlan(
                shares=replace(
                    shares,
                    parts=[p for p in shares.parts if not p[0].tensor.rule],
                    listed=[],
                    own=[],
                    announced=[],
                )
            )
        return Rank(state, RankSets(plan, state, rank), ack)

    def writers_for(self, loader: Job, rank: int) -> set[int]:
        """The ranks of this job that hold what ``rank`` of ``loader`` wants."""
        if self.strategy == "ddp":  # The plan decides who writes what.
            return set(range(self.ranks))
        pairs = zip(self._weights(), loader._weights(), strict=True)
        return {
            writer
            for (_, shape, rule), (_, _, theirs) in pairs
            if (region := theirs.held(shape, rank, loader.ranks)).numel
            for writer in rule.writers(shape, self.ranks, region)
        }

    def wants(self, rank: int, stored: dict[str, TensorInfo]) -> list[ReadItem]:
        """The weights and moments that ``rank`` asks of a checkpoint."""
        nowhere = torch.empty(0)
        return [
            ReadItem(stored[piece.tensor.name], piece.region, nowhere)
            for piece in self.state(rank).pieces
            if piece.tensor.rule
        ]

    def _weights(self) -> Iterator[tuple[str, Shape, Rule]]:
        for unit in self._units():
            at, total = 0, sum(map(prod, unit.values()))
            for name, shape in unit.items():
                if self.strategy == "ddp":
                    rule = Rule(replicas=self.ranks)
                elif self.strategy == "fsdp2":
                    rule = Rule(cuts=((0, self.ranks),))
                elif self.strategy == "zero3":
                    rule = Rule(chunk=-(-prod(shape) // self.ranks))
                else:
                    rule = Rule(offset=at, chunk=-(-total // self.ranks))
                at += prod(shape)
                yield name, shape, rule

    def _units(self) -> Iterator[dict[str, Shape]]:
        width, inner, table = self.width, self.width * 7 // 2, self.vocabulary
        yield {
            "model.embed_tokens.weight": (table, width),
            "model.norm.weight": (width,),
            "lm_head.weight": (table, width),
        }
        layer = {
            "self_attn.q_proj": (width, width),
            "self_attn.k_proj": (width // 8, width),
            "self_attn.v_proj": (width // 8, width),
            "self_attn.o_proj": (width, width),
            "mlp.gate_proj": (inner, width),
            "mlp.up_proj": (inner, width),
            "mlp.down_proj": (width, inner),
            "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
        }
        for n in range(self.layers):
            yield {f"model.layers.{n}.{k}.weight": shape for k, shape in layer.items()}


@lru_cache(1)
def _first_plan(job: Job) -> SavePlan:
    return job.plan(0)
