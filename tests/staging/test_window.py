"""A share of any size passes through a window, and the six promises hold."""

import re
import signal
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from asyncckpt import (
    AsyncCheckpointer,
    HostMemoryError,
    RankError,
    StorageError,
    UsageError,
    list_checkpoints,
)
from asyncckpt.format import hashes, shards
from asyncckpt.format.pieces import TensorInfo
from asyncckpt.format.regions import whole
from asyncckpt.save import plan as planning
from asyncckpt.save.finite import WeightCheck, fingerprint
from asyncckpt.staging.buffers import Buffer, pool
from asyncckpt.staging.stager import Stager
from asyncckpt.staging.window import slot_bytes
from asyncckpt.storage import Storage
from asyncckpt.threads import Task
from tests.faults.job import UNTOUCHED, Job, outcome_of
from tests.save.worlds import state_of
from tests.support.ranks import run_ranks
from tests.support.staging import files_of, staged, tiny_window

KIB, MIB = 1 << 10, 1 << 20


@pytest.fixture
def job():
    """Its state is 4 MiB, of which one weight alone fills the window."""
    pool.clear()
    return Job(width=512)


@contextmanager
def writes_held(after=0):
    """All but the first writes wait for the event. It also yields their names."""
    go_on, names, write = threading.Event(), [], Storage.write

    def held(storage, name_for, data):
        names.append(name_for(0))
        assert len(names) <= after or go_on.wait(100)
        return write(storage, name_for, data)

    with mock.patch.object(Storage, "write", held):
        try:
            yield go_on, names
        finally:
            go_on.set()


def shards_in(checkpoint):
    return sorted(Path(checkpoint.path).glob("*.safetensors"))


@pytest.mark.parametrize("overlap", [False, True])
def test_no_buffer_of_a_save_or_a_load_exceeds_the_limit(job, tmp_path, overlap):
    sizes, init = [], Buffer.__init__

    def recording(buffer, nbytes):
        sizes.append(nbytes)
        init(buffer, nbytes)

    options = {"overlap": overlap, "host_memory": "1MiB"}
    with mock.patch.object(Buffer, "__init__", recording), tiny_window():
        job.run(tmp_path, [1, 2], **options)
        assert job.load(tmp_path, **options).step == 2
    assert 0 < max(sizes) <= 1.1 * MIB
    assert job.load(tmp_path, 1).step == 1  # without a window


def test_a_share_that_fits_the_limit_is_staged_whole(job, tmp_path):
    with job.checkpointer(tmp_path, host_memory=5 * MIB) as checkpointer:
        with writes_held():
            pending = checkpointer.save(1)
        assert len(shards_in(pending.result())) <= 4


