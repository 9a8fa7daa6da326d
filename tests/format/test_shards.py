"""Shards, as the safetensors library reads them."""

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from asyncckpt import AsyncCheckpointer
from asyncckpt.format.dtypes import ITEMSIZE, SAFETENSORS_NAME, torch_dtype
from asyncckpt.format.pieces import TensorInfo
from asyncckpt.format.regions import whole
from asyncckpt.format.shards import PAGE, pack
from tests.format.strategies import shapes


@given(
    st.lists(st.tuples(st.sampled_from(sorted(ITEMSIZE)), shapes), max_size=6),
    st.integers(16, 500),
)
def test_files_are_valid_aligned_and_hold_each_element_once(tensors, file_bytes):
    infos = [TensorInfo(f"t/{i}", *spec, "weight") for i, spec in enumerate(tensors)]
    next_start = dict.fromkeys(infos, 0)
    for shard in pack([(info, whole(info.shape)) for info in infos], file_bytes):
        assert len(shard.header) % PAGE == 0
        assert shard.size - len(shard.header) <= file_bytes
        read = dict(safetensors.deserialize(shard.header.ljust(shard.size, b"\0")))
        for info, region, at in shard.parts:
            assert at % ITEMSIZE[info.dtype] == 0
            assert len(read[info.name]["data"]) == region.numel * ITEMSIZE[info.dtype]
            assert region.start == next_start[info]
            next_start[info] = region.stop
    assert next_start == {info: whole(info.shape).numel for info in infos}


class Holder:
    def __init__(self, tensors):
        self.tensors = tensors

    def state_dict(self):
        return self.tensors

    def load_state_dict(self, tensors):
        self.tensors = tensors


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_comes_back_and_safetensors_opens_the_files(tmp_path):
    noise = torch.randint(2, (3, 32), dtype=torch.uint8)
    names = [name for name in ITEMSIZE if hasattr(torch, name)]
    saved = {name: noise.clone().view(torch_dtype(name)) for name in names}
    with AsyncCheckpointer({"all": Holder(saved)}, tmp_path) as checkpointer:
        checkpointer.save(1)
    loaded = Holder({})
    with AsyncCheckpointer({"all": loaded}, tmp_path) as checkpointer:
        checkpointer.load()
    (file,) = tmp_path.glob("*/*.safetensors")
    opened = safetensors.torch.load_file(file)
    for name in names:
        assert loaded.tensors[name].dtype == saved[name].dtype
        assert loaded.tensors[name].view(torch.uint8).equal(noise)
        tensor = opened[f"all/{name}"]
        assert tensor.dtype == (
            saved[name].dtype if name in SAFETENSORS_NAME else torch.uint8
        )
        assert tensor.view(torch.uint8).flatten().equal(noise.flatten())
