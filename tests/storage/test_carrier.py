"""obstore carries the shards, and the cloud's own client takes over where it cannot."""

import logging
import socket
import threading
from contextlib import suppress
from unittest import mock

import pytest

from asyncckpt.storage import Entry, limiter
from asyncckpt.threads import in_parallel
from tests.storage.helpers import MIB, by_obstore, connect, get, noise, put
from tests.support.proxy import (
    UPLOAD,
    FaultyProxy,
    Forward,
    LostReply,
    Stall,
    Status,
    Trickle,
)

DATA = noise(200_000)
SLOWER = "go through its fsspec filesystem"


def of_shards(proxy):
    return [request for request in proxy.requests if "shard" in request.path]


def test_a_shard_takes_one_request_each_way(server, proxy, caplog):
    storage = connect(server, proxy.options)
    assert get(storage, put(storage, "shard", DATA), 3, 9) == DATA[3:12]
    sent = [(request.method, by_obstore(request)) for request in of_shards(proxy)]
    assert sent == [("PUT", True), ("GET", True)]
    assert not caplog.records


def test_a_throttled_head_sends_no_shard_again(server, proxy):
    storage = connect(server, proxy.options)
    storage.list()
    proxy.inject(Status(503), method="HEAD", times=None)
    assert put(storage, "shard", DATA) == "shard"
    assert len(of_shards(proxy)) == 1


def test_an_upload_that_landed_unconfirmed_is_not_left_beside_its_retry(server, proxy):
    storage = connect(server, proxy.options)
    proxy.inject(LostReply(503), method=UPLOAD)
    assert put(storage, "shard", DATA) == "shard.1"
    assert storage.list() == [Entry("shard.1", False, len(DATA))]


class SlowUpload(Trickle):
    def handle(self, exchange):
        exchange.reply(*exchange.forward(exchange.read_body(self.seconds)))


@pytest.mark.parametrize("server", ["minio", "minio_tls", "gcs"], indirect=True)
def test_an_upload_slower_than_obstore_can_wait_for_still_finishes(
    server, proxy, monkeypatch
):
    monkeypatch.setattr(limiter, "_ASSUMED_RATE", 1e12)
    data = DATA * 240  # far more than the kernel's socket buffers hold
    storage = connect(server, proxy.options)
    storage.list()
    storage.timeout = 2
    proxy.inject(SlowUpload(3), method=UPLOAD, times=None)
    assert put(storage, "shard", data) == "shard.1"
    # It has learnt how slow the link is, so it does not try obstore on the next.
    proxy.requests.clear()
    put(storage, "next", data)
    assert not any(map(by_obstore, proxy.requests))


class RefusesObstore(Forward):
    def handle(self, exchange):
        (Status(400) if by_obstore(exchange) else Forward()).handle(exchange)


def test_a_store_that_refuses_obstore_is_served_by_the_client(server, proxy, caplog):
    proxy.inject(RefusesObstore(), times=None)
    storage = connect(server, proxy.options)
    for number in range(8):
        assert get(storage, put(storage, f"shard{number}", DATA), 0, 9) == DATA[:9]
    assert sum(map(by_obstore, proxy.requests)) == 4
    assert caplog.text.count(SLOWER) == 1


def test_a_name_that_obstore_cannot_spell_is_stored_all_the_same(minio):
    storage = connect(minio)
    assert get(storage, put(storage, "a\tb", DATA), 0, 9) == DATA[:9]
    assert storage.list() == [Entry("a\tb", False, len(DATA))]


@pytest.mark.parametrize(
    ("server", "option", "header", "named"),
    [
        (
            "minio",
            {"s3_additional_kwargs": {"ChecksumAlgorithm": "CRC32"}},
            "x-amz-checksum-crc32",
            "checksum CRC32",
        ),
        ("gcs", {"session_kwargs": {"headers": {"X-Team": "a"}}}, "X-Team", "headers"),
    ],
    indirect=["server"],
)
def test_an_option_that_obstore_lacks_is_honoured_and_said_once(
    server, proxy, caplog, option, header, named
):
    storage = connect(server, proxy.options | option)
    for name in ("shard1", "shard2"):
        put(storage, name, DATA)
    assert [header in request.headers for request in of_shards(proxy)] == [True, True]
    (record,) = (r for r in caplog.records if r.levelno >= logging.WARNING)
    assert named in record.getMessage()
    assert SLOWER in record.getMessage()


def test_obstore_takes_no_setting_from_the_environment_that_gcsfs_ignores(
    gcs, monkeypatch
):
    with socket.socket() as deaf, FaultyProxy(gcs) as proxy:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert put(connect(gcs, proxy.options), "shard", DATA) == "shard"
    assert by_obstore(proxy.requests[-1])


def test_obstore_takes_no_setting_from_the_environment_that_s3fs_ignores(
    minio, monkeypatch
):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of-other-keys")
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    with FaultyProxy(minio) as proxy:
        put(connect(minio, proxy.options), "shard", DATA)
    assert list(map(by_obstore, of_shards(proxy))) == [True]


def test_a_variable_that_only_obstore_reads_changes_no_request(
    minio, monkeypatch, caplog
):
    monkeypatch.setenv("AWS_REQUEST_PAYER", "true")
    with FaultyProxy(minio) as proxy:
        put(connect(minio, proxy.options), "shard", DATA)
    assert ["x-amz-request-payer" in r.headers for r in of_shards(proxy)] == [False]
    assert "$AWS_REQUEST_PAYER" in caplog.text


def test_more_uploads_run_at_once_only_while_each_is_fast():
    requests = limiter.RequestLimiter()

    def after(count, bytes_per_second):
        for _ in range(count):
            requests.uploaded(128 * MIB, 128 * MIB / bytes_per_second)
        return requests.limit

    assert after(100, 30e6) == 16
    assert after(100, 85e6) == 64
    assert after(100, 10e6) == 16


class Crowd(Forward):
    """Holds each request until ``size`` are there, or for ``seconds``."""

    def __init__(self, size, seconds):
        self.barrier, self.has_met = threading.Barrier(size, timeout=seconds), False

    def handle(self, exchange):
        with suppress(threading.BrokenBarrierError):
            self.barrier.wait()
            self.has_met = True
        super().handle(exchange)


def test_a_throttled_store_gets_fewer_requests_at_once_until_it_recovers(minio):
    def is_reached(size, seconds):
        proxy.heal()
        proxy.inject(crowd := Crowd(size, seconds), method="GET", times=size)
        in_parallel(lambda _: get(storage, "shard", 0, 9), range(16), 16)
        return crowd.has_met

    with FaultyProxy(minio) as proxy:
        storage = connect(minio, proxy.options)
        proxy.inject(Status(503), method=UPLOAD, times=2)
        storage.write("shard", memoryview(DATA))
        assert not is_reached(8, 1)
        assert is_reached(16, 30)


def test_the_size_of_an_upload_never_stretches_its_deadline_past_the_timeout(minio):
    with FaultyProxy(minio) as proxy:
        storage = connect(minio, proxy.options, timeout=1)
        storage.list()
        proxy.inject(Stall(), method=UPLOAD)
        with mock.patch("asyncckpt.storage.retries.logger") as logger:
            put(storage, "shard", DATA * 200)
    assert "nothing moved for 1 s" in str(logger.debug.call_args_list[0].args[-1])
