"""Commits a large model's checkpoint among simulated ranks, on a real TCPStore.

Rank 0 is this process. The others are threads in other processes, each with its own
connection. All run the real save from arrival to commit, but move no tensor bytes.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import resource
import socket
import statistics
import sys
import tempfile
import threading
import time
import tracemalloc
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.distributed import TCPStore

from asyncckpt.distributed import Call, Rendezvous, Timeouts
from asyncckpt.distributed.peers import Peers
from asyncckpt.distributed.store import StoreClient
from asyncckpt.format.dtypes import ITEMSIZE
from asyncckpt.format.manifest import Index, Manifest, Saved
from asyncckpt.format.names import LOCK, MANIFEST
from asyncckpt.format.pieces import ReadItem
from asyncckpt.format.renames import Renames
from asyncckpt.load.plan import holders, plan_spans
from asyncckpt.load.sources.ours import Reader
from asyncckpt.save import commit, pipeline
from asyncckpt.save.context import SaveOptions
from asyncckpt.save.retention import Retention
from asyncckpt.save.write import Ack, Staged
from asyncckpt.state.restore.stored import StoredState
from asyncckpt.storage import Location, Storage
from asyncckpt.storage.catalog import Folder
from asyncckpt.storage.client import RANGE_BYTES
from asyncckpt.storage.for_save import SaveStorage
from asyncckpt.threads import in_parallel
from benchmarks.scale_job import STRATEGIES, Job, job_for
from benchmarks.scale_rank import SimulatedRank

_SECONDS = 300
_SET_ASIDE = "files"  # beside the run: the files of a save, until the next takes them
_moments: dict[str, float] = {}  # of rank 0's latest save


class CountingStore:
    """Tells polls, whose number depends on timing, from the requests that do work."""

    def __init__(self, store: Any) -> None:
        self._store = store
        self.counts: Counter[str] = Counter()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(key: str, *arguments: Any) -> Any:
            result = getattr(self._store, method)(key, *arguments)
            reads = arguments in ((0,), (b"\0", b""))
            if reads or key.endswith("/beat"):
                self.counts["polls"] += 1
            else:
                self.counts["writes"] += 1
            # A poll of an absent key or of a counter carries next to nothing.
            values = (*arguments, result)
            sizes = [len(v) for v in values if isinstance(v, bytes) and len(v) > 16]
            self.counts["bytes"] += sum(sizes)
            return result

        return call


def connect(port: int) -> Any:
    return TCPStore("127.0.0.1", port, timeout=timedelta(seconds=_SECONDS))


def host(port: int) -> Any:
    """Left to itself, the store would listen on every interface."""
    listener = socket.create_server(("127.0.0.1", port), backlog=1024).detach()
    return TCPStore(
        "127.0.0.1",
        port,
        None,
        True,
        timedelta(seconds=_SECONDS),
        master_listen_fd=listener,
    )


class _PlainClient(StoreClient):
    """Spares a simulated rank the hand-over to a second thread for each request."""

    def _ask(self, request: Callable[[], Any]) -> Any:
        return request()


def peers_of(rank: int, size: int, store: Any) -> Peers:
    client = (_PlainClient if rank else StoreClient)(lambda: store, _SECONDS)
    return Peers(rank, range(size), client, _SECONDS)


def _save(peers: Peers, run: Path, rank: SimulatedRank) -> str:
    """Return the committed folder."""
    staged = Staged(1, b"{}", rank.plan, rank, None, 0.0)
    storage, options = Storage(Location.parse(run)), SaveOptions(Retention())
    history, call = rank.new_history(), Call("save(1)", payload=rank.holdings)
    with Rendezvous(peers, call, Timeouts(_SECONDS, _SECONDS)) as ranks:
        ranks.arrive()
        done = pipeline.write_and_commit(ranks, storage, history, staged, options)
        if rank.rank == 0:
            _moments["committed"] = time.monotonic()
        ranks.broadcast(None)  # as after pruning
    return done.attempt.folder


def _without_uploads(run: Path) -> Any:
    """The first save makes the files. For a later one, rank 0 moves them into place."""

    def write_share(share: Any, storage: SaveStorage, *_: object) -> Ack:
        rank, folder = share.staged.stager, run / storage.attempt.folder
        if rank.ack is None:
            return rank.write(folder, share.listing)
        if rank.rank == 0:
            (folder / LOCK).unlink()
            run.with_name(_SET_ASIDE).rename(folder)
        return rank.ack

    return mock.patch.object(pipeline, "write_share", write_share)


def _timed_manifest(*arguments: Any, build: Any = commit.build_manifest) -> Any:
    _moments["acknowledged"] = time.monotonic()
    return build(*arguments)


def _crowd(
    job: Job, port: int, run: Path, saves: int, sockets: bool, numbers: range
) -> Counter[str]:
    """Plays some ranks. The crowd with rank 1 hosts the store, as a launcher does."""
    control, read = host(port) if 1 in numbers else connect(port), job.read_ranks()
    ranks = [SimulatedRank(job, n, is_read=n in read) for n in numbers]
    stores = {n: CountingStore(connect(port) if sockets else control) for n in numbers}
    peers = {n: peers_of(n, job.ranks, store) for n, store in stores.items()}

    def play(rank: SimulatedRank) -> None:
        start.wait()
        _save(peers[rank.rank], run, rank)

    def await_rank_0(number: int) -> None:
        if control.add(f"ready/{number}", len(ranks)) == job.ranks - 1:
            control.set(f"all ready/{number}", "")
        control.wait([f"go/{number}"])

    with _without_uploads(run):
        for number in range(saves):
            start = threading.Barrier(len(ranks), partial(await_rank_0, number))
            in_parallel(play, ranks, len(ranks))
    if control.add("ended", len(ranks)) == job.ranks - 1:
        control.set("all ended", "")
    if 1 in numbers:
        control.wait(["all ended", "rank 0 ended"])
    return sum((store.counts for store in stores.values()), Counter())


def measure(
    job: Job,
    scratch: Path,
    executor: Executor,
    workers: int,
    repeats: int,
    *,
    sockets: bool = True,
    loads: bool = True,
) -> dict[str, Any]:
    """Save once to trace memory, then ``repeats`` times to time it, and plan loads.

    Without ``sockets``, the ranks of a crowd share one connection.
    """
    run, rank = scratch / "run", SimulatedRank(job, 0, is_read=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    crowd = partial(_crowd, job, port, run, repeats + 1, sockets)
    shares = [range(1 + n, job.ranks, workers) for n in range(workers)]
    # The patch is outermost, since a crowd may be a thread of this process.
    with _without_uploads(run):
        crowds = [executor.submit(crowd, numbers) for numbers in shares if numbers]
        control, store = connect(port), CountingStore(connect(port))
        peers = peers_of(0, job.ranks, store)
        folder, figures = _lead(peers, control, run, rank, repeats)
        control.set("rank 0 ended", "")
        counts = sum((each.result() for each in crowds), store.counts)
    storage = Storage(Location.parse(run))
    manifest = Reader.open(storage, Folder(folder, 0), folder).manifest
    return {
        "strategy": job.strategy,
        "ranks": job.ranks,
        "stages": getattr(job, "stages", 1),
        "tensors": len(manifest.tensors),
        "tensor_bytes": sum(tensor.nbytes for tensor in manifest.tensors),
        "files": len(os.listdir(run / folder)),
        **figures,
        "manifest_bytes": (run / folder / MANIFEST).stat().st_size,
        **{f"store_{name}": counts[name] // (repeats + 1) for name in counts},
        **{
            name: _load(loader, storage, manifest)
            for name, loader in job.loaders().items()
            if loads
        },
    }


def _lead(
    peers: Peers, control: Any, run: Path, rank: SimulatedRank, repeats: int
) -> tuple[str, dict[str, float]]:
    """Play rank 0. Return the last save's folder, and the figures."""
    control.wait(["all ready/0"])
    tracemalloc.start()
    control.set("go/0", "")
    folder = _save(peers, run, rank)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    times = defaultdict(list)
    for number in range(1, repeats + 1):
        control.wait([f"all ready/{number}"])
        (run / folder / MANIFEST).unlink()
        (run / folder).rename(run.with_name(_SET_ASIDE))
        control.set(f"go/{number}", "")
        started, used = time.monotonic(), time.process_time()
        with mock.patch.object(commit, "build_manifest", _timed_manifest):
            folder = _save(peers, run, rank)
        committed = _moments["committed"]
        times["arrival_to_commit"].append(committed - started)
        times["last_ack_to_commit"].append(committed - _moments["acknowledged"])
        times["rank_0_cpu"].append(time.process_time() - used)
    seconds = {f"{n}_seconds": round(statistics.median(t), 3) for n, t in times.items()}
    return folder, seconds | {"rank_0_peak_bytes": peak}


