import base64
import json
import logging
import sys
from dataclasses import replace

import pytest

from asyncckpt.errors import StorageError
from asyncckpt.storage import Entry, Location
from asyncckpt.storage.s3 import S3Client
from asyncckpt.threads import in_parallel
from tests.storage.helpers import (
    MIB,
    by_obstore,
    connect,
    everything_about,
    get,
    noise,
    put,
)
from tests.support.proxy import UPLOAD, FaultyProxy, Forward, Status
from tests.support.servers import BUCKET, KEY, SECRET, minio_server, require_minio

DATA = noise(200_000)


def error(status, code, message=""):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return Status(status, body.encode())


def key_of(storage, name):
    return (storage.location / name).path.removeprefix(f"{BUCKET}/")


def without_keys(options):
    return {k: v for k, v in options.items() if k not in ("key", "secret")}


@pytest.fixture
def no_ambient_credentials(monkeypatch, tmp_path):
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN", "PROFILE"):
        monkeypatch.delenv(f"AWS_{name}", raising=False)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))


def test_more_than_a_thousand_objects(moto):
    storage, client = connect(moto), moto.client()
    names = [f"{number:04}" for number in range(1003)]
    in_parallel(
        lambda name: client.put_object(Bucket=BUCKET, Key=key_of(storage, f"a/{name}")),
        names,
        4,
    )
    assert [entry.name for entry in storage.list("a")] == names
    storage.remove_folder("a")
    assert storage.list() == []


def test_folder_markers_are_not_files(moto):
    storage = connect(moto)
    moto.client().put_object(Bucket=BUCKET, Key=key_of(storage, "step") + "/")
    assert storage.list() == [Entry("step", True, 0)]
    assert storage.list("step") == []
    storage.remove_folder("step")
    assert storage.list() == []


def test_additional_arguments_reach_the_store(moto):
    extra = {
        "ServerSideEncryption": "AES256",
        "StorageClass": "STANDARD_IA",
        "ACL": "public-read",
    }
    with FaultyProxy(moto) as proxy:
        options = {"s3_additional_kwargs": extra, "requester_pays": True}
        storage = connect(moto, proxy.options | options)
        assert get(storage, put(storage, "shard", DATA), 0, 9) == DATA[:9]
        storage.list()
    assert {r.headers["x-amz-request-payer"] for r in proxy.requests} == {"requester"}

    where = {"Bucket": BUCKET, "Key": key_of(storage, "shard")}
    stored = moto.client().head_object(**where)
    assert stored["ServerSideEncryption"] == "AES256"
    assert stored["StorageClass"] == "STANDARD_IA"
    grants = moto.client().get_object_acl(**where)["Grants"]
    assert "READ" in [grant["Permission"] for grant in grants]


def test_encryption_with_the_customers_key(minio_tls):
    extra = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32}
    url = minio_tls.fresh_url()
    options = minio_tls.options | {"s3_additional_kwargs": extra}
    storage = connect(minio_tls, options, url=url)
    assert get(storage, put(storage, "shard", DATA), 7, 99_999) == DATA[7:100_006]
    with pytest.raises(StorageError, match="Server Side Encryption"):
        connect(minio_tls, url=url).read("shard", MIB)


@pytest.mark.parametrize("algorithm", ["CRC32", "SHA256"])
def test_a_checksum_that_is_asked_for_covers_the_real_bytes(minio_tls, algorithm):
    extra = {"s3_additional_kwargs": {"ChecksumAlgorithm": algorithm}}
    storage = connect(minio_tls, minio_tls.options | extra)
    key = key_of(storage, put(storage, "shard", DATA))
    stored = minio_tls.client().get_object(
        Bucket=BUCKET, Key=key, ChecksumMode="ENABLED"
    )
    assert f"Checksum{algorithm}" in stored
    assert stored["Body"].read() == DATA


class DemandsChecksum(Forward):
    def handle(self, exchange):
        message = "Content-MD5 OR x-amz-checksum- HTTP header is required"
        if has_checksum(exchange):
            return super().handle(exchange)
        return error(400, "InvalidRequest", message).handle(exchange)


