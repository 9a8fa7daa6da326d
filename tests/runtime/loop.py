"""A training loop that runs until something happens, and a store that goes away."""

import os
import signal
import threading
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist

from asyncckpt import AsyncCheckpointer
from asyncckpt.storage import health
from tests.faults.job import from_all
from tests.runtime.helpers import Job
from tests.support.programs import until


class Loop:
    """It calls ``maybe_save`` after each step, or with ``explicit`` calls ``save``."""

    def __init__(self, path, *, explicit=False, width=4, **options):
        self.job, self.steps, self.saves, self.weights = Job(width), 0, [], {}
        self.checkpointer = AsyncCheckpointer(self.job, path, **options)
        self.explicit = explicit

    def step(self):
        self.job.train()
        self.steps += 1
        call = self.checkpointer.save if self.explicit else self.checkpointer.maybe_save
        if pending := call(self.steps):
            self.saves.append(pending)
            self.weights[self.steps] = self.job.weight()

    def until(self, condition):
        """Train until it holds on every rank."""
        while not all(from_all(bool(condition()))):
            self.step()

    def check_resume(self):
        """The newest checkpoint is the last save's, and holds that step's state."""
        assert from_all(steps := [s.step for s in self.saves]) == from_all(steps)[::-1]
        self.job.train()
        assert self.checkpointer.load().step == steps[-1]
        assert torch.equal(self.job.weight(), self.weights[steps[-1]])
        assert len(self.job["notes"].values["losses"]) == steps[-1]


def is_rank_0():
    return not dist.is_initialized() or dist.get_rank() == 0


def quick_to_notice(answer_seconds=0.3):
    return mock.patch.multiple(health, QUIET_SECONDS=0.1, ANSWER_SECONDS=answer_seconds)


@contextmanager
def frozen(server):
    """Stop the server's process. Every rank calls it."""
    from_all(None)
    try:
        os.kill(server.pid, signal.SIGSTOP)
        from_all(None)
        yield
        from_all(None)
    finally:
        thaw(server)


def thaw(server):
    os.kill(server.pid, signal.SIGCONT)


def has(lines, *texts):
    return any(all(text in line for text in texts) for line in lines[:])


def once(condition, action):
    """Act from another thread, while this one is blocked."""

    def watch():
        until(condition)
        action()

    threading.Thread(target=watch, daemon=True).start()
