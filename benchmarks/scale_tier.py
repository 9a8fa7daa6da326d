"""Times the choice of a local checkpoint among simulated ranks, on a real TCPStore.

As in `benchmarks.scale`, rank 0 is this process and the others are threads. Each node
has a folder with real manifests of Llama 3 70B, and empty files in place of shards.
"""

from __future__ import annotations

import argparse
import json
import socket
import statistics
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from msgspec import structs

from asyncckpt.distributed import Call, Rendezvous, Timeouts
from asyncckpt.distributed.peers import Peers
from asyncckpt.format.manifest import decode_manifest, encode_manifest
from asyncckpt.format.names import MANIFEST, index_name, shard_name
from asyncckpt.load.local import survey_tier
from asyncckpt.storage import Location, Storage
from asyncckpt.threads import in_parallel
from asyncckpt.tier.choice import Choice, parsed
from asyncckpt.tier.state import Tier
from benchmarks import scale
from benchmarks.scale_job import Job, job_for

_SECONDS = 300
_CHECKPOINTS = 3  # on each node
_SHARDS = 4  # of each rank


@dataclass(frozen=True)
class Cluster:
    """Each node keeps the replicas of the one before it. The last node is new."""

    scratch: Path
    ranks: int
    node_size: int

    @property
    def run(self) -> Location:
        return Location.parse(self.scratch / "run")

    def tier(self, rank: int) -> Tier:
        path = Location.parse(self.scratch / f"node-{rank // self.node_size}")
        return Tier(path, 1, self.run, _SECONDS, 0)

    def fill(self) -> list[str]:
        """Make local checkpoints that follow the run's. Return them, newest first."""
        (file,) = Path(self.run.path).glob(f"*/{MANIFEST}")
        manifest, names = decode_manifest(file.read_bytes()), []
        durable = parsed(manifest.folder)
        for later in range(_CHECKPOINTS, 0, -1):
            step = durable.step + later
            names.append(replace(durable, step=step, serial=later).folder)
            changes = {"step": step, "folder": names[-1], "follows": [durable.identity]}
            data = encode_manifest(structs.replace(manifest, **changes))
            for first in range(0, self.ranks - self.node_size, self.node_size):
                self._fill_node(first, names[-1], data)
        return names

    def _fill_node(self, first: int, name: str, manifest: bytes) -> None:
        node = self.tier(first).folder
        node.prepare(self.run)
        node.note_complete(name)
        folder = Path(node.location.path, name)
        (folder / MANIFEST).write_bytes(manifest)
        for number in range(first - self.node_size, first + self.node_size):
            rank = number % self.ranks
            (folder / index_name(rank)).touch()
            for shard in range(_SHARDS):
                (folder / shard_name(rank, shard)).touch()


def _choose(cluster: Cluster, peers: Peers) -> Choice:
    tier, timeouts = cluster.tier(peers.rank), Timeouts(_SECONDS, _SECONDS)
    with Rendezvous(peers, Call("load()"), timeouts) as rendezvous:
        rendezvous.arrive()
        choice = survey_tier(rendezvous, tier, Storage(cluster.run), 1).choice
        rendezvous.gather_and_decide(None, lambda _: None)  # Now all ranks have it.
    return choice


def _crowd(cluster: Cluster, port: int, repeats: int, ranks: range) -> None:
    """Plays some ranks. The crowd with rank 1 hosts the store."""
    control = scale.host(port) if 1 in ranks else scale.connect(port)
    peers = [scale.peers_of(n, cluster.ranks, scale.connect(port)) for n in ranks]

    def play(own: Peers) -> None:
        start.wait()
        _choose(cluster, own)

    def meet(name: str) -> None:
        if control.add(f"ready/{name}", len(ranks)) == cluster.ranks - 1:
            control.set(f"all ready/{name}", "")
        if name != "end" or 1 in ranks:
            control.wait([f"all ready/{name}", f"go/{name}"])

    for number in range(repeats):
        start = threading.Barrier(len(ranks), partial(meet, str(number)))
        in_parallel(play, peers, len(ranks))
    meet("end")


def measure(
    job: Job, cluster: Cluster, executor: Executor, workers: int, repeats: int
) -> dict[str, float]:
    scale.measure(job, cluster.scratch, executor, workers, 0, loads=False)
    names, seconds, cpu = cluster.fill(), [], []
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shares = filter(None, (range(1 + n, job.ranks, workers) for n in range(workers)))
    crowds = [executor.submit(_crowd, cluster, port, repeats, r) for r in shares]
    control = scale.connect(port)
    peers = scale.peers_of(0, job.ranks, scale.connect(port))
    for number in range(repeats):
        control.wait([f"all ready/{number}"])
        control.set(f"go/{number}", "")
        started, used = time.monotonic(), time.process_time()
        candidates = _choose(cluster, peers).candidates
        seconds.append(time.monotonic() - started)
        cpu.append(time.process_time() - used)
        assert [each.folder for each in candidates] == names
        assert all(all(each.holders) for each in candidates)
    control.set("go/end", "")
    for crowd in crowds:
        crowd.result()
    return {
        "ranks": job.ranks,
        "nodes": job.ranks // cluster.node_size,
        "seconds": round(statistics.median(seconds), 3),
        "least_seconds": round(min(seconds), 3),
        "most_seconds": round(max(seconds), 3),
        "rank_0_cpu_seconds": round(statistics.median(cpu), 3),
    }


def main(arguments: Sequence[str] | None = None) -> None:
    name = "python -m benchmarks.scale_tier"
    parser = argparse.ArgumentParser(name, description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[128, 1024])
    parser.add_argument("--node-size", type=int, default=8, help="ranks. Default: 8")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tier", default="/dev/shm", help="for the nodes' folders")
    options = parser.parse_args(arguments)
    size = options.node_size
    if min(size, options.repeats) < 1:
        parser.error("--node-size and --repeats must be 1 or more")
    if any(ranks % size or ranks < 2 * size for ranks in options.ranks):
        parser.error("--ranks must make two or more whole nodes")
    with scale.worker_processes(max(options.ranks)) as (executor, workers):
        for ranks in options.ranks:
            with tempfile.TemporaryDirectory("", "asyncckpt-", options.tier) as scratch:
                cluster = Cluster(Path(scratch), ranks, size)
                job = job_for("fsdp2", ranks)
                row = measure(job, cluster, executor, workers, options.repeats)
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
