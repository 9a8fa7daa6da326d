"""Finds another tool's checkpoint at a path, or the newest one in it."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial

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
from asyncckpt.storage import Location, Storage
from asyncckpt.storage.catalog import Folder

# The first may hold folders of the others.
_TRAINING_TOOLS = (accelerate, deepspeed, dcp)
_NUMBERED = re.compile(
    r"((?:checkpoint|ckpt|step|global_step|iter|epoch)[-_]?|)([0-9]{1,18})"
    r"(?:\.(?:pt|pth|ckpt|bin|safetensors))?"
)
_FILE = re.compile(r".+\.(safetensors|index\.json|bin|pt|pth|ckpt|tar)", re.DOTALL)
_LAST = re.compile(r"(\w+[-_])?(last|latest|final)([-_]\w+)?\.(pt|pth|ckpt)")
_ONE_OF_MANY = re.compile(
    r".*(\.distcp|\.metadata|(model|optim)_states\.pt|-[0-9]{5}-of-(?!00001)[0-9]{5}\.\w+)"
)
_LATEST = ("latest", "latest_universal")  # DeepSpeed names its newest tag in these
_PARENTS = ("checkpoints", "checkpoint")  # as accelerate and torchtitan call them
_DEEPEST = 3
_PROBED = 3  # If none of a series' newest is a checkpoint, it is of samples or logs.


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
    name = location.name
    if name == MANIFEST or is_rank_file(name) or _ONE_OF_MANY.fullmatch(name):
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
            f"{source.place} is of step "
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
    place = files.storage.location / files.folder
    if any(map(is_rank_file, files.entries)):
        raise CheckpointNotFoundError(
            f"{place} has no {MANIFEST}: that save never committed, or a copy of it "
            "was cut short."
        )
    if tool := next((t for t in _TRAINING_TOOLS if t.recognises(files)), None):
        return _open(files.storage, files.folder, partial(tool.read, files))
    has_weights = weights.recognises(files)
    # Beside a model in the Hub's cache, any checkpoints are leftovers.
    is_parent = depth < _DEEPEST and not (
        has_weights and hub_cache.split_snapshot(place)
    )
    with naming_damage(files.storage, Folder(files.folder, 0)):
        name = _chosen(files, step) if is_parent else None
        if name and files.has_file(name):
            return _child(files, name)
        if name:
            files.inside(name)  # which refuses a link
    # Every rank must name its files alike, so they are named from its own folder on.
    if name and (
        found := _search(_files_at(files.storage.at(place / name)), step, depth + 1)
    ):
        if has_weights:
            logger.warning(
                "%s also holds weights of its own, which are passed over for the "
                "checkpoint in %s. For those, pass the path of their file or index.",
                place,
                printable(name),
            )
        return found
    if name and name not in _PARENTS:
        # Going on from an older one unasked would lose work in silence.
        raise DamagedCheckpointError(
            f"{place / name} should be the newest checkpoint, but holds none that can "
            "be loaded. Pass the path of an earlier one."
        )
    if has_weights:
        return _open(files.storage, files.folder, partial(weights.read, files))
    return None


def _chosen(files: Files, step: int | None) -> str | None:
    """Return the child that holds the checkpoint that is asked for, if any."""
    numbered = _numbered(files)
    if step is None and (latest := next(filter(files.has_file, _LATEST), None)):
        tag = files.tag(latest)
        if numbered or files.has_folder(tag):
            return tag
    if not numbered:
        return next(filter(files.has_folder, _PARENTS), None)
    last = [name for name in files.entries if step is None and _LAST.fullmatch(name)]
    if last or len({stem for stem, _ in numbered.values()}) > 1:
        raise UsageError(
            f"{files.storage.location / files.folder} holds checkpoints that are "
            f"named in different ways ({format_truncated([*last, *numbered], 6)}), so "
            "it is unknown which is the newest. Pass the path of one."
        )
    return max(numbered, key=lambda name: (numbered[name][1] == step, numbered[name]))


def are_one_series(one: Location, other: Location) -> bool:
    """Whether they lie side by side, with names such as ``checkpoint-N``."""
    first, second = (_NUMBERED.fullmatch(place.name) for place in (one, other))
    is_alike = first and second and first[1] and first[1] == second[1]
    return bool(is_alike) and one.parent == other.parent


def _numbered(files: Files) -> dict[str, tuple[str, int]]:
    """Return the stem and the number of each child in a series of checkpoints."""
    series: dict[str, dict[str, tuple[str, int]]] = defaultdict(dict)
    for name, entry in files.entries.items():
        match = _NUMBERED.fullmatch(name)
        if match and entry.is_folder != ("." in name):
            series[match[1]][name] = match[1], int(match[2])
    if weights.recognises(files) or len(series) > 1:
        series.pop("", None)  # A bare number may be anything, such as a job's id.
    found: dict[str, tuple[str, int]] = {}
    for members in series.values():
        newest = sorted(members, key=members.__getitem__)[-_PROBED:]
        if any(_may_be_checkpoint(files, name) for name in reversed(newest)):
            found |= members
    return found


def _may_be_checkpoint(files: Files, name: str) -> bool:
    if files.has_file(name) or files.entries[name].is_link:
        return True
    inner = files.inside(name)
    tools = (*_TRAINING_TOOLS, weights)
    is_tag = any(map(inner.has_file, _LATEST))
    return is_tag or any(tool.recognises(inner) for tool in tools)


def _child(files: Files, name: str) -> ForeignSource:
    return _open(
        files.storage, files.path(name), lambda: weights.read_file(files, name)
    )


def _open(storage: Storage, name: str, read: Callable[[], Contents]) -> ForeignSource:
    folder = Folder(name, 0)
    with naming_damage(storage, folder):
        return ForeignSource(storage, folder, read())
