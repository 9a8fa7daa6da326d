"""The ``checkpoint-N`` folders in which subclasses and callbacks keep files.

Their code names ``output_dir/checkpoint-N`` itself, so the files are written and left
there, as under ``Trainer``. A checkpoint holds copies, and a resume puts those back.
"""

from __future__ import annotations

import fnmatch
import os
import re
import shutil
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from asyncckpt import StorageError
from asyncckpt.integrations.interface import (
    Listing,
    SavedFiles,
    format_truncated,
    logger,
)

_NAME = re.compile(rf"{PREFIX_CHECKPOINT_DIR}-([0-9]+)")
_STATE = re.compile(
    r"(model|adapter_model|pytorch_model)(-[0-9]+-of-[0-9]+)?\.(safetensors|bin)"
    r"(\.index\.json)?|(optimizer|scheduler|scaler)\.(pt|bin)|rng_state(_[0-9]+)?\.pth"
    r"|pytorch_model_fsdp(_0|\.bin)|optimizer_0|global_step[0-9]+(_universal)?"
    r"|trainer_state\.json"
)
# Only a folder with this file is ever deleted.
_MARKER = "_asyncckpt.txt"
_MARKER_TEXT = (
    "This folder holds only what a Trainer subclass or a callback wrote at this step.\n"
    "The checkpoint itself, with a copy of these files, is in checkpoint_path.\n"
)
_LOCAL_MARKER_TEXT = (
    "This folder is for a save to the local tier. The next save deletes it.\n"
)


def is_trainers_own(path: str | os.PathLike[str]) -> bool:
    """Whether this is a ``checkpoint-N`` folder that the plain ``Trainer`` wrote."""
    folder = Path(path)
    return (folder / TRAINER_STATE_NAME).is_file() and _is_trainers(os.listdir(folder))


def _is_trainers(names: Collection[str]) -> bool:
    # A callback may write the state into a folder of ours, which has a marker.
    return TRAINER_STATE_NAME in names and (
        _MARKER not in names or bool(fnmatch.filter(names, "rng_state*.pth"))
    )


def last_of_trainer_in(list_folder: Callable[[str], list[str]]) -> str | None:
    """Name the plain ``Trainer``'s last ``checkpoint-N`` in any store."""
    matches = filter(None, map(_NAME.fullmatch, list_folder("")))
    names = (match[0] for match in sorted(matches, key=lambda m: -int(m[1])))
    return next((name for name in names if _is_trainers(list_folder(name))), None)


def is_extra(name: str) -> bool:
    """Whether a child of a ``checkpoint-N`` is none of those that hold its state."""
    return not _STATE.fullmatch(name)


def folder_name(step: int) -> str:
    return f"{PREFIX_CHECKPOINT_DIR}-{step}"


class StepFiles:
    """One save's folder. The background stores its files once it is sealed."""

    def __init__(
        self, folders: Folders, step: int, seconds: float, *, is_local: bool
    ) -> None:
        self.path, self.is_local = folders.path_of(step), is_local
        self.failure: OSError | None = None
        self.processor: Mapping[str, bytes] = {}  # stored beside the folder's files
        self._folders, self._seconds = folders, seconds
        self._sealed = threading.Event()
        self._deadline: float | None = None
        self._stored: Listing | None = None

    def seal(self) -> None:
        self._sealed.set()

    def hurry(self) -> None:
        """Let the commit go ahead, since this rank is about to wait for it."""
        if not self._sealed.is_set():
            self._deadline = 0.0
            self.seal()

    def wait(self, seconds: float) -> bool:
        if self._deadline is None:
            self._deadline = time.monotonic() + self._seconds
        is_sealed = self._sealed.wait(seconds)
        if self.failure:
            raise StorageError(
                f"The trainer could not write its own files in {self.path}: "
                f"{self.failure}. The checkpoint would lack them, so it was dropped."
            )
        return is_sealed

    def is_urgent(self) -> bool:
        return self._deadline is not None and time.monotonic() > self._deadline

    def listing(self) -> Listing:
        self._stored = self.written() if self._folders.is_keeper else {}
        if self._stored and self.path not in self._folders.old:
            self._folders.mark(self.path, is_local=self.is_local)
        return self._stored

    def written(self) -> Listing:
        """The folder's files, but for those of an old checkpoint in the same place."""
        old = self._folders.old.get(self.path, {})
        found = _listing(self.path).items()
        return {path: version for path, version in found if old.get(path) != version}

    @contextmanager
    def copies(self, paths: list[str]) -> Iterator[str]:
        # A local save may run beside one that is on its way to the run.
        with self._folders.scratch("-local" if self.is_local else "") as scratch:
            for path in paths:
                (scratch / path).parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileNotFoundError):  # the program has removed it
                    shutil.copyfile(self.path / path, scratch / path)
            yield str(scratch)

    def close(self) -> None:
        """Once the save is over: remove the folder if empty, and name what it lacks."""
        if not self._folders.is_keeper:
            return
        with suppress(OSError):
            self.path.rmdir()
        if self._stored is not None:  # else the save failed
            self._warn_of_late_files(self._stored)
        if self.is_local:
            self._folders.mark(self.path, is_local=True)

    def _warn_of_late_files(self, stored: Listing) -> None:
        late = [p for p, v in self.written().items() if stored.get(p) != v]
        if lost := late + _unstorable(self.path):
            self._folders.warn_once(
                "The checkpoint has no copy of %s in %s. It takes the plain files that "
                "are written until the last on_save returns or waits for the commit.",
                format_truncated(lost),
                self.path,
            )


