from math import prod
from unittest import mock

import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from asyncckpt.format import shards
from asyncckpt.format.pieces import Piece, State, TensorInfo
from asyncckpt.format.regions import whole
from asyncckpt.format.rules import Rule
from asyncckpt.save.plan import Planner
from tests.save.worlds import box, state_of, worlds
from tests.support import staging


def files_of(state, rank=0, window=None):
    stager = staging.staged(state, rank, window=window)
    files = staging.files_of(stager)
    stager.release()
    return stager.plan, files


@given(worlds(), st.sampled_from([16, 40, 1 << 20]), st.sampled_from([None, 16 << 10]))
def test_safetensors_finds_every_element_where_the_plan_says(world, file_bytes, window):
    rebuilt = {t.info.name: torch.full(t.info.shape, -1.0) for t in world.tensors}
    for rank in range(world.size):
        with mock.patch.object(shards, "FILE_BYTES", file_bytes):
            plan, files = files_of(world.state(rank), rank, window)
        assert all(at % shards.PAGE == 0 for _, at in plan.files)
        tables = [safetensors.torch.load(file) for file in files]
        assert plan.tensor_bytes == sum(t.nbytes for f in tables for t in f.values())
        for name, pieces in plan.pieces.items():
            for piece in pieces:
                stored, region = tables[piece.file][name].flatten(), piece.region
                raw = stored.view(torch.uint8).numpy().tobytes()
                assert files[piece.file][piece.at : piece.at + len(raw)] == raw
                target = box(rebuilt[name], region)
                flat = target.reshape(prod(region.size)).clone()
                flat[region.start : region.stop] = stored
                target.copy_(flat.view(region.size))
    for tensor in world.tensors:
        assert torch.equal(rebuilt[tensor.info.name], tensor.values().float())


def test_a_flat_buffer_of_many_weights_takes_one_copy():
    state = State(groups=[(0,)], sources=[torch.arange(600.0)])
    for n in range(100):
        info = TensorInfo(f"w{n}", "float32", (2, 3), "weight", Rule())
        state.pieces.append(Piece(info, whole((2, 3)), 0, at=6 * n))
    plan, (file,) = files_of(state)
    assert len(plan.copies[0]) == 1
    assert safetensors.torch.load(file)["w99"].tolist()[1] == [597, 598, 599]


def test_the_file_of_frozen_weights_is_the_same_when_the_rest_changes():
    def frozen_file(*others):
        state = state_of({"base": torch.arange(50.0)}, frozen=True)
        for n, other in enumerate(others):
            info = TensorInfo(f"t{n}", "float32", tuple(other.shape), "weight", Rule())
            state.pieces.insert(0, Piece(info, whole(info.shape), len(state.sources)))
            state.sources.append(other)
        plan, files = files_of(state)
        return files[plan.pieces["base"][0].file]

    assert frozen_file(torch.ones(3)) == frozen_file(torch.zeros(3), torch.ones(9))


def test_a_plan_is_kept_until_a_shape_a_type_a_name_or_strides_change():
    planner = Planner()
    for name, other in [
        ("w", torch.ones(3, 2)),
        ("w", torch.ones(2, 3).double()),
        ("v", torch.ones(2, 3)),
        ("w", torch.ones(3, 2).t()),
    ]:
        plan = planner.plan(state_of({"w": torch.ones(2, 3)}), 0)
        assert planner.plan(state_of({"w": torch.zeros(2, 3)}), 0) is plan
        assert planner.plan(state_of({name: other}), 0) is not plan
