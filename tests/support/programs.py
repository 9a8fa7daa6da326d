"""Runs a function as a whole program, for tests of signals, kills and exit codes.

Tests import it before pytest loads it as a plugin, hence PYTEST_DONT_REWRITE.
"""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.ranks import free_port

ROOT = Path(__file__).parents[2]


def until(condition, explain=str, seconds=120):
    """Poll for what another process does. Return the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited in vain:\n{explain()}"
        time.sleep(0.01)
    return value


class Process:
    """One rank, in a process group of its own as under torchrun."""

    def __init__(self, ask, orders, log):
        log.touch()
        self._ask, self._log, self._code = ask, log, None
        self.pid = ask({**orders, "log": str(log)})

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def code(self):
        if self._code is None:
            self._code = self._ask({"poll": self.pid})
        return self._code

    def wait(self):
        until(lambda: self.code is not None, lambda: self.output)
        return self.code

    def wait_for(self, text):
        until(lambda: self.code is not None or text in self.output, lambda: self.output)
        assert text in self.output, self.output

    def signal(self, number):
        if self.code is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, number)


@pytest.fixture(scope="session")
def zygote():
    with subprocess.Popen(
        [sys.executable, "-m", "tests.support.zygote"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=ROOT,
    ) as server:

        def ask(orders):
            print(json.dumps(orders), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        yield ask


@pytest.fixture
def launch(zygote, tmp_path_factory):
    """``launch(count, function, *args)`` returns a `Process` for each rank.

    The function sets up the process group, if it wants one. Paths arrive as text.
    """
    logs, started = tmp_path_factory.mktemp("logs"), []

    def start(count, function, *args):
        port = free_port()
        for rank in range(count):
            environment = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count}
            environment |= {"LOCAL_WORLD_SIZE": count, "MASTER_PORT": port}
            environment |= {"MASTER_ADDR": "127.0.0.1"}
            orders = {
                "module": function.__module__,
                "function": function.__name__,
                "args": json.loads(json.dumps(args, default=str)),
                "environment": {k: str(v) for k, v in environment.items() if count > 1},
            }
            started.append(Process(zygote, orders, logs / str(len(started))))
        return started[-count:]

    yield start
    for process in started:
        process.signal(signal.SIGKILL)
        process.wait()


@contextmanager
def supervised(command, log, **environment):
    """A real subprocess, which is ended with all its descendants."""
    with open(log, "a") as file:
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            cwd=ROOT,
            env=os.environ | environment,
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            process.kill()
            process.wait()


def torchrun(*arguments):
    """The command for two ranks on loopback."""
    return [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--master-addr=127.0.0.1", f"--master-port={free_port()}", *arguments),
    ]
