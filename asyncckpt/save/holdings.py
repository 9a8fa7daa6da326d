"""What a rank tells rank 0 of the tensors that not all ranks share, and is told back.

A rank's tensors of one component and one group of ranks are a `TensorSet`. Every rank
sends only a digest of each set, and one rank for each distinct digest sends its list.
So the traffic grows with ranks + tensors. `union.py` is rank 0's side.
"""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from asyncckpt.errors import UnsupportedStateError
from asyncckpt.format import hashes
from asyncckpt.format.pieces import (
    EXACT_KINDS,
    State,
    TensorInfo,
    component_of,
    with_group,
)
from asyncckpt.format.rules import Group
from asyncckpt.save.plan import SavePlan
from asyncckpt.staging.stager import Stager

_SAMPLE_BYTES = 256
_REPORT_BYTES = 5 << 20  # The c10d store takes 8 MiB at once, and this goes as Base64.
# What becomes of a tensor.
APART = 0  # Each holder of the set stores its own.
SOLE = 1  # The first holder of the set stores it for all.
DROPPED = 2  # Another set has the same bytes.


class Holding(Struct, frozen=True, array_like=True, omit_defaults=True):
    """A rank's claim to have a set."""

    component: str
    digest: str
    group: str = ""  # the id of the ranks that share it; empty if it is the rank's own
    replicas: str = ""  # a digest of samples of its replicated weights


class Holdings(Struct, frozen=True, array_like=True):
    sets: list[Holding]
    positions: dict[str, int]  # in each group of only some ranks, by its id


class TensorSet(Struct, frozen=True):
    tensors: list[TensorInfo]  # with their rules over group 0
    samples: list[str]


class Report(Struct, frozen=True, omit_defaults=True):
    """What rank 0 has asked this rank for."""

    sets: dict[str, TensorSet] = {}  # by digest
    exports: dict[str, dict[str, Any]] = {}  # by component
    replicas: dict[str, int] = {}

    def compressed(self) -> bytes:
        data = zlib.compress(msgspec.json.encode(self), 1)
        if len(data) > _REPORT_BYTES:
            count = sum(len(each.tensors) for each in self.sets.values())
            raise UnsupportedStateError(
                f"This stage has {count:,} tensors, too many to list for the other "
                "ranks, so nothing was saved. Fuse small ones, or use more stages."
            )
        return data

    @staticmethod
    def decompressed(data: bytes) -> Report:
        return msgspec.json.decode(zlib.decompress(data), type=Report)


class ReportRequest(Struct, frozen=True):
    reporters: dict[str, int]  # the rank that is to send each set, by digest
    suspects: list[int]  # the ranks that are to send the hashes of their replicas


class Decision(Struct, frozen=True):
    """How the ranks' sets become one checkpoint. By default they are all alike."""

    staged: list[str] = []  # components
    groups: dict[str, int] = {}  # the number in the manifest, by id
    # By a set's digest, what becomes of each tensor, and the rank that stores the sole
    # ones or is first in their group.
    actions: dict[str, tuple[bytes, int]] = {}


@dataclass
class RankListing:
    """What a decision means for one rank's index."""

    own: list[TensorInfo]
    announced: list[TensorInfo]
    dropped: dict[str, TensorInfo] = field(default_factory=dict)
    staged: list[str] = field(default_factory=list)


def compress(numbers: Sequence[int]) -> bytes:
    """Pack a number for each tensor of a set. Every rank fetches those of all sets."""
    return zlib.compress(np.array(numbers, "<u4").tobytes())


def _numbers(data: bytes) -> list[int]:
    return list(map(int, np.frombuffer(zlib.decompress(data), "<u4")))


def group_id(group: Group) -> str:
    return _digest(group)


def must_match(tensor: TensorInfo) -> bool:
    """Whether copies of the tensor are compared, and stored once if they are equal."""
    return tensor.kind in EXACT_KINDS or tensor.rule is not None


