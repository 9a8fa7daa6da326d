import os
from pathlib import Path

import pytest

from asyncckpt.errors import UsageError
from asyncckpt.storage import Location
from tests.storage.helpers import everything_about


def test_spellings_of_one_folder_are_equal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "link").symlink_to(tmp_path)
    spellings = ["run", "./run/", "~/run", "x/../run", "link/run", Path("run")]
    spellings += [f"/{tmp_path}//run//", f"file://{tmp_path}/run", "file://run"]
    spellings += [f"FILE://localhost{tmp_path}/run", f"local://{tmp_path}/run"]
    locations = {Location.parse(spelling) for spelling in spellings}
    monkeypatch.chdir("/")
    assert [(str(one), one.is_local) for one in locations] == [
        (f"{tmp_path}/run", True)
    ]


@pytest.mark.parametrize(
    ("text", "normal"),
    [
        ("s3a://bucket//run/./a/", "s3://bucket/run/a"),
        ("S3://bucket/", "s3://bucket"),
        ("gcs://my_bucket/run", "gs://my_bucket/run"),
        ("memory:///run/", "memory://run"),
        ("hdfs:///run", "hdfs:///run"),
        ("sftp://me@host:22/a@b", "sftp://me@host:22/a@b"),
        ("sftp://host:22/a@b", "sftp://host:22/a@b"),
        ("s3://bucket/é [a]*#%20?b=c:d@e", "s3://bucket/é [a]*#%20?b=c:d@e"),
        ("file:///no-such/é [a]*#%20?b", "/no-such/é [a]*#%20?b"),
        ("/no-such/a::b", "/no-such/a::b"),
    ],
)
def test_normal_form(text, normal):
    assert str(Location.parse(text)) == normal
    assert Location.parse(text) == Location.parse(normal)


@pytest.mark.parametrize("top", ["/", "s3://bucket", "memory://top"])
def test_walking_down_and_up(top):
    top = Location.parse(top)
    file = top / "no-such" / "step/shard"
    assert file == Location.parse(str(top).rstrip("/") + "/no-such/step/shard")
    assert file.name == "shard"
    assert file.parent.parent.parent == top == top / ""
    assert top.parent is None


@pytest.mark.parametrize(
    ("path", "complaint"),
    [
        ("", "empty"),
        (None, "NoneType"),
        (b"run", "bytes"),
        ("a\0b", "NUL"),
        ("file://", "no folder"),
        ("s3://", "bucket"),
        ("gs:///run", "bucket"),
        ("s3://host:9000/bucket", "endpoint_url"),
        ("s3://bucket/a/../b", r"'\.\.'"),
        ("s4://bucket/run", "Unknown protocol 's4://'"),
        (Path("s3://bucket/run"), "pathlib"),
        ("simplecache::s3://bucket/run", "Chained"),
    ],
)
def test_nonsense_is_refused_with_the_reason(path, complaint):
    with pytest.raises(UsageError, match=complaint):
        Location.parse(path)


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:hunter2@bucket/run",
        "s3://key:hunter2/more@bucket/run",
        "s3://key:12/hunter2@bucket/run",
        "gs://hunter2@bucket/run",
        "sftp://me:hunter2@host/run",
        "sftp://me@example.org:hunter2@host/run",
        "s4://me:hunter2@host/run",
    ],
)
def test_credentials_in_a_url_are_refused_unseen(url):
    with pytest.raises(UsageError) as caught:
        Location.parse(url)
    assert "hunter2" not in everything_about(caught.value)


def test_a_deleted_working_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.rmdir(tmp_path)
    with pytest.raises(UsageError, match="working folder"):
        Location.parse("run")


def test_azures_protocols_share_their_options():
    azure = Location.parse("az://a/run")
    assert azure.shares_options_with(Location.parse("abfs://b/run"))
    assert not azure.shares_options_with(Location.parse("s3://b/run"))
