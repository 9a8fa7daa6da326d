import os
import uuid

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from asyncckpt.errors import CommitUnknownError, StorageError
from asyncckpt.storage import Entry, Location, Storage
from tests.storage.helpers import everything_about, get, put


@pytest.fixture
def storage_with():
    """Builds a storage over a memory filesystem with some methods replaced."""

    def build(options=None, **methods):
        protocol = f"x{uuid.uuid4().hex}"
        methods["_strip_protocol"] = classmethod(
            lambda _, path: MemoryFileSystem._strip_protocol(
                path.removeprefix(f"{protocol}://")
            )
        )
        fsspec.register_implementation(
            protocol, type("X", (MemoryFileSystem,), methods)
        )
        return Storage(Location.parse(f"{protocol}://{protocol}"), options, timeout=1)

    return build


def test_a_filesystem_that_can_rename_commits_by_renaming(storage_with):
    def mv(fs, draft, path):
        seen.append((fs.cat_file(draft), fs.exists(path)))
        MemoryFileSystem.mv(fs, draft, path)

    seen = []
    storage = storage_with(mv=mv)
    storage.commit("manifest", b"{}")
    assert seen == [(b"{}", False)]
    assert storage.list() == [Entry("manifest", False, 2)]


def test_a_failed_rename_leaves_the_outcome_unknown(storage_with):
    def mv(fs, draft, path):
        raise OSError("no reply")

    with pytest.raises(CommitUnknownError, match="no reply"):
        storage_with(mv=mv).commit("manifest", b"{}")


def test_bytes_that_were_dropped_are_not_acknowledged(storage_with):
    def info(fs, path):
        return (
            {"size": 0} if path.endswith("shard") else MemoryFileSystem.info(fs, path)
        )

    assert put(storage_with(info=info), "shard", b"abc") == "shard.1"


def test_a_short_answer_is_not_taken_for_damage(storage_with):
    storage = storage_with(cat_file=lambda *_, **__: b"a")
    put(storage, "shard", b"abc")
    storage.timeout = 0.2
    with pytest.raises(StorageError, match="1 of 3 bytes") as caught:
        get(storage, "shard", 0, 3)
    assert type(caught.value) is StorageError


def test_a_lost_connection_is_retried_and_a_login_is_not_shown(storage_with):
    errors = [ConnectionResetError(), PermissionError("refused me:hunter2")]

    def ls(*_, **__):
        raise errors.pop(0)

    with pytest.raises(StorageError, match=r"refused me:\*\*\*") as caught:
        storage_with({"password": "hunter2"}, ls=ls).list()
    assert "hunter2" not in everything_about(caught.value)


def test_a_store_that_finds_nothing_at_all_is_not_an_empty_run(storage_with):
    def ls(fs, path, **_):
        raise FileNotFoundError(path)

    assert storage_with().list() == []
    with pytest.raises(StorageError, match="nor any folder above it"):
        storage_with(ls=ls).list()


def test_a_file_that_is_listed_is_not_taken_for_absent(storage_with):
    errors = []

    def info(fs, path):
        if errors:
            raise errors.pop()
        return MemoryFileSystem.info(fs, path)

    storage = storage_with(info=info)
    put(storage, "manifest", b"{}")
    errors += [FileNotFoundError(), FileNotFoundError()]
    assert storage.read("manifest", 9) == b"{}"


def test_an_absent_file_is_recognised_whatever_the_error(storage_with):
    def refuse(fs, path, **_):
        raise OSError("550")

    storage = storage_with(rm_file=refuse)
    put(storage, "present", b"x")
    storage.delete(["absent"])
    with pytest.raises(StorageError, match="550"):
        storage.delete(["present"])


def test_a_range_is_read_where_cat_file_ignores_it(storage_with):
    storage = storage_with(cat_file=lambda fs, path, **_: fs.store[path].getvalue())
    put(storage, "shard", b"abcdef")
    assert [get(storage, "shard", at, 3) for at in (3, 0)] == [b"def", b"abc"]


def test_a_folder_that_another_rank_made_first_is_no_fault(storage_with):
    errors = [OSError("550 File exists"), FileExistsError()]

    def makedirs(*_, **__):
        if errors:
            raise errors.pop()

    assert put(storage_with(makedirs=makedirs), "step/shard", b"abc") == "step/shard"


def test_an_object_store_with_real_folders_keeps_no_empty_one(tmp_path, monkeypatch):
    class Hierarchical(LocalFileSystem):
        """As on ADLS Gen2, a folder outlives its files and is deleted like one."""

        async_impl = True

        @classmethod
        def _strip_protocol(cls, path):
            return str(path).removeprefix("hierarchical://")

        def rm_file(self, path):
            (os.rmdir if self.isdir(path) else os.unlink)(path)

    monkeypatch.chdir(tmp_path)
    fsspec.register_implementation("hierarchical", Hierarchical, clobber=True)
    storage = Storage(Location.parse("hierarchical://bucket/run"), {"auto_mkdir": True})
    put(storage, "step/hooks/file", b"abc")
    storage.remove_folder("step")
    assert os.listdir("bucket/run") == []
