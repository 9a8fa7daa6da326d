"""Runs many cases in one launch of real ranks, and compares runs bit for bit."""

import faulthandler
import hashlib
import random
import threading
import traceback
import warnings
from contextlib import contextmanager
from functools import cache, partial
from itertools import islice
from unittest import mock

import numpy as np
import pytest
import torch

from asyncckpt import AsyncCheckpointer
from asyncckpt.storage import Storage
from tests.support import strategies
from tests.support.ranks import run_ranks
from tests.support.staging import copying_late

CASE_SECONDS, LAUNCH_SECONDS = 280, 900
SAVED_AT, LAST = 3, 6


class Job:
    """A prepared training job. ``options`` are those of ``strategies.build``."""

    def __init__(self, strategy, **options):
        self.strategy = strategy
        built = strategies.build(strategy, **options)
        self.accelerator, self.model, self.optimizer, self.scheduler, self.loader = (
            built
        )

    def checkpointer(self, path, **options):
        return AsyncCheckpointer(self.accelerator, path, timeout=60, **options)

    def step(self, batch):
        loss = strategies.train_step(
            self.accelerator, self.model, self.optimizer, self.scheduler, batch
        )
        rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        return batch.tolist(), repr(loss), rates

    def train(self, count, batches=None):
        """What each of the next ``count`` steps saw: samples, loss, learning rates."""
        return [self.step(b) for b in islice(batches or self.loader, count)]

    def evaluate(self):
        self.model.eval()
        with torch.no_grad():
            loss = self.model(torch.stack(self.loader.dataset[:4]))
        self.model.train()
        return float(loss)

    def weights(self):
        return digests(strategies.full_weights(self.accelerator, self.model))

    def moments(self):
        parts = self.accelerator, self.model, self.optimizer
        return digests(strategies.full_optimizer_state(*parts))

    def assert_sharded(self):
        parts = self.accelerator, self.model, self.optimizer
        strategies.assert_sharded(self.strategy, *parts)

    def outcome(self):
        """Everything else that a resumed run must end with."""
        scaler, engine = self.accelerator.scaler, self.model
        counts = ("global_steps", "global_samples", "micro_steps", "skipped_steps")
        return {
            "weights": self.weights(),
            "buffers": digests(dict(self.model.named_buffers())),
            "draws": (random.random(), np.random.rand(), torch.rand(()).item()),
            "scaler": scaler and scaler.state_dict(),
            "engine": [getattr(engine, name, None) for name in counts],
            "loss scale": getattr(self.optimizer.optimizer, "loss_scale", None),
        }


def digests(tensors):
    """Equal only where the tensors are, to the last bit."""
    return {name: digest(tensor) for name, tensor in tensors.items()}


def digest(tensor):
    data = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
    return tuple(tensor.shape), hashlib.sha1(data.tobytes()).hexdigest()[:12]


@contextmanager
def held_in_flight():
    """The background writes no file, and makes an overlapped copy only at the fence."""
    go_on = threading.Event()

    def gated(method):
        def call(*args, **kwargs):
            assert go_on.wait(LAUNCH_SECONDS)
            return method(*args, **kwargs)

        return call

    with mock.patch.object(Storage, "write", gated(Storage.write)), copying_late():
        try:
            yield
        finally:
            go_on.set()


def first_run(make_job, path, saved_at=SAVED_AT, **options):
    """Save, and train on while that save cannot finish. This run is never stopped."""
    job = make_job(seed=0)
    with job.checkpointer(path, **options) as checkpointer:
        assert checkpointer.load() is None
        batches = checkpointer.batches(job.loader, epochs=9)
        job.train(saved_at, batches)
        with held_in_flight():
            pending = checkpointer.save(saved_at)
            steps = job.train(LAST - SAVED_AT, batches)
            assert not pending.done()
    return job, {"steps": steps, **job.outcome()}


def second_run(make_job, path, saved_at=SAVED_AT, **options):
    """Start from other weights and random numbers, and load."""
    job = make_job(seed=5)
    with job.checkpointer(path, **options) as checkpointer:
        assert checkpointer.load().step == saved_at
        steps = job.train(LAST - SAVED_AT, checkpointer.batches(job.loader, epochs=9))
    return job, {"steps": steps, **job.outcome()}


def run_cases(function, names, *args):
    warnings.simplefilter("ignore")
    results = {}
    for name in names:
        faulthandler.dump_traceback_later(CASE_SECONDS, exit=True)
        try:
            results[name] = True, function(name, *args)
        except (Exception, pytest.fail.Exception):
            results[name] = False, traceback.format_exc()
            print(name, results[name][1], flush=True)  # in case the others now hang
    return results


class Launch:
    """``launch[name]`` is ``function(name, *args)`` from each rank."""

    def __init__(self, ranks, function, names, *args):
        self._results = run_ranks(
            ranks, run_cases, function, list(names), *args, timeout=LAUNCH_SECONDS
        )

    def __getitem__(self, name):
        outcomes = [results[name] for results in self._results]
        for rank, (passed, result) in enumerate(outcomes):
            if not passed:
                pytest.fail(f"rank {rank}: {result}", pytrace=False)
        return [result for _, result in outcomes]


def chosen(request):
    """The values of ``case`` in this module's selected tests, so that -k saves time."""
    items = (item for item in request.session.items if item.module is request.module)
    specs = (item.callspec.params for item in items if hasattr(item, "callspec"))
    return list(dict.fromkeys(spec["case"] for spec in specs if "case" in spec))


def launches(request, tmp_path_factory, ranks_of, *functions):
    """Case name to what each function returned, each in processes of its own.

    All chosen cases with the same number of ranks share those processes.
    """
    root = tmp_path_factory.mktemp("runs")

    @cache
    def on(ranks):
        names = [name for name in chosen(request) if ranks_of(name) == ranks]
        return [Launch(ranks, function, names, root) for function in functions]

    return lambda name: [launch[name] for launch in on(ranks_of(name))]


def job_of(strategy, **options):
    return partial(Job, strategy, **options)
