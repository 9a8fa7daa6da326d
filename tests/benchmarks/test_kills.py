"""The schedule of kills, and the account of a job whose true losses are known."""

import pytest

from benchmarks import kills, report
from benchmarks.lost_time import Life, Ready, Resumed, Step, account

START_UP, LOAD, STEP, SLOWER = 3.0, 2.0, 1.0, 0.5


def life(resumed, steps, *, saves=()):
    """Each local save slows the next two steps. The kill comes in mid-step."""
    now, landed, reports = START_UP + LOAD, resumed, []
    for step in range(resumed + 1, resumed + steps + 1):
        now += STEP + SLOWER * (step - 1 in saves or step - 2 in saves)
        landed = step - 2 if step - 2 in saves else landed
        reports.append(Step(now, step, False, landed))
    ready = Ready(START_UP, START_UP, [STEP])
    loaded = Resumed(START_UP + LOAD, resumed, True)
    return Life(0.0, ready, loaded, reports, now + STEP / 2)


def test_all_time_is_lost_but_the_usual_time_of_the_steps_that_last():
    killed_in_load = Life(0.0, Ready(START_UP, START_UP, [STEP]), None, [], 4.0)
    lives = [
        life(0, 13, saves=(5, 10)),
        killed_in_load,
        life(10, 7, saves=(15,)),
        life(15, 2),
        life(10, 0),  # It has to go back, which undoes steps that had seemed safe.
    ]
    samples = account(lives)
    assert samples["loading"] == [2, 1, 2, 2]
    assert samples["saving"] == [1, 0, 0, 0]
    assert samples["redone"] == [4.5, 0, 8.5, 2.5]
    assert sum(samples["lived"]) - sum(samples["wasted"]) == 10 * STEP
    assert sum(samples["with_start_up"]) - sum(samples["wasted"]) == 4 * START_UP


def test_the_tier_is_judged_by_the_bucket_at_its_best_interval():
    def record(contender, every, steps):
        spec = {"trial": "", "contender": contender, "kills": 1, "every": every}
        return {"spec": spec, "samples": account([life(0, steps), life(0, 0)])}

    records = [record("bucket", 1, 20), record("bucket", 2, 10), record("local", 9, 0)]
    text = " ".join(report.markdown({"suites": {"failures": records}}).split())
    assert "at its best | failures | 0.25x | 0.20x | met |" in text
    assert "start-up of processes | failures | 0.25x | 0.35x | **missed** |" in text


def test_the_schedule_is_fixed_and_every_third_kill_takes_a_node():
    schedule = kills.schedule(6, 15, ranks=2)
    assert schedule == kills.schedule(6, 15, ranks=2)
    assert sum(kill.after for kill in schedule) == pytest.approx(90)
    assert [kill.node for kill in schedule] == [0, None, None, 1, None, None]
