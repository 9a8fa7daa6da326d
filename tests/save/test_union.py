"""Rules over subsets of ranks, from the plans to a read, against plain slicing."""

from dataclasses import dataclass
from math import prod
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from asyncckpt.errors import UnsupportedStateError
from asyncckpt.format import shards
from asyncckpt.format.pieces import Component, Piece, State, TensorInfo
from asyncckpt.format.regions import overlap, whole
from asyncckpt.format.rules import Rule
from asyncckpt.save.duplicates import FilesToWrite
from asyncckpt.save.holdings import RankSets
from asyncckpt.save.union import Union
from tests.format.strategies import elements, regions, rules
from tests.format.test_regions import carry
from tests.support.staging import files_of, staged

WORLD = 7


@dataclass
class Copy:
    """One group's tensor. Its element number n has the value ``base`` + n."""

    info: TensorInfo
    group: tuple
    base: int
    spoilt: bool = False  # its last element is another

    def values(self):
        values = np.arange(prod(self.info.shape)) + self.base
        values[-1] += self.spoilt
        return values


@st.composite
def copies(draw):
    """Tensors on some ranks each. Some are repeated on others, equal or not."""
    found = []
    for number in range(draw(st.integers(1, 4))):
        shape = tuple(draw(st.lists(st.integers(1, 6), min_size=1, max_size=3)))
        rule, size = draw(rules(shape).filter(lambda drawn: drawn[1] < WORLD))
        rule = None if size == 1 and draw(st.booleans()) else rule
        ranks = draw(st.permutations(range(WORLD)))
        for repeat in range(draw(st.integers(1, min(WORLD // size, 3)))):
            name = f"model/{number}" + draw(st.sampled_from(["", "", f".{repeat}"]))
            info = TensorInfo(name, "int64", shape, "weight", rule)
            group = tuple(ranks[repeat * size :][:size])
            found.append(Copy(info, group, 1000 * number, draw(st.integers(0, 3)) == 3))
    return found


def state_of(rank, tensors):
    state = State(
        groups=[tuple(range(WORLD))], components={"model": Component("model")}
    )
    for copy in (copy for copy in tensors if rank in copy.group):
        info, region = copy.info, whole(copy.info.shape)
        if info.rule:
            if copy.group not in state.groups:
                state.groups.append(copy.group)
            rule = replace(info.rule, group=state.groups.index(copy.group))
            info = replace(info, rule=rule)
            region = rule.held(info.shape, copy.group.index(rank), len(copy.group))
        state.pieces.append(Piece(info, region, len(state.sources)))
        state.sources.append(torch.tensor(copy.values()[elements(info.shape, region)]))
    return state


def save(states, windows=(None,) * WORLD):
    """Return the union, and each rank's listing and pieces with their values."""
    stagers = [staged(states[r], r, window=windows[r]) for r in range(WORLD)]
    for stager in stagers:
        stager.fill_ahead()
    sets = [RankSets(stagers[r].plan, states[r], r) for r in range(WORLD)]
    union = Union([each.holdings({}) for each in sets], states[0].groups)
    request = union.request()
    ranks = list(zip(sets, states, stagers, strict=True))
    batches = union.compare([s.report(request, state, {}, b) for s, state, b in ranks])
    decision = union.decide([each.hashes(batches, stager) for each, _, stager in ranks])
    listings, stored = [each.listing(decision) for each in sets], []
    for stager, listing in zip(stagers, listings, strict=True):
        to_write, files = FilesToWrite(stager.plan, listing.dropped), []
        whole = [memoryview(bytearray(file)) for file in files_of(stager)]
        stager.release()
        for number in to_write.shards:
            with to_write.contents(number, whole[number]) as data:
                files.append(bytes(data))
        stored.append(
            {
                name: [
                    (
                        p.region,
                        np.frombuffer(files[p.file], "int64", p.region.numel, p.at),
                    )
                    for p in pieces
                ]
                for name, pieces in to_write.pieces.items()
            }
        )
    return union, listings, stored


def read(union, stored, tensor, region):
    ranks = [tensor.home]
    if tensor.rule:
        group = union.groups[tensor.rule.group]
        ranks = [
            group[at] for at in tensor.rule.writers(tensor.shape, len(group), region)
        ]
    found = np.full(region.numel, -1)
    for rank in ranks:
        for held, values in stored[rank].get(tensor.name, ()):
            part = carry(overlap(tensor.shape, held, region), values, region.numel)
            assert not ((found >= 0) & (part >= 0)).any()
            found = np.maximum(found, part)
    return found


@settings(max_examples=150)
@given(copies(), st.sampled_from([64, 1 << 20]), st.data())
def test_every_groups_tensor_reads_back_and_equal_ones_are_stored_once(
    tensors, file_bytes, data
):
    with mock.patch.object(shards, "FILE_BYTES", file_bytes):
        windows = [data.draw(st.sampled_from([None, 16 << 10])) for _ in range(WORLD)]
        states = [state_of(rank, tensors) for rank in range(WORLD)]
        union, listings, stored = save(states, windows)
    listed = {name: t for t in union.tensors for name in (t.name, *t.aliases)}
    assert listed.keys() == {copy.info.name for copy in tensors}
    for copy in tensors:
        tensor, rank = listed[copy.info.name], copy.group[-1]
        namesakes = [other for other in tensors if other.info.name == copy.info.name]
        if len({other.spoilt for other in namesakes}) > 1:
            assert tensor.per_rank
        elif not any(other.spoilt for other in tensors):
            assert not tensor.per_rank
        if tensor.per_rank:
            (own,) = (t for t in listings[rank].own if t.name == copy.info.name)
            tensor = replace(own, home=rank)
        region = data.draw(regions(tensor.shape))
        wanted = copy.values()[elements(tensor.shape, region)]
        assert read(union, stored, tensor, region).tolist() == wanted.tolist()
    written = sum(len(v) for of in stored for parts in of.values() for _, v in parts)
    assert written == sum(
        prod(t.shape)
        * (sum(c.info.name == t.name for c in tensors) if t.per_rank else 1)
        for t in union.tensors
    )


def test_ranks_of_one_group_that_list_other_tensors_are_refused():
    info = TensorInfo("model/w", "int64", (4,), "weight", Rule(cuts=((0, 2),)))
    ours, theirs = Copy(info, (2, 5), 0), Copy(replace(info, shape=(6,)), (2, 5), 0)
    states = [state_of(rank, [theirs if rank == 5 else ours]) for rank in range(WORLD)]
    with pytest.raises(UnsupportedStateError, match="model together with rank 2, 5"):
        save(states)
