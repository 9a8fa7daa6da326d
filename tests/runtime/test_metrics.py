"""The figures that hold as of now: the share of time lost, and the checkpoint's age."""

import re
import time
from unittest import mock

import torch

from asyncckpt import AsyncCheckpointer
from tests.runtime.helpers import Gate, Job, logged

AGE, SHARE = "checkpoint/age_seconds", "checkpoint/time_lost_share"


def test_both_are_current_when_read(tmp_path):
    with AsyncCheckpointer(Job(), tmp_path) as checkpointer:
        assert checkpointer.metrics == {}
        before = time.monotonic()
        with Gate():
            pending = checkpointer.save(1)
            taken = time.monotonic()
        own = pending.result().metrics
        asked, early = time.monotonic(), checkpointer.metrics
        assert asked - taken < early[AGE] < time.monotonic() - before
        late = checkpointer.metrics
    assert early.keys() - own.keys() == {AGE, SHARE}
    assert own.items() < early.items()
    assert late[AGE] > early[AGE]
    assert 0 < late[SHARE] < early[SHARE] <= 1


def test_waiting_for_a_save_is_time_lost(tmp_path):
    with AsyncCheckpointer(Job(), tmp_path) as checkpointer, Gate() as gate:
        pending = checkpointer.save(1)
        gate.open_once_blocked("join")
        checkpointer.wait()
        assert checkpointer.metrics[SHARE]
        stall = pending.result().metrics["checkpoint/stall_seconds"]
        assert checkpointer._run.ledger.meter.lost > stall


def test_the_age_is_that_of_the_runs_own_checkpoint_after_a_load(tmp_path):
    job, yesterday = Job(), time.time() - 86400
    with mock.patch("time.time", return_value=yesterday):
        saved = AsyncCheckpointer(job, tmp_path / "a").save(1).result()
    other = AsyncCheckpointer(job, tmp_path / "b")
    other.load(saved)
    assert (AGE in other.metrics, other.metrics[SHARE]) == (False, 0)
    own = AsyncCheckpointer(job, tmp_path / "a")
    own.load()
    assert own.metrics[AGE] >= 86400


def test_a_saves_line_shows_the_bytes_that_the_store_copied(minio):
    model = torch.nn.Linear(1024, 1024)
    model.weight.requires_grad_(False)
    url, options = minio.fresh_url(), {"storage_options": minio.options}
    with logged() as lines, AsyncCheckpointer({"model": model}, url, **options) as c:
        c.save(1)
        c.save(2)
    assert "not sent" not in lines[0]
    assert re.match(r"Saved step 2: 4.0\d MiB \(4.00 MiB unchanged and not", lines[1])
