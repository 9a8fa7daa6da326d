"""Paths as people type them, and runs that other tools have copied."""

import copy
import os
import pickle
import subprocess
from pathlib import Path

import fsspec
import pytest
import s3fs

from asyncckpt import (
    AsyncCheckpointer,
    CheckpointNotFoundError,
    MismatchError,
    StorageError,
    UsageError,
    list_checkpoints,
    open_checkpoint,
)
from tests.faults.job import contents_of, outcome_of, whole_steps
from tests.support.servers import BUCKET

ODD = "my run é [a]*#%41?+"
STRAYS = [".DS_Store", "._manifest.json", "Thumbs.db", "rank-00000.json.tmp", "x/y"]


def test_every_spelling_of_a_folder_is_one_run(job, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    run = tmp_path / ODD
    (tmp_path / "link").symlink_to(run)
    spellings = [run, str(run), ODD, Path(ODD), f"./{ODD}/", f"~/{ODD}", Path("~", ODD)]
    spellings += [f"{tmp_path}//{ODD}//", f"file://{run}", f"{run}/../{ODD}", "link"]
    for step, spelling in enumerate(spellings):
        (folder,) = job.run(spelling, [step], keep_last=1)
        assert Path(folder).parent == run
        assert job.load(spelling).path == job.load("elsewhere", spelling).path == folder
        assert [found.path for found in list_checkpoints(spelling)] == [folder]
        assert open_checkpoint(f"{folder}/").step == step
    assert sorted(os.listdir(tmp_path)) == ["link", ODD]


def test_a_relative_path_stays_put_after_a_chdir(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sub").mkdir()
    with job.checkpointer("run") as checkpointer:
        job.save(checkpointer, 1)
        opened = open_checkpoint("run")
        monkeypatch.chdir("sub")
        job.save(checkpointer, 2)
        assert checkpointer.load().step == 2
        opened.verify()
    assert whole_steps(tmp_path / "run") == [1, 2]
    assert not os.listdir()


def test_a_folder_name_need_not_be_unicode(job, tmp_path):
    run = tmp_path / os.fsdecode(b"caf\xe9")
    job.run(run, [1, 2], keep_last=1)
    assert job.load(run).step == 2


@pytest.mark.parametrize(("store", "alias"), [("minio", "s3a"), ("gcs", "gcs")])
def test_every_spelling_of_a_url_is_one_run(job, request, store, alias):
    server = request.getfixturevalue(store)
    options = {"storage_options": server.options}
    run = f"{server.fresh_url()}/{ODD}"
    rest = run.partition("://")[2]
    spellings = [run, f"{run}/", f"{alias}://{rest.replace('/', '//')}"]
    for step, spelling in enumerate(
        [*spellings, f"{server.protocol.upper()}://{rest}"]
    ):
        (folder,) = job.run(spelling, [step], keep_last=1, **options)
        assert folder.startswith(f"{run}/step-")
        assert job.load(spelling, **options).path == folder
    assert whole_steps(f"{folder}/", **options) == whole_steps(run, **options) == [step]
    assert job.load(run[:-1], **options) is None  # a prefix of the name is another run


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        (Path("s3://bucket/run"), "pathlib"),
        (" s3://bucket/run", "space"),
        ("'gs://bucket/run'", "quote"),
        (os.path.abspath("s3://bucket/run"), "no folder"),
        ("s3://", "bucket"),
        ("s4://bucket/run", "Unknown protocol"),
        ("s3://key:hunter2@bucket/run", "credentials"),
        ("https://hunter2@127.0.0.1/run", "credentials"),
        ("memory://run?sv=1&sig=hunter2", "credentials"),
        ("", "empty"),
        (b"run", "bytes"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_mistyped_path_is_refused_with_its_cause(job, path, cause):
    for call in job.checkpointer, list_checkpoints, open_checkpoint:
        with pytest.raises(UsageError, match=cause) as caught:
            call(path)
        assert "hunter2" not in str(caught.value)


def test_a_path_at_the_wrong_level_says_so(job, tmp_path):
    (folder,) = job.run(tmp_path / "run", [1])
    above = job.load(tmp_path / "new", tmp_path)
    assert isinstance(above, CheckpointNotFoundError)
    assert "path of a run" in str(above)
    below = job.load(f"{folder}/manifest.json")
    assert isinstance(below, StorageError)
    assert "is a file" in str(below)
    before = contents_of(tmp_path)
    inside = outcome_of(job.run, folder, [2])
    assert isinstance(inside, UsageError)
    assert "is a checkpoint" in str(inside)
    assert contents_of(tmp_path) == before


def litter(run):
    for folder in [run, *run.iterdir()]:
        for name in STRAYS:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(b"\0\5\26\7")
    (run / "manifest.json").write_text('{"name": "another tool"}')
    (run / "rank-00000.json").write_text('{"loss": 1}')


def check_copy(job, run, **options):
    assert whole_steps(run, **options) == [1, 2]
    assert job.load(run, **options).step == 2
    job.run(run, [3, 4], keep_last=2, **options)
    assert whole_steps(run, **options) == [3, 4]


def test_a_run_goes_on_after_cp_r_with_stray_files(job, tmp_path):
    job.run(tmp_path / "run", [1, 2])
    subprocess.run(["cp", "-r", tmp_path / "run", tmp_path / "copy"], check=True)
    litter(tmp_path / "copy")
    check_copy(job, tmp_path / "copy")
    assert whole_steps(tmp_path / "run") == [1, 2]


def test_a_run_goes_on_after_a_copy_to_a_bucket_and_back(job, tmp_path, moto):
    first, _ = job.run(tmp_path / "run", [1, 2])
    litter(tmp_path / "run")
    client, url = moto.client(), moto.fresh_url()
    prefix = url.rpartition("/")[2] + "/"
    # The console and Hadoop mark folders with empty objects.
    name = Path(first).name
    markers = dict.fromkeys(["", f"{name}/", f"{name}_$folder$"], b"")
    for key, data in (contents_of(tmp_path / "run") | markers).items():
        client.put_object(Bucket=BUCKET, Key=prefix + key, Body=data)
    check_copy(job, url, storage_options=moto.options)
    for item in client.list_objects_v2(Bucket=BUCKET, Prefix=prefix)["Contents"]:
        assert f"{name}/" not in item["Key"]
        if item["Size"]:
            file = tmp_path / "back" / item["Key"].removeprefix(prefix)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(
                client.get_object(Bucket=BUCKET, Key=item["Key"])["Body"].read()
            )
    assert job.load(tmp_path / "back").step == 4


def test_one_checkpoint_needs_nothing_but_its_own_folder(job, tmp_path):
    _, second = job.run(tmp_path / "run", [1, 2])
    subprocess.run(["cp", "-r", second, tmp_path / "final"], check=True)
    subprocess.run(["rm", "-r", tmp_path / "run"], check=True)
    assert job.load(tmp_path / "new", tmp_path / "final").step == 2
    assert whole_steps(tmp_path / "final") == [2]


def test_a_checkpoint_is_loaded_with_the_options_that_opened_it(job, tmp_path, moto):
    url = moto.fresh_url()
    job.run(url, [1], storage_options=moto.options)
    opened = open_checkpoint(url, storage_options=moto.options)
    other = {**moto.options, "client_kwargs": {"no_such_option": 1}}
    assert job.load(tmp_path, opened, storage_options=other).step == 1


def test_a_checkpoint_can_be_sent_to_another_process_but_not_its_credentials(
    job, tmp_path
):
    job.run(tmp_path, [1])
    plain = open_checkpoint(tmp_path)
    names = plain.names()
    assert pickle.loads(pickle.dumps(plain)).names() == names
    secret = open_checkpoint(tmp_path, storage_options={"secret": "hunter2"})
    assert copy.deepcopy(secret).names() == names
    with pytest.raises(UsageError, match="Send its path"):
        pickle.dumps(secret)


def test_an_s3_class_that_the_user_registered_is_used(job, moto):
    opened = []

    class Theirs(s3fs.S3FileSystem):
        def open(self, path, *args, **kwargs):
            opened.append(path)
            return super().open(path, *args, **kwargs)

    url, options = moto.fresh_url(), {"storage_options": moto.options}
    fsspec.register_implementation("s3", Theirs, clobber=True)
    try:
        assert job.load(url, **options) is None
        job.run(url, [1, 2], keep_last=1, **options)
        assert job.load(url, **options).step == 2
    finally:
        fsspec.register_implementation("s3", s3fs.S3FileSystem, clobber=True)
    assert any(path.endswith(".safetensors") for path in opened)
    assert whole_steps(url, **options) == [2]


def test_a_likely_slip_gets_a_hint(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job.run("out/_async-checkpoints", [8])
    assert "mean " + os.path.abspath("out/_async") in str(job.load("new", "out"))
    assert "pass it as an int" in str(job.load("out/_async-checkpoints", "8"))
    renamed = AsyncCheckpointer({"net": job.model}, "out/_async-checkpoints")
    with pytest.raises(MismatchError, match=r"net \(it has model\)"):
        renamed.load(only=["net"])
