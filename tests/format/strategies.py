"""Hypothesis strategies for regions and rules, and plain slicing as the oracle."""

from math import prod

import numpy as np
from hypothesis import strategies as st

from asyncckpt.format.regions import Region
from asyncckpt.format.rules import Rule

shapes = st.lists(st.integers(0, 6), max_size=4).map(tuple)


def orders(shape):
    return st.just(()) | st.permutations(range(len(shape))).map(tuple)


def packings(shape):
    fitting = [
        (dim, blocks, parts)
        for dim, length in enumerate(shape)
        for blocks in (1, 2, 3)
        for parts in (2, 3)
        if length and length % (blocks * parts) == 0
    ]
    return st.sampled_from([(), *fitting])


@st.composite
def ranges(draw, limit):
    if draw(st.booleans()):
        return 0, limit
    return tuple(sorted(draw(st.integers(0, limit)) for _ in range(2)))


@st.composite
def regions(draw, shape):
    sides = [draw(ranges(length)) for length in shape]
    size = tuple(stop - start for start, stop in sides)
    offset = tuple(start for start, _ in sides)
    return Region(
        offset,
        size,
        *draw(ranges(prod(size))),
        draw(orders(shape)),
        draw(packings(shape)),
    )


@st.composite
def rules(draw, shape):
    """A rule that fits ``shape``, and its number of members."""
    cut = st.tuples(st.integers(0, max(len(shape) - 1, 0)), st.integers(1, 3))
    cuts = tuple(draw(st.lists(cut, max_size=2 if shape else 0)))
    slots, replicas = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    offset = chunk = 0
    if slots > 1 or draw(st.booleans()):
        offset = draw(st.integers(0, 9))
        chunk = -(-(offset + prod(shape)) // slots) + draw(st.integers(1, 4))
    members = prod(parts for _, parts in cuts) * slots * replicas
    return Rule(
        0, cuts, offset, chunk, replicas, draw(orders(shape)), draw(packings(shape))
    ), members


def numbered(shape):
    return np.arange(prod(shape)).reshape(shape)


def sliced(tensor, offset, size):
    box = tuple(slice(at, at + length) for at, length in zip(offset, size, strict=True))
    return tensor[(*box, ...)]


def packed(tensor, packing):
    """Rank by rank, the chunks that it gets of each block."""
    if not packing:
        return tensor
    dim, blocks, parts = packing
    chunks = [np.split(block, parts, dim) for block in np.split(tensor, blocks, dim)]
    return np.concatenate([block[n] for n in range(parts) for block in chunks], dim)


def ordered(box, region):
    return box.transpose(region.order or tuple(range(box.ndim)))


def elements(shape, region):
    """The row-major numbers of a region's elements, as they lie in its memory."""
    box = sliced(packed(numbered(shape), region.packing), region.offset, region.size)
    return ordered(box, region).flatten()[region.start : region.stop]
