"""Real object stores on loopback, as context managers and as pytest fixtures."""

import base64
import logging
import os
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

BUCKET = "checkpoints"
KEY = "testkey"
SECRET = "testsecret"
ACCOUNT = "testaccount"
ACCOUNT_KEY = base64.b64encode(SECRET.encode()).decode()


@dataclass(frozen=True)
class Server:
    protocol: str
    port: int
    options: dict  # storage_options, fit for JSON
    certificates: Path | None = None  # holds ca.pem, public.crt and private.key
    data: Path | None = None  # where MinIO keeps its buckets
    pid: int | None = None  # MinIO's

    def fresh_url(self):
        """A prefix that holds nothing yet."""
        return f"{self.protocol}://{BUCKET}/{uuid.uuid4().hex[:12]}"

    def options_at(self, endpoint):
        """The options for the same store at another address, such as a proxy's."""
        if self.protocol == "az":
            return _azure_options(endpoint)
        return self.options | {"endpoint_url": endpoint}

    def client(self):
        """An independent S3 client, to set up a bucket and to look into it."""
        import botocore.session

        return botocore.session.Session().create_client(
            "s3",
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            endpoint_url=self.options["endpoint_url"],
            **self.options["client_kwargs"],
        )


@contextmanager
def moto_server():
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with _running(command, f"http://127.0.0.1:{port}/moto-api/"):
        yield _s3_server(f"http://127.0.0.1:{port}", port)


def find_program(variable, name):
    return shutil.which(os.environ.get(variable) or name)


def find_minio():
    return find_program("MINIO", "minio")


@contextmanager
def minio_server(tls=False, region=None):
    program = find_minio()
    if program is None:
        raise FileNotFoundError("MinIO was not found. Put it on PATH, or set $MINIO.")
    port = free_port()
    endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{port}"
    environment = {
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_SITE_REGION": region or "",
    }
    with tempfile.TemporaryDirectory(prefix="minio-") as folder:
        certificates = Path(folder, "certs")
        certificates.mkdir()
        context = _issue_certificates(certificates) if tls else None
        command = [program, "server", f"{folder}/data", "--quiet"]
        command += ["--address", f"127.0.0.1:{port}", "--certs-dir", certificates]
        health = f"{endpoint}/minio/health/cluster"
        with _running(command, health, environment, context) as process:
            server = _s3_server(endpoint, port, certificates if tls else None, region)
            yield replace(server, data=Path(folder, "data"), pid=process.pid)


@contextmanager
def gcs_server():
    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    command = [
        sys.executable,
        str(Path(__file__).with_name("gcs_emulator.py")),
        "start",
        "-q",
    ]
    command += ["-H", "127.0.0.1", "--port", str(port), "--in-memory"]
    command += ["--default-bucket", BUCKET]
    with _running(command, f"{endpoint}/storage/v1/b/{BUCKET}"):
        options = {"token": "anon", "project": "test", "endpoint_url": endpoint}
        yield Server("gs", port, options)


@contextmanager
def azurite_server():
    from azure.storage.blob import BlobServiceClient

    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    command = [find_program("AZURITE", "azurite-blob"), "--blobPort", str(port)]
    command += ["--blobHost", "127.0.0.1", "--inMemoryPersistence", "--silent"]
    command += ["--disableTelemetry", "--skipApiVersionCheck"]
    with _running(command, endpoint, {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"}):
        options = _azure_options(endpoint)
        service = BlobServiceClient.from_connection_string(options["connection_string"])
        service.create_container(BUCKET)
        yield Server("az", port, options)


@pytest.fixture(scope="session")
def azurite():
    if find_program("AZURITE", "azurite-blob") is None:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("Azurite was not found. Put azurite-blob on PATH, or set $AZURITE.")
    logging.getLogger("azure").setLevel(logging.ERROR)  # It warns of each empty reply.
    with azurite_server() as server:
        yield server


@pytest.fixture(scope="session")
def moto():
    with moto_server() as server:
        yield server


@pytest.fixture(scope="session")
def minio():
    require_minio()
    with minio_server() as server:
        yield server


@pytest.fixture(scope="session")
def minio_tls():
    require_minio()
    with minio_server(tls=True) as server:
        yield server


@pytest.fixture(scope="session")
def gcs():
    with gcs_server() as server:
        yield server


def require_minio():
    if find_minio() is None:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("MinIO was not found. Put it on PATH, or set $MINIO.")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _s3_server(endpoint, port, certificates=None, region=None):
    client_kwargs = {"region_name": region or "us-east-1"}
    if certificates:
        client_kwargs["verify"] = str(certificates / "ca.pem")
    options = {"key": KEY, "secret": SECRET, "endpoint_url": endpoint}
    server = Server(
        "s3", port, options | {"client_kwargs": client_kwargs}, certificates
    )
    server.client().create_bucket(Bucket=BUCKET)
    return server


def _azure_options(endpoint):
    login = f"AccountName={ACCOUNT};AccountKey={ACCOUNT_KEY}"
    return {"connection_string": f"{login};BlobEndpoint={endpoint}/{ACCOUNT}"}


def _issue_certificates(folder):
    import trustme

    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1", "localhost")
    certificate.cert_chain_pems[0].write_to_path(folder / "public.crt")
    certificate.private_key_pem.write_to_path(folder / "private.key")
    return ssl.create_default_context(cafile=folder / "ca.pem")


@contextmanager
def _running(command, health_url, environment=None, context=None):
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            command,
            env=os.environ | (environment or {}),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        try:
            deadline = time.monotonic() + 120
            while not _answers(opener, health_url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command} did not start:\n{log.read()}")
                time.sleep(0.05)
            yield process
        finally:
            process.kill()
            process.wait()


def _answers(opener, url):
    try:
        opener.open(url, timeout=5).close()
    except urllib.error.HTTPError as error:
        return error.code == 400  # all that Azurite says without an account
    except OSError:
        return False
    return True
