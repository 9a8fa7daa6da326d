"""Rank 0's part: it names the folder, checks the acknowledgements, and commits."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import prod

from msgspec import UNSET, Raw
from msgspec.structs import replace

from asyncckpt.errors import (
    CheckpointError,
    CommitUnknownError,
    StorageError,
    UnsupportedStateError,
    UsageError,
    format_truncated,
)
from asyncckpt.format import hashes
from asyncckpt.format.manifest import STAGES, Manifest
from asyncckpt.format.names import MANIFEST, Attempt
from asyncckpt.format.pieces import Component, TensorInfo
from asyncckpt.log import logger
from asyncckpt.save.history import History
from asyncckpt.save.shares import MODULUS, Shares, weigh
from asyncckpt.save.union import Union
from asyncckpt.save.write import Ack, Staged
from asyncckpt.storage import Storage
from asyncckpt.storage.catalog import (
    Folder,
    attempts_among,
    folder_of,
    last_finite_hint,
    newest_first,
    read_commit,
)
from asyncckpt.storage.rivals import (
    find_rival,
    refusal,
    serial_for,
    survey,
)

# A network filesystem may take a moment to show another node's files.
_VISIBLE_SECONDS = 5.0


class FilesMissing(StorageError):
    """The store works, and lacks files that a rank has written."""


def new_attempt(history: History, staged: Staged) -> Attempt:
    """Choose a save's lineage. Call it before any file is taken from the stager."""
    lineage, step, weights = history.lineage, staged.step, ""
    if history.needs_fingerprint(step):
        weights = history.weight_check(staged.plan).fingerprint_ahead(staged.stager)
    if lineage is None or history.starts_over_at(step, weights):
        lineage = secrets.token_hex(4)
    return Attempt(step, 0, lineage, secrets.token_hex(4))


def name_attempt(
    storage: Storage, history: History, folders: list[Folder], new: Attempt
) -> Attempt:
    """Give a save its serial beside ``folders``, or refuse it."""
    if any(not folder.name for folder in folders):
        raise UsageError(
            f"{storage.location} is a checkpoint, and nothing may be saved into one. "
            "Give the run's folder as the path, and pass this one to load."
        )
    seen = history.seen = history.seen or survey(storage, folders)
    step, lineage = new.step, new.lineage
    attempt = Attempt(
        step, serial_for(folders, seen, lineage, step), lineage, new.token
    )
    if rival := find_rival(storage, folders, seen, attempt):
        raise refusal(storage, attempt, rival)
    if lineage != history.lineage:
        if folders and any(newest_first(storage)):
            logger.warning(
                "%s holds checkpoints that this job did not resume from. It will never "
                "delete them, and a later load() takes this job's newer ones.",
                storage.location,
            )
        history.begin(lineage)
    return attempt


def refuse_if_overtaken(
    storage: Storage, history: History, attempt: Attempt
) -> list[Folder]:
    """Raise if another job has saved past this one. Else return the run's folders."""
    assert history.seen
    folders = attempts_among(storage.list())
    if rival := find_rival(storage, folders, history.seen, attempt):
        raise refusal(storage, attempt, rival)
    return folders


def check_listed(storage: Storage, attempt: Attempt, folders: list[Folder]) -> None:
    """Refuse a save that a load would not find, since the run's listing lacks it."""
    own = folder_of(attempt)
    if own not in folders and own not in attempts_among(storage.list()):
        raise FilesMissing(
            f"The store does not list {own.name} in {storage.location}, so a load "
            "would not find it, and it is not committed. On MinIO, an object with the "
            "run's own name does that: delete it, or choose another path."
        )


@contextmanager
def blaming_rival(
    storage: Storage, history: History, attempt: Attempt
) -> Iterator[None]:
    """If files have vanished because another job took over, raise that instead."""
    try:
        yield
    except StorageError as error:
        # Only for these causes: a store that is down must not be waited for again.
        has_vanished = isinstance(error, FilesMissing) or isinstance(
            error.__cause__, FileNotFoundError
        )
        if history.seen and has_vanished:
            with suppress(StorageError):
                refuse_if_overtaken(storage, history, attempt)
        raise


