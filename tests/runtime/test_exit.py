"""Programs that end while a save is in flight: it commits, or they fail loudly."""

import atexit
import multiprocessing
import os
import signal
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator

from asyncckpt import AsyncCheckpointer, CommitUnknownError, RankError
from asyncckpt.distributed import peers
from asyncckpt.save import context
from tests.runtime.helpers import Gate, Job, steps_in
from tests.support.programs import supervised, until

pytest_plugins = ["tests.support.programs"]


def held_until_exit(**options):
    Gate(**options).__enter__().open_once_blocked("drain")


def save_and_end(path, ending):
    accelerator = Accelerator(cpu=True)
    accelerator.prepare(torch.nn.Linear(4, 4))
    held_until_exit()
    AsyncCheckpointer(accelerator, path).save(1)
    exec(ending)


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("pass", 0),
        ("accelerator.end_training()", 0),
        ("sys.exit(3)", 3),
        ("1 / 0", 1),
        ("signal.raise_signal(signal.SIGINT)", -signal.SIGINT),
    ],
)
def test_a_save_on_the_last_line_commits(ending, code, launch, tmp_path):
    for rank in launch(2, save_and_end, tmp_path, ending):
        assert rank.wait() == code, rank.output
    assert steps_in(tmp_path) == [1]


def fail_unseen(folder):
    dist.init_process_group("gloo")
    # Still open, and unflushed, when the interpreter ends.
    sys.results = open(f"{folder}/results-{dist.get_rank()}", "w")  # noqa: SIM115
    sys.results.write("kept")
    atexit.register(print, "later hooks ran")
    held_until_exit(failing=dist.get_rank() == 1)
    AsyncCheckpointer(Job(), f"{folder}/run").save(1)


def test_an_error_that_nobody_saw_fails_every_rank_at_exit(launch, tmp_path):
    for number, rank in enumerate(launch(2, fail_unseen, tmp_path)):
        assert rank.wait() == 1, rank.output
        assert "The gate refused" in rank.output.split("ends with a failed save")[1]
        assert "later hooks ran" in rank.output
        assert (tmp_path / f"results-{number}").read_text() == "kept"


def save_in_child(path, failing, ending="pass"):
    held_until_exit(failing=failing)
    AsyncCheckpointer(Job(), path).save(1)
    exec(ending)


def fail_in_forked_child(path, failing, ending):
    context = multiprocessing.get_context("fork")
    child = context.Process(target=save_in_child, args=(path, failing, ending))
    child.start()
    child.join()
    os._exit(child.exitcode)


@pytest.mark.parametrize("program", [save_in_child, fail_in_forked_child])
@pytest.mark.parametrize(
    ("ending", "code"),
    [("raise SystemExit(85)", 85), ("sys.exit(0)", 1), ("sys.exit(256)", 1)],
)
def test_an_unseen_failure_replaces_only_an_exit_code_of_zero(
    program, ending, code, launch, tmp_path
):
    (process,) = launch(1, program, tmp_path, True, ending)
    assert process.wait() == code, process.output
    assert "ends with a failed save" in process.output


def start_children(path):
    for failing in (False, True):
        context = multiprocessing.get_context("fork")
        child = context.Process(target=save_in_child, args=(path, failing))
        child.start()
        child.join()
        assert child.exitcode == failing


def save_from_exit_hook(path):
    held_until_exit()
    checkpointer = AsyncCheckpointer(Job(), path)
    atexit.register(checkpointer.save, 1)


def fork_inside_with(path):
    with Gate() as gate, AsyncCheckpointer(Job(), path) as checkpointer:
        checkpointer.save(1)
        gate.reached.wait()
        if not (child := os.fork()):
            signal.alarm(60)
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        gate.opened.set()


@pytest.mark.parametrize(
    "program", [start_children, save_from_exit_hook, fork_inside_with]
)
def test_children_and_exit_hooks_neither_hang_nor_lose_a_save(
    program, launch, tmp_path
):
    (process,) = launch(1, program, tmp_path)
    assert process.wait() == 0, process.output
    assert steps_in(tmp_path) == [1]