def test_save_returns_once_the_last_file_has_a_slot(job, tmp_path):
    with job.checkpointer(tmp_path, host_memory=MIB) as checkpointer:
        files = len(shards_in(job.save(checkpointer, 1)))
        job.become(2)
        with writes_held(after=files - MIB // slot_bytes(MIB)):
            pending = checkpointer.save(2)
            job.become(UNTOUCHED)
            assert not pending.done()
    assert job.load(tmp_path).step == 2


def test_with_overlap_save_returns_at_once_and_the_step_waits(job, tmp_path):
    job.become(1)
    with job.checkpointer(tmp_path, host_memory=MIB, overlap=True) as checkpointer:
        with writes_held() as (go_on, _):
            checkpointer.save(1)
            job.notes.state["t"].zero_()  # No fence guards it.
            job.optimizer.register_step_post_hook(
                lambda *_: seen.append(go_on.is_set())
            )
            seen = []
            threading.Timer(0.2, go_on.set).start()
            job.model[1](torch.ones(512)).sum().backward()
            job.optimizer.step()
        assert seen == [True]
    assert job.load(tmp_path).step == 1


@pytest.mark.parametrize("layer", [0, 1], ids=["frozen", "trained"])
def test_with_overlap_a_change_to_a_file_with_no_slot_yet_fails(job, tmp_path, layer):
    with job.checkpointer(tmp_path, host_memory=MIB, overlap=True) as checkpointer:
        with writes_held():
            pending = checkpointer.save(1)
            job.model[layer].weight.data[-9, 77] += 1  # no sample would meet it
        with pytest.raises(UsageError, match=rf"^model/{layer}\.weight changed after"):
            pending.result()
    assert not list_checkpoints(tmp_path)


@pytest.mark.parametrize(("cores", "files"), [(1, 1), (1000, 3)])
def test_the_first_files_are_written_while_a_later_one_is_copied(
    job, tmp_path, cores, files
):
    copy, order = Stager._copy, []

    def last_waits(stager, batch, *args, **kwargs):
        if batch.file == stager.order[-1]:
            order.append(written.wait(100))
        copy(stager, batch, *args, **kwargs)

    def write(storage, *args, write=Storage.write):
        name = write(storage, *args)
        names.append(name)
        if len(names) == files:
            written.set()
        return name

    written, names = threading.Event(), []
    with (
        mock.patch.object(shards, "FILE_BYTES", MIB),
        mock.patch.object(Stager, "_copy", last_waits),
        mock.patch("os.cpu_count", return_value=cores),
        mock.patch.object(hashes, "BLOCK_BYTES", 4096),
        mock.patch.object(Storage, "write", write),
    ):
        job.run(tmp_path, [1])
    assert order == [True]
    assert job.load(tmp_path).step == 1


@pytest.mark.parametrize("overlap", [False, True])
def test_a_store_that_fails_lets_training_go_on(job, tmp_path, overlap):
    with job.checkpointer(tmp_path, host_memory=MIB, overlap=overlap) as checkpointer:
        with mock.patch.object(Storage, "write", side_effect=StorageError("gone")):
            pending = checkpointer.save(1)
            job.optimizer.step()
            with pytest.raises(StorageError, match="gone"):
                pending.result()
        job.save(checkpointer, 2)
    assert job.load(tmp_path).step == 2


def save_on_rank_0_alone(path):
    job = Job(width=512)
    with job.checkpointer(path, host_memory=MIB, arrival_timeout=1) as checkpointer:
        alone = job.rank or outcome_of(checkpointer.save(1).result)
        dist.barrier()
        job.save(checkpointer, 2)
    return alone, job.load(path).step


def test_a_rank_that_waits_for_an_absent_one_has_a_deadline(tmp_path):
    (error, step), _ = run_ranks(2, save_on_rank_0_alone, tmp_path)
    assert isinstance(error, RankError)
    assert "on rank 1" in str(error)
    assert step == 2


@contextmanager
def handler_in_mid_copy(handle):
    """``handle`` runs as a signal handler, when some files are copied and some not."""
    copy, began = Stager._copy, threading.Event()

    def handler(*_):
        handle(began.set)

    def signalling(stager, batch, *args, **kwargs):
        if batch.file == 2 and not began.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR2)
            assert began.wait(100)
        copy(stager, batch, *args, **kwargs)

    before = signal.signal(signal.SIGUSR2, handler)
    try:
        with (
            mock.patch.object(shards, "FILE_BYTES", MIB),
            mock.patch.object(Stager, "_copy", signalling),
        ):
            yield
    finally:
        signal.signal(signal.SIGUSR2, before)


both_stagers = pytest.mark.parametrize("limit", [None, MIB], ids=["whole", "window"])


@both_stagers
@pytest.mark.parametrize("action", ["wait", "exit", "save"])
def test_a_signal_handler_that_waits_gets_the_save_that_it_landed_in(
    job, tmp_path, limit, action, caplog
):
    def handle(let_copy_go_on):
        let_copy_go_on()
        checkpointer.save(1).result() if action == "save" else checkpointer.wait()
        seen.append(len(list_checkpoints(tmp_path)))
        if action == "exit":
            sys.exit(0)

    seen = []
    job.become(1)
    with job.checkpointer(tmp_path, host_memory=limit) as checkpointer:
        with handler_in_mid_copy(handle), suppress(SystemExit):
            checkpointer.save(1).result()
        job.save(checkpointer, 2)
    assert seen == [1 + (action == "save")]
    assert [job.load(tmp_path, step).step for step in (1, 2)] == [1, 2]
    assert "failed" not in caplog.text


