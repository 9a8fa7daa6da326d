"""What a power cut could leave of a folder, worked out from the real system calls.

A file's bytes are safe once the file is synced, and a name once its folder is. Each
other change may survive or not, whatever becomes of the rest.
"""

import errno
import os
import random
import stat
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

_CALLS = ("fsync", "mkdir", "open", "pwritev", "rename", "replace", "rmdir", "unlink")


class Disk:
    """``images`` maps each possible remainder to the highest ``promised`` for it."""

    def __init__(self, root, mixtures):
        self.images, self.promised = {}, 0
        self.fsyncs, self.failing_fsync = 0, None
        self._root, self._mixtures = root, mixtures
        self._random, self._lock = random.Random(0), threading.RLock()
        self._open, self._held = os.open, {}
        # By inode: a file's bytes, or a folder's inodes by name.
        self._live, self._safe = {}, {}
        self._top = self._scan(root)
        self._safe = dict(self._live)

    @contextmanager
    def watching(self):
        with ExitStack() as stack:
            for name in _CALLS:
                stack.enter_context(mock.patch.object(os, name, self._wrap(name)))
            yield self
        for descriptor in self._held.values():
            os.close(descriptor)

    def promise(self, step):
        with self._lock:
            self.promised = step
            self._cut()

    def _wrap(self, name):
        real = getattr(os, name)

        def call(*args, **kwargs):
            with self._lock:
                if name == "fsync":
                    self.fsyncs += 1
                    if self.fsyncs == self.failing_fsync:
                        raise OSError(errno.EIO, os.strerror(errno.EIO))
                result = real(*args, **kwargs)
                self._scan(self._root)
                if (
                    name == "fsync"
                    and (inode := os.fstat(args[0]).st_ino) in self._live
                ):
                    self._safe[inode] = self._live[inode]
                self._cut()
                return result

        return call

    def _scan(self, path):
        status = os.lstat(path)
        inode = status.st_ino
        if inode not in self._held:  # so that no later file gets this number
            self._held[inode] = self._open(path, os.O_RDONLY)
        if stat.S_ISDIR(status.st_mode):
            self._live[inode] = {n: self._scan(path / n) for n in os.listdir(path)}
        else:
            self._live[inode] = os.pread(self._held[inode], status.st_size, 0)
        self._safe.setdefault(inode, type(self._live[inode])())
        return inode

    def _cut(self):
        changes = []
        for inode, live in self._live.items():
            safe = self._safe[inode]
            if isinstance(live, dict):
                names = sorted(live.keys() | safe.keys())
                changes += [(inode, n) for n in names if live.get(n) != safe.get(n)]
            elif live != safe:
                changes.append(inode)
        survivors = [set(), set(changes)]
        survivors += [{change} for change in changes]
        survivors += [set(changes) - {change} for change in changes]
        for _ in range(self._mixtures):
            survivors.append({c for c in changes if self._random.random() < 0.5})
        for kept in survivors:
            self.images[tuple(self._files(self._top, kept, ""))] = self.promised

    def _files(self, inode, kept, path):
        live, safe = self._live[inode], self._safe[inode]
        if not isinstance(live, dict):
            yield path, live if inode in kept else safe
            return
        for name in sorted(live.keys() | safe.keys()):
            if child := (live if (inode, name) in kept else safe).get(name):
                yield from self._files(child, kept, os.path.join(path, name))


def lay_out(image, folder):
    for name, data in image:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(data)
