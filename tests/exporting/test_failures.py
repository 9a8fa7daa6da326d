"""A failed export leaves nothing, and harms an old one as little as it can."""

import errno
import os
import shutil
import tempfile
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest

from asyncckpt import DamagedCheckpointError, StorageError, export
from asyncckpt.storage import Storage
from tests.exporting.helpers import change_description, flip_last_byte, saved
from tests.exporting.test_files import Odd, keys_under
from tests.exporting.test_tokenizer import with_files
from tests.support.file_servers import PASSWORD, USER, file_server
from tests.support.proxy import FaultyProxy, LostReply, Status


def tree(folder):
    paths = Path(folder).rglob("*")
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in paths}


def configured(run, seed, **config):
    checkpoint = saved(Odd(seed), run)
    change_description(checkpoint, lambda _: {"config": config})
    return checkpoint


@pytest.mark.parametrize(
    ("has_old", "error"),
    [
        (False, OSError),
        (True, KeyboardInterrupt),
        pytest.param(False, KeyboardInterrupt, marks=pytest.mark.long),
        pytest.param(True, OSError, marks=pytest.mark.long),
    ],
)
def test_a_folder_is_as_it_was_whichever_call_fails(
    tmp_path, monkeypatch, has_old, error
):
    files = {"vocab.txt": b"new", "additional_chat_templates/a.jinja": b"a"}
    new = with_files(tmp_path / "new", files)
    (root := tmp_path / "root").mkdir()
    out = root / "deep/out"
    if has_old:
        old = with_files(tmp_path / "old", {"merges.txt": b"old"}, seed=1)
        export(old, out, max_shard_size="8KB")
    before, undone = tree(shutil.copytree(root, tmp_path / "before")), 0
    export(new, tmp_path / "after/deep/out", max_shard_size="5KB")
    after = tree(tmp_path / "after")

    def failing(call):
        def run(*args, **kwargs):
            if next(calls) != nth:
                return call(*args, **kwargs)
            if error is OSError:
                raise OSError(errno.ENOSPC, "No space left on device")
            call(*args, **kwargs)
            raise error

        return run

    for nth in count():
        calls = count()
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt, StorageError):
            for name in ("fsync", "mkdir", "replace"):
                patch.setattr(os, name, failing(getattr(os, name)))
            export(new, out, max_shard_size="5KB", overwrite=True)
        if next(calls) <= nth:
            break
        if tree(root) != before:  # It was complete, or that folder was there already.
            assert tree(root) == after, nth
            shutil.rmtree(root)
            shutil.copytree(tmp_path / "before", root)
        else:
            undone += 1
    assert undone > 10
    assert tree(root) == after


def test_damage_leaves_no_folder_but_one_that_was_there(tmp_path):
    checkpoint = saved(Odd(), tmp_path / "run")
    flip_last_byte(checkpoint)
    (tmp_path / "empty").mkdir()
    for target in ("empty", "empty/a/b"):
        with pytest.raises(DamagedCheckpointError):
            export(checkpoint, tmp_path / target)
        assert os.listdir(tmp_path / "empty") == []


@pytest.mark.parametrize(
    ("key", "fault"), [("model-00002", Status(403)), ("index.json", LostReply(403))]
)
def test_a_bucket_is_left_empty(tmp_path, moto, monkeypatch, key, fault):
    checkpoint, out = configured(tmp_path / "run", 0), moto.fresh_url()
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    with FaultyProxy(moto) as proxy:
        rule = proxy.inject(fault, method="PUT", key=key, times=None)
        with pytest.raises(StorageError):
            export(checkpoint, out, max_shard_size="5KB", storage_options=proxy.options)
    assert rule.hits
    assert keys_under(moto, out) == {}
    assert os.listdir(scratch) == []


@pytest.mark.parametrize(
    ("old_size", "new_size", "key"),
    [("1GB", "1GB", "model.safetensors"), ("1GB", "5KB", "model-00002")],
)
def test_an_old_model_in_a_bucket_stays_if_it_can(
    tmp_path, moto, old_size, new_size, key
):
    out, options = moto.fresh_url(), {"storage_options": moto.options}
    export(configured(tmp_path / "a", 1), out, max_shard_size=old_size, **options)
    before, new = keys_under(moto, out), configured(tmp_path / "b", 2)
    options |= {"max_shard_size": new_size, "overwrite": True}
    with FaultyProxy(moto) as proxy:
        proxy.inject(Status(403), method="PUT", key=key, times=None)
        with pytest.raises(StorageError):
            export(new, out, **options | {"storage_options": proxy.options})
    assert keys_under(moto, out) == before
    export(new, out, **options)
    export(new, fresh := moto.fresh_url(), **options)
    assert keys_under(moto, out) == keys_under(moto, fresh) != before


def test_old_weights_never_get_a_new_config(tmp_path, moto, caplog):
    out = moto.fresh_url()
    export(configured(tmp_path / "a", 1, n=1), out, storage_options=moto.options)
    new = configured(tmp_path / "b", 2, n=2)
    with FaultyProxy(moto) as proxy:
        proxy.inject(Status(403), method="PUT", key="model.safetensors", times=None)
        with pytest.raises(StorageError):
            export(new, out, overwrite=True, storage_options=proxy.options)
    assert keys_under(moto, out) == {}
    assert "so that is gone" in caplog.text


@pytest.mark.long
def test_a_file_server_loses_the_folders_that_were_made(tmp_path, monkeypatch):
    checkpoint, write = saved(Odd(), tmp_path / "run"), Storage.write

    def interrupted(*args):
        write(*args)
        (served / "a/b/.0123456789abcdef.tmp").write_text("a config, not yet renamed")
        assert any(tree(served).values())
        raise KeyboardInterrupt

    (served := tmp_path / "served").mkdir()
    with file_server("ftp", served) as port:
        url, options = (
            f"ftp://127.0.0.1:{port}",
            {"username": USER, "password": PASSWORD},
        )
        before = tree(served)
        monkeypatch.setattr(Storage, "write", interrupted)
        with pytest.raises(KeyboardInterrupt):
            export(checkpoint, f"{url}/a/b", storage_options=options)
    assert tree(served) == before
