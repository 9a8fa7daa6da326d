"""The intersection of pieces, against plain slicing of the whole tensor."""

from math import prod

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

from asyncckpt.format.regions import overlap, strides_of
from tests.format.strategies import (
    elements,
    numbered,
    ordered,
    packed,
    regions,
    shapes,
    sliced,
)


def view(memory, size, start, strides):
    last = start + sum(
        (n - 1) * stride for n, stride in zip(size, strides, strict=True)
    )
    assert 0 <= start <= last < len(memory)
    return as_strided(memory[start:], size, [s * memory.itemsize for s in strides])


def carry(moves, stored, length):
    live = np.full(length, -1)
    for move in moves:
        source = view(stored, move.size, move.stored_start, move.stored_strides)
        view(live, move.size, move.live_start, move.live_strides)[...] = source
        assert stored[move.stored_stop - 1] == source.flat[-1]
    assert sum(prod(move.size) for move in moves) == (live >= 0).sum()  # each once
    return live


@settings(max_examples=400)
@given(st.data())
def test_the_moves_carry_exactly_the_common_elements(data):
    shape = data.draw(shapes)
    one, other = data.draw(regions(shape)), data.draw(regions(shape))
    stored, wanted = elements(shape, one), elements(shape, other)
    live = carry(overlap(shape, one, other), stored, other.numel)
    assert live.tolist() == np.where(np.isin(wanted, stored), wanted, -1).tolist()


@given(st.data())
def test_they_fill_a_box_with_gaps_and_in_any_order(data):
    shape = data.draw(shapes)
    one, other = data.draw(regions(shape)), data.draw(regions(shape))
    box = type(other)(other.offset, other.size, 0, prod(other.size), (), other.packing)
    strides = tuple(2 * stride for stride in strides_of(box.size, other.order))
    stored = elements(shape, one)
    live = carry(overlap(shape, one, box, strides), stored, 2 * box.numel)
    wanted = sliced(packed(numbered(shape), box.packing), box.offset, box.size)
    if box.numel:
        expected = np.where(np.isin(wanted, stored), wanted, -1)
        assert np.array_equal(view(live, box.size, 0, strides), expected)


@given(st.data())
def test_a_region_is_a_few_boxes_in_order(data):
    shape = data.draw(shapes)
    region = data.draw(regions(shape))
    boxes = [
        sliced(packed(numbered(shape), region.packing), *box) for box in region.boxes()
    ]
    found = [n for box in boxes for n in ordered(box, region).flat]
    assert found == elements(shape, region).tolist()
    assert len(boxes) <= max(2 * len(shape) - 1, 1)
