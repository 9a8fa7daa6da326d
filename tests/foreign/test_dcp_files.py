"""How a DCP folder's tree and chunks are read, and what is refused."""

import os
import pickle
import shutil
from dataclasses import astuple, replace
from itertools import pairwise
from math import prod
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.checkpoint._extension import StreamTransformExtension
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.state_dict import get_state_dict

from asyncckpt import (
    AsyncCheckpointer,
    CheckpointError,
    DamagedCheckpointError,
    NewerFormatError,
    UnsupportedStateError,
    open_checkpoint,
)
from asyncckpt.format.regions import Region
from asyncckpt.load.sources import dcp as reader
from asyncckpt.load.sources.dcp.tiling import Tiling, flaw_of
from asyncckpt.load.sources.files import Files
from asyncckpt.storage import Location, Storage
from tests.foreign.fixtures.dcp import write as fixtures
from tests.foreign.test_dcp import FIXTURES

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
DOWN = "model.down.weight"  # in four chunks, two by two


def contents_of(folder):
    return reader.read(Files(Storage(Location.parse(folder))))


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURES[0] / "dcp", tmp_path / "dcp")


def refused(folder, error, message):
    optimizer, scheduler = fixtures.optimizer_and_scheduler(model := fixtures.Net())
    source = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    with pytest.raises(error, match=message):
        AsyncCheckpointer(source, folder.parent / "run").load(folder)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (optimizer.state, scheduler.last_epoch) == ({}, 0)


def test_the_tree_comes_back_as_it_was_saved(tmp_path):
    state = {
        "b": [{"z": 1, "a": (2, "x")}, {}, [{"deep": None}]],
        "a.b": {"list": [1.5, [2]], "set": {3}},
        "array": np.arange(3).sum(),
    }
    dcp.save(state, checkpoint_id=tmp_path)
    assert repr(contents_of(tmp_path).state) == repr(state)


def test_a_planner_that_does_not_flatten_keeps_whole_keys(tmp_path):
    planner = dcp.DefaultSavePlanner(
        flatten_state_dict=False, flatten_sharded_tensors=False
    )
    dcp.save(
        {"a.w": torch.ones(2), "n": {1: 2}}, checkpoint_id=tmp_path, planner=planner
    )
    assert contents_of(tmp_path).state["n"] == {1: 2}
    assert open_checkpoint(tmp_path).read("model/a.w").tolist() == [1, 1]


def test_views_and_odd_types_arrive_bit_for_bit(tmp_path):
    base = torch.randn(6, 4)
    state = {
        "turned": base.t(),
        "rows": base[2:4],
        "none": base[:0],
        "last": torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last),
        "flags": base > 0,
        "small": base.to(torch.float8_e4m3fn),
    }
    dcp.save({"model": state}, checkpoint_id=tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    for key, tensor in state.items():
        found = checkpoint.read(f"model/{key}")
        assert (found.dtype, found.shape) == (tensor.dtype, tensor.shape)
        assert found.float().equal(tensor.float())


def test_reading_a_folder_opens_no_chunk_of_a_weight(folder):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    for index, place in metadata.storage_data.items():
        if index.offset:
            with (folder / place.relative_path).open("r+b") as file:
                file.seek(place.offset)
                file.write(bytes(place.length))
    assert "model/down.weight" in open_checkpoint(folder).names()
    refused(folder, DamagedCheckpointError, r"distcp .*is not a file that torch\.save")


@pytest.mark.parametrize("name", [".metadata", "__2_0.distcp"])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    refused(folder, DamagedCheckpointError, f"{name} is missing")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (".metadata", lambda data: data[:-9], "has a pickle that is cut short"),
        (".metadata", lambda data: pickle.dumps({}), "is not the metadata of torch"),
        ("__3_0.distcp", lambda data: data[:-1], "is cut short, or is from another"),
        (
            "__3_0.distcp",
            lambda data: data + b"0",
            "is too long, so it is from another",
        ),
    ],
)
def test_a_file_of_the_wrong_size_is_refused_at_once(folder, name, change, message):
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    with pytest.raises(DamagedCheckpointError, match=f"{name} {message}"):
        open_checkpoint(folder)
    refused(folder, DamagedCheckpointError, f"{name} {message}")