def has_checksum(request):
    return "x-amz-checksum-sha256" in request.headers


def test_a_bucket_that_demands_a_checksum_gets_one(minio):
    with FaultyProxy(minio) as proxy:
        proxy.inject(DemandsChecksum(), method=UPLOAD, times=None)
        storage = connect(minio, proxy.options)
        first = [f"shard{number}" for number in range(16)]
        assert in_parallel(lambda name: put(storage, name, DATA), first, 16) == first
        proxy.requests.clear()
        assert put(storage, "next", DATA) == "next"
    assert [(has_checksum(r), by_obstore(r)) for r in proxy.requests] == [(True, True)]


def test_the_buckets_region_is_found():
    require_minio()
    with minio_server(region="eu-north-1") as server:
        wrong = server.options | {"client_kwargs": {"region_name": "us-west-2"}}
        storage = connect(server, wrong)
        assert storage.read(put(storage, "shard", DATA), MIB) == DATA


@pytest.mark.parametrize("names_region", [True, False])
def test_a_redirect_changes_the_region_and_not_the_host(moto, names_region):
    region = {"x-amz-bucket-region": "eu-west-1"}
    with FaultyProxy(moto) as proxy:
        moved = error(301, "PermanentRedirect")
        headers = {
            "Location": "http://127.0.0.1:1/",
            **(region if names_region else {}),
        }
        proxy.inject(replace(moved, headers=headers))
        if not names_region:  # Then only a HeadBucket tells.
            proxy.inject(Status(200, headers=region), method="HEAD")
        storage = connect(moto, proxy.options)
        assert storage.list() == []
        assert put(storage, "shard", DATA) == "shard"
    assert by_obstore(proxy.requests[-1])
    for request in proxy.requests[-2:]:
        assert "/eu-west-1/" in request.headers["Authorization"]


def test_anonymous_access(minio):
    url = minio.fresh_url()
    anonymous = connect(minio, without_keys(minio.options) | {"anon": True}, url=url)
    put(connect(minio, url=url), "shard", DATA)
    with pytest.raises(StorageError, match="AccessDenied"):
        anonymous.read("shard", MIB)

    statement = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
    statement["Resource"] = f"arn:aws:s3:::{anonymous.location.path}/*"
    policy = {"Version": "2012-10-17", "Statement": [statement]}
    minio.client().put_bucket_policy(Bucket=BUCKET, Policy=json.dumps(policy))
    assert anonymous.read("shard", MIB) == DATA


@pytest.mark.usefixtures("no_ambient_credentials")
def test_credentials_that_appear_or_are_renewed_are_picked_up(minio, tmp_path):
    def store(key):
        (tmp_path / "credentials").write_text(
            f"[default]\naws_access_key_id={key}\naws_secret_access_key={SECRET}\n"
        )

    with FaultyProxy(minio) as proxy:
        storage = connect(minio, without_keys(proxy.options))
        with pytest.raises(StorageError, match="Unable to locate credentials"):
            storage.list()
        store("old-key")
        with pytest.raises(StorageError, match="InvalidAccessKeyId"):
            storage.list()
        store(KEY)
        proxy.inject(error(400, "ExpiredToken"))
        assert storage.list() == []


@pytest.mark.usefixtures("no_ambient_credentials")
def test_expiring_credentials_are_refreshed(moto, tmp_path):
    (tmp_path / "issue.py").write_text(
        "import datetime as d, json, uuid\n"
        "end = d.datetime.now(d.UTC) + d.timedelta(minutes=5)\n"
        "print(json.dumps(dict(Version=1, AccessKeyId='a', SecretAccessKey='b',\n"
        "    SessionToken=uuid.uuid4().hex, Expiration=end.isoformat())))\n"
    )
    (tmp_path / "config").write_text(
        f"[default]\ncredential_process = {sys.executable} -S {tmp_path}/issue.py\n"
    )
    with FaultyProxy(moto) as proxy:
        put(connect(moto, without_keys(proxy.options)), "shard", b"x")
    assert len({r.headers["X-Amz-Security-Token"] for r in proxy.requests}) == 2


