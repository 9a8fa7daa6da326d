"""``max_outage``, with real ranks and a real server that freezes, dies or refuses."""

import errno
import os
import signal
import threading
import time
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import pytest
import torch.distributed as dist

from asyncckpt import AsyncCheckpointer, CommitUnknownError, StorageError
from asyncckpt.errors import OutageError
from asyncckpt.save import context
from asyncckpt.save.outage import Outage
from asyncckpt.storage import Storage, local
from tests.faults.job import from_all, outcome_of
from tests.runtime.helpers import Job, ended, logged, steps_in
from tests.runtime.loop import (
    Loop,
    frozen,
    has,
    is_rank_0,
    once,
    quick_to_notice,
    thaw,
)
from tests.support.programs import until
from tests.support.proxy import UPLOAD, FaultyProxy, Hold, Status, Trickle
from tests.support.ranks import run_ranks
from tests.support.servers import free_port

pytest_plugins = ["tests.support.programs"]

HOUR = timedelta(hours=1)
WINDOW = {"host_memory": "1MiB", "width": 768}  # of 4.5 MiB


@pytest.fixture
def store(minio):
    yield minio
    thaw(minio)


def patient(server, url=None, **options):
    options = {"storage_options": server.options, "max_outage": HOUR, **options}
    return Loop(url or from_all(server.fresh_url())[0], **options)


def our_threads():
    return sum(thread.name.startswith("asyncckpt") for thread in threading.enumerate())


def is_lost(pending):
    return isinstance(outcome_of(pending.result), OutageError)


def train_through_a_freeze(server, **options):
    loop = patient(server, keep_last=1, **options)
    with logged() as lines, loop.checkpointer:
        loop.until(lambda: loop.saves)
        loop.checkpointer.wait()
        first = loop.saves.pop()
        with frozen(server), quick_to_notice():
            loop.until(lambda: len(loop.saves) == 3)
            threads = our_threads()
            loop.until(lambda: len(loop.saves) == 10)
            assert our_threads() < threads + 5
            assert all(map(is_lost, loop.saves[:-1]))
        if is_rank_0():
            assert sum("has been down" in line for line in lines) == 1
            assert has(lines, "has been down", f"of step {first.step}, is")
        loop.until(lambda: loop.checkpointer.metrics["checkpoint/step"] > first.step)
    assert has(lines, "is back after") or not is_rank_0()
    loop.check_resume()


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"every": 3}, id="steps"),
        pytest.param({"explicit": True}, id="explicit", marks=pytest.mark.long),
        pytest.param({"explicit": True, "overlap": True, **WINDOW}, id="window"),
    ],
)
def test_training_goes_on_through_a_frozen_store(store, options):
    run_ranks(2, train_through_a_freeze, store, **options)


def catch_up(server, **options):
    """The store dies, and comes back at the same address."""
    port = from_all(free_port())[0]
    options["storage_options"] = server.options_at(f"http://127.0.0.1:{port}")
    loop = patient(server, every=10**9, **options)

    def reachable():
        return FaultyProxy(server, port=port) if is_rank_0() else nullcontext()

    with logged() as lines:
        with reachable():
            loop.checkpointer.save(0).result()
        with quick_to_notice():
            loop.checkpointer.save(0)
            loop.until(lambda: has(lines, "has been down") or not is_rank_0())
        for _ in range(20):
            loop.step()
        assert not loop.saves
        with reachable(), loop.checkpointer:
            loop.until(lambda: loop.saves and loop.saves[0].done())
            for _ in range(100):
                loop.step()
            assert len(loop.saves) == 1
            loop.check_resume()
            dist.barrier()


@pytest.mark.parametrize("options", [{}, WINDOW], ids=["whole", "window"])
def test_the_current_state_is_saved_as_soon_as_a_dead_store_is_back(minio, options):
    run_ranks(2, catch_up, minio, **options)