def test_a_changed_element_fails_its_crc(folder):
    weight = open_checkpoint(folder).read("model/gate").numpy().tobytes()
    for path in folder.glob("*.distcp"):
        path.write_bytes(path.read_bytes().replace(weight, weight[::-1]))
    refused(folder, DamagedCheckpointError, "does not match its CRC")


def places_of(metadata, name=DOWN):
    return {i.offset: p for i, p in metadata.storage_data.items() if i.fqn == name}


def with_place(**changes):
    def change(metadata):
        vars(places_of(metadata)[0, 0]).update(changes)

    return change


def with_last_chunk(offsets, sizes):
    def change(metadata):
        chunks = metadata.state_dict_metadata[DOWN].chunks
        place = places_of(metadata)[chunks[-1].offsets]
        chunks[-1] = ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
        metadata.storage_data[MetadataIndex(DOWN, offsets)] = place

    return change


def with_chunks_swapped(metadata):
    one, other = (vars(places_of(metadata)[offset]) for offset in ((0, 0), (3, 4)))
    kept = dict(one)
    one.update(other)
    other.update(kept)


def with_dtype(dtype):
    def change(metadata):
        metadata.state_dict_metadata[DOWN].properties.dtype = dtype

    return change


def with_path(*path):
    return lambda metadata: metadata.planner_data.update({DOWN: path})


def setting(**changes):
    return lambda metadata: vars(metadata).update(changes)


DAMAGED, UNSUPPORTED = DamagedCheckpointError, UnsupportedStateError


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (setting(version="2.0.0"), NewerFormatError, r"\.metadata is in version 2\.0"),
        (setting(storage_data=None), UNSUPPORTED, "in a way of its own"),
        (setting(state_dict_metadata={"a": 1}), DAMAGED, "malformed entry for a"),
        (with_place(relative_path="../dcp/__0_0.distcp"), DAMAGED, "not in its folder"),
        (with_place(relative_path="/__0_0.distcp"), DAMAGED, "not in its folder"),
        (with_place(offset=-1), DAMAGED, r"\.metadata is malformed"),
        (with_place(encrypted=True), DAMAGED, "unknown field `encrypted`"),
        (with_last_chunk((3, 4), (1, 4)), DAMAGED, f"{DOWN} leave a gap"),
        (with_last_chunk((2, 4), (3, 4)), DAMAGED, f"{DOWN} overlap"),
        (with_last_chunk((2, 4), (2, 4)), DAMAGED, "overlap, and leave a gap"),
        (with_last_chunk((4, 4), (2, 4)), DAMAGED, f"{DOWN} lie outside it"),
        (with_chunks_swapped, DAMAGED, r"has float32 \[., 4\], and not float32 \[., 4"),
        (with_dtype(torch.float16), DAMAGED, r"has float32 .*, and not float16"),
        (with_dtype(torch.qint8), UNSUPPORTED, "the type qint8"),
        (with_path("model"), DAMAGED, "two values at model"),
        (with_path("model", 0), DAMAGED, "a list that is malformed"),
        (with_path("far", 1 << 40), DAMAGED, "a list that is malformed"),
        (with_path(*["deep"] * 2000), DAMAGED, "a path that is malformed"),
    ],
)
def test_metadata_that_does_not_fit_is_refused(folder, change, error, message):
    change(metadata := pickle.loads((folder / ".metadata").read_bytes()))
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    refused(folder, error, message)


def test_data_files_may_lie_in_folders_of_their_own(folder):
    wanted = open_checkpoint(folder).read("model/down.weight")
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    for place in metadata.storage_data.values():
        place.relative_path = f"{place.relative_path[2]}/epoch/{place.relative_path}"
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    refused(folder, DAMAGED, r"0/epoch/__0_0\.distcp, .* are missing")
    for path in list(folder.glob("*.distcp")):
        os.renames(path, folder / path.name[2] / "epoch" / path.name)
    checkpoint = open_checkpoint(folder)
    assert checkpoint.world_size == 4
    assert checkpoint.read("model/down.weight").equal(wanted)


