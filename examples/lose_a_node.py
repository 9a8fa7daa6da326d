"""A job on three nodes loses one, and goes on from within a few steps of where it was.

Each node is a torchrun agent on this machine, with a folder that only it uses. They run
local_tier.py twice: through to the end, and with a node killed and its folder deleted.
"""

import argparse
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

SCRIPT = Path(__file__).with_name("local_tier.py")
NODES, VICTIM, REPLACEMENT = ("a", "b", "c"), "b", "d"
FATAL_STEP = 185
STEP = re.compile(r"step (\d+): loss (\S+)")
SAVED = re.compile(r"asyncckpt: Saved step (\d+)")
LOADED = re.compile(r"asyncckpt: Loaded step (\d+)")
WEIGHTS = re.compile(r"weights: SHA-256 (\w+)")


class Cluster:
    """The agents of one job. Each node has a folder of its own in ``memory``."""

    def __init__(self, run: Path, memory: Path) -> None:
        self.run, self.memory = run, memory
        self.agents: dict[str, subprocess.Popen[bytes]] = {}
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.log = memory / "log"
        memory.mkdir()

    def start(self, node: str) -> None:
        # The first node hosts the rendezvous, which gives up on a node after 5 s.
        rendezvous = f"is_host={node == NODES[0]},keep_alive_interval=1"
        command = [
            *(sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(NODES)}"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{self.port}"),
            f"--rdzv-conf={rendezvous},keep_alive_max_attempt=5",
            *("--local-addr=127.0.0.1", "--max-restarts=3"),
            *(SCRIPT, self.run, self.memory / node),
        ]
        environment = {
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            # Without this, torchrun never tells a new node where the job's store is.
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        }
        with self.log.open("ab") as log:
            self.agents[node] = subprocess.Popen(
                command, stdout=log, stderr=log, env=os.environ | environment
            )

    def kill(self, node: str) -> None:
        """End the node's agent and its rank with no warning, and delete its folder."""
        agent = self.agents.pop(node)
        if agent.poll() is None:
            parent = psutil.Process(agent.pid)
            for process in [parent, *parent.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            agent.wait()
        shutil.rmtree(self.memory / node, ignore_errors=True)

    def lines(self) -> Iterator[str]:
        """Follow what the nodes print, until all have ended."""
        with self.log.open(errors="replace") as log:
            unfinished = ""
            while True:
                codes = [agent.poll() for agent in self.agents.values()]
                *lines, unfinished = (unfinished + log.read()).split("\n")
                yield from lines
                if any(codes):
                    text = self.log.read_text(errors="replace")
                    raise SystemExit(f"{text}\nTraining failed: see above.")
                if None not in codes:
                    return
                time.sleep(0.01)

    def close(self) -> None:
        for node in list(self.agents):
            self.kill(node)


@dataclass
class Log:
    losses: list[tuple[int, str]] = field(default_factory=list)
    weights: str = ""
    # These three are as of the resume.
    reached: int = 0
    durable: int = 0
    resumed: int = 0


def train(cluster: Cluster, *, loses_a_node: bool) -> Log:
    log = Log()
    for node in NODES:
        cluster.start(node)
    for line in cluster.lines():
        if match := STEP.match(line):
            log.losses.append((step := int(match[1]), match[2]))
            if loses_a_node and (step % 30 == 0 or step == log.resumed + 1):
                say(f"step {step}: loss {float(match[2]):.4f}")
            if loses_a_node and step == FATAL_STEP and VICTIM in cluster.agents:
                cluster.kill(VICTIM)
                say(f"Node {VICTIM} is killed at step {step}, and its folder is gone.")
                cluster.start(REPLACEMENT)
                say(f"Node {REPLACEMENT} joins, empty. torchrun restarts the job.")
        elif loses_a_node and (match := SAVED.match(line)):
            log.durable = log.durable if log.resumed else int(match[1])
            say(f"Step {match[1]} is durable in the run.")
        elif match := LOADED.match(line):
            log.reached, log.resumed = log.losses[-1][0], int(match[1])
            say(line)
        elif match := WEIGHTS.match(line):
            log.weights = match[1]
            say(f"Done at step {log.losses[-1][0]}, with weights {log.weights[:16]}")
    return log


def say(text: str) -> None:
    print("   ", text, flush=True)


def report(whole: Log, broken: Log) -> None:
    if broken.resumed <= broken.durable:
        raise SystemExit("The job did not resume from the local tier.")
    if broken.weights != whole.weights or set(broken.losses) != set(whole.losses):
        raise SystemExit("The resumed run differs from the uninterrupted one.")
    print(
        f"\nThe job had reached step {broken.reached}, and went on from step "
        f"{broken.resumed}.\nSteps lost: {broken.reached - broken.resumed}. From the "
        f"run's newest checkpoint it would have been {broken.reached - broken.durable}."
        f"\nThe resumed run equals the uninterrupted one: all {len(whole.losses)} "
        "losses, and the weights bit for bit."
    )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    shm = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with (
        tempfile.TemporaryDirectory(prefix="demo-", dir=".") as disk,
        tempfile.TemporaryDirectory(prefix="demo-", dir=shm) as memory,
    ):
        print("1. A model sharded over nodes a, b and c, uninterrupted", flush=True)
        with closing(Cluster(Path(disk, "whole"), Path(memory, "whole"))) as cluster:
            whole = train(cluster, loses_a_node=False)
        print("2. The same again, losing a node on the way", flush=True)
        with closing(Cluster(Path(disk, "broken"), Path(memory, "broken"))) as cluster:
            broken = train(cluster, loses_a_node=True)
    report(whole, broken)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