def lose_one_ranks_route(server):
    """Rank 1 can list but not write, and only rank 0 is in a hurry."""
    with FaultyProxy(server) as proxy, quick_to_notice():
        loop = patient(server, storage_options=proxy.options, explicit=True)
        loop.checkpointer.save(0).result()
        if dist.get_rank() == 1:
            proxy.inject(Status(503), method=UPLOAD, times=None)
        loop.step()
        loop.job.train()
        if dist.get_rank() == 1:
            assert is_lost(loop.saves[0])
            proxy.heal()
        with loop.checkpointer:
            loop.checkpointer.save(2)
        assert is_lost(loop.saves[0])
        steps = steps_in(loop.checkpointer.path, storage_options=server.options)
        assert steps == [0, 2]
        dist.barrier()


def test_a_save_is_given_up_on_all_ranks_when_one_has_no_store(minio):
    run_ranks(2, lose_one_ranks_route, minio)


def outlast_the_limit(server):
    loop = patient(server, every=10**9, max_outage=timedelta(seconds=1.5))
    loop.checkpointer.save(0).result()
    with quick_to_notice(), frozen(server):
        loop.checkpointer.save(0)
        with pytest.raises(StorageError, match="committed for max_outage") as error:
            loop.until(lambda: False)
        assert type(error.value) is StorageError
        assert loop.checkpointer.metrics["checkpoint/age_seconds"] > 1.5
        with pytest.raises(StorageError, match="committed for max_outage"):
            loop.checkpointer.close()
    return loop.steps


def test_all_ranks_raise_at_one_step_once_max_outage_has_run_out(store):
    first, second = run_ranks(2, outlast_the_limit, store)
    assert first == second


def start_during_an_outage(server, url, port):
    options = server.options_at(f"http://127.0.0.1:{port}")
    with quick_to_notice(), logged() as lines, ExitStack() as stack:
        hasty = patient(server, url, storage_options=options, max_outage=0.6)
        with pytest.raises(StorageError, match=r"cannot be reached|max_outage"):
            hasty.checkpointer.load()
        lines.clear()
        if is_rank_0():
            once(
                lambda: has(lines, "The load waits"),
                lambda: stack.enter_context(FaultyProxy(server, port=port)),
            )
        loaded = patient(server, url, storage_options=options).checkpointer.load()
        dist.barrier()
    return loaded.step


def test_a_job_that_starts_during_an_outage_waits_for_it(minio):
    url = minio.fresh_url()
    AsyncCheckpointer(Job(), url, storage_options=minio.options).save(7).result()
    assert run_ranks(2, start_during_an_outage, minio, url, free_port()) == [7, 7]


@pytest.mark.parametrize("fault", ["wrong key", "no bucket", "full"])
def test_what_no_wait_can_mend_is_raised_at_once(minio, fault):
    url = "s3://absent/run" if fault == "no bucket" else minio.fresh_url()
    with FaultyProxy(minio) as proxy:
        secret = {"secret": "wrong"} if fault == "wrong key" else {}
        loop = patient(minio, url, storage_options=proxy.options | secret)
        proxy.inject(Status(507), method=UPLOAD, times=None)
        ended(loop.checkpointer.save(1))
        with pytest.raises(StorageError, match=r"answered (403|404|507)"):
            loop.checkpointer.save(2)
        with pytest.raises(StorageError):
            loop.checkpointer.close()
        if fault != "full":
            with pytest.raises(StorageError, match=r"answered 40[34]"):
                loop.checkpointer.load()