def _load(job: Job, storage: Storage, manifest: Manifest) -> dict[str, float]:
    """Return the worst of each figure among the checked ranks of ``job``."""
    index = Reader(storage, Folder(manifest.folder, 0), manifest).index
    found = [_fetched(job, rank, manifest, index) for rank in job.checked_ranks()]
    worst = {name: max(each[name] for each in found) for name in found[0]}
    return {"ranks_checked": len(found), **worst}


def _fetched(
    job: Job, rank: int, manifest: Manifest, index: Callable[[int], Index]
) -> dict[str, float]:
    """Plan a rank's load, and count what it would fetch."""
    read: dict[int, Index] = {}
    saved = Saved(manifest, lambda writer: read.setdefault(writer, index(writer)))
    # Without stages, only weights and moments: the other ranks' indexes may be empty.
    pieces = [
        piece
        for piece in job.state(rank).pieces
        if piece.tensor.rule or saved.is_staged(piece.tensor.name)
    ]
    weights = [p.tensor.name for p in pieces if p.tensor.kind in ("weight", "buffer")]
    same_ranks = job.ranks == manifest.world_size
    stored = StoredState(saved, rank, same_ranks, Renames(), weights)
    stored.candidates("optimizer", 0)  # reads the indexes with its Python values
    nowhere = torch.empty(0)
    items = [ReadItem(stored.find(p.tensor.name), p.region, nowhere) for p in pieces]
    held_by = [holders(manifest, item.tensor, item.region) for item in items]
    spans = plan_spans(saved, items, held_by)
    requests = 1 + len(read) + sum(-((s.start - s.stop) // RANGE_BYTES) for s in spans)
    index_bytes = sum(manifest.indexes[writer].size for writer in read)
    shard_bytes = sum(span.stop - span.start for span in spans)
    wanted = sum(item.region.numel * ITEMSIZE[item.tensor.dtype] for item in items)
    return {
        "requests": requests,
        "indexes": len(read),
        "index_bytes": index_bytes,
        "shard_bytes": shard_bytes,
        "wanted_bytes": wanted,
        "read_over_wanted": round((index_bytes + shard_bytes) / wanted, 4),
    }


@contextmanager
def worker_processes(ranks: int) -> Iterator[tuple[Executor, int]]:
    """Yield the processes that play up to ``ranks`` ranks, and their number."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    wanted = min(4 * ranks + 256, most_files % (1 << 64))
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most_files))
    # torch looks up the name of each connection's address. Keep that off the network.
    os.environ.update(RES_OPTIONS="attempts:0", TORCH_CPP_LOG_LEVEL="ERROR")
    workers = min(os.cpu_count() or 1, 16)
    # Hundreds of threads that each ask for the GIL every 5 ms would get nothing done.
    context, calm = (
        multiprocessing.get_context("spawn"),
        partial(sys.setswitchinterval, 5),
    )
    with ProcessPoolExecutor(workers, context, calm) as executor:
        yield executor, workers


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 128, 1024])
    parser.add_argument("--strategy", nargs="+", choices=STRATEGIES, default=STRATEGIES)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args(arguments)
    if min(options.ranks) < 2 or options.repeats < 1:
        parser.error("--ranks must be 2 or more, and --repeats 1 or more")
    with worker_processes(max(options.ranks)) as (executor, workers):
        for strategy in options.strategy:
            for ranks in options.ranks:
                with tempfile.TemporaryDirectory(prefix="asyncckpt-scale-") as scratch:
                    job = job_for(strategy, ranks)
                    row = measure(
                        job, Path(scratch), executor, workers, options.repeats
                    )
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
