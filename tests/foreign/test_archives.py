"""What torch.save wrote is read by range as torch.load reads it, or refused by name."""

import io
import random
import struct
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.serialization import config

from asyncckpt.errors import (
    DamagedCheckpointError,
    NewerFormatError,
    UnsupportedStateError,
)
from asyncckpt.format.dtypes import ITEMSIZE
from asyncckpt.load.sources import archives
from asyncckpt.load.sources.archives import Archive, open_all, scalar, small_bytes
from asyncckpt.load.sources.files import Blob, Files
from asyncckpt.load.sources.unpickle import Record
from asyncckpt.storage import Location, Storage
from tests.foreign import fuzzing

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
OLD = {"_use_new_zipfile_serialization": False}


class Folder:
    def __init__(self, path):
        self.path, self.storage = path, Storage(Location.parse(path))

    def archive(self, data=None):
        if data is not None:
            (self.path / "a.pt").write_bytes(data)
        return Archive(self.storage, Files(self.storage).blob("a.pt"))

    def read(self, data):
        return self.archive(data).value

    def assert_same(self, ours, theirs):
        if isinstance(theirs, torch.Tensor):
            assert (f"torch.{ours.dtype}", ours.shape) == (
                str(theirs.dtype),
                theirs.shape,
            )
            assert (ours.strides is None) == theirs.is_contiguous()
            assert small_bytes(self.storage, ours) == bytes_of(theirs)
        elif isinstance(theirs, dict):
            assert (type(ours), list(ours)) == (type(theirs), list(theirs))
            self.assert_same(list(ours.values()), list(theirs.values()))
        elif isinstance(theirs, list | tuple):
            for pair in zip(ours, theirs, strict=True):
                self.assert_same(*pair)
        else:
            assert type(ours) is type(theirs)
            assert np.array_equal(ours, theirs)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Folder(tmp_path_factory.mktemp("archives"))


@pytest.fixture
def rounds():
    """The ranges that each call of ``read_blobs`` asked for."""
    with mock.patch.object(archives, "read_blobs", wraps=archives.read_blobs) as spy:
        yield lambda: [call.args[1] for call in spy.call_args_list]


def bytes_of(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(
        tensor.detach().flatten()
    )
    return flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""


def saved(value, **options):
    out = io.BytesIO()
    torch.save(value, out, **options)
    return out.getvalue()


def rezipped(data, change=None, method=zipfile.ZIP_STORED):
    """Write its members again with another tool. ``change`` edits them by name."""
    with zipfile.ZipFile(io.BytesIO(data)) as old:
        members = {name.partition("/")[2]: old.read(name) for name in old.namelist()}
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", method) as new:
        for name, content in (members | (change or {})).items():
            if content is not None:
                new.writestr(f"archive/{name}", content)
    return out.getvalue()


def training_state():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 32, 4), torch.nn.BatchNorm2d(32))
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5])
    model(torch.randn(2, 3, 5, 5)).square().sum().backward()
    optimizer.step()
    scheduler.step()
    tagged, parameter = torch.randn(3), torch.nn.Parameter(torch.randn(3))
    tagged.ds_id = parameter.ds_id = 7
    return {
        "states": [each.state_dict() for each in (model, optimizer, scheduler)],
        "parameters": [*model.parameters(), tagged, parameter, torch.nn.Buffer(tagged)],
        "rng": (random.getstate(), np.random.get_state(), torch.get_rng_state()),
        "odd": [torch.empty(0, 3), torch.tensor(True), torch.Size([2]), b"\xff", {1}],
    }


WRITERS = {
    "zip": saved,
    "protocol 5": lambda value: saved(value, pickle_protocol=5),
    "before 1.6": lambda value: saved(value, **OLD),
    "zipped again": lambda value: rezipped(saved(value)),
    "no CRCs": config.patch({"save.compute_crc32": False})(saved),
    "aligned to pages": config.patch({"save.storage_alignment": 4096})(saved),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_training_state_equals_what_torch_loads(writer, folder):
    data = WRITERS[writer](training_state())
    ours = folder.read(data)
    folder.assert_same(ours, torch.load(io.BytesIO(data), weights_only=False))
    blob = ours["parameters"][0].blob
    crc = zlib.crc32(data[blob.at : blob.at + blob.size])
    assert blob.crc == (None if writer in ("before 1.6", "no CRCs") else crc)


def test_every_type_that_torch_can_save(folder):
    for name, itemsize in ITEMSIZE.items():
        if name[-1] in "1234567" and itemsize == 1 and "float" not in name:
            continue  # torch.save refuses integers of under a byte.
        data = torch.arange(16 * itemsize).to(torch.uint8) % (
            2 if name == "bool" else 99
        )
        ours = folder.read(saved(data.view(getattr(torch, name))[3:]))
        assert (ours.dtype, ours.shape) == (name, (13,))
        assert small_bytes(folder.storage, ours) == bytes(data[3 * itemsize :].tolist())


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9)), max_size=4), st.data())
def test_any_view_has_its_elements(folder, dims, data):
    shape, strides = [n for n, _ in dims], [stride for _, stride in dims]
    view = torch.arange(99.0).as_strided(shape, strides, data.draw(st.integers(0, 9)))
    options = data.draw(st.sampled_from([{}, OLD]))
    folder.assert_same(folder.read(saved(view, **options)), view)


