"""A store of each family of fsspec filesystems."""

import uuid
from base64 import b64encode
from contextlib import ExitStack
from functools import cache

import fsspec
import pytest
from fsspec.implementations.arrow import HadoopFileSystem

from tests.support.file_servers import PASSWORD, USER, file_server
from tests.support.servers import BUCKET, KEY, SECRET

SERVED_BY = {"ftp": "ftp", "paramiko": "sftp", "sshfs": "sftp", "webdav": "webdav"}
FAMILIES = [
    *("hdfs", "arrows3", "memory", "s3fs"),
    *("dir", "dir-s3", "dir-ftp", "asyncwrapper"),
    *("simplecache", "filecache", "blockcache"),
    *SERVED_BY,
]


class ArrowOnDisk(HadoopFileSystem):
    """All of ``hdfs://`` but the cluster: Arrow is given a local folder instead."""

    def __init__(self, host, port, folder, **options):
        from pyarrow import fs

        inner = fs.SubTreeFileSystem(folder, fs.LocalFileSystem())
        super(HadoopFileSystem, self).__init__(inner, **options)


class ArrowOnS3(HadoopFileSystem):
    def __init__(self, host, port, **options):
        from pyarrow import fs

        inner = fs.S3FileSystem(
            access_key=KEY,
            secret_key=SECRET,
            region="us-east-1",
            endpoint_override=f"http://{host}:{port}",
        )
        super(HadoopFileSystem, self).__init__(inner, **options)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path).lstrip("/")


def register():
    """Give a protocol to the classes that have none, or that share one."""
    from fsspec.implementations.sftp import SFTPFileSystem
    from s3fs import S3FileSystem
    from sshfs import SSHFileSystem

    for protocol, cls in {
        "hdfs": ArrowOnDisk,
        "arrows3": ArrowOnS3,
        "s3fs": type("PlainS3", (S3FileSystem,), {"protocol": "s3fs"}),
        "paramiko": SFTPFileSystem,
        "sshfs": SSHFileSystem,
    }.items():
        fsspec.register_implementation(protocol, cls, clobber=True)


def on_server(family, port, password=PASSWORD):
    """The start of a URL, and the options, for a client of a file server."""
    if family == "webdav":
        login = b64encode(f"{USER}:{password}".encode()).decode()
        return "webdav://", {
            "base_url": f"http://127.0.0.1:{port}",
            "headers": {"Authorization": f"Basic {login}"},
            "trust_env": False,
        }
    # The SSH clients are kept from the keys and the agent of whoever runs the tests.
    options = {
        "ftp": {},
        "paramiko": {"look_for_keys": False, "allow_agent": False},
        "sshfs": {"client_keys": None, "agent_path": None, "config": None},
    }[family]
    return f"{family}://{USER}@127.0.0.1:{port}/", options | {"password": password}


@pytest.fixture(scope="session")
def port_of(tmp_path_factory):
    """``port_of(kind)`` starts a file server of that kind, once."""
    folder = tmp_path_factory.mktemp("served")
    register()
    with ExitStack() as servers:
        yield cache(
            lambda kind: servers.enter_context(file_server(kind, folder / kind))
        )


@pytest.fixture(scope="session")
def store_of(request, port_of, tmp_path_factory):
    """``store_of(family)`` returns the URL of an empty place, and its options."""
    folder = tmp_path_factory.mktemp("stores")

    def wrapping(protocol, options):
        return {"target_protocol": protocol, "target_options": options}

    def start_and_options(family):
        if family in SERVED_BY:
            return on_server(family, port_of(SERVED_BY[family]))
        if family == "memory":
            return "memory://", None
        if family == "hdfs":
            return "hdfs://127.0.0.1:8020/", {"folder": str(folder)}
        if family == "dir":
            return "dir://", wrapping("file", {}) | {"path": str(folder)}
        if family == "dir-ftp":
            login = {"username": USER, "password": PASSWORD}
            address = {"host": "127.0.0.1", "port": port_of("ftp")}
            return "dir://", wrapping("ftp", login | address) | {"path": "/under"}
        if family in ("asyncwrapper", "simplecache"):
            return f"{family}://{folder}/", wrapping("file", {})
        minio = request.getfixturevalue("minio")
        return {
            "arrows3": (f"arrows3://127.0.0.1:{minio.port}/{BUCKET}/", None),
            "s3fs": (f"s3fs://{BUCKET}/", minio.options),
            "dir-s3": ("dir://", wrapping("s3", minio.options) | {"path": BUCKET}),
        }.get(family, (f"{family}://{BUCKET}/", wrapping("s3", minio.options)))

    def store(family):
        start, options = start_and_options(family)
        return start + uuid.uuid4().hex[:12], options

    return store
