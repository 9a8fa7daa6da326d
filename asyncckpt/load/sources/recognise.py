"""Finds another tool's checkpoint at a path, or the newest one in it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable

from asyncckpt.errors import (
    CheckpointNotFoundError,
    DamagedCheckpointError,
    UsageError,
    format_truncated,
    printable,
)
from asyncckpt.format.names import MANIFEST, is_rank_file
from asyncckpt.load.sources import accelerate, dcp, deepspeed, hub_cache, weights
from asyncckpt.load.sources.contents import Contents
from asyncckpt.load.sources.files import Files
from asyncckpt.load.sources.foreign import ForeignSource, naming_damage
from asyncckpt.log import logger
from asyncckpt.storage import Storage
from asyncckpt.storage.catalog import Folder

_TRAINING_TOOLS = (
    accelerate,
    deepspeed,
    dcp,
)  # The first may hold the others' folders.
_NUMBERED = re.compile(
    r"((?:checkpoint|ckpt|step|global_step|iter|epoch)[-_]?|)([0-9]{1,18})"
    r"(?:\.(?:pt|pth|ckpt|bin|safetensors))?"
)
_FILE = re.compile(r".+\.(safetensors|index\.json|bin|pt|pth|ckpt|tar)", re.DOTALL)
_LAST = re.compile(r"(\w+[-_])?(last|latest|final)([-_]\w+)?\.(pt|pth|ckpt)")
_LATEST = ("latest", "latest_universal")  # DeepSpeed names its newest tag in these
_PARENTS = ("checkpoints", "checkpoint")  # as accelerate and torchtitan call them
_DEEPEST = 3


def open_file(storage: Storage, step: int | None = None) -> ForeignSource | None:
    """Open the checkpoint that the location is, if that is a single file."""
    location, parent = storage.location, storage.location.parent
    is_file = (
        os.path.isfile(location.path)
        if location.is_local
        else _FILE.fullmatch(location.name) and not storage.list()
    )
    if not (parent and is_file):
        return None
    is_dcp = location.name.endswith((".distcp", ".metadata"))
    if is_dcp or location.name == MANIFEST or is_rank_file(location.name):
        raise UsageError(f"{location} is one file of a checkpoint. Give its folder.")
    files = _files_at(storage.at(parent))
    if not files.has_file(location.name):
        return None
    return _of_step(_child(files, location.name), step, storage)


def open_foreign(storage: Storage, step: int | None = None) -> ForeignSource | None:
    """Open the folder's checkpoint, or else its newest, or that of ``step``."""
    source = _search(_files_at(storage), step, 0)
    return source and _of_step(source, step, storage)


def _of_step(
    source: ForeignSource, step: int | None, storage: Storage
) -> ForeignSource:
    if step not in (None, source.manifest.step):
        raise CheckpointNotFoundError(
            f"{storage.location} has no checkpoint of step {step}. "
            f"{source.storage.location / source.folder.name} is of step "
            f"{source.manifest.step}."
        )
    return source


def foreign_names(storage: Storage) -> list[str]:
    """Name what looks like other tools' checkpoints here. "" is the folder itself."""
    files = Files(storage)
    if any(tool.recognises(files) for tool in _TRAINING_TOOLS):
        return [""]
    numbered = _numbered(files)
    return [name for name, (stem, _) in numbered.items() if stem]


def _files_at(storage: Storage) -> Files:
    if found := hub_cache.split_snapshot(storage.location):
        return Files(storage.at(found[0]), found[1])
    return Files(storage)


def _search(files: Files, step: int | None, depth: int) -> ForeignSource | None:
    for tool in _TRAINING_TOOLS:
        if tool.recognises(files):
            return _open(files.storage, files.folder, lambda: tool.read(files))  # noqa: B023
    with naming_damage(files.storage, Folder(files.folder, 0)):
        name = _chosen(files, step) if depth < _DEEPEST else None
        if name and weights.recognises(files) and not files.has_file(name):
            if hub_cache.split_snapshot(files.storage.location / files.folder):
                name = None  # The folders in a model's repository are leftovers.
            else:
                _warn_of_own_weights(files, name)
        inner = files.inside(name) if name and not files.has_file(name) else None
    if inner and (found := _search(inner, step, depth + 1)):
        return found
    if inner and name not in _PARENTS:
        # Going on from an older one unasked would lose work in silence.
        raise DamagedCheckpointError(
            f"{inner.storage.location / inner.folder} should be the newest checkpoint, "
            "but holds none that can be loaded. Pass the path of an earlier one."
        )
    if name and not inner:
        return _child(files, name)
    if weights.recognises(files):
        return _open(files.storage, files.folder, lambda: weights.read(files))
    return None


def _warn_of_own_weights(files: Files, chosen: str) -> None:
    logger.warning(
        "%s also holds weights of its own, which are passed over for the checkpoint in "
        "%s. For those, pass the path of their file or index.",
        files.storage.location / files.folder,
        printable(chosen),
    )


def _chosen(files: Files, step: int | None) -> str | None:
    """Return the child that holds the checkpoint that is asked for, if any."""
    numbered = _numbered(files)
    if step is None and (latest := next(filter(files.has_file, _LATEST), None)):
        return files.read(latest, 4096).decode(errors="replace").strip()
    if not numbered:
        return next(filter(files.has_folder, _PARENTS), None)
    series = {stem for stem, _ in numbered.values()}
    if len(series) > 1:
        raise UsageError(
            f"{files.storage.location / files.folder} holds checkpoints that are "
            f"numbered in different ways ({format_truncated(numbered, 6)}), so it is "
            "unknown which is the newest. Pass the path of one."
        )
    if step is None and (last := [n for n in files.entries if _LAST.fullmatch(n)]):
        raise UsageError(
            f"{files.storage.location / files.folder} holds {last[0]} beside numbered "
            "checkpoints, so it is unknown which is the newest. Pass the path of one."
        )
    return max(numbered, key=lambda name: (numbered[name][1] == step, numbered[name]))


def _numbered(files: Files) -> dict[str, tuple[str, int]]:
    found = {}
    for name, entry in files.entries.items():
        match = _NUMBERED.fullmatch(name)
        if match and entry.is_folder != ("." in name):
            found[name] = match[1], int(match[2])
    # A bare number may be anything, such as a job's id.
    named = {name: each for name, each in found.items() if each[0]}
    return named or ({} if weights.recognises(files) else found)


def _child(files: Files, name: str) -> ForeignSource:
    return _open(
        files.storage, files.path(name), lambda: weights.read_file(files, name)
    )


def _open(storage: Storage, name: str, read: Callable[[], Contents]) -> ForeignSource:
    folder = Folder(name, 0)
    with naming_damage(storage, folder):
        return ForeignSource(storage, folder, read())
