"""Rewrites a checkpoint's JSON, with hashes that are right again."""

import json
from contextlib import contextmanager
from pathlib import Path

from xxhash import xxh3_128_hexdigest as digest


def read_json(folder):
    """The manifest without its seal, and rank 0's index."""
    manifest = json.loads(Path(folder, "manifest.json").read_bytes())
    del manifest["asyncckpt"]
    return manifest, json.loads(Path(folder, "rank-00000.json").read_bytes())


def as_bytes(tree):
    return json.dumps(tree, separators=(",", ":")).encode()


def sealed(manifest_bytes):
    body = manifest_bytes[1:]
    return b'{"asyncckpt":"%s",%s' % (digest(body).encode(), body)


def write_index(folder, manifest, data):
    Path(folder, "rank-00000.json").write_bytes(data)
    manifest["indexes"][0].update(size=len(data), hash=digest(data))


def write_manifest(folder, data):
    Path(folder, "manifest.json").write_bytes(sealed(data))


@contextmanager
def forging(folder):
    """Yields the manifest and rank 0's index, to be changed in place."""
    manifest, index = read_json(folder)
    yield manifest, index
    write_index(folder, manifest, as_bytes(index))
    write_manifest(folder, as_bytes(manifest))
