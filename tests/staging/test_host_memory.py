import multiprocessing
import os
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asyncckpt.errors import HostMemoryError
from asyncckpt.staging import host_memory

MIB, GIB = 1 << 20, 1 << 30
V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
V2 = ("memory.max", "memory.current", "")


@pytest.fixture(autouse=True)
def node(tmp_path, monkeypatch):
    """100 GiB are available, in no cgroup, to a rank that is alone."""
    memory = SimpleNamespace(available=100 * GIB)
    monkeypatch.setattr(host_memory.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(host_memory, "_CGROUP", tmp_path)
    monkeypatch.setattr(host_memory, "_OWN_CGROUPS", tmp_path / "own")
    for name in ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.delenv("SLURM_NTASKS_PER_NODE", raising=False)
    monkeypatch.setenv("MASTER_ADDR", str(tmp_path))  # a job with no claims yet
    monkeypatch.setattr(host_memory, "_CLAIM_WAIT_SECONDS", 0.05)
    monkeypatch.setattr(host_memory, "_peak_above_now", lambda: 0)
    return memory


def cgroup(folder, names, limit, used, cached=0):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / names[0]).write_text(f"{limit * GIB if limit else 'max'}\n")
    (folder / names[1]).write_text(f"{used * GIB}\n")
    stats = f"{names[2]}inactive_file {cached * GIB}\n{names[2]}active_file 0\n"
    (folder / "memory.stat").write_text(stats)


def test_outside_a_cgroup_the_node_sets_the_limit():
    assert host_memory.available() == 100 * GIB


@pytest.mark.parametrize(
    ("line", "root", "names"), [("0::", ".", V2), ("4:cpu,memory:", "memory", V1)]
)
def test_the_tightest_cgroup_above_counts_and_its_page_cache_gives_way(
    tmp_path, line, root, names
):
    (tmp_path / "own").write_text(f"7:pids:/other\n{line}/job/step/task\n")
    cgroup(tmp_path / root / "job", names, limit=20, used=18, cached=5)
    cgroup(tmp_path / root / "job/step", names, limit=None, used=9)
    cgroup(tmp_path / root / "job/step/task", names, limit=50, used=9)
    assert host_memory.available() == 7 * GIB


def test_a_container_finds_its_limit_at_the_root(tmp_path):
    (tmp_path / "own").write_text("0::/path/on/the/host\n")
    cgroup(tmp_path, V2, limit=8, used=9)
    assert host_memory.available() == 0


