"""Runs a trial in fresh processes, one for each rank."""

from __future__ import annotations

import faulthandler
import importlib
import multiprocessing
import os
import socket
import sys
import time
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil

from benchmarks.spec import CannotRun, Samples, Spec


class Launcher:
    """Ranks get this process's environment. Their output goes to the file ``log``."""

    def __init__(self, log: Path, timeout: float) -> None:
        self._log, self._timeout = log.absolute(), timeout

    def run(self, spec: Spec) -> list[Samples]:
        """Each rank's samples. Raises ``CannotRun`` for any failure."""
        with self.start(spec) as ranks:
            return ranks.results()

    @contextmanager
    def start(self, spec: Spec) -> Iterator[Ranks]:
        """On the way out, every rank gets SIGKILL."""
        # A fork server saves seconds of imports, but CUDA does not survive a fork.
        method = "forkserver" if spec.device == "cpu" else "spawn"
        context = multiprocessing.get_context(method)
        context.set_forkserver_preload(["benchmarks.preload"])
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        pipes, processes = [], []
        try:
            for rank in range(spec.ranks):
                ours, theirs = context.Pipe(duplex=False)
                environment = os.environ | _rendezvous(spec, rank, port)
                arguments = spec, environment, self._log, self._timeout, theirs
                process = context.Process(target=_rank, args=arguments)
                process.start()
                theirs.close()
                pipes.append(ours)
                processes.append(process)
            yield Ranks(pipes, self._log, self._timeout)
        finally:
            _kill([process.pid for process in processes])
            for process in processes:
                process.join()


class Ranks:
    """What running ranks send: a trial's result, or each report that it yields."""

    def __init__(self, pipes: list[Connection], log: Path, timeout: float) -> None:
        self._pipes, self._log, self._timeout = pipes, log, timeout
        self._deadline = time.monotonic() + timeout

    def results(self) -> list[Samples]:
        results = {}
        for rank, result in self._messages(self._deadline):
            results[rank] = result
            if len(results) == len(self._pipes):
                return [results[rank] for rank in sorted(results)]
        raise CannotRun(f"had not ended after {self._timeout:g} s")

    def next_report(self) -> Any:
        for report in self.reports_until(self._deadline):
            return report
        raise CannotRun(f"had not reported after {self._timeout:g} s")

    def reports_until(self, deadline: float) -> Iterator[Any]:
        """Those of rank 0."""
        return (report for rank, report in self._messages(deadline) if rank == 0)

    def _messages(self, deadline: float) -> Iterator[tuple[int, Any]]:
        while ready := wait(self._pipes, max(deadline - time.monotonic(), 0)):
            try:
                message = ready[0].recv()
            except EOFError:
                raise CannotRun(f"its process died; see {self._log.name}") from None
            if isinstance(message, str):
                raise CannotRun(message)
            yield self._pipes.index(ready[0]), message


def _rendezvous(spec: Spec, rank: int, port: int) -> dict[str, str]:
    if spec.strategy == "plain":
        return {}
    return {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(spec.ranks)),
        "CROSS_RANK": "0",  # the node, as DeepSpeed's launcher names it
        "CROSS_SIZE": "1",
    }


def _rank(
    spec: Spec,
    environment: Mapping[str, str],
    log: Path,
    timeout: float,
    pipe: Connection,
) -> None:
    for name in [name for name in os.environ if name.startswith(("AWS_", "SSL_"))]:
        del os.environ[name]  # the fork server may have an earlier suite's
    os.environ.update(environment)
    with open(log, "a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    print(spec, flush=True)
    warnings.simplefilter("ignore", FutureWarning)  # ZeRO-3 draws one per collective
    faulthandler.dump_traceback_later(0.9 * timeout)  # shows where it hangs
    if spec.checkout:
        assert "asyncckpt" not in sys.modules
        sys.path.insert(0, spec.checkout)
    module, _, function = spec.trial.partition(".")
    try:
        trials = importlib.import_module(f"benchmarks.trials.{module}")
        result = getattr(trials, function)(spec)
        if isinstance(result, Iterator):  # It runs until it is killed.
            for report in result:
                pipe.send(report)
    except CannotRun as error:
        result = str(error)
    except ModuleNotFoundError as error:
        result = f"{error.name} is not installed"
    except BaseException as error:  # DCP's own errors are no `Exception`
        traceback.print_exc()
        lines = str(error).strip().splitlines() or [""]
        result = f"{type(error).__name__}: {lines[0][:160]}"
    sys.stderr.flush()
    pipe.send(result)
    time.sleep(3600)  # until it is killed: the other ranks may still need this one


def _kill(pids: list[int | None]) -> None:
    """All are found first, so that no rank lives on to see another die."""
    found = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(pid)
            found += (*parent.children(recursive=True), parent)
    for process in found:
        with suppress(psutil.NoSuchProcess):
            process.kill()
