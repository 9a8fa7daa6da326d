"""Interrupts each call at every point in turn, and checks the promises after each."""

import errno
import faulthandler
import gc
import itertools
import logging
import multiprocessing
import os
import shutil
import signal
import sys
import threading
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch

from asyncckpt import (
    Checkpoint,
    CheckpointError,
    LocalTier,
    UsageError,
)
from asyncckpt.distributed import rendezvous
from asyncckpt.runtime.process import process
from tests.faults.interrupter import Interrupter, one_in
from tests.faults.job import LONG, UNTOUCHED, Job, from_all, outcome_of
from tests.runtime.helpers import steps_in
from tests.runtime.loop import quick_to_notice
from tests.support.programs import until
from tests.support.ranks import run_ranks
from tests.support.staging import copying_late, window_if

HANG_SECONDS = 100  # well below `timeout`, so a rank that is left waiting counts too


class Alarm(Exception):
    """Unlike the other two kinds, ``except Exception`` catches it."""


KINDS = (KeyboardInterrupt, SystemExit, Alarm)
ignored = []  # Python only prints what is raised in a finalizer.


class Case:
    """One run. Each method sets the scene, and gives the call to interrupt."""

    def __init__(self, job, path, overlap):
        self.job, self.path = job, path
        options = {"overlap": overlap, "every": 1, "preemption_signals": ["SIGUSR1"]}
        if overlap:  # So each call is swept both with and without it.
            options["max_outage"] = 3600
        self.patient = job.checkpointer(path, **options)
        # The interrupted rank may never arrive.
        self.hasty = job.checkpointer(path, arrival_timeout=0.5, **options)
        job.become(1)

    @contextmanager
    def maybe_save(self):
        """The first of the process, so it also connects, plans and starts threads."""
        process.peers._known.clear()
        yield lambda: self.hasty.maybe_save(1)

    @contextmanager
    def save(self):
        self._save_and_train()
        self.job.become(2)
        yield lambda: self.hasty.save(2)

    @contextmanager
    def save_in_outage(self):
        """It has to give up the save before, which is waiting for the disk."""
        gone = mock.patch.object(os, "pwritev", side_effect=OSError(errno.EIO, "gone"))
        with quick_to_notice(0.01), gone:
            self._save_and_train()
            self.job.become(2)
            yield lambda: self.hasty.save(2)

    @contextmanager
    def budget(self):
        """Steps that count what a save has cost, and cannot afford the next."""
        frugal = self.job.checkpointer(self.path, every="0.0001%")
        frugal.maybe_save(0)
        self._save_and_train()
        frugal.maybe_save(1)
        self.patient.wait()
        yield lambda: [frugal.maybe_save(1) for _ in range(2)]

    @contextmanager
    def local_save(self):
        """It follows a save that may still be landing, or draining."""
        often = self.job.checkpointer(self.path, arrival_timeout=0.5)
        self._save_and_train()
        self.job.become(2)
        yield lambda: often.maybe_save(2)

    @contextmanager
    def load_from_peer(self):
        self._save_and_train()
        self.patient.wait()
        if self.job.rank:
            shutil.rmtree(self.patient._run.local.tier.folder.location.path)
        self.job.become(UNTOUCHED)
        yield self.hasty.load
        from_all(None)
        assert self._in_step(self.patient.load).step == self.job.step_held() == 1

    @contextmanager
    def step(self):
        """The background is held, so the fence has to wait for the copy."""
        # In a window the call itself needs the background.
        with nullcontext() if self.job.has_window else copying_late():
            self.patient.save(1)
            yield self.train
            self.train()
        self.patient.wait()

    @contextmanager
    def wait(self):
        pending = self._save_and_train()
        yield lambda: (pending.result(), self.patient.wait())
        assert pending.result().step == 1

    @contextmanager
    def close(self):
        pending = self._save_and_train()
        yield self.patient.close
        assert pending.result().step == 1

    @contextmanager
    def load(self):
        self._save_and_train()
        self.job.become(UNTOUCHED)
        yield self.hasty.load
        if any(held not in (1, UNTOUCHED) for held in from_all(self.job.step_held())):
            refused = outcome_of(lambda: self.patient.save(9).result())
            assert isinstance(refused, UsageError), "a mixed state was saved"
            outcome_of(self.patient.wait)
        self.job.become(UNTOUCHED)
        assert self._in_step(self.patient.load).step == self.job.step_held() == 1

    def train(self):
        for weight in self.job.model[1].parameters():
            weight.grad = torch.ones_like(weight)
        self.job.optimizer.step()

    def go_on(self):
        """All that a program may do next works, and each checkpoint is its step's."""
        job, checkpointer = self.job, self.patient
        self.train()
        self._in_step(lambda: job.save(checkpointer, 3))
        for step in steps_in(self.path):
            job.become(UNTOUCHED)
            assert checkpointer.load(step).step == job.step_held() == step
        assert job.step_held() == 3
        checkpointer.close()
        assert not process.run_at(checkpointer._location).drain(hurried=False)

    def _save_and_train(self):
        pending = self.patient.maybe_save(1)
        self.train()
        return pending

    def _in_step(self, call):
        """A rank may first have to raise its error from the interrupted call."""
        for _ in range(2):
            outcome = outcome_of(call)
            errors = from_all(None if isinstance(outcome, Checkpoint) else str(outcome))
            if not any(errors):
                return outcome
            assert len(errors) > 1, outcome
        raise AssertionError(errors)