def test_only_equal_views_are_equal(folder):
    base = torch.zeros(2, 1, 3)
    turned = base.permute(2, 1, 0)
    same = [
        base.as_strided((2, 1, 3), (3, 50, 1)),
        turned.as_strided((3, 1, 2), (1, 9, 3)),
    ]
    others = [base.clone(), base[1:], base[:1], base.view(3, 1, 2)]
    ours = folder.read(saved([base, turned, *others, *same]))
    assert ours[:2] == ours[-2:]
    assert len(set(ours)) == 2 + len(others)


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("options", [{}, OLD])
def test_what_is_more_than_its_bytes_stays_a_record(options, folder):
    plain, turning = torch.ones(2, 2), torch.ones(2, dtype=torch.complex64)
    odd = [
        plain.as_subclass(Subclass),
        plain.to_sparse(),
        plain.to_sparse_csr(),
        plain.to("meta"),
        torch.nn.Parameter(plain.to("meta")),
        torch.quantize_per_tensor(plain, 0.1, 0, torch.qint8),
        turning.conj(),
        torch.nn.Parameter(turning.conj()),
        turning.conj().detach()._neg_view(),
        torch.ones(2, dtype=torch.uint8).view(torch.bits8),
        torch.ones(2, dtype=torch.uint8).untyped_storage(),
        torch.nn.Linear(1, 1),
    ]
    *ours, last = folder.read(saved([*odd, plain], **options))
    assert [type(each) for each in ours] == [Record] * len(odd)
    folder.assert_same(last, plain)


def test_scalars_become_numbers(folder):
    types = "bool uint8 int16 int64 uint64 float16 bfloat16 float32 float64".split()  # noqa: SIM905
    numbers = [torch.tensor([0, 2.7]).to(getattr(torch, name))[1] for name in types]
    ours = folder.read(saved([*numbers, torch.ones(1), "text"]))
    found = [scalar(folder.storage, each) for each in ours]
    assert repr(found) == repr([*(each.item() for each in numbers), *ours[-2:]])


def test_a_tensor_that_is_not_small_is_not_read(folder):
    ours = folder.read(saved(torch.ones(1).expand(1 << 40)))
    with pytest.raises(DamagedCheckpointError, match="where a small one belongs"):
        small_bytes(folder.storage, ours)


def test_slices_of_one_tensor_each_open_in_one_round(folder, rounds):
    tensors = [torch.randn(n, 3) for n in (0, 1, 1, 300, 300, 600, 50_000, 50_000)]
    parts = [saved(each) for each in tensors]
    folder.archive(b"".join(parts))
    starts = np.cumsum([0, *map(len, parts)]).tolist()
    slices = [
        Archive(folder.storage, Blob("a.pt", at, len(part)))
        for at, part in zip(starts, parts, strict=False)
    ]
    open_all(slices + slices)
    values = [each.value for each in slices]
    (blobs,) = rounds()
    assert sum(blob.size for blob in blobs) < 8192 * len(slices)
    assert [bool(v.blob.data) for v in values[1:]] == [True] * 4 + [False] * 3
    folder.assert_same(values, tensors)


def test_a_file_of_many_tensors_takes_few_ranges(folder, rounds):
    folder.read(saved([torch.ones(10_000) for _ in range(200)]))
    assert [len(blobs) for blobs in rounds()] == [2, 1, 5]  # ends, directory, records


def test_the_old_format_is_read_by_range_too(folder, rounds):
    state = {"text": "é" * 200_000, "weight": torch.randn(2_000_000)}
    ours = folder.read(saved(state, **OLD))
    assert sum(blob.size for blobs in rounds() for blob in blobs) < 3 << 20
    folder.assert_same(ours, state)


def test_threads_get_one_value(folder, rounds):
    archive = folder.archive(saved([torch.ones(1)]))
    assert not rounds()
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: id(archive.value), range(8)))) == 1
    assert len(rounds()) == 1


class Holes(io.FileIO):
    def write(self, data):
        if len(data) < 1 << 20:
            return super().write(data)
        self.seek(len(data), io.SEEK_CUR)
        return len(data)


def test_members_over_and_after_4_gib(tmp_path, rounds):
    """Nothing touches the elements, so this takes neither memory nor disk."""
    tensors = [torch.empty(n) for n in (5000, (1 << 30) + 3, 5000, 5000, 7)]
    with (
        config.patch({"save.compute_crc32": False}),
        Holes(tmp_path / "a.pt", "w") as f,
    ):
        torch.save(tensors, f)
    reader = torch._C.PyTorchFileReader(str(tmp_path / "a.pt"))
    ours = Folder(tmp_path).archive().value
    assert [(each.blob.at, each.blob.size) for each in ours] == [
        (reader.get_record_offset(f"data/{n}"), each.nbytes)
        for n, each in enumerate(tensors)
    ]
    assert len(rounds()) == 1


