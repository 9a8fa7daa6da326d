"""Real torchrun agents on loopback, each a node with a tier folder of its own.

An agent is forked from the zygote and forks its workers, so a restart imports nothing.
"""

import importlib
import itertools
import os
import signal
import socket
from dataclasses import dataclass
from pathlib import Path

from torch.distributed import TCPStore

from tests.support.programs import Process


@dataclass
class Node:
    folder: Path
    ranks: int
    agent: Process

    @property
    def name(self):
        return self.folder.name


class Cluster:
    """``module`` runs as each worker, given its node's folder and ``arguments``."""

    def __init__(self, launch, size, module, *arguments):
        self.nodes, self._all = {}, []
        self._launch, self._job = launch, (module.__name__, *arguments)
        self._numbers = itertools.count()
        # The rendezvous is hosted here, so that any node may be lost.
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        self._store = TCPStore(
            "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach()
        )
        self._options = [
            *(f"--nnodes={size}", "--max-restarts=1000", "--local-addr=127.0.0.1"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"),
            "--rdzv-conf=is_host=0,keep_alive_interval=1,keep_alive_max_attempt=4",
            *("--rdzv-id=job", "--start-method=fork", "--run-path"),
        ]

    def new_folder(self, parent):
        return parent / f"node-{next(self._numbers)}"

    def start(self, folder, ranks):
        options = [*self._options, f"--nproc-per-node={ranks}"]
        options.append(f"--log-dir={folder.parent / 'agents'}")
        (agent,) = self._launch(1, _agent, options, folder, *self._job)
        self.nodes[folder.name] = Node(folder, ranks, agent)
        self._all.append(self.nodes[folder.name])

    def remove(self, name):
        """Take out a node whose agent has been killed."""
        node = self.nodes.pop(name)
        assert node.agent.wait() == -signal.SIGKILL, node.agent.output
        return node

    def output(self):
        return "\n".join(f"== {n.name}\n{n.agent.output[-5000:]}" for n in self._all)


def _agent(options, folder, module, *arguments):
    from torch.distributed import run
    from torch.distributed.elastic.rendezvous import dynamic_rendezvous

    # It only labels log events, and its walk over the zygote's modules takes so long
    # that the agents keep overwriting each other's moves in the rendezvous.
    dynamic_rendezvous.get_method_name = lambda: ""
    # Otherwise the agents that are left never tell a new one where the job's store is.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    run.main([*options, importlib.import_module(module).__file__, folder, *arguments])