def settings(job):
    return (
        torch.is_grad_enabled(),
        gc.isenabled(),
        round(sys.getswitchinterval(), 4),
        signal.getsignal(signal.SIGUSR1),
        dict(job.optimizer._optimizer_step_pre_hooks),
    )


def our_threads():
    names = {thread.name for thread in threading.enumerate()} - {"asyncckpt-store"}
    return [name for name in names - {"asyncckpt-warm"} if name.startswith("asyncckpt")]


def check_outcome(outcome, interrupt):
    if interrupt is None:
        if isinstance(outcome, BaseException):
            assert isinstance(outcome, CheckpointError), repr(outcome)
    elif not isinstance(interrupt, Alarm):  # That one may be handled like any error.
        assert outcome is interrupt or interrupt in ignored, repr(outcome)


def with_window_if(has_window, sweep, *arguments):
    with window_if(has_window) as window:
        return sweep(Job(hooks=True, width=40 if window else 24, **window), *arguments)


def sweep(job, folder, calls, overlap, sample):
    """Return the points at which this rank was interrupted."""
    logging.basicConfig(filename=os.devnull)
    logging.raiseExceptions = False
    sys.unraisablehook = lambda report: ignored.append(report.exc_value)
    rendezvous._LINGER_SECONDS = 0.5
    numbers, points = itertools.count(), {}
    before = settings(job)
    for name, victim in itertools.product(calls, range(len(from_all(None)))):
        interrupter = Interrupter(KINDS, one_in(sample))
        is_over = False
        while not is_over:
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            case = Case(job, folder / str(next(numbers)), overlap)
            try:
                with getattr(case, name)() as call:
                    from_all(None)
                    if job.rank == victim:
                        outcome = interrupter.call(call)
                    else:
                        outcome = outcome_of(call)
                    check_outcome(outcome, interrupter.raised)
                case.go_on()
                assert settings(job) == before
                until(lambda: not our_threads(), our_threads, HANG_SECONDS / 2)
            except BaseException as error:
                error.add_note(f"{name} on rank {victim}: {interrupter.raised!r}")
                raise
            is_whole = not (interrupter.raised or isinstance(outcome, BaseException))
            is_over = all(from_all(is_whole))
            if job.rank == 0:
                shutil.rmtree(case.path)
            process.runs.clear()
        if job.rank == victim:
            points[name] = interrupter.points
    return points


# With the share of points that the short form takes on one rank, as one in so many.
CALLS = {"maybe_save": 61, "save": 47, "wait": 3, "close": 4, "load": 163}
SCENES = [(call, overlap, False) for call in CALLS for overlap in (False, True)]
CALLS["step"] = 2
SCENES.append(("step", True, False))
SCENES += [("save", False, True), ("step", True, True), ("load", False, True)]
SCENES += [("save", True, True), ("maybe_save", False, True)] if LONG else []


