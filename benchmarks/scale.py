"""Commits a 70B model's checkpoint among simulated ranks, on a real TCPStore.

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
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from torch.distributed import TCPStore

from asyncckpt.distributed import Call, Rendezvous, Timeouts
from asyncckpt.distributed.peers import Peers
from asyncckpt.distributed.store import StoreClient
from asyncckpt.format.dtypes import ITEMSIZE
from asyncckpt.format.names import LOCK, MANIFEST
from asyncckpt.load.reader import Reader
from asyncckpt.save import commit, pipeline
from asyncckpt.save.history import History
from asyncckpt.save.retention import Retention
from asyncckpt.save.task import SaveOptions
from asyncckpt.save.write import Ack
from asyncckpt.staging.replicas import ReplicaSample
from asyncckpt.storage import Location, Storage
from asyncckpt.storage.catalog import Folder
from asyncckpt.storage.client import RANGE_BYTES
from asyncckpt.threads import in_parallel
from benchmarks.scale_job import DDP_MODEL, STRATEGIES, Job, Rank

_SECONDS = 300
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


def _host(port: int) -> Any:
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


class _NoWeights(History):
    def weight_check(self, plan: Any) -> Any:
        return SimpleNamespace(fingerprint=lambda data: "")


def _save(peers: Peers, run: Path, rank: Rank, write: Callable[[str], Ack]) -> str:
    """Return the committed folder. ``write`` stands in for the upload alone."""
    snapshot = SimpleNamespace(replicas=ReplicaSample([]), state=rank.state)
    staged: Any = SimpleNamespace(
        step=1, metadata=b"{}", plan=rank.sets.plan, snapshot=snapshot, bytes=b""
    )
    staged.write = write
    history, call = (
        _NoWeights(_sets=rank.sets),
        Call("save(1)", payload=rank.sets.holdings({})),
    )
    storage, options = Storage(Location.parse(run)), SaveOptions(Retention())
    with Rendezvous(peers, call, Timeouts(_SECONDS, _SECONDS)) as ranks:
        ranks.arrive()
        done = pipeline.write_and_commit(ranks, storage, history, staged, options)
        _moments["committed"] = time.monotonic()
        ranks.broadcast(None)  # as after pruning
    return done.attempt.folder


def _without_uploads() -> Any:
    def write_share(_: Any, storage: Any, history: Any, staged: Any, *rest: Any) -> Ack:
        return staged.write(storage.attempt.folder)

    return mock.patch.object(pipeline, "write_share", write_share)


def _timed_manifest(*arguments: Any, build: Any = commit.build_manifest) -> Any:
    _moments["acknowledged"] = time.monotonic()
    return build(*arguments)


@_without_uploads()
def _crowd(
    port: int, run: Path, size: int, ranks: dict[int, Rank], saves: int, sockets: bool
) -> Counter[str]:
    """Plays some ranks. The crowd with rank 1 hosts the store, as a launcher does."""
    acks = {number: rank.ack for number, rank in ranks.items()}
    control = _host(port) if 1 in acks else connect(port)
    stores = {
        rank: CountingStore(connect(port) if sockets else control) for rank in acks
    }
    peers = {rank: peers_of(rank, size, store) for rank, store in stores.items()}

    def play(rank: int) -> None:
        start.wait()
        _save(peers[rank], run, ranks[rank], lambda _: acks[rank])

    def await_rank_0(number: int) -> None:
        if control.add(f"ready/{number}", len(acks)) == size - 1:
            control.set(f"all ready/{number}", "")
        control.wait([f"go/{number}"])

    for number in range(saves):
        start = threading.Barrier(len(acks), partial(await_rank_0, number))
        in_parallel(play, acks, len(acks))
    if control.add("ended", len(acks)) == size - 1:
        control.set("all ended", "")
    if 1 in acks:
        control.wait(["all ended", "rank 0 ended"])
    return sum((store.counts for store in stores.values()), Counter())


@_without_uploads()  # Outermost, since a crowd may be a thread of this process.
def measure(
    job: Job,
    scratch: Path,
    executor: Executor,
    workers: int,
    repeats: int,
    *,
    sockets: bool = True,
) -> dict[str, Any]:
    """Save ``repeats`` times, and once more to trace memory, then plan three loads.

    Without ``sockets``, the ranks of a crowd share one connection.
    """
    run, files = scratch / "run", scratch / "files"
    files.mkdir(parents=True)
    other = "zero3" if job.strategy == "fsdp1" else "fsdp1"
    loaders = {
        "load": job,
        "load_on_half_the_ranks": replace(job, ranks=job.ranks // 2),
        f"load_into_{other}": replace(job, strategy=other),
    }
    planned = {0}.union(*(job.writers_for(j, _middle(j)) for j in loaders.values()))
    prepare = partial(job.write, files, planned)
    ranks = list(executor.map(prepare, range(job.ranks), chunksize=8))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shares = [range(1 + n, job.ranks, workers) for n in range(workers)]
    crowd = partial(_crowd, port, run, job.ranks, saves=repeats + 1, sockets=sockets)
    crowds = [executor.submit(crowd, {r: ranks[r] for r in s}) for s in shares if s]

    def write(folder: str) -> Ack:
        (run / folder / LOCK).unlink()
        files.rename(run / folder)
        return ranks[0].ack

    control, store = connect(port), CountingStore(connect(port))
    peers, times = peers_of(0, job.ranks, store), defaultdict(list)
    for number in range(repeats + 1):
        control.wait([f"all ready/{number}"])
        if traced := number == repeats:
            tracemalloc.start()
        control.set(f"go/{number}", "")
        started, used = time.monotonic(), time.process_time()
        with mock.patch.object(commit, "build_manifest", _timed_manifest):
            folder = _save(peers, run, ranks[0], write)
        if not traced:
            times["arrival_to_commit"].append(_moments["committed"] - started)
            times["last_ack_to_commit"].append(
                _moments["committed"] - _moments["acknowledged"]
            )
            times["rank_0_cpu"].append(time.process_time() - used)
            (run / folder / MANIFEST).unlink()
            (run / folder).rename(files)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    control.set("rank 0 ended", "")
    counts = sum((each.result() for each in crowds), store.counts)
    return {
        "strategy": job.strategy,
        "ranks": job.ranks,
        "files": len(os.listdir(run / folder)),
        **{
            f"{name}_seconds": round(statistics.median(t), 3)
            for name, t in times.items()
        },
        "rank_0_peak_bytes": peak,
        "manifest_bytes": (run / folder / MANIFEST).stat().st_size,
        **{f"store_{name}": counts[name] // (repeats + 1) for name in counts},
        **{name: _fetched(loader, run, folder) for name, loader in loaders.items()},
    }


def _middle(job: Job) -> int:
    return job.ranks // 2


def _fetched(job: Job, run: Path, folder: str) -> dict[str, Any]:
    """What a rank in the middle of ``job`` would fetch for its weights and moments."""
    storage, read = Storage(Location.parse(run)), []
    whole_file = storage.read

    def counted(name: str, limit: int) -> bytes:
        data = whole_file(name, limit)
        read.append(len(data))
        return data

    storage.read = counted  # type: ignore[method-assign]
    reader = Reader.open(storage, Folder(folder, 0), folder)
    reader.index(_middle(job) if job.ranks == reader.manifest.world_size else 0)
    wants = job.wants(_middle(job), reader.saved.tensors)
    spans = reader.plan(wants)
    ranges = sum(-((span.start - span.stop) // RANGE_BYTES) for span in spans)
    return {
        "requests_of_all_ranks": (len(read) + ranges) * job.ranks,
        "indexes": len(read) - 1,
        "json_bytes": sum(read),
        "ranges": len(spans),
        "shard_bytes": sum(span.stop - span.start for span in spans),
        "wanted_bytes": sum(w.region.numel * ITEMSIZE[w.tensor.dtype] for w in wants),
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 128, 1024])
    parser.add_argument("--strategy", nargs="+", choices=STRATEGIES, default=STRATEGIES)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args(arguments)
    if min(options.ranks) < 2 or options.repeats < 1:
        parser.error("--ranks must be 2 or more, and --repeats 1 or more")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    wanted = min(4 * max(options.ranks) + 256, most_files % (1 << 64))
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
        for strategy in options.strategy:
            for ranks in options.ranks:
                with tempfile.TemporaryDirectory(prefix="asyncckpt-scale-") as scratch:
                    job = Job(
                        strategy, ranks, **(DDP_MODEL if strategy == "ddp" else {})
                    )
                    row = measure(
                        job, Path(scratch), executor, workers, options.repeats
                    )
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
