"""A checkpoint's tensors and values as one rank sees them: by this job's names."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec import UNSET, Struct

from asyncckpt.errors import UsageError
from asyncckpt.format import values
from asyncckpt.format.manifest import Saved
from asyncckpt.format.pieces import LAYER_KINDS, TensorInfo, component_of
from asyncckpt.format.renames import Renames, split_rank
from asyncckpt.state.packing import Packed
from asyncckpt.strategies.optimizers import state_name

# The flags of a claim: by any rank, and by one that had the tensor at the save too.
_CLAIMED, _KEPT = 1, 2


class StoredName(NamedTuple):
    """A name in the checkpoint, and the rank whose copy ``rename`` chose, if any."""

    name: str
    rank: int | None = None


@dataclass(frozen=True, eq=False)
class SavedPart:
    """The values of one object: number ``number`` in its list, on ``rank``."""

    rank: int
    number: int
    packed: Packed


class Claims(Struct, frozen=True):
    """What some ranks have a place for. The rest is only in the checkpoint."""

    listed: bytes  # compressed flags for each name in the manifest
    copies: list[str]  # those that ``rename`` chose, as name@rank
    components: list[str]


def join_claims(claims: Sequence[Claims]) -> Claims:
    distinct = {each.listed for each in claims}
    flags = [np.frombuffer(zlib.decompress(listed), np.uint8) for listed in distinct]
    return Claims(
        zlib.compress(np.bitwise_or.reduce(flags).tobytes()),
        sorted({name for each in claims for name in each.copies}),
        sorted({name for each in claims for name in each.components}),
    )


class StoredState:
    """``wanted`` names this rank's live tensors, and tells which stage it is.

    ``home`` is the saved rank whose per-rank state it takes.
    """

    def __init__(
        self,
        saved: Saved,
        rank: int,
        same_ranks: bool,
        renames: Renames,
        wanted: Collection[str],
    ) -> None:
        self._saved, self._rank, self._same_ranks = saved, rank, same_ranks
        self.renames = renames
        self.home = rank if same_ranks else 0
        self._origins: dict[str, StoredName] = {}  # by live name, where that differs
        self._moved: set[str] = set()  # stored names that mean nothing here
        self._chosen: set[TensorInfo] = set()  # copies that ``rename`` has picked out
        self._claimed: set[StoredName] = set()  # by this rank
        self._claimed_by_any: set[str] = set()
        self._kept: set[str] = set()
        self._copies: set[str] = set()  # that any rank has chosen, as name@rank
        self._parts: dict[tuple[str, int], list[SavedPart]] = {}
        if renames:
            self._rename()
        self.is_covered = not saved.manifest.homes or self._choose_home(wanted)

    def origin(self, name: str) -> StoredName | None:
        """Return what the checkpoint calls a live tensor."""
        if origin := self._origins.get(name):
            return origin
        return None if name in self._moved else StoredName(name)

    def live_name(self, name: str, rank: int) -> str | None:
        """Return what this job calls a weight of saved ``rank``, if anything."""
        if not self.renames:
            return name
        live = self._live_names
        found = live.get(StoredName(name, rank)) or live.get(StoredName(name))
        return found or (name if self.origin(name) == StoredName(name) else None)

    def find(self, name: str) -> TensorInfo | None:
        """Return the stored tensor that this rank should take for a live one."""
        origin = self.origin(name) if self._origins else (name, None)
        return self._find(*origin) if origin else None

    def find_state(self, optimizer: str, param: str, key: str) -> TensorInfo | None:
        if not (self._origins or self._saved.manifest.homes):
            return self._find(state_name(optimizer, param, key), None)
        origin = self.origin(param)
        if origin is None:
            return None
        saved, name = self._saved, state_name(optimizer, origin.name, key)
        if not saved.manifest.homes or name not in saved.tensors:
            return self._find(name, origin.rank)
        rank = self.home if origin.rank is None else origin.rank
        weight = saved.copy_of(origin.name, rank)
        is_one_of_several = weight and not saved.is_shared(weight)
        if weight and is_one_of_several and weight.rule:
            # Under FSDP1 only the ranks that hold some of it have its state.
            holders = (rank, *saved.holders(weight))
            rank = next((r for r in holders if name in saved.own(r)), rank)
        found = self._find(name, None if origin.rank is None else rank)
        is_own = is_one_of_several or (self._same_ranks and not self.is_resplit)
        if is_own and found and found.kind == "moment" and saved.is_staged(name):
            # A copy of the weight that had no state must not get another copy's.
            return found if saved.has_held(rank, name) else None
        return found

    def choose(self, tensor: TensorInfo) -> None:
        """Let this copy stand for its name, as the program has asked."""
        self._chosen.add(tensor)

    def is_bound(self, tensor: TensorInfo) -> bool:
        """Whether it is one of several unequal copies, and was not chosen."""
        return self._saved.is_bound_to_ranks(tensor) and tensor not in self._chosen

    def is_own(self, tensor: TensorInfo) -> bool:
        """Whether this very rank stored it, alone or in a group, as the same stage."""
        is_holder = self._same_ranks and self._rank in self._saved.holders(tensor)
        return is_holder and not self.is_resplit

    def weights(self) -> dict[str, TensorInfo]:
        """Return the weights and buffers that there are, by their stored names."""
        saved = self._saved
        listed = {
            n: t for n, t in saved.tensors.items() if t.rule or saved.is_staged(n)
        }
        return {
            name: tensor
            for name, tensor in (listed | saved.own(self.home)).items()
            if tensor.kind in ("weight", "buffer")
        }

    def parts(self, component: str, rank: int) -> list[SavedPart]:
        """Return the values that ``rank`` saved for the component's objects."""
        if (component, rank) not in self._parts:
            raw = self._saved.index(rank).values.get(component)
            found = [] if raw is None else [values.parse(raw, Packed)]
            if found and found[0].parts is not UNSET:
                found += found[0].parts
            self._parts[component, rank] = [
                SavedPart(rank, number, packed) for number, packed in enumerate(found)
            ]
        return self._parts[component, rank]

    def candidates(
        self, component: str, number: int, *, everywhere: bool = False
    ) -> list[SavedPart]:
        """Return the parts that may hold state of live part ``number``, best first."""
        ranks = [*self.renames.ranks, self.home]
        if everywhere or not self.is_covered or not self.parts(component, self.home):
            ranks += self._saved.manifest.homes
        return [
            part
            for rank in dict.fromkeys(ranks)
            for part in sorted(
                self.parts(component, rank), key=lambda p: p.number != number
            )
        ]

    # What no rank has a place for can be told only once all have made their claims.

    def claim(self, origins: Iterable[StoredName | None]) -> None:
        self._claimed.update(filter(None, origins))

    def claims(self, components: Iterable[str]) -> Claims:
        names = {origin.name for origin in self._claimed}
        saved = self._saved
        flags = bytes(
            name in names
            and _CLAIMED
            | _KEPT * (self._same_ranks and saved.has_held(self._rank, name))
            for name in saved.tensors
        )
        copies = [f"{name}@{rank}" for name, rank in self._claimed if rank is not None]
        return Claims(zlib.compress(flags), copies, list(components))

    def settle(self, claims: Claims) -> None:
        flags = dict(
            zip(self._saved.tensors, zlib.decompress(claims.listed), strict=True)
        )
        self._claimed_by_any = {n for n, flag in flags.items() if flag}
        self._copies = set(claims.copies)
        self._kept = {name for name, flag in flags.items() if flag & _KEPT}

    def may_have_moved(self, name: str) -> bool:
        """Whether an object's tensor may belong to another rank now than at the save.

        If not, it is just state that some ranks had and others lacked.
        """
        if self.is_resplit:
            return True
        if self._same_ranks:
            return name not in self._kept
        return not self._has_layers

    @cached_property
    def _has_layers(self) -> bool:
        return any(t.kind in LAYER_KINDS for t in self._saved.manifest.tensors)

    def is_claimed(self, name: str) -> bool:
        """Whether any rank has a place for the tensor of this stored name."""
        if StoredName(name) in self._claimed:
            return True
        own = self._saved.own(self.home).get(name)
        # Another rank's claim to that name is for its own copy.
        is_only_ours = own and self.is_bound(own) and self.is_own(own)
        return name in self._claimed_by_any and not (
            is_only_ours and not self.renames.ranks
        )

    def unclaimed_copies(self, component: str) -> Iterator[str]:
        """Yield the copies of its weights that ``rename`` gave to no rank.

        Without a rule that names a rank, colliding names are refused anyway.
        """
        saved, prefix = self._saved, f"{component}/"
        picked = (split_rank(name) for name in self._copies if name.startswith(prefix))
        ranks = {rank for _, rank in picked if rank is not None}
        for rank in saved.manifest.components[component].copies if ranks else ():
            if rank not in ranks:
                yield f"all that rank {rank} held of {component}"
                continue
            for name, tensor in saved.own(rank).items():
                is_copy = tensor.kind in LAYER_KINDS and saved.is_bound_to_ranks(tensor)
                if (
                    is_copy
                    and name.startswith(prefix)
                    and f"{name}@{rank}" not in self._copies
                ):
                    yield f"{name}@{rank} {list(tensor.shape)}"

    @cached_property
    def is_resplit(self) -> bool:
        """Whether this rank has other layers than ``home`` had."""
        saved, ours = self._saved, {origin.name for origin in self._claimed}
        return not self.is_covered or any(
            tensor.kind in LAYER_KINDS and saved.has_held(self.home, tensor.name)
            for name in self._claimed_by_any - ours
            if (tensor := saved.tensors.get(name))
            and ours.isdisjoint((tensor.name, *tensor.aliases))
        )

    def _find(self, name: str, rank: int | None) -> TensorInfo | None:
        saved = self._saved
        found = saved.copy_of(name, self.home if rank is None else rank)
        # Under FSDP1 only the ranks that hold some of a weight count its steps.
        if not found and (listed := saved.tensors.get(name)):
            is_for_all = listed.kind == "counter" and not listed.per_rank
            is_usable = listed.kind == "counter" or listed.rule or saved.is_staged(name)
            found = listed if is_for_all or (is_usable and rank is None) else None
        if found and rank is not None:
            self.choose(found)
        return found

    def _choose_home(self, wanted: Collection[str]) -> bool:
        """Choose the saved stage most like this one. Return whether it had it all."""
        saved = self._saved
        origins = filter(None, map(self.origin, wanted))
        found = ((origin, saved.tensors.get(origin.name)) for origin in origins)
        listed = {
            o: tensor for o, tensor in found if tensor and tensor.kind in LAYER_KINDS
        }

        def has_all() -> bool:
            return all(
                saved.has_held(self.home, name) and rank in (None, self.home)
                for name, rank in listed
            )

        if has_all():
            return True
        votes = Counter(
            saved.holders(tensor)[0] if origin.rank is None else origin.rank
            for origin, tensor in listed.items()
            if saved.is_staged(origin.name) or origin.rank is not None
        )
        if votes:
            self.home = votes.most_common(1)[0][0]
        return has_all()

    @cached_property
    def _live_names(self) -> dict[StoredName, str]:
        return {origin: name for name, origin in self._origins.items()}

    def _rename(self) -> None:
        saved, ranks = self._saved, self.renames.ranks
        if ranks and ranks[-1] >= saved.manifest.world_size:
            raise UsageError(
                f"rename names rank {ranks[-1]}, but the checkpoint was saved by "
                f"{saved.manifest.world_size} ranks, counted from 0."
            )
        for rank in ranks:
            for name, tensor in (saved.tensors | saved.own(rank)).items():
                is_added = saved.has_held(rank, name) and self._add(
                    StoredName(name, rank)
                )
                if is_added and saved.is_shared(tensor):
                    self._moved.add(name)
        for name in saved.tensors | saved.own(self.home):
            if name not in self._moved and self._add(StoredName(name)):
                self._moved.add(name)

    def _add(self, origin: StoredName) -> bool:
        """Record the live name of a model's tensor, if a rule gives it one."""
        components = self._saved.manifest.components
        component = component_of(origin.name, components)
        if component is None or components[component].kind != "model":
            return False
        renamed = self.renames.apply(origin.name[len(component) + 1 :], [origin.rank])
        if renamed is None or (origin.rank is not None and renamed.rank is None):
            return False
        name = f"{component}/{renamed.key}"
        first = self._origins.setdefault(name, origin)
        listed = self._saved.tensors.get(origin.name)
        is_one = origin.rank is None or (listed and self._saved.is_shared(listed))
        if first != origin and not (first.name == origin.name and is_one):
            one, other = (n if r is None else f"{n}@{r}" for n, r in (first, origin))
            raise UsageError(
                f"rename gives both {one} and {other} the name {name}. Map each to a "
                "name of its own."
            )
        return True