def test_a_file_that_was_saved_without_its_elements_is_damaged(folder):
    with torch.serialization.skip_data():
        torch.save(torch.ones(7), folder.path / "a.pt")
    with pytest.raises(DamagedCheckpointError, match="does not match its CRC"):
        folder.read(None)


GOOD = saved({"small": torch.arange(4.0), "large": torch.arange(5000.0)})


def flipped(data, part):
    at = data.index(part)
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def with_entry(name, at, *numbers):
    """Change numbers in a member's entry in the directory."""
    at += GOOD.rindex(b"archive/" + name) - 46
    new = struct.pack(f"<{len(numbers)}I", *numbers)
    return GOOD[:at] + new + GOOD[at + len(new) :]


def torchscript():
    out = io.BytesIO()
    torch.jit.save(torch.jit.trace(torch.nn.Identity(), torch.ones(1)), out)
    return out.getvalue()


DAMAGE = {
    "has 0 bytes": b"",
    "is cut short: the directory": GOOD[:-1],
    "other bytes after its end": GOOD + b"\0",
    "lost or gained bytes": GOOD[:9000] + GOOD[9064:],
    "not a file that torch.save wrote": b"<html>Not found</html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    "torch.save did not write": rezipped(GOOD, {"data.pkl": None}),
    "lacks the member data/1": rezipped(GOOD, {"data/1": None}),
    "12 bytes in data/0, and should have 16": rezipped(GOOD, {"data/0": bytes(12)}),
    "data.pkl, that does not match its CRC": flipped(GOOD, b"small"),
    "pkl, that does not match": with_entry(b"data.pkl", 16, 0),
    "data/0, that does not match its CRC": flipped(GOOD, struct.pack("<f", 3)),
    "data/0, that appears twice": GOOD.replace(b"data/1", b"data/0"),
    "data/0, that overlaps another": with_entry(b"data/0", 20, 999, 999),
    "data/1, that .* lies outside": with_entry(b"data/1", 42, 1 << 30),
    "header that is not its own": rezipped(GOOD).replace(b"data/1", b"data/7", 1),
    "malformed zip directory": with_entry(b"data/0", 0, 0),
    "larger than its bytes": fuzzing.with_pickle(
        GOOD, lambda data: data.replace(b"QK\x00K\x04", b"QK\x01K\x04")
    ),
    "is cut short: it should reach": saved(torch.ones(9), **OLD)[:-1],
    "pickle that is cut short": saved(torch.ones(9), **OLD)[:200],
}


@pytest.mark.parametrize("problem", DAMAGE)
def test_damage_is_named(problem, folder):
    with pytest.raises(DamagedCheckpointError, match=rf"^a\.pt .*{problem}"):
        folder.read(DAMAGE[problem])


def test_damage_to_a_larger_tensor_is_found_when_it_is_read(folder):
    large = folder.read(flipped(GOOD, struct.pack("<f", 2500)))["large"]
    with pytest.raises(DamagedCheckpointError, match="does not match its CRC"):
        small_bytes(folder.storage, large.between(0, 1))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "save"), reason="torch cannot write one")
def test_torchscript_is_named(folder):
    for data in (torchscript(), rezipped(torchscript())):
        with pytest.raises(UnsupportedStateError, match=r"^a\.pt .*TorchScript"):
            folder.read(data)


def test_other_kinds_of_archive_are_named(folder):
    for data, problem in [
        (rezipped(GOOD, method=zipfile.ZIP_DEFLATED), "compressed"),
        (rezipped(GOOD, {"byteorder": b"big"}), "big-endian"),
    ]:
        with pytest.raises(UnsupportedStateError, match=rf"^a\.pt .*{problem}"):
            folder.read(data)
    with pytest.raises(NewerFormatError, match="version 11"):
        folder.read(rezipped(GOOD, {"version": b"11\n"}))


@pytest.mark.parametrize("target", ["archives", "mended"])
@pytest.mark.parametrize("count", [2000, pytest.param(100_000, marks=pytest.mark.long)])
def test_fuzzed_archives_give_a_value_or_our_error(target, count, tmp_path):
    """Unless its CRCs were mended, a changed zip must also give the right value."""
    base = torch.arange(6.0).view(2, 3)
    tagged = base.to(torch.float8_e5m2)
    tagged.tag = np.float32(1)
    state = {"a": base, "b": [torch.nn.Parameter(base.T), tagged], "c": np.arange(2)}
    files = [
        GOOD,
        saved(base),
        saved(state),
        rezipped(saved(state)),
        saved(state, **OLD),
    ]
    for number, data in enumerate(files):
        (tmp_path / str(number)).write_bytes(data)
    counts = fuzzing.run(fuzzing.__name__, target, tmp_path, 0, count)
    assert min(counts["value"], counts["DamagedCheckpointError"]) > count / 20
