"""A checkpointer's options and the arguments of ``load``, checked."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from signal import Signals
from typing import Any, cast

from asyncckpt.distributed import Timeouts
from asyncckpt.distributed.peers import Peers, check_group
from asyncckpt.errors import UsageError, bytes_of, flag_of, seconds_of, whole_number
from asyncckpt.format.best import Best
from asyncckpt.format.renames import Renames
from asyncckpt.load.checkpoint import Checkpoint
from asyncckpt.load.choice import LoadRequest
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.log import size_text
from asyncckpt.runtime.budget import Budget
from asyncckpt.save.context import SaveOptions
from asyncckpt.save.retention import Retention
from asyncckpt.storage import Location

# Below this, a number was most likely meant in another unit.
LEAST_HOST_MEMORY = 1 << 20
_PERCENT = re.compile(r" *([0-9]+\.?[0-9]*|\.[0-9]+) *% *")


# Beside the snapshot, a tier has buffers for replicas and for uploads. Each takes this
# many bytes, or this part of `host_memory`.
_TIER_BYTES, _TIER_SHARE = 520 << 20, 8


@dataclass(frozen=True)
class LocalTier:
    """Frequent checkpoints on each node's own memory or disk, for ``local=``.

    Args:
        path: A folder that outlives the process, such as ``/dev/shm/ckpt``.
        every: How often ``maybe_save`` saves there: in steps, as a ``timedelta``, or
            as the share of training time that those saves may cost.
        replicas: How many other nodes keep a copy of each node's files.
    """

    path: str | os.PathLike[str]
    every: int | timedelta | str = "2%"
    replicas: int = 1

    def __post_init__(self) -> None:
        if not (location := Location.parse(self.path)).is_local:
            raise UsageError(
                "LocalTier takes a folder on each node, such as /dev/shm/ckpt, not "
                f"a {location.protocol}:// URL. Give that as the checkpointer's path."
            )
        if interval_of(self.every) is None:
            raise UsageError("LocalTier's every must not be None. Leave it out for 2%.")
        object.__setattr__(self, "path", location.path)
        object.__setattr__(self, "replicas", whole_number(self.replicas, "replicas"))


@dataclass(frozen=True)
class Options:
    storage_options: Mapping[str, Any] | None
    process_group: Any
    save: SaveOptions
    every: int | timedelta | Budget | None
    signals: tuple[Signals, ...]
    timeout: float
    arrival_timeout: float | None
    local: LocalTier | None = None
    tier_bytes: int = 0
    # Set by an integration.
    take_files: Callable[[CheckpointSource], None] | None = None
    logs_load: bool = True

    def __post_init__(self) -> None:
        check_group(self.process_group)
        if not ((on_commit := self.save.on_commit) is None or callable(on_commit)):
            raise UsageError(f"on_commit must be a function, not {on_commit!r}.")

    def with_tier(self, local: object) -> Options:
        """Add the ``local`` option, whose buffers come out of ``host_memory``."""
        if local is None:
            return self
        if not isinstance(local, LocalTier):
            raise UsageError(
                f"local must be like LocalTier('/dev/shm/ckpt'), not {local!r}."
            )
        if not (limit := self.save.host_memory):
            return replace(self, local=local, tier_bytes=_TIER_BYTES)
        each = min(limit // _TIER_SHARE, _TIER_BYTES)
        save = replace(self.save, host_memory=limit - 2 * each)
        return replace(self, save=save, local=local, tier_bytes=each)

    @cached_property
    def for_local_saves(self) -> Options:
        assert self.local
        save = replace(self.save, on_commit=None, max_outage=None)
        return replace(self, save=save, every=interval_of(self.local.every), signals=())

    @property
    def needs_trigger(self) -> bool:
        """Whether anything but the step can make a save due, so ranks must agree."""
        is_timed = isinstance(self.every, timedelta | Budget)
        return bool(is_timed or self.signals or self.save.max_outage)

    def timeouts(self, peers: Peers) -> Timeouts:
        # Our timeout must run out first, or the group's own would hide the cause.
        return Timeouts(
            self.arrival_timeout or 0.8 * peers.collective_timeout, self.timeout
        )


def retention_of(keep_last: object, keep_every: object, keep_best: object) -> Retention:
    if not isinstance(keep_best, Best | None):
        raise UsageError(
            f"keep_best must be like Best('loss', mode='min'), not {keep_best!r}."
        )
    return Retention(
        None if keep_last is None else whole_number(keep_last, "keep_last", 1),
        None if keep_every is None else whole_number(keep_every, "keep_every", 1),
        keep_best,
    )


def host_memory_of(size: object) -> int | None:
    if size is None:
        return None
    is_whole = isinstance(size, float) and size.is_integer()  # such as 8e9
    nbytes = bytes_of(int(cast(float, size)) if is_whole else size, "host_memory")
    if nbytes < LEAST_HOST_MEMORY:
        raise UsageError(
            f"host_memory must be at least {size_text(LEAST_HOST_MEMORY)}, and "
            f'{size!r} is {size_text(nbytes)}. Give a size such as "8GiB".'
        )
    return nbytes


def interval_of(every: object) -> int | timedelta | Budget | None:
    if every is None:
        return None
    if isinstance(every, timedelta):
        seconds_of(every, "every")
        return every
    if not isinstance(every, str):
        return whole_number(every, 'every, if not a timedelta or a share like "2%",', 1)
    if (match := _PERCENT.fullmatch(every)) and 0 < float(match[1]) / 100 < 1:
        return Budget(float(match[1]) / 100)
    raise UsageError(
        "every, as text, must be a share of training time above 0% and below 100%, "
        f'as in "2%", not {every!r}. For an interval, give steps or a timedelta.'
    )


def request_of(
    which: object,
    only: object,
    strict: object,
    rename: object,
    run: Location,
    options: Options,
) -> LoadRequest:
    """Check the arguments of ``load``."""
    names: list[Any] | None = None
    if only is not None:
        single = isinstance(only, str) or not isinstance(only, Iterable)
        names = list(cast(Iterable[str], [only] if single else only))
        if not names or not all(isinstance(name, str) for name in names):
            raise UsageError(f"only must list names, as in ['model'], not {only!r}.")
    location, step, best, storage = run, None, None, None
    if isinstance(which, str) and which == "best":
        if (best := options.save.retention.best) is None:
            raise UsageError(
                "load('best') takes its metric from keep_best, which is not set. Call "
                "load(Best('loss', mode='min')), or write ./best for a folder."
            )
    elif isinstance(which, Best):
        best = which
    elif isinstance(which, Checkpoint):
        location = Location.parse(which.path)
        storage = which._origin.storage.at(location)
    elif isinstance(which, str | os.PathLike):
        location = Location.parse(which)
    elif which is not None:
        step = whole_number(which, "What to load, if not 'best' or a path,")
    strict = flag_of(strict, "strict")
    return LoadRequest(
        location,
        location == run,
        step,
        best,
        names,
        strict,
        storage,
        Renames.parse(rename),
    )
