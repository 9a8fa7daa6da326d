"""Reads of a converted tensor, against torch's own cuts, joins and reshapes."""

import random
from math import prod

import torch

from asyncckpt.format.conversion import Weight
from asyncckpt.format.pieces import ReadItem, TensorInfo
from asyncckpt.format.regions import Region, whole
from asyncckpt.load.fitting.steps import read_items
from asyncckpt.state.describe_trace import traced

SHAPE = (4, 6, 2)
SAVED = {name: torch.arange(48.0).view(SHAPE) + 100 * n for n, name in enumerate("abc")}
SOURCES = {name: TensorInfo(name, "float32", SHAPE, "weight") for name in SAVED}


def divisor(draw, number):
    return draw.choice([n for n in range(1, number + 1) if number % n == 0])


def change(draw, shape):
    """Return a random function of one or two tensors of this shape."""
    dim, other = draw.randrange(len(shape)), draw.randrange(len(shape))
    rows, part = divisor(draw, prod(shape)), -draw.randrange(2)
    inner, cut = divisor(draw, shape[dim]), draw.randint(1, shape[dim])
    return draw.choice(
        [
            lambda t, _: t.transpose(dim, other),
            lambda t, _: t.transpose(0, -1).flatten(),
            lambda t, _: t.split(cut, dim)[part],
            lambda t, _: torch.split(t, [cut, shape[dim] - cut], dim)[0],
            lambda t, u: torch.cat([t, u.chunk(3, dim)[part]], dim),
            lambda t, u: torch.stack([u, t], dim - len(shape) * -part),
            lambda t, _: t.reshape(rows, -1),
            lambda t, _: t.unflatten(dim, (-1, inner)),
        ]
    )


def conversion(draw):
    real = list(SAVED.values())
    trace = [traced(Weight(name, SHAPE), SHAPE) for name in SAVED]
    for _ in range(draw.randint(1, 4)):
        apply = change(draw, real[0].shape)
        real, trace = (
            [apply(each[n], each[n - 1]) for n in range(3)] for each in (real, trace)
        )
    return trace[0].step, real[0]


def box_of(tensor, offset, size):
    return tensor[tuple(slice(at, at + n) for at, n in zip(offset, size, strict=True))]


def elements(tensor, region):
    if region.packing:
        dim, blocks, parts = region.packing
        cut = tensor.unflatten(dim, (blocks, parts, -1))
        tensor = cut.transpose(dim, dim + 1).flatten(dim, dim + 2)
    box = box_of(tensor, region.offset, region.size)
    flat = box.permute(region.order or tuple(range(box.ndim)))
    return flat.flatten()[region.start : region.stop]


def any_region(draw, shape):
    offset = tuple(draw.randrange(n) * draw.randrange(2) for n in shape)
    size = tuple(
        draw.choice([n - at, draw.randint(1, n - at)])
        for n, at in zip(shape, offset, strict=True)
    )
    dim = draw.randrange(len(shape))
    blocks = divisor(draw, shape[dim])
    packing = (dim, blocks, divisor(draw, shape[dim] // blocks))
    return Region(offset, size, 0, prod(size), (), draw.choice([(), packing]))


def load(step, item):
    """Carry out the items. Return how many elements they read."""
    count = 0
    for each in read_items(step, SOURCES, item):
        source = elements(SAVED[each.tensor.name], each.region)
        if each.data.is_contiguous():
            each.data.view(-1)[each.at : each.at + len(source)] = source
        else:
            each.data.copy_(source.view(each.region.size))
        assert each.live == item.live
        count += len(source)
    return count


def test_a_flat_range_of_any_box_in_any_order():
    for seed in range(400):
        draw = random.Random(seed)
        step, real = conversion(draw)
        box = any_region(draw, real.shape)
        order = draw.choice([(), tuple(draw.sample(range(real.ndim), real.ndim))])
        start = draw.choice([0, draw.randrange(box.stop)])
        stop = draw.choice([box.stop, draw.randint(start, box.stop)])
        region = Region(box.offset, box.size, start, stop, order, box.packing)
        memory = torch.full((region.numel + 7,), -1.0)
        count = load(step, ReadItem(SOURCES["a"], region, memory[2:], 3, live=False))
        assert count == region.numel, seed
        assert torch.equal(memory[5:-2], elements(real, region)), seed
        assert memory[:5].eq(-1).all(), seed
        assert memory[-2:].eq(-1).all(), seed


def test_a_box_in_strided_memory():
    for seed in range(300):
        draw = random.Random(seed)
        step, real = conversion(draw)
        region = any_region(draw, real.shape)
        memory = torch.full([n + 1 for n in reversed(region.size)], -1.0)
        turned = memory.permute(*reversed(range(real.ndim)))
        data = box_of(turned, (1,) * real.ndim, region.size)
        assert load(step, ReadItem(SOURCES["a"], region, data)) == region.numel, seed
        assert torch.equal(data.flatten(), elements(real, region)), seed
        assert memory.ne(-1).sum() == region.numel, seed


def test_fused_experts_take_one_item_for_each_saved_tensor():
    a, b, c = (traced(Weight(name, SHAPE), SHAPE) for name in SAVED)
    fused = torch.cat([torch.stack([a, b]), torch.stack([c, a])], 1)
    item = ReadItem(SOURCES["a"], whole(fused.sizes), torch.empty(fused.sizes))
    items = list(read_items(fused.step, SOURCES, item))
    assert [each.region for each in items] == [whole(SHAPE)] * 4
    assert all(each.data.is_contiguous() for each in items)
