"""One job that saves to two paths, and reads its data through one of them."""

from itertools import islice

import pytest
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch import nn
from torch.utils.data import DataLoader

from asyncckpt import AsyncCheckpointer
from tests.run.helpers import logged

ALL = list(range(10))


class Job:
    """Each handle is new, and so is each mapping."""

    def __init__(self, kind, folder):
        self.folder, self.accelerator = folder, None
        self.model, self.loader = nn.Linear(1, 1), DataLoader(ALL)
        if kind == "accelerator":
            self.accelerator = Accelerator(cpu=True)
            self.model, self.loader = self.accelerator.prepare(self.model, self.loader)

    def at(self, name):
        source = self.accelerator or {"model": self.model}
        return AsyncCheckpointer(source, self.folder / name)

    def read(self, name, count=None):
        batches = self.at(name).batches(self.loader, epochs=1)
        return [int(batch) for batch in islice(batches, count)]


@pytest.fixture(params=["accelerator", "mapping"])
def new_job(request, tmp_path):
    yield lambda: Job(request.param, tmp_path)
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def rest_after(checkpoint, job):
    job.at("resumed").load(checkpoint)
    return job.read("resumed")


def saved_at_six(job, name="old"):
    job.read(name, 6)
    return job.at(name).save(6).result()


def test_a_save_to_a_second_path_holds_the_loops_position(new_job):
    job = new_job()
    for step, _ in enumerate(job.at("near").batches(job.loader, epochs=1), 1):
        if step == 6:
            job.at("near").save(step).result()
            far = job.at("far").save(step).result()
    assert rest_after(far, new_job()) == ALL[6:]


def test_a_second_path_follows_the_loop_and_not_its_own_load(new_job):
    old, job = saved_at_six(new_job()), new_job()
    job.at("far").load(old)
    job.at("near").load(old)
    with logged() as lines:
        assert job.read("near", 2) == [6, 7]
    assert not lines
    assert rest_after(job.at("far").save(8).result(), new_job()) == ALL[8:]


def test_a_checkpoint_that_is_loaded_and_saved_elsewhere_keeps_its_position(new_job):
    old, job = saved_at_six(new_job()), new_job()
    job.at("first").load(old)
    assert rest_after(job.at("copy").save(6).result(), new_job()) == ALL[6:]


def test_each_path_that_reads_has_a_position_of_its_own(new_job):
    job = new_job()
    assert job.read("first", 6) == ALL[:6]
    assert job.read("second") == ALL
    assert rest_after(job.at("first").save(6).result(), new_job()) == ALL[6:]


@pytest.mark.parametrize("sign", ["close", "load", "another job"])
def test_a_new_run_does_not_save_the_position_of_the_one_before(new_job, sign):
    job = new_job()
    job.read("first", 6)
    if sign == "close":
        job.at("first").close()
    elif sign == "load":
        assert job.at("second").load() is None
    else:
        job = new_job()
    assert rest_after(job.at("second").save(0).result(), new_job()) == ALL


@pytest.mark.parametrize("call", ["close", "load"])
def test_an_open_loop_is_followed_whatever_the_handles_do(new_job, call):
    job = new_job()
    for step, _ in enumerate(job.at("near").batches(job.loader, epochs=1), 1):
        if step == 6:
            job.at("near").close() if call == "close" else job.at("far").load()
            far = job.at("far").save(step).result()
    assert rest_after(far, new_job()) == ALL[6:]


def test_reading_through_another_path_than_the_load_draws_one_warning(new_job):
    old, job = saved_at_six(new_job()), new_job()
    job.at("far").load(old)
    with logged() as lines:
        assert job.read("near", 2) + job.read("near") == ALL
    (line,) = lines
    assert f"loaded through the checkpointer of {job.at('far').path}" in line


def test_a_load_that_does_not_move_the_open_loop_says_so(new_job):
    old, job = saved_at_six(new_job()), new_job()
    batches = job.at("near").batches(job.loader, epochs=1)
    next(batches)
    (note,) = job.at("far").load(old).notes
    assert f"checkpointer of {job.at('near').path} does not use it" in note
    assert int(next(batches)) == 1
    assert rest_after(job.at("far").save(2).result(), new_job()) == ALL[2:]