def test_so_is_a_proxy_that_refuses_the_password():
    class Refuse(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            self.send_error(407)

    with HTTPServer(("127.0.0.1", 0), Refuse) as proxy:
        threading.Thread(target=proxy.handle_request, daemon=True).start()
        address = f"127.0.0.1:{proxy.server_port}"
        options = {"key": "k", "secret": "s", "endpoint_url": f"https://{address}"}
        options["config_kwargs"] = {"proxies": {"https": f"http://me:pw@{address}"}}
        loop = Loop("s3://b/run", storage_options=options, max_outage=30)
        with pytest.raises(StorageError, match="the proxy answered 407"):
            loop.checkpointer.load()


def test_a_slow_store_is_no_outage(minio):
    with FaultyProxy(minio) as proxy, quick_to_notice(1.5), logged() as lines:
        loop = patient(minio, storage_options=proxy.options, explicit=True)
        loop.checkpointer.load()  # connects
        proxy.inject(Trickle(2.5), method=UPLOAD, key=".safetensors")
        with loop.checkpointer:
            loop.until(lambda: len(loop.saves) == 2)
    assert [save.result().step for save in loop.saves] == [1, 2]
    assert not has(lines, "down")


def test_nor_is_one_whose_uploads_outlast_the_first_attempts_limit(minio):
    with FaultyProxy(minio) as proxy, quick_to_notice():
        options = {"storage_options": proxy.options, "timeout": 6, "width": 512}
        loop = patient(minio, explicit=True, **options)
        with loop.checkpointer:
            loop.checkpointer.load()  # connects
            holds = [Hold(), Hold()]  # The first attempt is replaced after 1.5 s.
            rules = [proxy.inject(h, method=UPLOAD, key="-000") for h in holds]
            once(rules[1].hit.is_set, lambda: (time.sleep(1.5), holds[1].release.set()))
            loop.until(lambda: len(loop.saves) == 2)
        holds[0].release.set()
    assert [save.result().step for save in loop.saves] == [1, 2]


def test_a_window_is_put_off_by_the_clock_while_the_store_is_down(store):
    loop = patient(store, every=timedelta(milliseconds=1), **WINDOW)
    with quick_to_notice(), loop.checkpointer:
        with frozen(store):
            loop.until(lambda: loop.saves and loop.saves[0].done())
            for _ in range(30):
                loop.step()
            assert list(map(is_lost, loop.saves)) == [True]
        loop.until(lambda: loop.checkpointer.metrics)


def test_https_to_a_plain_port_is_raised_at_once(minio):
    address = minio.options["endpoint_url"].replace("http:", "https:")
    loop = patient(minio, storage_options=minio.options_at(address), max_outage=30)
    with pytest.raises(StorageError, match="does not speak TLS"):
        loop.checkpointer.load()


@contextmanager
def choked():
    """Shards show no progress until they are written, and probes are answered late."""
    write = local.LocalBackend.write

    def slow_write(self, file, data, watchdog):
        for _ in range(70 * file.name.endswith(".safetensors")):
            watchdog.check()
            time.sleep(0.01)
        write(self, file, data, watchdog)

    def slow_probe(self, seconds, name):
        time.sleep(0.45)
        return ""

    with (
        mock.patch.object(local.LocalBackend, "write", slow_write),
        mock.patch.object(Storage, "probe", slow_probe),
        quick_to_notice(0.15),
    ):
        yield


def test_saves_commit_on_a_store_that_is_slow_to_answer_probes(tmp_path):
    loop = Loop(tmp_path, explicit=True, max_outage=HOUR)
    health = loop.checkpointer._run.saves.outage.health
    with choked(), loop.checkpointer:
        while not loop.checkpointer.metrics:
            assert loop.steps < 10
            loop.step()
            until(lambda: not health.is_silent)


@pytest.mark.long
def test_such_a_store_does_not_set_off_one_save_after_another(tmp_path):
    loop = Loop(tmp_path, every=10**9, max_outage=HOUR)
    with choked(), loop.checkpointer:
        loop.saves.append(loop.checkpointer.save(0))
        while len(loop.saves) > loop.steps:
            assert loop.steps < 10
            loop.checkpointer.wait()
            loop.step()


def test_an_outage_that_cost_no_save_does_not_count_against_a_later_one():
    outage = Outage("the store")
    outage.note_down("it did not answer while old checkpoints were deleted", 7200)
    outage.begin_save(1e-9, 300)
    assert not outage.is_overdue


def test_a_commit_that_was_given_up_may_land_late_and_is_not_the_newest(minio):
    hold = Hold()
    with FaultyProxy(minio) as proxy, quick_to_notice():
        loop = patient(minio, storage_options=proxy.options, explicit=True)
        manifest = proxy.inject(hold, key="manifest.json")
        loop.step()
        assert manifest.hit.wait(60)
        proxy.inject(Status(503), times=None)
        with loop.checkpointer:
            loop.step()
            with pytest.raises(CommitUnknownError):
                loop.saves[0].result()
            proxy.heal()
        hold.release.set()
        assert hold.landed.wait(60)
        loop.check_resume()


def test_close_waits_for_the_store_and_commits_the_last_save(store):
    loop = patient(store, explicit=True)
    with quick_to_notice(), logged() as lines, frozen(store), loop.checkpointer:
        loop.step()
        loop.job.train()
        once(lambda: has(lines, "has been down"), lambda: thaw(store))
    loop.check_resume()


def test_a_window_loses_its_save_aloud_unless_it_is_repeated_or_preempted(store):
    loop = patient(store, explicit=True, preemption_signals=["SIGUSR1"], **WINDOW)
    checkpointer = loop.checkpointer

    def thaw_once_waited_for():
        def has_waited():
            waits = checkpointer._run.saves.latest.outcome.status.waits.copy()
            return any(time.monotonic() > wait.since + 1 for wait in waits)

        once(has_waited, lambda: thaw(store))

    with quick_to_notice():
        with frozen(store):
            loop.step()
            with pytest.raises(StorageError, match="could not wait for step 1"):
                checkpointer.wait()
            thaw_once_waited_for()
            assert checkpointer.save(1).result().step == 1
        loop.explicit = False
        with frozen(store), checkpointer:
            signal.raise_signal(signal.SIGUSR1)
            thaw_once_waited_for()
            loop.step()
    loop.check_resume()


def end_during_an_outage(port, how):
    options = {"key": "k", "secret": "s", "endpoint_url": f"http://127.0.0.1:{port}"}
    more = WINDOW if how == "lost" else {}
    quick_to_notice().start()
    context.HURRIED_SECONDS = 0.1
    loop = Loop("s3://b/run", storage_options=options, max_outage=HOUR, **more)
    loop.checkpointer.save(1)
    if how == "crash":
        raise KeyError("mine")


@pytest.mark.parametrize("how", ["lost", "crash"])
def test_a_program_that_ends_without_its_last_save_says_so(launch, how):
    (process,) = launch(1, end_during_an_outage, free_port(), how)
    assert process.wait() == 1
    _, report = process.output.split("the program ends with a failed save")
    assert "could not wait for step 1" in report


@pytest.mark.parametrize("number", [errno.EIO, errno.ENOTCONN])
def test_a_mount_that_is_gone_is_waited_for(tmp_path, number):
    loop = Loop(tmp_path, explicit=True, max_outage=HOUR)
    gone = mock.patch.object(os, "pwritev", side_effect=OSError(number, "gone"))
    with quick_to_notice(), loop.checkpointer, gone:
        loop.until(lambda: len(loop.saves) == 3)
    assert [is_lost(save) for save in loop.saves] == [True, True, False]
    loop.check_resume()
    assert all(name.startswith("step-") for name in os.listdir(tmp_path))


def test_a_mount_that_hangs_keeps_one_thread_for_the_save_and_one_probe(tmp_path):
    loop, back, stuck = (
        Loop(tmp_path, explicit=True, max_outage=HOUR),
        threading.Event(),
        [],
    )

    def hang(path):
        stuck.append(path)
        back.wait()
        return scandir(path)

    with quick_to_notice(), loop.checkpointer, ExitStack() as stack:
        scandir = os.scandir
        stack.callback(back.set)
        stack.enter_context(mock.patch.object(os, "scandir", hang))
        loop.until(lambda: len(loop.saves) == 8)
        assert len(stuck) == 2
    loop.check_resume()


def test_a_failed_fsync_of_a_folder_is_not_repeated_but_tolerated(tmp_path):
    loop = Loop(tmp_path, every=10**9, max_outage=HOUR)
    failure = OSError(errno.EIO, "gone")
    with loop.checkpointer:
        with mock.patch.object(local, "_sync_entries", side_effect=[failure, None]):
            pending = ended(loop.checkpointer.save(0))
        loop.until(lambda: loop.saves)
    assert is_lost(pending)
    loop.check_resume()


def test_a_full_disk_is_raised_at_once(tmp_path):
    checkpointer = AsyncCheckpointer(Job(), tmp_path, max_outage=HOUR)
    with mock.patch.object(os, "pwritev", side_effect=OSError(errno.ENOSPC, "full")):
        ended(checkpointer.save(1))
    with pytest.raises(StorageError, match="The disk is full"):
        checkpointer.save(2)
    checkpointer.close()
    until(lambda: not any("probe" in t.name for t in threading.enumerate()))