def test_any_change_to_the_metadata_gives_one_of_our_errors_or_none(folder):
    data, random = (folder / ".metadata").read_bytes(), np.random.default_rng(0)
    for _ in range(150):
        changed = bytearray(data)
        changed[random.integers(len(data))] = random.integers(256)
        (folder / ".metadata").write_bytes(changed)
        try:
            open_checkpoint(folder)
        except CheckpointError as error:
            assert type(error) is not CheckpointError  # noqa: PT017


class Identity(StreamTransformExtension):
    """Stands for zstd, which takes another package."""

    @staticmethod
    def registry_name():
        return "stream.identity"

    @staticmethod
    def from_descriptor(version):
        return Identity()

    def get_descriptor(self):
        return "stream.identity/1"

    def transform_to(self, output):
        return output

    transform_from = transform_to


def test_a_transform_is_refused(tmp_path):
    writer = dcp.FileSystemWriter(tmp_path / "dcp", _extensions=[Identity()])
    dcp.save({"model": fixtures.Net()}, storage_writer=writer)
    refused(tmp_path / "dcp", UNSUPPORTED, "went through stream.identity/1")


class LeavesAMarker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_pickle_runs(tmp_path):
    marker, folder = LeavesAMarker(tmp_path / "marker"), tmp_path / "dcp"
    dcp.save({"model": fixtures.Net(), "extra": marker}, checkpoint_id=folder)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    (folder / ".metadata").write_bytes(
        pickle.dumps(replace(metadata, storage_meta=marker))
    )
    AsyncCheckpointer({"model": fixtures.Net()}, tmp_path / "run").load(folder)
    assert not marker.path.exists()


def layers():
    model = nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range(12)))
    return model, torch.optim.Adam(model.parameters())


def save_in_two_files(folder, steps):
    """With two threads, one process shares out its items as two ranks would."""
    weights, moments = get_state_dict(*layers())
    for state, step in zip(moments["state"].values(), steps, strict=True):
        state["step"].fill_(step)
    writer = dcp.FileSystemWriter(folder, thread_count=2)
    dcp.save({"model": weights, "optimizer": moments}, storage_writer=writer)


@pytest.mark.parametrize("sampled", [8, 0])
def test_files_of_two_saves_are_told_by_their_counters(tmp_path, sampled):
    for step in (5, 7):
        save_in_two_files(tmp_path / str(step), [step] * 12)
    shutil.copy(tmp_path / "7" / "__0_1.distcp", tmp_path / "5")
    model, optimizer = layers()
    checkpointer = AsyncCheckpointer(
        {"model": model, "optimizer": optimizer}, tmp_path / "run"
    )
    with (
        mock.patch.object(reader.counters, "_SAMPLED_FILES", sampled),
        pytest.raises(DAMAGED, match=r"two different saves.* step 5 .* step 7 "),
    ):
        checkpointer.load(tmp_path / "5", only=["model"] if sampled else None)
    assert not optimizer.state


def test_too_few_counters_to_prove_two_saves_get_a_note(tmp_path):
    for step in (5, 7):
        save_in_two_files(tmp_path / str(step), [step] * 12)
    shutil.copy(tmp_path / "7" / "__0_1.distcp", tmp_path / "5")
    with mock.patch.object(reader.counters, "_LEAST_COUNTERS", 7):
        (note,) = contents_of(tmp_path / "5").notes
    assert "step 5 in __0_0.distcp, and at step 7 in __0_1.distcp" in note


def test_counters_may_differ_between_weights(tmp_path):
    save_in_two_files(tmp_path / "dcp", steps := [2, 9, 9, 9, 4, 4, *[9] * 6])
    model, optimizer = layers()
    source = {"model": model, "optimizer": optimizer}
    AsyncCheckpointer(source, tmp_path / "run").load(tmp_path / "dcp")
    assert [optimizer.state[p]["step"] for p in model.parameters()] == steps