def test_certificates_are_checked(minio_tls, monkeypatch):
    options = minio_tls.options | {"client_kwargs": {"region_name": "us-east-1"}}
    with pytest.raises(StorageError, match=r"not trusted.*AWS_CA_BUNDLE"):
        connect(minio_tls, options).list()
    unchecked = options | {"client_kwargs": {"verify": False}}
    assert connect(minio_tls, unchecked).list() == []
    monkeypatch.setenv("AWS_CA_BUNDLE", str(minio_tls.certificates / "ca.pem"))
    assert connect(minio_tls, options).list() == []


@pytest.mark.parametrize(
    ("store", "secure_proxy", "method"),
    [
        ("minio", False, "HEAD"),
        ("minio_tls", False, "CONNECT"),
        ("minio_tls", True, "CONNECT"),
    ],
)
def test_a_proxy_is_used(request, store, secure_proxy, method):
    server = request.getfixturevalue(store)
    with FaultyProxy(server, server.certificates if secure_proxy else None) as proxy:
        address = proxy.url.replace("://", "://me:p%40ss@")
        config = {"config_kwargs": {"proxies": {"http": address, "https": address}}}
        storage = connect(server, server.options | config)
        assert get(storage, put(storage, "shard", DATA), 0, len(DATA)) == DATA
    assert proxy.requests[0].method == method
    assert len(proxy.requests) >= 2  # the client's, and obstore's
    login = base64.b64encode(b"me:p@ss").decode()
    for seen in proxy.requests:
        assert f"127.0.0.1:{server.port}" in seen.path
        assert seen.headers["Proxy-Authorization"] == f"Basic {login}"


def test_a_store_without_batch_deletes(minio):
    with FaultyProxy(minio) as proxy:
        storage = connect(minio, proxy.options)
        names = [put(storage, name, b"x") for name in "abc"]
        proxy.inject(error(501, "NotImplemented"), method="POST")
        storage.delete(names[:2])
        assert storage.list() == [Entry("c", False, 1)]


def test_a_key_that_a_batch_could_not_delete_is_reported(minio):
    partial = b"<DeleteResult><Error><Key>b</Key></Error></DeleteResult>"
    with FaultyProxy(minio) as proxy:
        proxy.inject(Status(200, partial), method="POST")
        proxy.inject(error(403, "AccessDenied"), method="DELETE", key="locked")
        with pytest.raises(StorageError, match="AccessDenied"):
            connect(minio, proxy.options).delete(["a", "locked"])


@pytest.mark.parametrize(
    ("options", "fault", "words"),
    [
        ({"secret": "hunter2"}, None, "SignatureDoesNotMatch.*secret key"),
        ({"key": "hunter2"}, None, "InvalidAccessKeyId"),
        ({"token": "hunter2\n"}, None, "control character|Newline"),
        ({"token": "hunter2"}, error(400, "Odd", "saw hunter2"), r"Odd: saw \*\*\*"),
        ({"key": "hunter2"}, error(400, "Odd", "saw hunter2"), r"Odd: saw \*\*\*"),
        ({"endpoint_url": "//me:hunter2@127.0.0.1"}, None, "not a valid URI"),
        ({"pasword": "hunter2"}, None, "pasword"),
        ({"s3_additional_kwargs": {"SSEKMSKeyId": ["hunter2"]}}, None, "SSEKMSKeyId"),
    ],
)
def test_errors_name_the_cause_and_no_credential(minio, caplog, options, fault, words):
    caplog.set_level(logging.DEBUG, "asyncckpt")
    with FaultyProxy(minio) as proxy:
        if fault:
            proxy.inject(fault, times=None)
        with pytest.raises(StorageError, match=words) as caught:
            put(connect(minio, proxy.options | options), "shard", b"x")
    assert type(caught.value) is StorageError
    assert "hunter2" not in everything_about(caught.value) + caplog.text
    assert len(proxy.requests) <= 4  # two for the region, obstore's and the client's


