"""A checkpoint whose hashes are right, and whose author meant harm."""

import os
import pickle
import shutil
import sys
from base64 import b64encode
from pathlib import Path

import pytest
from xxhash import xxh3_128_hexdigest as digest

from asyncckpt import (
    CheckpointError,
    DamagedCheckpointError,
    MismatchError,
    open_checkpoint,
)
from tests.faults.job import contents_of, outcome_of, whole_steps
from tests.load.forgery import as_bytes, forging, read_json, write_manifest

ESCAPES = "\x1b]0;title\x07\x1b[2J\r\x9b\u202e"


def attachment(name, data):
    return {"name": name, "size": len(data), "hashes": [digest(data)]}


def assert_refused(job, run):
    assert isinstance(job.load(run), DamagedCheckpointError)
    with pytest.raises(DamagedCheckpointError) as caught:
        open_checkpoint(run).verify()
    return str(caught.value)


@pytest.mark.parametrize(
    "way", ["../../{}", "{root}/{}", "rank-00000.json/../../../{}"]
)
@pytest.mark.parametrize("kind", ["index", "shard"])
def test_no_name_leads_out_of_the_folder(job, tmp_path, kind, way):
    """The file that the name leads to is there and sound, so only the name is wrong."""
    (folder,) = job.run(tmp_path / "run", [1])
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    with forging(folder) as (manifest, index):
        file = manifest["indexes"][0] if kind == "index" else index["files"][0]
        file["name"] = way.format(file["name"], root=tmp_path)
    assert "invalid file name" in assert_refused(job, tmp_path / "run")


@pytest.mark.parametrize(
    "name",
    [
        "hooks/rank-00000/../../../../secret",
        "hooks/rank-00000//etc/secret",
        "../../secret",
        "hooks/rank-00000/a\0",
        "manifest.json",
    ],
)
def test_no_attachment_leads_out_of_the_folder(job, tmp_path, name):
    (folder,) = job.run(tmp_path / "run", [1])
    (tmp_path / "secret").write_bytes(b"secret")
    with forging(folder) as (manifest, _):
        manifest["attachments"] = [attachment(name, b"secret")]
    assert "invalid file name" in assert_refused(job, tmp_path / "run")


@pytest.mark.parametrize("linked", ["hooks", "hooks/rank-00000", "hooks/rank-00000/a"])
def test_no_link_among_the_attachments_is_followed(job, tmp_path, linked):
    (folder,) = map(Path, job.run(tmp_path / "run", [1]))
    (folder / "hooks/rank-00000").mkdir(parents=True)
    (folder / "hooks/rank-00000/a").write_bytes(b"secret")
    with forging(folder) as (manifest, _):
        manifest["attachments"] = [attachment("hooks/rank-00000/a", b"secret")]
    open_checkpoint(folder).verify()
    (folder / linked).symlink_to((folder / linked).rename(tmp_path / "outside"))
    with pytest.raises(DamagedCheckpointError, match="symbolic link"):
        open_checkpoint(folder).verify()


@pytest.mark.parametrize("stand_in", ["link", "pipe", "folder"])
def test_only_plain_files_are_opened(job, tmp_path, stand_in):
    (folder,) = map(Path, job.run(tmp_path / "run", [1]))
    for file in sorted(folder.iterdir()):
        outside = file.rename(tmp_path / "outside")
        if stand_in == "link":
            file.symlink_to(outside)
        else:
            (os.mkfifo if stand_in == "pipe" else os.mkdir)(file)
        assert stand_in in assert_refused(job, tmp_path / "run")
        (os.rmdir if stand_in == "folder" else os.unlink)(file)
        outside.rename(file)


@pytest.mark.parametrize("dangling", [False, True])
def test_a_linked_step_folder_is_reported_and_not_followed(job, tmp_path, dangling):
    (folder,) = map(Path, job.run(tmp_path / "run", [1]))
    outside = folder.rename(tmp_path / "outside")
    folder.symlink_to(tmp_path / "nowhere" if dangling else outside)
    assert "symbolic link" in assert_refused(job, tmp_path / "run")
    if not dangling:  # the path that a user gives is theirs to choose
        assert job.load(tmp_path / "run", folder).step == 1


