"""A job that fits in host memory saves and loads, however little is left over."""

import ctypes
import io
import logging
import os
import re
import resource
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from asyncckpt import (
    AsyncCheckpointer,
    HostMemoryError,
    list_checkpoints,
    open_checkpoint,
)
from asyncckpt.format import hashes
from asyncckpt.staging import host_memory
from asyncckpt.staging.buffers import pool
from asyncckpt.storage import Storage
from tests.faults.job import Notes, from_all, outcome_of, whole_steps
from tests.support.programs import until
from tests.support.ranks import run_ranks

MIB = 1 << 20
LIMITS = {"-v": (resource.RLIMIT_AS, "vms"), "-d": (resource.RLIMIT_DATA, "data")}
M_ARENA_MAX = -8  # from glibc's malloc.h


def counting(mebibytes):
    """No two elements are equal, so a misplaced range shows."""
    return torch.arange(mebibytes * MIB // 4, dtype=torch.int32)


def is_counting(tensor):
    parts = tensor.split(1 << 16)  # a whole second copy would not fit
    return all(
        torch.equal(part, torch.arange(len(part), dtype=torch.int32) + (n << 16))
        for n, part in enumerate(parts)
    )


def job_of(filled_in_place, made_by_a_load=None):
    model, notes = nn.Module(), Notes()
    model.register_buffer("table", filled_in_place)
    notes.state = {"table": made_by_a_load}
    return {"model": model, "notes": notes}


def save_stages(path, sizes, node):
    """The node has ``node`` MiB, less what its ranks really take from here on."""
    job = job_of(torch.zeros(1), counting(sizes[dist.get_rank()]))
    ranks = [psutil.Process(pid) for pid in from_all(os.getpid())]

    def used():
        memories = [rank.memory_info() for rank in ranks]
        return sum(memory.rss - memory.shared for memory in memories)

    def virtual_memory():
        return SimpleNamespace(available=most - used())

    logging.basicConfig(stream=(log := io.StringIO()), force=True)
    most = from_all(used())[0] + node * MIB
    with (
        mock.patch("psutil.virtual_memory", virtual_memory),
        AsyncCheckpointer(job, path) as checkpointer,
    ):
        checkpointer.save(1).result()
        taken = node * MIB - (most - used())
        checkpointer.save(2).result()
        window = pool.idle_bytes
        job["notes"].state = {}
        checkpointer.load()
    return is_counting(job["notes"].state["table"]), taken, window, log.getvalue()


def test_a_large_rank_beside_small_ones_saves_and_loads(tmp_path):
    results = run_ranks(3, save_stages, tmp_path, [160, 8, 8], 260)
    assert [exact for exact, *_ in results] == [True] * 3
    assert results[0][2] >= 160 * MIB
    assert "memory is short" not in results[0][3]
    assert whole_steps(tmp_path) == [1, 2]


def test_ranks_that_fit_only_alone_share_the_node_and_warn_once(tmp_path):
    results = run_ranks(2, save_stages, tmp_path, [160, 140], 200)
    for exact, taken, window, _ in results:
        assert exact
        assert taken < 200 * MIB
        assert 40 * MIB < window <= 80 * MIB
    figures = (
        r"ranks 0, 1\. Rank 0 wanted 160\.0 MiB .* had [12]\d\d\.\d MiB .* of [4-8]\d"
    )
    assert len(re.findall(figures, "".join(log for *_, log in results))) == 1


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("run")
    with AsyncCheckpointer(job_of(counting(300), counting(200)), path) as checkpointer:
        checkpointer.save(1)
    return path


def ulimit(flag, mebibytes_left):
    # glibc reserves 64 MiB of address space for each thread that runs beside the
    # others. How many do is a race, so let them share the heaps that exist.
    assert ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
    limit, usage = LIMITS[flag]
    used = getattr(psutil.Process().memory_info(), usage)
    resource.setrlimit(limit, (used + mebibytes_left * MIB, resource.RLIM_INFINITY))


def load_under(flag, left, run, buffer_is_ready=False):
    job = job_of(counting(300).zero_())
    if not buffer_is_ready:
        ulimit(flag, left)
    with AsyncCheckpointer(job, run) as checkpointer:
        if buffer_is_ready:
            until(lambda: pool.idle_bytes >= 300 * MIB)
            ulimit(flag, left)
        found = outcome_of(checkpointer.load)
    if isinstance(found, Exception):
        return found, job["model"].table.max().item()
    return is_counting(job["model"].table), is_counting(job["notes"].state["table"])


@pytest.mark.parametrize(("flag", "left"), [("-v", 300), ("-d", 300)])
def test_a_load_streams_under_ulimit(run, flag, left):
    assert run_ranks(0, load_under, flag, left, run) == [(True, True)]


def test_the_buffer_made_ready_for_a_save_gives_way_to_a_load(run):
    found = run_ranks(0, load_under, "-v", 100, run, buffer_is_ready=True)
    assert found == [(True, True)]


def test_new_tensors_that_ulimit_forbids_are_refused_and_nothing_changes(run):
    ((error, largest),) = run_ranks(0, load_under, "-v", 150, run)
    assert isinstance(error, HostMemoryError)
    assert "memory limit" in str(error)
    assert "Stateful" in str(error)
    assert largest == 0


def train_under(path, limit):
    """Its 384 MiB of state leave the process 200 more. It steps once, or resumes."""
    torch.manual_seed(0)
    model = nn.Linear(8192, 4096, bias=False)  # one weight, larger than any window
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model.weight.grad = torch.empty_like(model.weight)

    def step():
        model.weight.grad.uniform_()
        optimizer.step()
        kept = (model.weight, *optimizer.state[model.weight].values())
        return hashes.digest_all(t.detach().numpy().data for t in kept if t.ndim)

    if not list_checkpoints(path):
        step()
    ulimit("-d", 200 + 256 * (not optimizer.state))
    source = {"model": model, "optimizer": optimizer}
    with AsyncCheckpointer(source, path, host_memory=limit) as checkpointer:
        if not checkpointer.load():
            checkpointer.save(1)
        return step()


@pytest.mark.parametrize("limit", [None, "32MiB"])
def test_a_job_with_no_room_for_a_second_copy_resumes_exactly(tmp_path, limit):
    went_on, resumed = (run_ranks(0, train_under, tmp_path, limit) for _ in range(2))
    assert resumed == went_on


def read_under(run):
    checkpoint = open_checkpoint(run)
    ulimit("-d", 400)
    return is_counting(checkpoint.read("model/table"))


def test_one_tensor_is_read_under_ulimit(run):
    assert run_ranks(0, read_under, run) == [True]


def laid_out(fill, mesh=None):
    """Weights whose elements lie in other orders, and across ranks if given a mesh."""
    torch.manual_seed(0)
    weights = {
        "rows": fill(90, 301),
        "columns": fill(301, 90),
        "transposed": fill(150, 211).t(),
        "channels_last": fill(7, 33, 9, 11).to(memory_format=torch.channels_last),
    }
    if mesh:
        for dim, name in enumerate(["rows", "columns"]):
            weights[name] = distribute_tensor(weights[name], mesh, [Shard(dim)])
    return nn.ParameterDict(weights)


def save_cut(path):
    model = laid_out(torch.randn, init_device_mesh("cpu", (2,)))
    with mock.patch.object(hashes, "BLOCK_BYTES", 4096):
        AsyncCheckpointer({"model": model}, path).save(1).result()


def test_the_smallest_window_fills_every_layout(tmp_path, monkeypatch):
    run_ranks(2, save_cut, tmp_path)
    sizes, read_into = [], Storage.read_into

    def recording(self, name, offset, out):
        sizes.append(len(out))
        read_into(self, name, offset, out)

    monkeypatch.setattr(Storage, "read_into", recording)
    monkeypatch.setattr(host_memory, "spare", lambda unfilled=0: 0)
    model = laid_out(torch.zeros).to(torch.float64)
    model["rows"] = torch.zeros(301, 90).t()
    with AsyncCheckpointer({"model": model}, tmp_path) as checkpointer:
        checkpointer.load()
    assert max(sizes) == 2 * 4096
    for name, weight in laid_out(torch.randn).items():
        assert torch.equal(model[name].float(), weight), name
