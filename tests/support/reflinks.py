"""A folder in which files can be cloned."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def reflink_folder(tmp_path, monkeypatch):
    """Real under $REFLINK_DIR (XFS or btrfs). Without it, a plain copy stands in."""
    if real := os.environ.get("REFLINK_DIR"):
        with tempfile.TemporaryDirectory(dir=real) as folder:
            yield Path(folder)
        return

    def clone(target, _request, source):
        os.pwrite(target, os.pread(source, os.fstat(source).st_size, 0), 0)

    monkeypatch.setattr("fcntl.ioctl", clone)
    yield tmp_path