def test_an_access_point_counts_as_the_bucket(minio):
    point = "arn:aws:s3:us-west-2:123456789012:accesspoint/training"
    client = S3Client(Location.parse(f"s3://{point}/run"), minio.options)
    assert client._bucket == point
    assert client.key(Location.parse(f"s3://{point}/run/a")) == "run/a"


def test_the_content_type_that_is_asked_for_is_sent(minio):
    extra = {"s3_additional_kwargs": {"ContentType": "x/y"}}
    with FaultyProxy(minio) as proxy:
        put(connect(minio, proxy.options | extra), "shard", b"x")
    assert by_obstore(proxy.requests[-1])
    assert proxy.requests[-1].headers.get_all("Content-Type") == ["x/y"]


def test_an_argument_that_no_request_takes_is_not_dropped_in_silence(moto, caplog):
    extra = {"s3_additional_kwargs": {"StorageClas": "STANDARD_IA"}}
    put(connect(moto, moto.options | extra), "shard", b"x")
    assert "No request to S3 takes StorageClas" in caplog.text


STS_REPLY = b"""<AssumeRoleResponse><AssumeRoleResult><Credentials>
<AccessKeyId>a</AccessKeyId><SecretAccessKey>b</SecretAccessKey>
<SessionToken>from-sts</SessionToken><Expiration>2099-01-01T00:00:00Z</Expiration>
</Credentials></AssumeRoleResult></AssumeRoleResponse>"""


@pytest.mark.usefixtures("no_ambient_credentials")
@pytest.mark.parametrize(("status", "code"), [(503, "Busy"), (400, "Throttling")])
def test_a_throttled_token_service_does_not_fail_a_write(
    moto, monkeypatch, tmp_path, status, code
):
    (tmp_path / "config").write_text(
        "[default]\nrole_arn = arn:aws:iam::123456789012:role/r\nsource_profile = "
        "base\n[profile base]\naws_access_key_id = a\naws_secret_access_key = b\n"
    )
    body = f"<ErrorResponse><Error><Code>{code}</Code></Error></ErrorResponse>".encode()
    with FaultyProxy(moto) as sts, FaultyProxy(moto) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", sts.url)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        throttled = sts.inject(Status(status, body), times=5)
        sts.inject(Status(200, STS_REPLY), times=None)
        storage = connect(moto, without_keys(proxy.options))
        assert storage.read(put(storage, "shard", DATA), MIB) == DATA
    assert throttled.hits == 5
    assert {r.headers["X-Amz-Security-Token"] for r in proxy.requests} == {"from-sts"}


@pytest.mark.usefixtures("no_ambient_credentials")
def test_a_container_endpoint_that_is_briefly_down_does_not_fail_a_write(
    moto, monkeypatch
):
    keys = {"AccessKeyId": "a", "SecretAccessKey": "b", "Token": "c"}
    body = json.dumps(keys | {"Expiration": "2099-01-01T00:00:00Z"}).encode()
    with FaultyProxy(moto) as container:
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", container.url)
        down = container.inject(Status(503), times=3)  # all of botocore's own attempts
        container.inject(Status(200, body), times=None)
        storage = connect(moto, without_keys(moto.options))
        assert storage.read(put(storage, "shard", DATA), MIB) == DATA
    assert down.hits == 3


def test_a_versioned_bucket_keeps_what_retention_deletes(minio):
    """docs/storage.md says so, and what to do about it."""
    client, versioned = minio.client(), {"Bucket": "versioned"}
    client.create_bucket(**versioned)
    client.put_bucket_versioning(
        **versioned, VersioningConfiguration={"Status": "Enabled"}
    )
    storage = connect(minio, url="s3://versioned/run")
    put(storage, "step/shard", DATA)
    storage.remove_folder("step")
    assert storage.list("step") == []
    (kept,) = client.list_object_versions(**versioned)["Versions"]
    assert kept["Size"] == len(DATA)
