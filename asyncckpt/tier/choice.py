"""Which local checkpoints a load may take, given what the nodes and the run hold. Pure.

A local checkpoint lists the saves to the run that it follows: the last that was known
to be committed, and all that were begun since. It counts only while the run's newest
checkpoint is one of those.
"""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from asyncckpt.format.names import Attempt, step_text
from asyncckpt.tier.folder import NodeCopy


class Inventory(Struct, frozen=True):
    """What one node's folder holds."""

    held: list[NodeCopy] = []
    last_durable: str = ""  # the latest save that it saw committed to the run


class Candidate(Struct, frozen=True):
    """A local checkpoint that descends from the run's newest."""

    folder: str
    manifests: list[tuple[int, int]]  # the nodes that have a sound one, and its size
    holders: list[list[int]]  # for each saved rank, the nodes that have its files
    is_complete: bool
    undrained: list[int]  # the steps of the saves up to it that never reached the run

    @property
    def attempt(self) -> Attempt:
        return parsed(self.folder)


class Choice(Struct, frozen=True):
    candidates: list[Candidate]  # newest first
    stale: list[str]  # the run has moved past them, gone back, or been deleted
    unreadable: list[str]  # no node has a sound manifest
    highest: int  # of all the serials


def choose(inventories: Sequence[Inventory], newest: str | None) -> Choice:
    """``newest`` is the identity of the run's newest checkpoint, if it has any."""
    copies: dict[str, dict[int, NodeCopy]] = {}
    for node, inventory in enumerate(inventories):
        for held in inventory.held:
            copies.setdefault(held.folder, {})[node] = held
    committed = {inventory.last_durable for inventory in inventories}
    choice = Choice([], [], [], max((parsed(f).serial for f in copies), default=0))
    for folder in sorted(
        copies, key=lambda name: (parsed(name).serial, name), reverse=True
    ):
        by_node = copies[folder]
        sound = {node: held for node, held in by_node.items() if held.follows}
        if not sound:
            if any(held.manifest_bytes for held in by_node.values()):
                choice.unreadable.append(folder)
            continue
        first = next(iter(sound.values()))
        follows = first.follows
        later = follows[follows.index(newest) + 1 :] if newest in follows else None
        # If a later one was committed too, it has been deleted to roll the run back.
        if later is None or committed.intersection(later):
            choice.stale.append(folder)
            continue
        holders: list[list[int]] = [[] for _ in range(first.world_size)]
        for node, held in by_node.items():
            for rank in (rank for rank in held.ranks if rank < len(holders)):
                holders[rank].append(node)
        manifests = [(node, held.manifest_bytes) for node, held in sound.items()]
        is_complete = any(held.is_complete for held in by_node.values())
        steps = [int(step_text(identity)) for identity in later]
        choice.candidates.append(
            Candidate(folder, manifests, holders, is_complete, steps)
        )
    return choice


def parsed(folder: str) -> Attempt:
    """Parse the name of a folder that a node has listed."""
    attempt = Attempt.parse(folder)
    assert attempt
    return attempt
