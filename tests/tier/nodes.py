"""A tiny job on ranks that each have a folder of their own, and ways to harm those."""

import shutil
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

from asyncckpt import LocalTier
from asyncckpt.runtime.process import process
from asyncckpt.storage import Storage
from asyncckpt.tier.folder import is_node_folder
from tests.faults.job import UNTOUCHED, Job, from_all, on_rank_0
from tests.resume.harness import launches

PLACES = "node", "peer", "run"


class Cluster:
    """``nodes`` names each rank's folder. By default each rank has its own."""

    def __init__(self, root, **options):
        self.root, self.run, self.job = root, root / "run", Job(hooks=True, **options)
        self.nodes = list(range(len(from_all(None))))
        self.rank = self.job.rank

    def start(self, *, local_every=1, replicas=1, **options):
        """A checkpointer that knows nothing, as after a restart."""
        from_all(None)
        process.runs.clear()
        tier = LocalTier(self.folder(self.nodes[self.rank]), local_every, replicas)
        return self.job.checkpointer(self.run, local=tier, **options)

    def steps(self, checkpointer, *steps, durable=()):
        for step in steps:
            self.job.become(step)
            (checkpointer.save if step in durable else checkpointer.maybe_save)(step)

    def train(self, *steps, durable=(), **options):
        """Resume if there is anything, and go through ``steps``."""
        with self.start(**options) as checkpointer:
            self.load(checkpointer)
            self.steps(checkpointer, *steps, durable=durable)
        from_all(None)

    def load(self, checkpointer, which=None):
        """It checks that the state is that of the step, in every bit."""
        self.job.become(UNTOUCHED)
        found = checkpointer.load(which)
        assert self.job.step_held() == (found.step if found else UNTOUCHED)
        return found

    def resume(self, which=None, **options):
        with self.start(**options) as checkpointer:
            found = self.load(checkpointer, which)
        from_all(None)
        return found

    def folder(self, node):
        return self.root / f"node-{node}"

    def held(self, node):
        """The steps of the folders on a node, whole or not."""
        folders = self.folder(node).glob("run-*/step-*")
        return on_rank_0(sorted, (int(path.name.split("-")[1]) for path in folders))

    def wipe(self, *nodes):
        for node in nodes:
            on_rank_0(shutil.rmtree, self.folder(node))

    def each(self, node, pattern, harm):
        def apply():
            paths = list(self.folder(node).glob(f"run-*/{pattern}"))
            assert paths
            for path in paths:
                harm(path)

        on_rank_0(apply)

    def delete_from_run(self, step):
        on_rank_0(lambda: shutil.rmtree(next(self.run.glob(f"step-{step:08d}-*"))))


def flip(path):
    data = bytearray(path.read_bytes())
    data[-2] ^= 1
    path.write_bytes(data)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-1])


HARMS = {"flipped": flip, "cut short": truncate, "deleted": Path.unlink}


def served(checkpoint):
    """The places that a load read from."""
    return {p for p in PLACES if checkpoint.metrics[f"checkpoint/load_{p}_bytes"]}


def local_step(checkpointer):
    return checkpointer.metrics.get("checkpoint/local_step")


def is_tier(storage):
    return is_node_folder(storage.location.name)


@contextmanager
def run_held(method="list"):
    """Calls to the run's store wait until the block ends, or the event is set."""
    go_on, real = threading.Event(), getattr(Storage, method)

    def held(storage, *args):
        assert is_tier(storage) or go_on.wait(120)
        return real(storage, *args)

    with mock.patch.object(Storage, method, held):
        try:
            yield go_on
        finally:
            go_on.set()


class Scenes(dict):
    """Functions by name. As a decorator, it adds one."""

    def __call__(self, function):
        self[function.__name__] = function
        return function


def scenes_on(ranks, scenes, play):
    """A fixture and a test that run each of ``scenes``, all in one launch."""

    @pytest.fixture(scope="module")
    def played(request, tmp_path_factory):
        return launches(request, tmp_path_factory, lambda _: ranks, play)

    @pytest.mark.parametrize("case", scenes)
    def test(played, case):
        assert played(case) == [[case] * max(ranks, 1)]

    return played, test
