"""The policy behind ``every="2%"``, on a simulated clock that knows the true cost."""

import random
from dataclasses import dataclass
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncckpt.runtime.budget import LONGEST_FIRST_GAP_SECONDS, MOST_SAVES_OWED, Budget
from asyncckpt.runtime.cost import CostMeter

few = settings(max_examples=25)


@dataclass
class Save:
    """In seconds. ``drag`` is the share by which it lengthens a step beside it."""

    stall: float
    fence: float = 0.0
    flight: float = 0.0
    drag: float = 0.0


class Job:
    """Calls the meter and the policy as ``maybe_save`` does."""

    def __init__(self, share, step=1.0, noise=0.0, seed=0):
        self.budget, self.meter = Budget(share), CostMeter(0.0)
        self.step, self.noise, self.random = step, noise, random.Random(seed)
        self.now = self.lost = self.lands = self.fence = self.drag = 0.0
        self.due_at, self.starts = float("inf"), []

    def train(self, save, pause=0.0):
        seconds = self.step * self.random.uniform(1 - self.noise, 1 + self.noise)
        lost = self.fence + self.drag * min(max(self.lands - self.now, 0), seconds)
        self.now, self.lost = self.now + seconds + lost + pause, self.lost + lost
        self.fence, is_in_flight = 0.0, self.now < self.lands
        is_due = self.now >= self.due_at
        self.meter.end_step(self.now, is_in_flight=is_in_flight)
        if is_due:
            self.save(save)
        elif not is_in_flight:
            self.due_at = self.budget.due_at(self.meter)

    def save(self, save):
        self.starts.append(self.now)
        cost = self.meter.begin_save(self.now)
        self.meter.hold(save.stall)
        cost.stall, cost.flight = save.stall + save.fence, save.stall + save.flight
        self.now, self.lost = self.now + save.stall, self.lost + save.stall
        self.lands, self.due_at = self.now + save.flight, float("inf")
        self.fence, self.drag = save.fence, save.drag

    def train_for(self, saves, save):
        """Stop just after a save's call, when the share lost is at its highest."""
        saves += len(self.starts)
        while len(self.starts) < saves:
            self.train(save)

    def gaps(self):
        return [after - before for before, after in pairwise(self.starts)]


saves = st.builds(
    Save,
    stall=st.floats(0.05, 2),
    fence=st.sampled_from([0, 0.3, 5]),
    flight=st.floats(0, 20),
    drag=st.floats(0, 0.5),
)


@few
@given(st.floats(0.02, 0.2), saves, st.sampled_from([0, 0.1]), st.integers(0, 99))
def test_the_share_is_kept_and_used(share, save, noise, seed):
    job = Job(share, noise=noise, seed=seed)
    job.train_for(20, save)
    assert job.lost / job.now < 1.25 * share
    # It is as often as the share allows, or else as the store and the steps do.
    allowed = max(job.lost / 20 / share, save.stall + save.flight + save.fence)
    assert sum(job.gaps()) / 19 < 1.5 * allowed + 3 * job.step
    measured = job.meter.share_lost(job.now)
    assert measured == pytest.approx(job.lost / job.now, rel=0.25, abs=noise / 10)


@few
@given(saves)
def test_a_short_run_loses_at_most_3_percent_from_its_second_save_on(save):
    job = Job(0.02)
    job.train_for(2, save)
    while len(job.starts) < 6:
        job.train(save)
        assert job.lost / job.now <= 0.03


@pytest.mark.parametrize(("step", "expected"), [(0.01, 2.5), (1, 5), (60, 300)])
def test_the_first_save_comes_after_a_few_steps_and_seconds(step, expected):
    job = Job(0.02, step)
    job.train_for(1, Save(1))
    assert job.starts == [pytest.approx(expected, abs=0.03)]


@few
@given(st.integers(0, 400), st.floats(5, 1e4))
def test_a_pause_is_no_cost_and_hides_none_and_earns_no_burst(at, pause):
    job, save = Job(0.02), Save(0.5, flight=11, drag=0.1)  # 1.5 s in all
    for step in range(600):
        job.train(save, pause=pause * (step == at))
    assert job.meter.lost == pytest.approx(job.lost, abs=1.3)
    assert min(job.gaps()) > 70
    assert len(job.starts) >= 7


def test_slow_first_steps_do_not_hide_the_first_saves_cost():
    job, save = Job(0.02, step=3), Save(0.5, flight=11, drag=0.1)
    job.train_for(1, save)
    job.step = 1
    job.train_for(1, save)
    assert job.gaps()[0] > 75


def test_steps_that_turn_slower_for_good_are_not_blamed_on_saves():
    job, save = Job(0.02), Save(1, flight=20)
    job.train_for(3, save)
    job.step = 2
    job.train_for(3, save)
    assert max(job.gaps()[2:]) < 100


@pytest.mark.parametrize("stall", [0.2, 3, 30])
def test_the_interval_follows_a_cost_that_changes(stall):
    job = Job(0.02)
    job.train_for(3, Save(1))
    job.train_for(4, Save(stall))
    assert job.gaps()[-2:] == [pytest.approx(50 * stall, abs=1)] * 2


def test_explicit_saves_are_paid_for():
    job = Job(0.02)
    job.train_for(3, Save(1))
    for _ in range(3):
        job.train(None)
        job.save(Save(1))
    job.train_for(1, Save(1))
    assert job.starts[-1] - job.starts[2] == pytest.approx(4 * 50, abs=1)


def test_noisy_steps_do_not_hide_the_cost_of_a_slow_store_for_good():
    for seed in range(30):
        job = Job(0.02, step=0.1, noise=0.4, seed=seed)
        job.train_for(10, Save(0.05, flight=8, drag=0.08))
        assert job.lost / job.now < 0.04


def test_a_freak_first_save_does_not_stop_saves_for_hours():
    job = Job(0.02, step=10)
    job.train_for(1, Save(600))
    job.train_for(3, Save(1))
    assert job.gaps()[0] <= 600 + LONGEST_FIRST_GAP_SECONDS + 10
    assert max(job.gaps()[1:]) <= MOST_SAVES_OWED * 50 + 10


@pytest.mark.parametrize("stalls", [[600], [1] * 100], ids=["freak", "spell"])
def test_an_old_debt_does_not_stop_saves_for_long(stalls):
    job = Job(0.02)
    job.train_for(3, Save(1))
    for stall in stalls:
        job.save(Save(stall))
    resumed = job.now
    job.train_for(1, Save(1))
    assert job.starts[-1] - resumed <= MOST_SAVES_OWED * 50 + 1
