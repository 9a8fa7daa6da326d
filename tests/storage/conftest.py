import uuid

import pytest

from asyncckpt.storage import Location, Storage
from tests.support.proxy import FaultyProxy


@pytest.fixture(params=["local", "memory", "moto", "minio", "minio_tls", "gcs"])
def any_storage(request, tmp_path):
    """An empty place on each kind of store, under a name that is easy to mangle."""
    options = None
    if request.param == "local":
        url = str(tmp_path)
    elif request.param == "memory":
        url = f"memory://{uuid.uuid4().hex}"
    else:
        server = request.getfixturevalue(request.param)
        url, options = server.fresh_url(), server.options
    storage = Storage(Location.parse(f"{url}/é +[a]*#%41?x=1&"), options, timeout=60)
    yield storage
    storage.close()


@pytest.fixture(params=["minio", "gcs"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def proxy(server):
    with FaultyProxy(server, server.certificates) as proxy:
        yield proxy