@contextmanager
def other_rank(claimed, filled=0, is_wish=False, is_saving=True):
    """A process that has claimed a buffer, and filled some of it and other memory."""
    script = f"""if True:
        import mmap, sys
        from asyncckpt.staging import host_memory
        claim = host_memory.Claim({claimed}, is_wish={is_wish})
        content = host_memory.Claim(0, is_wish={is_saving})
        buffer, other = (mmap.mmap(-1, 64 << 20, flags=mmap.MAP_PRIVATE) for _ in "ab")
        buffer.madvise(mmap.MADV_DONTFORK)
        buffer[:{filled}] = other[:{filled}] = b"x" * {filled}
        print(flush=True)
        sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        process.stdout.readline()
        yield


def granted(nbytes, saving=None):
    return host_memory.claim_memory(nbytes, saving)[0].nbytes


def test_the_job_keeps_a_fifth_of_what_is_free_up_to_8_gib(node):
    assert granted(92 * GIB) == granted(500 * GIB) == 92 * GIB
    node.available = 10 * GIB
    assert granted(500 * GIB) == 8 * GIB


@pytest.mark.parametrize(("peak", "window"), [(12, 80), (500, 23)])
def test_a_window_leaves_room_for_the_jobs_own_peak(monkeypatch, peak, window):
    monkeypatch.setattr(host_memory, "_peak_above_now", lambda: peak * GIB)
    assert granted(92 * GIB) == 92 * GIB
    assert granted(200 * GIB) == window * GIB


def test_the_limit_that_applied_is_named(monkeypatch):
    assert host_memory.claim_memory(GIB)[1] is None
    assert "node had 100.0 GiB" in host_memory.claim_memory(200 * GIB)[1]
    monkeypatch.setattr(host_memory, "address_space", lambda: 5 * GIB)
    assert host_memory.claim_memory(200 * GIB)[1] == "ulimit left it 5.00 GiB"


def test_a_rank_gets_what_the_others_buffers_leave(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with other_rank(10 * GIB):
        assert granted(80 * GIB) == 80 * GIB
        assert granted(90 * GIB) == 82 * GIB
    with other_rank(99 * GIB):
        assert granted(2 * GIB) == 8 * MIB


@pytest.mark.parametrize(("wish", "left"), [(10, 82), (46, 46), (300, 46)])
def test_ranks_that_ask_together_share_evenly(monkeypatch, wish, left):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with other_rank(wish * GIB, is_wish=True):
        assert granted(200 * GIB) == left * GIB


def test_a_late_rank_may_want_more_than_the_buffer_that_it_has(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with other_rank(2 * GIB, is_saving=False):
        assert granted(200 * GIB) == 45 * GIB


@given(st.lists(st.integers(1, 100), min_size=1, max_size=8), st.integers(0, 500))
def test_the_level_uses_what_there_is_and_no_more(wishes, nbytes):
    level = host_memory.level_of(wishes, nbytes)
    assert sum(min(wish, level) for wish in wishes) <= nbytes
    assert level == max(wishes) or sum(min(w, level + 1) for w in wishes) > nbytes


def test_what_another_rank_has_filled_is_not_counted_twice():
    with other_rank(24 * MIB, filled=8 * MIB):
        assert granted(100 * GIB) == 92 * GIB - 16 * MIB


def test_memory_that_only_looks_like_a_buffer_is_not_counted_as_free(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with other_rank(300 * GIB, filled=8 * MIB, is_wish=True):
        assert granted(300 * GIB) == 46 * GIB


def test_another_jobs_claims_do_not_count(monkeypatch):
    with other_rank(99 * GIB):
        monkeypatch.setenv("MASTER_ADDR", "another job")
        assert granted(90 * GIB) == 90 * GIB


@pytest.mark.parametrize("claims_work", [True, False])
def test_ranks_that_are_not_heard_from_count_as_equal(
    monkeypatch, tmp_path, claims_work
):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    if not claims_work:
        monkeypatch.setattr(host_memory, "_SOCKETS", tmp_path / "absent")
    assert granted(11 * GIB) == 11 * GIB
    assert granted(90 * GIB) == 92 * GIB // 8
    assert granted(90 * GIB, saving=1) == 90 * GIB


def test_a_node_without_room_for_the_least_window_refuses(node):
    node.available = 5 * MIB
    assert granted(MIB) == MIB
    with pytest.raises(HostMemoryError, match=r"least 8\.00 MiB .* only 5\.00 MiB"):
        granted(GIB)
    assert not host_memory._listed_claims()


def test_a_claim_ends_with_its_buffer_even_beside_a_forked_worker():
    buffer = {"stands in for a buffer"}
    host_memory.claim_memory(GIB)[0].keep_with(buffer)
    context = multiprocessing.get_context("fork")
    started, done = context.Event(), context.Event()
    worker = context.Process(target=lambda: (started.set(), done.wait()))
    worker.start()
    try:
        started.wait()
        assert [(c.pid, c.nbytes) for c in host_memory._listed_claims()] == [
            (os.getpid(), GIB)
        ]
        del buffer
        assert not host_memory._listed_claims()
    finally:
        done.set()
        worker.join()


def test_ranks_on_the_node_are_counted_under_any_launcher(monkeypatch):
    assert host_memory.ranks_on_node() == 1
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 64)
    assert host_memory.ranks_on_node() == 8
    monkeypatch.setenv("LOCAL_SIZE", "4")
    assert host_memory.ranks_on_node() == 4