@pytest.mark.timeout(7200)
@pytest.mark.parametrize("ranks", [0, 2], ids=["1 rank", "2 ranks"])
@pytest.mark.parametrize(("call", "overlap", "window"), SCENES)
def test_a_job_goes_on_after_an_interrupt_at_any_point(
    tmp_path, call, overlap, window, ranks
):
    sample = 1 if LONG else CALLS[call] * (8 if ranks else 1) * (1 + window) + overlap
    arguments = window, sweep, tmp_path, [call], overlap, sample
    swept = run_ranks(ranks, with_window_if, *arguments, timeout=7000)
    print(call, overlap, "points on each rank:", [len(each[call]) for each in swept])
    assert all(each[call] for each in swept)


@pytest.mark.timeout(7200)
@pytest.mark.parametrize("ranks", [0, pytest.param(2, marks=pytest.mark.long)])
@pytest.mark.parametrize(("call", "sample"), [("budget", 31), ("save_in_outage", 151)])
def test_so_it_does_under_a_budget_and_in_an_outage(tmp_path, call, sample, ranks):
    arguments = False, sweep, tmp_path, [call], True, 1 if LONG else sample
    swept = run_ranks(ranks, with_window_if, *arguments, timeout=7000)
    assert all(each[call] for each in swept)


def sweep_with_tier(folder, call, sample):
    tier = LocalTier(folder / f"node-{os.environ.get('RANK')}", every=1)
    return sweep(Job(hooks=True, local=tier), folder, [call], False, sample)


@pytest.mark.timeout(7200)
@pytest.mark.parametrize(
    ("call", "ranks", "sample"),
    [("local_save", 0, 149), ("load_from_peer", 2, 2003)]
    + [("local_save", 2, 1), ("save", 0, 1), ("close", 0, 1)] * LONG,
)
def test_so_it_does_with_a_local_tier(tmp_path, call, ranks, sample):
    sample = 1 if LONG else sample
    swept = run_ranks(ranks, sweep_with_tier, tmp_path, call, sample, timeout=7000)
    print(call, "points on each rank:", [len(each[call]) for each in swept])
    assert all(each[call] for each in swept)


def end_with_interrupt(job, path, call, point):
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    scene = getattr(Case(job, path, overlap=True), call)()
    interrupter = Interrupter([lambda _: SystemExit(85)], point.__eq__)
    interrupter.call(scene.__enter__())
    sys.exit(85)


def sweep_exits(job, folder, call, sample):
    """A child of ``multiprocessing`` runs the exit hook too, and is quick to fork."""
    logging.basicConfig(filename=os.devnull)
    faulthandler.cancel_dump_traceback_later()  # Its thread would not be in the child.
    points = []
    case = Case(job, folder / "start", overlap=True)
    with getattr(case, call)() as function:
        Interrupter((), points.append).call(function)
    case.go_on()
    points = list(filter(one_in(sample), points))
    for number, point in enumerate(points):
        path = folder / str(number)
        child = multiprocessing.get_context("fork").Process(
            target=end_with_interrupt, args=(job, path, call, point)
        )
        child.start()
        child.join()
        assert child.exitcode == 85, point
        steps = steps_in(path) if path.exists() else []
        assert steps[:1] == [1] or call == "maybe_save", point
        for step in steps:
            assert job.load(path, step).step == step, point
        shutil.rmtree(path, ignore_errors=True)
    return len(points)


@pytest.mark.timeout(7200)
@pytest.mark.parametrize(
    ("call", "window"),
    [(call, False) for call in ("maybe_save", "save", "close", "load")]
    + [("save", True)],
)
def test_a_job_exits_after_an_interrupt_at_any_point(tmp_path, call, window):
    sample = 1 if LONG else CALLS[call] * 8
    arguments = window, sweep_exits, tmp_path, call, sample
    (count,) = run_ranks(0, with_window_if, *arguments, timeout=7000)
    print(call, "points:", count)
    assert count