def find_manifest(storage: Storage, attempt: Attempt) -> Manifest | None:
    """Look for the commit of a rank 0 that has fallen silent, and make it durable."""
    with suppress(CheckpointError):
        if commit := read_commit(storage, Folder(attempt.folder, attempt.serial)):
            storage.sync_folder(attempt.folder)
            return commit.manifest
    return None


def confirm_commit(
    storage: Storage, history: History, attempt: Attempt, acks: list[Ack]
) -> None:
    """Undo the commit if another process overtook this one while it was being written.

    It stays if it is whole and older than every rival, which may have resumed from it.
    """
    own, seen = folder_of(attempt), history.seen
    assert seen
    try:
        folders = attempts_among(storage.list())
        rival = find_rival(storage, folders, seen, attempt)
        is_contested = rival or any(map(seen.is_new, folders))
        is_swept = is_contested and _missing(storage, own.name, acks)
    except StorageError:
        return  # it is durable, and the pruning looks again before it deletes anything
    if not (is_swept or (rival and rival.order < own.order)):
        seen.note_commit(own, folders)
        return
    try:
        storage.delete([own.file(MANIFEST)])
    except StorageError as error:
        raise CommitUnknownError(
            f"Another process has overtaken the save of step {attempt.step}, and its "
            f"commit could not be taken back: {error}"
        ) from None
    if rival:
        raise refusal(storage, attempt, rival)
    raise StorageError(
        f"Another process that saves to {storage.location} has deleted the files of "
        f"step {attempt.step}, so it is not committed. Let one job at a time save."
    )


def build_manifest(
    attempt: Attempt, staged: Staged, acks: list[Ack], union: Union
) -> Manifest:
    """Check that the ranks' shares cover every tensor. ``staged`` is rank 0's."""
    state = staged.stager.state
    if others := [
        r for r, ack in enumerate(acks) if ack.rules_digest != acks[0].rules_digest
    ]:
        raise UnsupportedStateError(
            f"The sharded or replicated tensors of rank {format_truncated(others)} "
            "differ from rank 0's in their names, shapes or types, so nothing was "
            "saved. All ranks must prepare the same objects and update the same "
            "parameters."
        )
    announced = [tensor for ack in acks for tensor in ack.announced]
    expected = weigh((tensor, prod(tensor.shape)) for tensor in announced)
    if sum(ack.coverage for ack in acks) % MODULUS != expected:
        raise UnsupportedStateError(
            "Some ranks have optimizer state for their part of a weight and others "
            "have none, so nothing was saved. All must update the same parameters."
        )
    hooked = [ack.attachments for ack in acks if ack.attachments is not None]
    finite = not any(ack.files.non_finite for ack in acks)
    requires = {feature for ack in acks for feature in ack.requires}
    if any(len(group) < len(acks) for group in union.groups):
        requires.add(STAGES)
    best = staged.keep_best
    return Manifest(
        requires=sorted(requires),
        folder=attempt.folder,
        step=attempt.step,
        serial=attempt.serial,
        lineage=attempt.lineage,
        time=time.time(),
        strategy=state.strategy,
        tensor_parallel=state.tensor_parallel,
        nbytes=sum(ack.nbytes for ack in acks),
        block_bytes=hashes.BLOCK_BYTES,
        metadata=Raw(staged.metadata),
        components=_components(acks, union),
        indexes=[ack.files.index for ack in acks],
        groups=union.groups,
        homes=union.homes,
        tensors=_tensors(staged.plan.shares, union, announced),
        attachments=[file for files in hooked for file in files] if hooked else None,
        unequal=sorted(
            {name for ack in acks for name in ack.unequal}.union(union.unequal)
        ),
        finite=finite if any(ack.files.has_weights for ack in acks) else None,
        keep_best=(best.metric, best.mode) if best else UNSET,
        abandoned=list(staged.abandoned) or UNSET,
    )