class Folders:
    """The folders in one ``output_dir``, during one call of ``train``."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._root = Path(os.path.abspath(trainer.args.output_dir))
        self._warned = False
        # Of the ranks that see the same folders, the one that reads and tidies them.
        self.is_keeper: bool = trainer.is_local_process_zero()
        self._at_start = set(self._by_step().values())
        self.old = {
            path: _listing(path)
            for path in self._by_step().values()
            if self.is_keeper and is_trainers_own(path)
        }

    def choose_keepers(self) -> None:
        """Add ranks that have an ``output_dir`` of their own. This is a collective."""
        place = socket.gethostname(), os.path.realpath(self._root)
        if self._trainer.args.world_size > 1:
            first = gather_object([place]).index(place)
            self.is_keeper |= first == self._trainer.args.process_index

    def path_of(self, step: int) -> Path:
        return self._root / folder_name(step)

    def step_of(self, path: str) -> int | None:
        """The step, if ``path`` is one of these folders."""
        match = _NAME.fullmatch(os.path.basename(path))
        step = int(match[1]) if match else None
        is_ours = step is not None and os.path.realpath(self.path_of(step)) == path
        return step if is_ours else None

    def last_of_trainer(self) -> str | None:
        own = {s: path for s, path in self._by_step().items() if is_trainers_own(path)}
        return str(own[max(own)]) if own else None

    def restore(self, saved: SavedFiles) -> Path:
        """Put a checkpoint's files back, checked. Return the folder that has them."""
        if saved.foreign and saved.foreign.is_local:
            return Path(saved.foreign.path)
        folder = self.path_of(saved.step)
        # Trainer's own checkpoint must not change.
        if saved.foreign or is_trainers_own(folder):
            folder = self._root / "_async-files" / folder.name
        if self.is_keeper and (saved.has_files or saved.foreign):
            with self.scratch() as scratch:
                if saved.foreign:
                    shutil.rmtree(folder, ignore_errors=True)  # of another checkpoint
                    saved.fetch_foreign(scratch, is_extra)
                else:
                    saved.fetch(self._trainer.args.process_index, str(scratch))
                for path in _listing(scratch):
                    (folder / path).parent.mkdir(parents=True, exist_ok=True)
                    os.replace(scratch / path, folder / path)
            self.mark(folder, is_local=saved.is_local and not _marker_in(folder))
        return folder

    def mark(self, folder: Path, *, is_local: bool) -> None:
        """Let the folder be deleted. One that was there before is no local save's."""
        if not (is_local and folder in self._at_start):
            with suppress(OSError):
                text = _LOCAL_MARKER_TEXT if is_local else _MARKER_TEXT
                (folder / _MARKER).write_text(text)

    def remove_local(self, but: Path | None) -> None:
        """Delete the folders of local saves, which come every few steps."""
        for step, path in self._by_step().items() if self.is_keeper else ():
            if path != but and _marker_in(path) == _LOCAL_MARKER_TEXT.encode():
                shutil.rmtree(path, ignore_errors=True)
            elif path in self._at_start and step < self._trainer.state.global_step:
                with suppress(OSError):  # A job that is killed leaves an empty one.
                    path.rmdir()

    def rotate(self) -> None:
        """Delete the folders beyond ``save_total_limit``, but for the best."""
        limit = self._trainer.args.save_total_limit or 0
        if limit < 1 or not self.is_keeper:
            return
        marked = []
        for step, path in self._by_step().items():
            with suppress(OSError):  # not ours, or another node has deleted it
                marked.append(((path / _MARKER).stat().st_mtime_ns, step, path))
        for _, step, path in sorted(marked)[:-limit]:
            state = self._trainer.state
            is_needed = step in (state.best_global_step, state.global_step)
            if not (is_needed or is_trainers_own(path)):
                shutil.rmtree(path, ignore_errors=True)

    @contextmanager
    def scratch(self, suffix: str = "") -> Iterator[Path]:
        """An empty folder on the same disk. The next use clears what a kill leaves."""
        path = self._root / f"_async-scratch-{self._trainer.args.process_index}{suffix}"
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir(parents=True)
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def warn_once(self, message: str, *args: object) -> None:
        if not self._warned:
            self._warned = True
            logger.warning(message, *args)

    def _by_step(self) -> dict[int, Path]:
        found = ((_NAME.fullmatch(path.name), path) for path in self._root.glob("*"))
        return {int(match[1]): path for match, path in found if match}


def _paths_under(folder: Path) -> Iterator[Path]:
    """Yield every path below, although the program may remove a subfolder meanwhile."""

    def raise_if_a_fault(error: OSError) -> None:
        if not isinstance(
            error, FileNotFoundError | NotADirectoryError | PermissionError
        ):
            raise error

    for parent, folders, files in os.walk(folder, onerror=raise_if_a_fault):
        for name in folders + files:
            yield Path(parent, name)


def _listing(folder: Path) -> Listing:
    listing = {}
    for path in _paths_under(folder):
        with suppress(FileNotFoundError):
            if path.is_file() and path != folder / _MARKER:
                stat = path.stat()
                version = f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns}"
                listing[path.relative_to(folder).as_posix()] = version
    return listing


def _unstorable(folder: Path) -> list[str]:
    """Links to folders, broken links and special files."""
    return [
        path.relative_to(folder).as_posix()
        for path in _paths_under(folder)
        if path.is_symlink() or path.exists()  # else it has just been removed
        if not path.is_file() and (path.is_symlink() or not path.is_dir())
    ]


def _marker_in(folder: Path) -> bytes:
    with suppress(OSError):
        return (folder / _MARKER).read_bytes()
    return b""
