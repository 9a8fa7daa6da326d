import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from asyncckpt import room
from asyncckpt.errors import HostMemoryError

GIB = 1 << 30
V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
V2 = ("memory.max", "memory.current", "")


@pytest.fixture(autouse=True)
def node(tmp_path, monkeypatch):
    """100 GiB are available, in no cgroup, to a rank that is alone."""
    memory = SimpleNamespace(available=100 * GIB)
    monkeypatch.setattr(room.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(room, "_CGROUP", tmp_path)
    monkeypatch.setattr(room, "_OWN_CGROUPS", tmp_path / "own")
    for name in ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.delenv("SLURM_NTASKS_PER_NODE", raising=False)


def cgroup(folder, names, limit, used, cached=0):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / names[0]).write_text(f"{limit * GIB if limit else 'max'}\n")
    (folder / names[1]).write_text(f"{used * GIB}\n")
    stats = f"{names[2]}inactive_file {cached * GIB}\n{names[2]}active_file 0\n"
    (folder / "memory.stat").write_text(stats)


def test_outside_a_cgroup_the_node_sets_the_limit():
    assert room.available() == 100 * GIB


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
    assert room.available() == 7 * GIB


def test_a_container_finds_its_limit_at_the_root(tmp_path):
    (tmp_path / "own").write_text("0::/path/on/the/host\n")
    cgroup(tmp_path, V2, limit=8, used=9)
    assert room.available() == 0


def test_the_refusal_gives_the_nodes_figures(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setattr(room, "_held_by_siblings", lambda: 0)
    room.check_room(12 * GIB)
    figures = r"13\.0 GiB .* 104\.0 GiB for the 8 on this node, but only 100\.0 GiB"
    with pytest.raises(HostMemoryError, match=figures):
        room.check_room(13 * GIB)


def test_ranks_that_take_no_part_need_no_room(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    room.check_room(90 * GIB, saving=1)
    with pytest.raises(HostMemoryError, match=r"101\.0 GiB .* only 100\.0 GiB"):
        room.check_room(101 * GIB, saving=1)


def test_a_slow_rank_is_not_refused_because_the_others_have_theirs(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setattr(room, "_held_by_siblings", lambda: 7 * 60 * GIB)
    room.check_room(60 * GIB)


def test_a_siblings_buffer_is_told_from_its_other_memory(monkeypatch):
    script = """if True:
        import mmap, sys
        buffer, other = (mmap.mmap(-1, 8 << 20, flags=mmap.MAP_PRIVATE) for _ in "ab")
        buffer.madvise(mmap.MADV_DONTFORK)
        buffer[:] = other[:] = b"x" * (8 << 20)
        print(flush=True)
        sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as sibling:
        sibling.stdout.readline()
        launcher = SimpleNamespace(children=lambda: [sibling])
        monkeypatch.setattr(room.psutil.Process, "parent", lambda _: launcher)
        assert room._held_by_siblings() == 8 << 20


def test_ranks_on_the_node_are_counted_under_any_launcher(monkeypatch):
    assert room.ranks_on_node() == 1
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 64)
    assert room.ranks_on_node() == 8
    monkeypatch.setenv("LOCAL_SIZE", "4")
    assert room.ranks_on_node() == 4
