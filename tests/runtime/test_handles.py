"""The public class in one process."""

import copy
import os
import random
import re
import signal
import subprocess
import sys
import threading
from datetime import timedelta
from unittest import mock

import numpy
import pytest
import torch

from asyncckpt import (
    AsyncCheckpointer,
    CheckpointError,
    StorageError,
    UnsupportedStateError,
    UsageError,
    WaitTimeoutError,
    open_checkpoint,
)
from asyncckpt.save.task import SaveTask
from asyncckpt.staging.buffers import Buffer
from tests.runtime.helpers import Gate, Job, ended, logged, steps_in
from tests.support.programs import until


def test_a_checkpoint_holds_the_state_at_the_call(tmp_path):
    job, metadata = Job(), {"seen": [1]}
    job.train()
    weight, notes = job.weight(), copy.deepcopy(job["notes"].values)
    moments = copy.deepcopy(job["optimizer"].state_dict())
    with AsyncCheckpointer(job, tmp_path) as checkpointer, Gate() as gate:
        pending = checkpointer.save(1, metadata=metadata)
        job.train()
        job["optimizer"].param_groups[0]["lr"] = 5.0
        metadata["seen"].append(2)
        assert not pending.done()
        gate.opened.set()
        assert checkpointer.load().metadata == {"seen": [1]}
    assert torch.equal(job.weight(), weight)
    assert job["notes"].values == notes
    restored = job["optimizer"].state_dict()
    assert restored["param_groups"] == moments["param_groups"]
    torch.testing.assert_close(restored["state"], moments["state"], rtol=0, atol=0)


def test_saving_draws_no_random_number_and_sets_no_handler(tmp_path):
    def surroundings():
        return (
            random.getstate(),
            numpy.random.get_state()[1].tobytes(),
            numpy.random.get_state()[2],
            torch.get_rng_state().tolist(),
            [signal.getsignal(number) for number in signal.Signals],
            sys.getswitchinterval(),
        )

    job = Job()
    before = surroundings()
    AsyncCheckpointer(job, tmp_path).save(1).result()
    assert surroundings() == before
    AsyncCheckpointer(job, tmp_path).load()
    assert surroundings() == before


def test_a_second_save_waits_for_the_first_and_says_so(tmp_path):
    job = Job()
    with logged() as lines, Gate() as gate:
        first = AsyncCheckpointer(job, tmp_path).save(1)
        gate.open_once_blocked("save")
        second = AsyncCheckpointer(job, f"{tmp_path}/./").save(2)
        assert first.done()
        metrics = second.result().metrics
    assert first.result().metrics["checkpoint/wait_seconds"] == 0
    assert 0 < metrics["checkpoint/wait_seconds"] < metrics["checkpoint/stall_seconds"]
    assert ["for the save before" in line for line in lines] == [False, True]


def test_handles_share_the_lineage_and_the_data_position(tmp_path):
    job, data = Job(), list(range(6))
    for step, _ in enumerate(AsyncCheckpointer(job, tmp_path).batches(data), 1):
        AsyncCheckpointer(job, tmp_path, keep_last=1).save(step)
        if step == 4:
            break
    assert AsyncCheckpointer(job, tmp_path).load().step == 4
    assert steps_in(tmp_path) == [4]
    assert list(AsyncCheckpointer(job, tmp_path).batches(data)) == [4, 5]


def test_two_paths_are_saved_at_once_and_fail_apart(tmp_path):
    job = Job()
    (tmp_path / "file").touch()
    good = AsyncCheckpointer(job, tmp_path / "good")
    bad = AsyncCheckpointer(job, tmp_path / "file" / "run")
    with Gate():
        held = good.save(1)
        ended(bad.save(1))
        assert not held.done()
    good.close()
    with pytest.raises(CheckpointError, match="file"):
        bad.close()
    assert steps_in(tmp_path / "good") == [1]