@both_stagers
def test_a_signal_handler_that_changes_a_weight_fails_the_save(job, tmp_path, limit):
    def handle(let_copy_go_on):
        job.model[0].weight.detach().fill_(7)
        let_copy_go_on()

    with (
        job.checkpointer(tmp_path, host_memory=limit) as checkpointer,
        handler_in_mid_copy(handle),
        pytest.raises(UsageError, match=r"^model/0\.weight changed while save"),
    ):
        checkpointer.save(1).result()


def test_one_thread_makes_all_of_a_windows_copies(job, tmp_path):
    copy, threads = Stager._copy, set()

    def recording(*args, **kwargs):
        threads.add(threading.current_thread())
        copy(*args, **kwargs)

    with mock.patch.object(Stager, "_copy", recording):
        job.run(tmp_path, [1], host_memory=MIB)
    assert len(threads) == 1


def test_with_no_thread_to_be_had_the_call_does_it_all(job, tmp_path):
    with mock.patch.object(Task, "start", return_value=False):
        job.run(tmp_path, [1], host_memory=MIB, overlap=True)
    assert job.load(tmp_path).step == 1


def test_an_upload_that_hangs_costs_no_second_window():
    pool.clear()
    stager = staged(state_of({"w": torch.ones(MIB)}), window=MIB)
    buffer = stager.buffer
    stager.release(in_use=True)
    assert pool.take(MIB) is buffer


def test_saves_to_two_paths_share_the_limit(job, tmp_path):
    one, other = (job.checkpointer(tmp_path / n, host_memory=5 * MIB) for n in "ab")
    with one, other, writes_held() as (go_on, _):
        first = one.save(1)
        threading.Timer(0.2, go_on.set).start()
        other.save(1)
        assert first.done()
        other.wait()
        assert pool.idle_bytes <= 5 * MIB


def test_frozen_files_stay_the_same_in_a_window_of_about_the_same_size(job, tmp_path):
    def contents(step, limit):
        with job.checkpointer(tmp_path, host_memory=limit) as checkpointer:
            return {f.read_bytes() for f in shards_in(job.save(checkpointer, step))}

    assert sum(map(len, contents(1, MIB) & contents(2, MIB + 300 * KIB))) > MIB


def test_the_fingerprint_ahead_of_the_write_is_that_of_the_files():
    weights = {f"w{n}": torch.randn(n * 500 + 1) for n in range(9)}
    stager = staged(state_of(weights), window=16 * KIB)
    stager.fill_ahead()
    check = WeightCheck(stager.plan)
    ahead = check.fingerprint_ahead(stager)
    ends = {n: check.ends_in(n, memoryview(f)) for n, f in enumerate(files_of(stager))}
    assert any(ends.values())
    assert ahead == fingerprint(ends)


@given(
    st.lists(
        st.tuples(st.text(min_size=1), st.lists(st.integers(1, 30), max_size=3)),
        max_size=80,
        unique_by=lambda entry: entry[0],
    ),
    st.sampled_from(["uint8", "float8_e4m3fn", "complex128"]),
)
def test_no_file_outgrows_its_slot(entries, dtype):
    tensors = [TensorInfo(name, dtype, tuple(size), "weight") for name, size in entries]
    parts = [(tensor, whole(tensor.shape)) for tensor in tensors]
    files = list(shards.pack(parts, 8 * KIB, with_header=True))
    assert all(file.size <= 8 * KIB for file in files)
    assert sum(f.size - len(f.header) for f in files) == sum(t.nbytes for t in tensors)


def test_a_window_that_would_take_too_many_files_is_refused(job, tmp_path):
    with (
        job.checkpointer(tmp_path, host_memory=MIB) as checkpointer,
        mock.patch.object(planning, "_MOST_FILES", 20),
        pytest.raises(HostMemoryError, match=r"1\.00 MiB is too small .* 4\.\d+ MiB"),
    ):
        checkpointer.save(1)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (8, "8 is 8 B. Give a size"),
        ("lots", "a size such as"),
        ("50%", "a size such as"),
        (0, "whole number"),
        (True, "whole number"),
    ],
)
def test_a_limit_that_is_no_size_is_refused(tmp_path, value, text):
    with pytest.raises(UsageError, match=f"host_memory .*{re.escape(text)}"):
        AsyncCheckpointer({"model": nn.Linear(1, 1)}, tmp_path, host_memory=value)