def test_retention_deletes_nothing_through_a_link(job, tmp_path):
    run, outside = tmp_path / "run", tmp_path / "outside"
    outside.mkdir()
    first, second, third, fourth = map(Path, job.run(run, [1, 2, 3, 4]))
    (second / "manifest.json").unlink()
    for folder in first, second:
        folder.symlink_to(folder.rename(outside / folder.name))
    (third / "hooks").symlink_to(outside)
    (fourth / "deep").mkdir()
    (fourth / "deep/link").symlink_to(outside)
    before = contents_of(outside)
    job.run(run, [5], keep_last=1)
    assert contents_of(outside) == before
    assert not third.exists()
    assert not fourth.exists()


def test_a_link_called_latest_is_no_further_checkpoint(job, tmp_path):
    first, _ = job.run(tmp_path / "run", [1, 2])
    (tmp_path / "run/latest").symlink_to(first)
    *_, other = job.run(tmp_path / "other", [7, 8, 9])
    (tmp_path / "run/other").symlink_to(other)
    assert whole_steps(tmp_path / "run") == [1, 2]
    assert job.load(tmp_path / "run", tmp_path / "run/latest").step == 1


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_is_imported_unpickled_or_called(job, tmp_path, monkeypatch):
    sprung = str(tmp_path / "sprung")
    (tmp_path / "trap.py").write_text(f"import os; os.mkdir({sprung!r})")
    monkeypatch.syspath_prepend(tmp_path)
    pickled = {"$": "bytes", "v": b64encode(pickle.dumps(Trap(sprung))).decode()}
    nodes = [{"$": tag, "v": sprung} for tag in ("os.mkdir", "user:os.mkdir", "trap.f")]
    nodes += [
        {"$": "pickle", "v": pickled},
        {"$": "user:trap.Class", "v": pickled},
        {"$": "numpy.ndarray", "v": ["|O8", [1], pickled]},
        {"$": "numpy.dtype", "v": "O"},
        {"$": "defaultdict", "v": ["eval", {}]},
        {"$": "torch.dtype", "v": "load"},
        {"$": "float", "v": f"__import__('os').mkdir({sprung!r})"},
    ]
    (folder,) = job.run(tmp_path / "run", [1])
    for node in nodes:
        with forging(folder) as (manifest, index):
            manifest["metadata"] = {}
            index["values"]["notes"]["value"]["at"] = node
        assert isinstance(job.load(tmp_path / "run"), CheckpointError), node
        with forging(folder) as (manifest, index):
            manifest["metadata"] = {"a": node}
        outcome_of(open_checkpoint, folder)
    assert not os.path.exists(sprung)
    assert "trap" not in sys.modules


def test_control_characters_stay_text(job, tmp_path, caplog):
    (folder,) = job.run(tmp_path, [1])
    with forging(folder) as (manifest, _):
        manifest["metadata"] = {ESCAPES: ESCAPES}
        manifest["strategy"] = ESCAPES
        weight = next(t for t in manifest["tensors"] if t["name"] == "model/0.weight")
        manifest["tensors"].append(weight | {"name": f"model/{ESCAPES}"})
    error = job.load(tmp_path)
    assert isinstance(error, MismatchError)
    with job.checkpointer(tmp_path) as checkpointer:
        loaded = checkpointer.load(strict=False)
    assert loaded.metadata == {ESCAPES: ESCAPES}
    manifest, _ = read_json(folder)
    write_manifest(folder, as_bytes(manifest | {"requires": [ESCAPES]}))
    texts = [
        error,
        job.load(tmp_path),
        " ".join(loaded.notes),
        " ".join(caplog.messages),
    ]
    for text in map(str, texts):
        assert "\\x1b[2J" in text
        assert text.replace("\n", "").isprintable()