def check_visible(storage: Storage, folder: str, acks: list[Ack]) -> None:
    """Check that rank 0 sees every file, since a rank may have a private disk."""
    deadline = time.monotonic() + min(_VISIBLE_SECONDS, storage.timeout)
    while True:
        if not (wrong := _missing(storage, folder, acks)):
            return
        if time.monotonic() > deadline:
            break
        time.sleep(0.25)
    raise FilesMissing(
        f"Rank {format_truncated(dict.fromkeys(wrong.values()))} wrote "
        f"{format_truncated(wrong, 3)} to {storage.location / folder}, but rank 0 does "
        "not find that there, or not at its size, so nothing was committed. If each "
        "node has a private disk under this path, save to a shared filesystem or a "
        "bucket instead."
    )


def warn_if_non_finite(
    storage: Storage, history: History, attempt: Attempt, acks: list[Ack]
) -> None:
    found = {r: name for r, ack in enumerate(acks) if (name := ack.files.non_finite)}
    if not found:
        history.last_finite_hint = None
        return
    if history.last_finite_hint is None:
        history.last_finite_hint = last_finite_hint(storage, attempt.lineage)
    logger.warning(
        "Step %d was saved with non-finite weights: there is NaN or infinity in %s%s. "
        "%s",
        attempt.step,
        next(iter(found.values())),
        f", on rank {next(iter(found))}" if len(acks) > 1 else "",
        history.last_finite_hint,
    )


def warn_if_unequal(attempt: Attempt, names: list[str]) -> None:
    if names:
        logger.warning(
            "The ranks' copies of %s differ, though they should be replicas. Step %d "
            "holds a part of each copy. Later saves store each rank's own.",
            format_truncated(names),
            attempt.step,
        )


def _missing(storage: Storage, folder: str, acks: list[Ack]) -> dict[str, int]:
    """The acknowledged files that are not there at their size, each with its rank."""
    sizes = {entry.name: entry.size for entry in storage.list(folder)}
    return {
        name: rank
        for rank, ack in enumerate(acks)
        for name, size in (
            *ack.files.sizes.items(),
            (ack.files.index.name, ack.files.index.size),
        )
        if sizes.get(name) != size
    }


def _tensors(
    shares: Shares, union: Union, announced: list[TensorInfo]
) -> list[TensorInfo]:
    """List rank 0's tensors, and those that it lacks."""
    listed = shares.listed
    if union.staged:
        staged = tuple(f"{name}/" for name in union.staged)
        joined = {n for tensor in union.tensors for n in (tensor.name, *tensor.aliases)}
        listed = [
            tensor
            if tensor.rule or not tensor.name.startswith(staged)
            else replace(tensor, per_rank=True)  # a private one
            for tensor in listed
            if tensor.name not in joined
        ] + union.tensors
    by_name = {tensor.name: tensor for tensor in listed}
    for tensor in announced:
        if (first := by_name.setdefault(tensor.name, tensor)) is not tensor:
            by_name[tensor.name] = replace(first, per_rank=True)  # Two stages have it.
    return list(by_name.values())


def _copies(component: str, acks: list[Ack]) -> list[int]:
    """Return the first rank with each version of the weights, if there are several."""
    firsts: dict[str, int] = {}
    for rank, ack in enumerate(acks):
        if digest := ack.copy_digests.get(component):
            firsts.setdefault(digest, rank)
    return list(firsts.values()) if len(firsts) > 1 else []


def _components(acks: list[Ack], union: Union) -> dict[str, Component]:
    """Return rank 0's components, and those that only other ranks have."""
    merged: dict[str, Component] = {}
    for ack in acks:
        for name, component in ack.components.items():
            merged.setdefault(name, component)
    return {
        name: replace(
            component,
            export=union.exports.get(name) or component.export,
            differs_by_rank=name in union.staged
            or len({ack.own_digests.get(name) for ack in acks}) > 1,
            staged=name in union.staged,
            copies=_copies(name, acks),
        )
        for name, component in merged.items()
    }
