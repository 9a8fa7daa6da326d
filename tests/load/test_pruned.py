"""A running job prunes the checkpoint that someone is reading."""

import json
import os
import shutil
import threading
from contextlib import nullcontext
from importlib import import_module

import pytest
import torch

from asyncckpt import (
    AsyncCheckpointer,
    CheckpointNotFoundError,
    export,
    open_checkpoint,
)
from asyncckpt.storage import Storage
from asyncckpt.storage.catalog import found_damaged
from tests.cli.conftest import cli
from tests.load.test_read_state import Holder

verify = import_module("asyncckpt.cli.verify")
SAYS_SO = r"was deleted.* pruned it.* To keep one.*asyncckpt copy"


def objects():
    return {"model": torch.nn.Linear(4, 4), "meter": Holder(torch.ones(2))}


def before_the_first_bytes(monkeypatch, prune):
    """Prune once the manifest and the indexes have been read."""
    read_into, once = Storage.read_into, [prune]
    lock = threading.RLock()

    def read(*args):
        with lock:
            while once:
                once.pop()()
        return read_into(*args)

    monkeypatch.setattr(Storage, "read_into", read)


@pytest.fixture(params=["disk", pytest.param("moto", marks=pytest.mark.long)])
def doomed(request, tmp_path, monkeypatch):
    """A run, its options, and the one checkpoint that its job is about to prune."""
    run, options = str(tmp_path / "run"), {}
    if request.param != "disk":
        server = request.getfixturevalue(request.param)
        run, options = server.fresh_url(), server.options
    job = AsyncCheckpointer(objects(), run, keep_last=1, storage_options=options)
    with job:
        first = job.save(1).result()
        before_the_first_bytes(monkeypatch, lambda: (job.save(2), job.wait()))
        yield run, options, first
    assert not any(str(place) == first.path for place in found_damaged)


@pytest.mark.parametrize(
    "use",
    [
        lambda checkpoint, _: checkpoint.read("model/weight"),
        lambda checkpoint, _: checkpoint.read_state("meter"),
        lambda checkpoint, _: checkpoint.verify(),
        export,
        lambda checkpoint, own: AsyncCheckpointer(objects(), own).load(checkpoint),
    ],
)
def test_a_reader_says_so_in_mid_read_and_afterwards(doomed, tmp_path, use):
    with pytest.raises(CheckpointNotFoundError, match=SAYS_SO):
        use(doomed[2], tmp_path / "own")
    with pytest.raises(CheckpointNotFoundError, match="pruned it"):
        use(doomed[2], tmp_path / "own")
    assert not (tmp_path / "own").exists()


@pytest.mark.parametrize("command", ["verify", "diff", "export", "copy"])
def test_a_command_says_so(doomed, tmp_path, command):
    run, options, _ = doomed
    target = {"verify": [], "diff": [tmp_path / "other"]}.get(
        command, [tmp_path / "out"]
    )
    if command == "diff":
        AsyncCheckpointer(objects(), tmp_path / "other").save(1).result()
    done = cli(command, run, *target, "--storage-options", json.dumps(options))
    assert (done.code, "pruned it" in done.err) == (3, True)
    assert "damaged" not in done.out + done.err
    assert not list(tmp_path.glob("out/*"))


def test_a_renamed_one_is_kept_as_the_message_says(tmp_path):
    with AsyncCheckpointer(objects(), tmp_path, keep_last=1) as job:
        os.rename(job.save(1).result().path, tmp_path / "kept")
        job.save(2)
    open_checkpoint(tmp_path / "kept").verify()


def test_verify_passes_over_what_another_tool_prunes(tmp_path, monkeypatch):
    for step in (1, 2):
        torch.save({"weight": torch.ones(3)}, tmp_path / f"ckpt_{step}.pt")
    prune = (tmp_path / "ckpt_2.pt").unlink

    monkeypatch.setattr(verify, "progress_bar", lambda _: nullcontext(prune()))
    done = cli("verify", tmp_path, "--json")
    assert (done.code, [each["state"] for each in done.json]) == (0, ["sound", "gone"])


def test_another_tools_checkpoint(tmp_path):
    from safetensors.torch import save_file

    (folder := tmp_path / "checkpoint-5").mkdir()
    save_file({"weight": torch.ones(3)}, folder / "model.safetensors")
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.names() == ["model/weight"]
    shutil.rmtree(folder)
    for use in (lambda: checkpoint.read("model/weight"), checkpoint.verify):
        with pytest.raises(CheckpointNotFoundError, match=SAYS_SO):
            use()
