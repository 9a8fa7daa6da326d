"""The measures of training time, on a simulated clock whose true losses are known."""

import math
import random
from types import SimpleNamespace

import fsspec
import pytest

from benchmarks import confidence, contenders, report, throttled
from benchmarks.contenders.floors import Idle
from benchmarks.contenders.scheduled import Pretending, Scheduled
from benchmarks.results import rows_of
from benchmarks.spec import Spec
from benchmarks.trials import budget, training

STEP = 0.1


class Machine:
    """A job and its clock. Steps have 10% of noise, and drift slowly by 20%."""

    accelerator = SimpleNamespace(is_main_process=True, process_index=0)

    def __init__(self, spec):
        self.spec, self.now, self.slowdown = spec, 1.0, 0.0
        self._random = random.Random(0)

    def step(self, tokens=None):
        speed = self._random.gauss(1 + 0.2 * math.sin(self.now / 20), 0.1)
        self.now += STEP * speed + self.slowdown

    def on_any_rank(self, *flags):
        return flags

    def state_bytes(self):
        return 1

    def meet(self):
        pass

    settle = meet


class Known(Idle, Scheduled):
    """Every two seconds by its clock, 20 ms of stall and four steps 10 ms slower."""

    def __init__(self, job):
        super().__init__(job)
        self._due, self._left = 0.0, 0

    def maybe_save(self, step):
        if begins := budget.time.monotonic() >= self._due:
            self._due, self._left = self._due + 2, 4
            self.job.now += 0.02
            self.job.slowdown = 0.01
        return begins

    def end_step(self, step):
        self._left = max(self._left - 1, 0)
        self.job.slowdown *= self.is_saving

    @property
    def is_saving(self):
        return self._left > 0

    def begin(self, step):
        self.job.now += 0.05
        return super().begin(step)


@pytest.fixture
def measure(monkeypatch, tmp_path):
    def run(trial, kind, **fields):
        machine = Machine(spec := Spec("", "", str(tmp_path), **fields))
        clocks = dict.fromkeys(("perf_counter", "monotonic"), lambda: machine.now)
        monkeypatch.setattr(trial, "time", SimpleNamespace(**clocks))
        monkeypatch.setattr(trial, "build", lambda _: machine)
        monkeypatch.setattr(trial, "DataLoader", lambda *_: iter(int, 1))
        monkeypatch.setattr(contenders, "find", lambda _: kind)
        samples = trial.train(spec)
        record = {"spec": {"trial": "", "contender": "budget", **fields}}
        return {"suites": {"budget": [record | {"samples": samples}]}}

    return run


@pytest.mark.parametrize(("kind", "truth"), [(Known, 0.03), (Pretending, 0)])
def test_the_share_lost_is_found_under_noise_and_drift(measure, kind, truth):
    (row,) = rows_of(measure(budget, kind, seconds=600), "budget")
    value, margin = row.estimates["lost"]
    assert abs(value - truth) < margin < 0.01


def test_the_steps_that_are_added_for_comparison_earn_no_saves(measure):
    (row,) = rows_of(measure(budget, Known, seconds=100), "budget")
    assert row["trained"] < 85
    assert row["saves"] == pytest.approx(row["trained"] / 2, abs=2)


@pytest.mark.parametrize(("kind", "truth"), [(Known, 0.8), (Idle, 1)])
def test_throughput_is_found_under_noise_and_drift(measure, kind, truth):
    results = measure(training, kind, seconds=250, intervals=(2,))
    value, margin = rows_of(results, "budget")[0].estimates["kept_2"]
    assert abs(value - truth) < margin < 0.015
    assert f"{100 * value:.1f} ± {100 * margin:.1f}" in report.markdown(results)


@pytest.mark.parametrize("count", [3, 10, 90])
def test_the_interval_holds_the_truth_19_times_in_20(count):
    draw, hits = random.Random(0).gauss, 0
    for _ in range(1000):
        above = [draw(2, 0.2) for _ in range(count)]
        value, margin = confidence.ratio(above, [draw(4, 0.2) for _ in above])
        hits += abs(value - 0.5) < margin
    assert 930 < hits < 970


def test_two_samples_give_no_interval():
    assert confidence.ratio([1, 1], [2, 2]) == (0.5, math.inf)


def test_the_throttled_store_paces_writes_and_reads_together(tmp_path, monkeypatch):
    slept, data = [], random.Random(0).randbytes(3 << 20)
    clock = SimpleNamespace(sleep=slept.append, perf_counter=lambda: sum(slept))
    monkeypatch.setattr(throttled, "time", clock)
    url, pacer = throttled.url_of(f"{tmp_path}/file"), throttled.Pacer(1 << 19)
    with fsspec.open(url, "wb", pacer=pacer) as file:
        file.write(data)
    store, path = fsspec.url_to_fs(url, pacer=pacer)
    assert store.cat_file(path, start=1 << 20) == data[1 << 20 :]
    assert slept == [2, 2, 2, 4]