@st.composite
def tilings(draw):
    """A shape, and boxes that fill it. They need not form a grid."""
    shape = tuple(draw(st.lists(st.integers(1, 6), min_size=1, max_size=3)))
    boxes = [((0,) * len(shape), shape)]
    for _ in range(draw(st.integers(0, 8))):
        offset, size = boxes.pop(draw(st.integers(0, len(boxes) - 1)))
        dim = draw(st.integers(0, len(shape) - 1))
        for start, stop in pairwise(
            sorted({0, draw(st.integers(0, size[dim])), size[dim]})
        ):
            at = (*offset[:dim], offset[dim] + start, *offset[dim + 1 :])
            boxes.append((at, (*size[:dim], stop - start, *size[dim + 1 :])))
    return shape, boxes


def part_of(array, box):
    return array[tuple(slice(at, at + n) for at, n in zip(*box, strict=True))]


@given(tilings(), st.data())
def test_exactly_the_chunks_that_a_region_touches_are_found(tiling, data):
    shape, boxes = tiling
    owners = np.zeros(shape, int)
    for number, box in enumerate(boxes):
        part_of(owners, box)[...] = number
    start = data.draw(st.integers(0, prod(shape) - 1))
    stop = data.draw(st.integers(start + 1, prod(shape)))
    region = Region((0,) * len(shape), shape, start, stop)
    assert Tiling(shape, boxes).touched(region) == sorted({*owners.flat[start:stop]})


@given(tilings(), st.data())
def test_a_moved_chunk_is_a_flaw_unless_every_element_is_held_once(tiling, data):
    shape, boxes = tiling
    assert flaw_of(shape, boxes) is None
    _, size = boxes.pop()
    room = (st.integers(0, n - m) for n, m in zip(shape, size, strict=True))
    boxes.append((data.draw(st.tuples(*room)), size))
    held = np.zeros(shape, int)
    for box in boxes:
        part_of(held, box)[...] += 1
    assert (flaw_of(shape, boxes) is None) == (held == 1).all()


def many_ranks(ranks, tensors, rows=3, columns=70_000):
    """The metadata that as many ranks would pickle, with files of over 4 GiB."""
    described, places, length = {}, {}, 1 << 28
    for number in range(tensors):
        size = (rows, columns, *[2] * (number % 4))[: 1 + number % 5]
        chunks = [
            ChunkStorageMetadata(
                torch.Size([rows * rank, *[0] * (len(size) - 1)]), torch.Size(size)
            )
            for rank in range(ranks)
        ]
        name = f"model.{'ü' * (number == 7)}{'long' * 9 * (number % 9)}.{number}"
        shape = torch.Size([rows * ranks, *size[1:]])
        described[name] = TensorStorageMetadata(TensorProperties(), shape, chunks)
    for rank in range(ranks):
        file = f"__{rank}_0.distcp"
        for number, (name, tensor) in enumerate(described.items()):
            own = name if rank % 2 else name.encode().decode()  # one string, or two
            index = MetadataIndex(own, [*tensor.chunks[rank].offsets], rank)
            places[index] = _StorageInfo(file, number * length, length)
    return Metadata(described, None, places)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_the_records_of_many_ranks_are_read_as_pickle_reads_them(tmp_path, protocol):
    written = many_ranks(40, 30)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(written, protocol))
    with (
        mock.patch.object(reader.metadata, "_check_files", return_value=set()),
        mock.patch.object(
            reader.metadata, "_entry", wraps=reader.metadata._entry
        ) as slow,
    ):
        (items,), _ = reader.metadata.read(
            Files(Storage(Location.parse(tmp_path))), None
        )
    assert protocol < 4 or slow.call_count < len(written.storage_data) / 4
    assert list(items) == list(written.state_dict_metadata)
    for name, tensor in written.state_dict_metadata.items():
        assert len(items[name].boxes) == len(tensor.chunks)
        for number, chunk in enumerate(tensor.chunks):
            place = written.storage_data[MetadataIndex(name, chunk.offsets)]
            assert items[name].chunk(number) == reader.metadata.Chunk(
                chunk.offsets, chunk.sizes, *astuple(place)[:3]
            )
