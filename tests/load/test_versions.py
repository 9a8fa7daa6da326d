"""What a later version may write."""

import pytest

from asyncckpt import NewerFormatError, list_checkpoints, open_checkpoint
from tests.faults.job import contents_of, whole_steps
from tests.load.forgery import as_bytes, forging, write_manifest


def new_dtype(manifest, index):
    manifest["tensors"][0]["dtype"] = "float3"


def new_value(manifest, index):
    index["values"]["notes"]["value"]["at"]["$"] = "quaternion"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda manifest, _: manifest.update(version=2), "version 2"),
        (lambda manifest, _: manifest.update(requires=["zstd"]), "'zstd'"),
        (lambda manifest, _: manifest.update(hash="blake3"), "'blake3'"),
        (new_dtype, "'float3'"),
        (new_value, "'quaternion'"),
    ],
    ids=["version", "requires", "hash", "dtype", "value"],
)
def test_a_newer_format_is_refused_with_no_fallback(job, tmp_path, change, named):
    _, newest = job.run(tmp_path, [1, 2])
    with forging(newest) as (manifest, index):
        change(manifest, index)
    error = job.load(tmp_path)
    assert isinstance(error, NewerFormatError)
    assert named in str(error)
    assert "Upgrade" in str(error)
    assert job.load(tmp_path, 1).step == 1


def test_a_later_version_need_keep_only_the_seal_and_its_number(job, tmp_path):
    _, newest = job.run(tmp_path, [1, 2])
    write_manifest(newest, as_bytes({"version": 7, "requires": {}, "hash": 3}))
    assert isinstance(job.load(tmp_path), NewerFormatError)
    for call in list_checkpoints, open_checkpoint:
        with pytest.raises(NewerFormatError, match="Upgrade"):
            call(tmp_path)
    before = contents_of(newest)
    job.run(tmp_path, [3], keep_last=1)
    assert contents_of(newest) == before


def test_unknown_fields_are_ignored_everywhere(job, tmp_path):
    (folder,) = job.run(tmp_path, [1])
    with forging(folder) as (manifest, index):
        records = [manifest, index, *manifest["indexes"], *manifest["tensors"]]
        records += [*manifest["components"].values(), *index["files"], *index["own"]]
        for record in records + list(index["values"].values()):
            record["added later"] = {"a": [1, None]}
        for pieces in index["pieces"].values():
            pieces[0].append("added later")
    assert job.load(tmp_path).step == 1
    assert whole_steps(tmp_path) == [1]