class RankSets:
    """The sets of one rank's plan. It is reused with the plan."""

    def __init__(self, plan: SavePlan, state: State, rank: int) -> None:
        self.plan, self._rank, self._groups = plan, rank, state.groups
        world = len(state.groups[0])
        self._ids = {
            n: group_id(g) for n, g in enumerate(state.groups) if len(g) < world
        }
        found: dict[tuple[str, int | None], list[TensorInfo]] = defaultdict(list)
        for piece, _ in plan.shares.parts if world > 1 else ():
            tensor = piece.tensor
            group = tensor.rule.group if tensor.rule else None
            is_local = group is None or group in self._ids
            if is_local and not (piece.scattered or piece.private):
                component = component_of(tensor.name, state.components) or ""
                found[component, group].append(tensor)
        self._sets: dict[Holding, list[TensorInfo]] = {}
        self._leaders: dict[Holding, int] = {}
        for (component, group), tensors in found.items():
            members = (rank,) if group is None else state.groups[group]
            # The shape of a mere value may differ from rank to rank.
            listed = [with_group(t, 0) if must_match(t) else t.name for t in tensors]
            digest = _digest((len(members), listed))
            holding = Holding(
                component, digest, "" if group is None else self._ids[group]
            )
            self._sets[holding], self._leaders[holding] = tensors, members[0]
        self._in_groups = {
            t.name for h, tensors in self._sets.items() if h.group for t in tensors
        }

    def holdings(self, replicas: Mapping[str, int]) -> Holdings:
        """``replicas`` has the hash of a sample of each replicated weight."""
        sets = []
        for holding, tensors in self._sets.items():
            sampled = [replicas[t.name] for t in tensors if t.name in replicas]
            sets.append(replace(holding, replicas=_digest(sampled) if sampled else ""))
        places = {i: self._groups[n].index(self._rank) for n, i in self._ids.items()}
        return Holdings(sets, places)

    def of_all_ranks(self, replicas: Mapping[str, int]) -> dict[str, int]:
        """Return those of ``replicas`` that every rank holds."""
        return {n: found for n, found in replicas.items() if n not in self._in_groups}

    def report(
        self,
        request: ReportRequest,
        state: State,
        replicas: dict[str, int],
        stager: Stager,
    ) -> Report:
        sets, exports = {}, {}
        for holding, tensors in self._sets.items():
            if request.reporters.get(holding.digest) == self._rank:
                sets[holding.digest] = TensorSet(
                    [with_group(tensor, 0) for tensor in tensors],
                    [self._sample(tensor, stager) for tensor in tensors],
                )
                if export := state.components[holding.component].export:
                    exports[holding.component] = export
        return Report(sets, exports, replicas if self._rank in request.suspects else {})

    def hashes(
        self, batches: Mapping[str, bytes], stager: Stager
    ) -> dict[str, dict[int, str]]:
        """Hash this rank's share of some tensors, by set and by batch.

        ``batches`` has a batch's number, or 0, for each tensor of a set.
        """
        found = {}
        for holding, tensors in self._sets.items():
            if numbers := batches.get(holding.digest):
                by_number = defaultdict(list)
                for tensor, number in zip(tensors, _numbers(numbers), strict=True):
                    by_number[number].append(tensor)
                found[holding.digest] = {
                    number: hashes.digest_all(self._contents(batch, stager))
                    for number, batch in by_number.items()
                    if number
                }
        return found

    def listing(self, decision: Decision) -> RankListing:
        shares = self.plan.shares
        if not (decision.staged or self._ids):
            return RankListing(shares.own, shares.announced)
        sole, apart, dropped = set(), set(), {}
        for holding, tensors in self._sets.items():
            if holding.digest not in decision.actions:
                continue
            actions, first = decision.actions[holding.digest]
            for tensor, action in zip(tensors, _numbers(actions), strict=True):
                if action == APART:
                    apart.add(tensor.name)
                elif action == SOLE and first == self._leaders[holding]:
                    sole.add(tensor.name)
                else:
                    dropped[tensor.name] = tensor
        staged, own = tuple(f"{name}/" for name in decision.staged), []
        for piece, _ in shares.parts:
            tensor, name = piece.tensor, piece.tensor.name
            if tensor.rule is None and name not in dropped:
                is_apart = name not in sole and name.startswith(staged)
                own.append(replace(tensor, per_rank=is_apart))
            elif name in apart or (piece.scattered and self._is_in_group(tensor)):
                # Whether another group has a scattered one shows only at the commit.
                own.append(replace(self._numbered(tensor, decision), per_rank=True))
        announced = [self._numbered(tensor, decision) for tensor in shares.announced]
        return RankListing(own, announced, dropped, decision.staged)

    def _is_in_group(self, tensor: TensorInfo) -> bool:
        return tensor.rule is not None and tensor.rule.group in self._ids

    def _numbered(self, tensor: TensorInfo, decision: Decision) -> TensorInfo:
        if tensor.rule and tensor.rule.group in self._ids:
            return with_group(tensor, decision.groups[self._ids[tensor.rule.group]])
        return tensor

    def _contents(
        self, tensors: list[TensorInfo], stager: Stager
    ) -> Iterator[bytes | memoryview]:
        for tensor in sorted(tensors, key=lambda tensor: tensor.name):
            yield msgspec.json.encode(self.plan.region_of(tensor.name))
            yield from self.plan.bytes_of(tensor, stager)

    def _sample(self, tensor: TensorInfo, stager: Stager) -> str:
        """Return a hash that tells most unequal tensors apart, from a few bytes."""
        if not (must_match(tensor) and self.plan.region_of(tensor.name)):
            return ""
        return hashes.digest_all(self.plan.bytes_of(tensor, stager, _SAMPLE_BYTES))[:8]


def _digest(value: object) -> str:
    return hashes.digest(msgspec.json.encode(value))[:16]