def test_an_idle_buffer_serves_another_path(tmp_path, monkeypatch):
    job, made, make = Job(512), [], Buffer.__init__
    AsyncCheckpointer(job, tmp_path / "a").save(1).result()
    monkeypatch.setattr(
        Buffer, "__init__", lambda *a, **k: made.append(a) or make(*a, **k)
    )
    with AsyncCheckpointer(job, tmp_path / "b") as checkpointer:
        checkpointer.save(1)
    assert not made


def test_the_default_path_is_fixed_when_the_handle_is_built(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpointer = AsyncCheckpointer(Job())
    assert not os.listdir(tmp_path)
    monkeypatch.chdir("/")
    checkpointer.save(3).result()
    assert checkpointer.path == str(tmp_path / "async-checkpoints")
    assert steps_in(checkpointer.path) == [3]


def test_a_result_that_times_out_leaves_the_save_going(tmp_path):
    with Gate():
        pending = AsyncCheckpointer(Job(), tmp_path).save(7)
        for timeout in (0, 0.01, timedelta(milliseconds=1)):
            with pytest.raises(WaitTimeoutError, match="step 7 is still in flight"):
                pending.result(timeout)
        with pytest.raises(UsageError, match="timeout"):
            pending.result("soon")
        assert repr(pending) == "<PendingSave of step 7, in flight>"
    assert pending.result(1e30).step == 7


@pytest.mark.parametrize("seen_by", ["result", "save", "wait", "close"])
def test_an_error_is_logged_at_once_and_raised_once(seen_by, tmp_path):
    job = Job()
    with logged() as lines, Gate(is_open=True, failing=True):
        pending = ended(AsyncCheckpointer(job, tmp_path).save(1))
    assert lines == [f"[rank 0] save(1) to {tmp_path} failed: The gate refused."]
    other = AsyncCheckpointer(job, tmp_path)
    calls = {"result": pending.result, "save": lambda: other.save(2)}
    with pytest.raises(StorageError, match="refused"):
        (calls.get(seen_by) or getattr(other, seen_by))()
    other.save(3)
    other.close()
    assert steps_in(tmp_path) == ([2, 3] if seen_by == "save" else [3])


def test_an_error_inside_save_is_raised_there_and_not_again(tmp_path):
    job = Job()
    job["notes"].values["lock"] = threading.Lock()
    with AsyncCheckpointer(job, tmp_path) as checkpointer:
        with pytest.raises(UnsupportedStateError, match=r"notes.*lock"):
            checkpointer.save(1)
        del job["notes"].values["lock"]
        checkpointer.save(1)
    assert steps_in(tmp_path) == [1]


def test_a_failed_save_does_not_hide_the_programs_own_error(tmp_path):
    checkpointer = AsyncCheckpointer(Job(), tmp_path)

    def program():
        with checkpointer:
            checkpointer.save(1)
            raise KeyError("mine")

    with Gate(is_open=True, failing=True), pytest.raises(KeyError):
        program()
    with pytest.raises(StorageError):
        checkpointer.wait()


def test_on_commit_gets_each_checkpoint_in_order_before_it_expires(tmp_path):
    job, seen = Job(), []
    go_on = threading.Event()

    def on_commit(checkpoint):
        assert go_on.wait(60)
        checkpoint.verify()
        seen.append(checkpoint.step)

    with AsyncCheckpointer(job, tmp_path, keep_last=1, on_commit=on_commit) as c:
        c.save(1)
        c.save(2).result()
        later = steps_in(tmp_path)
        go_on.set()
    assert (later, seen, steps_in(tmp_path)) == ([1, 2], [1, 2], [2])


@pytest.mark.parametrize("call", ["wait", "close", "load", "save", "maybe_save"])
def test_on_commit_that_calls_the_checkpointer_fails_without_a_hang(call, tmp_path):
    def on_commit(checkpoint):
        getattr(checkpointer, call)(*[2] * call.endswith("save"))

    checkpointer = AsyncCheckpointer(Job(), tmp_path, every=5, on_commit=on_commit)
    assert checkpointer.save(1).result().step == 1
    with pytest.raises(CheckpointError, match=r"1 is committed, but.*must not call"):
        checkpointer.close()
    assert open_checkpoint(tmp_path).step == 1


def test_each_commit_and_load_logs_one_line(tmp_path):
    size, time = r"[\d.]+ \w*B", r"[\d.]+ m?s"
    with logged() as lines, AsyncCheckpointer(Job(), tmp_path) as checkpointer:
        path = re.escape(checkpointer.save(5).result().path)
        checkpointer.load()
    saved, loaded = (line for line in lines if "data position" not in line)
    assert re.fullmatch(
        rf"Saved step 5: {size}, stalled {time}, durable in {time} \({size}/s\), "
        rf"at {path}",
        saved,
    )
    assert re.fullmatch(
        rf"Loaded step 5: {size} in {time} \({size}/s\), from {path}", loaded
    )


@pytest.mark.parametrize(
    ("option", "values"),
    {
        "keep_last": [0, -1, 1.5, "3", True],
        "keep_every": [0, 2.0],
        "keep_best": ["loss"],
        "every": [0, 0.5, "1h", "2", "0%", "100%", "-1%", "nan%", timedelta(0)],
        "preemption_signals": [["SIGNOPE"], [signal.SIGKILL], [0], [[15]], True],
        "overlap": ["no"],
        "timeout": [0, -1, None, float("nan"), float("inf"), "5"],
        "arrival_timeout": [0, "5"],
        "max_outage": [0, "2h", True, timedelta(0)],
        "run_hooks": [1],
        "on_commit": ["upload"],
        "process_group": ["gloo", [0, 1]],
        "storage_options": ["anon"],
    }.items(),
)
def test_a_bad_option_is_refused_by_name(option, values, tmp_path):
    for value in values:
        with pytest.raises(UsageError, match=option):
            AsyncCheckpointer(Job(), tmp_path, **{option: value})


def test_steps_are_whole_numbers_of_any_library(tmp_path):
    with AsyncCheckpointer(Job(), tmp_path) as checkpointer:
        for step in (-1, 1.0, "1", None, True, tmp_path):
            with pytest.raises(UsageError, match="step must be a whole number"):
                checkpointer.save(step)
        for step in (0, numpy.int64(1), torch.tensor(2)):
            checkpointer.save(step)
    assert steps_in(tmp_path) == [0, 1, 2]


def test_no_framework_or_cloud_client_is_imported(tmp_path):
    program = """
import sys, asyncckpt
assert "torch" not in sys.modules
from asyncckpt import *
import torch
AsyncCheckpointer({"model": torch.nn.Linear(2, 2)}, sys.argv[1]).save(1).result()
heavy = {"accelerate", "deepspeed", "transformers", "s3fs", "gcsfs"}
assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    assert steps_in(tmp_path) == [1]


def test_a_slow_on_commit_holds_up_no_save_and_is_named_by_wait(tmp_path):
    go_on = threading.Event()

    def on_commit(checkpoint):
        assert go_on.wait(60)
        checkpoint.verify()

    def release():
        until(lambda: "Still waiting for on_commit to return." in lines)
        go_on.set()

    options = {"keep_last": 1, "on_commit": on_commit, "timeout": 2}
    with logged() as lines, AsyncCheckpointer(Job(), tmp_path, **options) as c:
        for step in range(1, 5):
            c.save(step).result(30)
        threading.Thread(target=release).start()
    assert steps_in(tmp_path) == [4]


def test_a_failure_that_was_seen_does_not_hurry_the_last_save(tmp_path):
    checkpointer = AsyncCheckpointer(Job(), tmp_path)
    with pytest.raises(UsageError):
        checkpointer.save(-1)
    with Gate() as gate, mock.patch.object(SaveTask, "hurry") as hurry:
        checkpointer.save(1)
        gate.open_once_blocked("drain")
        assert checkpointer._run.drain(hurried=False) == []
    hurry.assert_not_called()