def save_on_main_alone(path, then):
    dist.init_process_group("gloo")
    context.HURRIED_SECONDS = 0.3
    patience = {"arrival_timeout": 0.3} if then == "pass" else {}
    checkpointer = AsyncCheckpointer(Job(), path, **patience)
    dist.barrier()
    if dist.get_rank() == 0:
        checkpointer.save(1)
        exec(then)


@pytest.mark.parametrize("then", ["pass", "1 / 0"])
def test_a_last_save_on_the_main_process_alone_names_the_mistake(
    then, launch, tmp_path
):
    main, other = launch(2, save_on_main_alone, tmp_path, then)
    assert (main.wait(), other.wait()) == (1, 0), main.output
    assert "on rank 1" in main.output
    assert "is_main_process" in main.output


def hold_second_save(path, timeout):
    dist.init_process_group("gloo")
    peers._LEAST_STORE_SECONDS = 1
    job = Job()
    AsyncCheckpointer(job, path).save(1).result()
    dist.barrier()
    with Gate() as gate:
        AsyncCheckpointer(job, path).wait()
        pending = AsyncCheckpointer(job, path, timeout=timeout).save(2)
        gate.reached.wait()
        print("in flight")
        until(lambda: os.path.exists(f"{path}/go-{dist.get_rank()}"))
    with pytest.raises((RankError, CommitUnknownError)) as caught:
        pending.result()
    print(caught.value)


def test_sigterm_by_default_ends_the_job_and_spoils_nothing(launch, tmp_path):
    ranks = launch(2, hold_second_save, tmp_path, 300)
    for rank in ranks:
        rank.wait_for("in flight")
    for rank in ranks:
        rank.signal(signal.SIGTERM)
    assert [rank.wait() for rank in ranks] == [-signal.SIGTERM] * 2
    assert steps_in(tmp_path) == [1]


@pytest.mark.parametrize(
    "how", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"]
)
@pytest.mark.parametrize(
    ("lost", "words"), [(1, "no more from rank 1"), (0, "store does not answer")]
)
def test_a_rank_that_is_lost_in_flight_is_named(lost, words, how, launch, tmp_path):
    ranks = launch(2, hold_second_save, tmp_path, 3)
    for rank in ranks:
        rank.wait_for("in flight")
    ranks.pop(lost).signal(how)
    (tmp_path / f"go-{1 - lost}").touch()
    assert ranks[0].wait() == 0, ranks[0].output
    assert words in ranks[0].output
    assert steps_in(tmp_path) == [1]


def interrupt_the_wait_at_exit(path, asked):
    if asked is not None:
        signal.signal(signal.SIGINT, lambda *_: sys.exit(asked))
    gate = Gate().__enter__()
    gate.opened.set = lambda: signal.pthread_kill(
        threading.main_thread().ident, signal.SIGINT
    )
    gate.open_once_blocked("drain")
    AsyncCheckpointer(Job(), path).save(1)


@pytest.mark.parametrize(("asked", "code"), [(None, 1), (0, 1), (85, 85)])
def test_an_interrupt_of_the_wait_at_exit_is_loud(asked, code, launch, tmp_path):
    (process,) = launch(1, interrupt_the_wait_at_exit, tmp_path, asked)
    assert process.wait() == code
    assert "may not have committed" in process.output


COLD = """
import sys, threading, time, torch
from asyncckpt import AsyncCheckpointer
from asyncckpt.save import commit

def name_attempt(*args, original=commit.name_attempt):
    while not threading._SHUTTING_DOWN:  # the first request comes after the last line
        time.sleep(0.01)
    return original(*args)

commit.name_attempt = name_attempt
for url, options in eval(sys.argv[1]):
    source = {"model": torch.nn.Linear(2, 2)}
    AsyncCheckpointer(source, url, storage_options=options).save(1)
"""


def test_a_last_save_can_look_up_a_name_and_connect(minio_tls, gcs, tmp_path):
    places = []
    for server in (minio_tls, gcs):
        endpoint = server.options["endpoint_url"].replace("127.0.0.1", "localhost")
        places.append((server.fresh_url(), server.options | {"endpoint_url": endpoint}))
    log = tmp_path / "log"
    with supervised([sys.executable, "-c", COLD, repr(places)], log) as program:
        assert program.wait() == 0, log.read_text()
    for url, options in places:
        assert steps_in(url, storage_options=options) == [1]
