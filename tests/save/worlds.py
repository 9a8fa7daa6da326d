"""Whole tensors, and the pieces that each rank of a made-up job holds of them."""

from dataclasses import dataclass
from math import prod

import torch
from hypothesis import strategies as st

from asyncckpt.format.pieces import Piece, State, TensorInfo
from asyncckpt.format.regions import whole
from asyncckpt.format.rules import Rule

DTYPES = ("uint8", "bfloat16", "float32", "int64")


@dataclass
class Logical:
    info: TensorInfo
    frozen: bool
    transposed: bool  # a box lies in memory with its dimensions reversed

    def values(self):
        """Small numbers, which every type holds, that differ from place to place."""
        count, dtype = prod(self.info.shape), getattr(torch, self.info.dtype)
        numbers = (torch.arange(count) + 17 * int(self.info.name)) % 251
        return numbers.to(dtype).reshape(self.info.shape)


@dataclass
class World:
    size: int
    tensors: list[Logical]

    def state(self, rank):
        state = State(groups=[tuple(range(self.size))])
        for tensor in self.tensors:
            info, at = tensor.info, 0
            region = info.rule.held(info.shape, rank, self.size)
            data = box(tensor.values(), region)
            if info.rule.chunk:  # amid other weights, as in a flat buffer
                held, at = data.flatten()[region.start : region.stop], 3
                data = torch.cat((held.new_ones(at), held, held.new_ones(2)))
            elif tensor.transposed:
                order = tuple(reversed(range(data.ndim)))
                data = data.permute(order).contiguous().permute(order)
            else:
                data = data.contiguous()
            piece = Piece(info, region, len(state.sources), at, tensor.frozen)
            state.pieces.append(piece)
            state.sources.append(data)
        return state


def box(tensor, region):
    spans = zip(region.offset, region.size, strict=True)
    return tensor[tuple(slice(at, at + length) for at, length in spans)]


def state_of(tensors, **options):
    """One rank's state, holding each of the named tensors whole."""
    state = State(groups=[(0,)])
    for name, data in tensors.items():
        shape, dtype = tuple(data.shape), str(data.dtype).removeprefix("torch.")
        info = TensorInfo(name, dtype, shape, "weight", Rule())
        state.pieces.append(Piece(info, whole(shape), len(state.sources), **options))
        state.sources.append(data)
    return state


@st.composite
def rules(draw, shape, size):
    replicas = draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0]))
    parts = size // replicas
    if parts == 1:
        return Rule(replicas=size)
    if shape and draw(st.booleans()):
        dim = draw(st.integers(0, len(shape) - 1))
        return Rule(cuts=((dim, parts),), replicas=replicas)
    offset = draw(st.integers(0, 9))
    chunk = -(-(offset + prod(shape)) // parts) + draw(st.integers(1, 5))
    return Rule(offset=offset, chunk=chunk, replicas=replicas)


@st.composite
def worlds(draw):
    size, tensors = draw(st.integers(1, 4)), []
    for number in range(draw(st.integers(1, 5))):
        shape = tuple(draw(st.lists(st.integers(0, 6), max_size=3)))
        dtype, rule = draw(st.sampled_from(DTYPES)), draw(rules(shape, size))
        info = TensorInfo(str(number), dtype, shape, "weight", rule)
        tensors.append(Logical(info, draw(st.booleans()), draw(st.booleans())))
    return World(size, tensors)
