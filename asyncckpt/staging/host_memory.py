"""How much host memory this rank may still take.

The kernel gives out memory only as it is filled, so what it calls available leaves out
the buffers that other ranks are about to fill. Ranks publish those as claims. Where
memory is short they first publish what they wish for, and share out what there is.
"""

from __future__ import annotations

import itertools
import os
import re
import resource
import socket
import sys
import time
import weakref
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from asyncckpt.errors import HostMemoryError
from asyncckpt.log import size_text

_CGROUP = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_SOCKETS = Path("/proc/net/unix")
_CLAIM_WAIT_SECONDS = 2.0
_MOST_MARGIN_BYTES = 8 << 30
_LEAST_WINDOW_BYTES = 8 << 20
THREAD_BYTES = 1 << 30  # address space left for the stacks and heaps of I/O threads

_claims: weakref.WeakSet[Claim] = weakref.WeakSet()
_claim_numbers = itertools.count()


class Claim:
    """Tells the job's other ranks on this node that this one has a buffer to fill.

    It is the name of an abstract Unix socket that accepts no connection. Such a name
    is quick to list, needs no file, and disappears when its process dies.
    """

    def __init__(
        self, nbytes: int, *, is_wish: bool = False, replacing: Claim | None = None
    ) -> None:
        self.nbytes = nbytes
        self.number: int = replacing.number if replacing else next(_claim_numbers)
        name = f"\0{_claim_prefix()}-{os.getpid()}-{self.number}-{nbytes}-{is_wish:d}"
        closing = ExitStack()
        self.withdraw = weakref.finalize(self, closing.close)
        _claims.add(self)
        with suppress(OSError):  # Only Linux has abstract names.
            closing.enter_context(socket.socket(socket.AF_UNIX)).bind(name)

    def keep_with(self, buffer: object) -> None:
        """Keep the claim for as long as ``buffer`` lives."""
        weakref.finalize(buffer, lambda: self.withdraw())


class _Listed(NamedTuple):
    """A claim of any of the job's processes on this node."""

    pid: int
    number: int
    nbytes: int
    is_wish: bool


def ranks_on_node() -> int:
    for name in (
        "LOCAL_WORLD_SIZE",
        "LOCAL_SIZE",  # DeepSpeed's launcher
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        "SLURM_NTASKS_PER_NODE",
    ):
        if (value := os.environ.get(name, "")).isdecimal():
            return max(int(value), 1)
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized() and torch.distributed.is_initialized():
        return int(min(torch.distributed.get_world_size(), torch.cuda.device_count()))
    return 1


def available() -> int:
    """Bytes that can still be used before the node or the job's cgroup runs out."""
    return max(min([psutil.virtual_memory().available, *_cgroup_room()]), 0)


def usable() -> int:
    """What all of the node's ranks together may take of that, leaving a margin."""
    return _usable(available())


def address_space() -> int:
    """Bytes that this process may still map under ``ulimit -v`` and ``ulimit -d``.

    Unlike the node's memory, these count a mapping in full before it is filled.
    """
    left = sys.maxsize
    for limit, usage in (resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data"):
        if (most := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            left = min(left, most - getattr(psutil.Process().memory_info(), usage, 0))
    return max(left, 0)


def spare(unfilled: int = 0) -> int:
    """The largest buffer that every rank on this node could take, leaving a margin.

    ``unfilled`` bytes are mapped already, and will be filled too. If there is no room
    even for those, the result is negative.
    """
    return min(usable() // ranks_on_node() - unfilled, _mappable())


def has_memory(nbytes: int, unfilled: int = 0) -> bool:
    """Whether a buffer that the job could do without is safe to take."""
    return nbytes <= spare(unfilled)


def claim_memory(nbytes: int, saving: int | None = None) -> tuple[Claim, str | None]:
    """Claim ``nbytes``, or this rank's fair part of what the node can spare.

    ``saving`` ranks take part, which may be fewer than there are on this node. With a
    smaller claim it also returns what had set the limit, in words.
    """
    ranks = min(ranks_on_node(), saving or sys.maxsize)
    # Each rank wishes before it looks, so of any two at least one sees the other.
    wish, share, cause = Claim(nbytes, is_wish=True), nbytes, None
    others = [claim for claim in _listed_claims() if claim.pid != os.getpid()]
    if nbytes * ranks + sum(claim.nbytes for claim in others) > usable():
        share, room = _fair_part(nbytes, ranks, _await_wishes(ranks))
        cause = f"its node had {size_text(room)} available for all its ranks"
    if (mappable := _mappable()) < share:
        share, cause = mappable, f"ulimit left it {size_text(address_space())}"
    if share < nbytes:
        # What is free between two steps may be needed during one. The peak may also be
        # from loading the model, so it takes only so much.
        share = max(share - _peak_above_now(), share // 4)
    least = min(nbytes, _LEAST_WINDOW_BYTES)
    if share < least and (left := min(available(), address_space())) < least:
        wish.withdraw()
        raise HostMemoryError(
            f"A save needs at least {size_text(least)} of host memory, but only "
            f"{size_text(left)} is available. Raise the job's memory limit, or spread "
            "it over more nodes."
        )
    claim = Claim(max(share, least), replacing=wish)
    wish.withdraw()
    return claim, cause if claim.nbytes < nbytes else None


def level_of(wishes: Sequence[int], nbytes: int) -> int:
    """Return the most that any wish gets when ``nbytes`` are shared out evenly.

    What a smaller wish leaves goes to the larger ones.
    """
    for done, wish in enumerate(sorted(wishes)):
        if wish > (level := nbytes // (len(wishes) - done)):
            return level
        nbytes -= wish
    return max(wishes)


def _usable(free: int) -> int:
    """Leave the job a fifth of what is free, up to a few GiB."""
    return free - min(free // 5, _MOST_MARGIN_BYTES)


def _mappable() -> int:
    left = address_space()
    return left - min(left // 2, THREAD_BYTES)


def _peak_above_now() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    return max(peak - int(psutil.Process().memory_info().rss), 0)


def _await_wishes(ranks: int) -> list[_Listed]:
    """Return all claims, once the other ranks have had time to say what they need.

    A buffer that a rank holds says nothing, since it may want a larger one. A rank
    that has what it needs wishes for 0 bytes.
    """
    deadline = time.monotonic() + _CLAIM_WAIT_SECONDS
    listed = _listed_claims()
    while time.monotonic() < deadline:
        heard = {claim.pid for claim in listed if claim.is_wish}
        if len(heard | {os.getpid()}) >= ranks or not listed:
            break
        time.sleep(0.01)
        listed = _listed_claims()
    return listed


def _fair_part(nbytes: int, ranks: int, listed: list[_Listed]) -> tuple[int, int]:
    """Return how much of its wish this rank may take, and what all of them have."""
    others = [claim for claim in listed if claim.pid != os.getpid()]
    held, room = sum(c.nbytes for c in listed if not c.is_wish), _room_for_buffers()
    # A rank that has not been heard from may be late, and as large as this one.
    absent = max(ranks - 1 - len({c.pid for c in others if c.is_wish}), 0)
    wishes = [claim.nbytes for claim in others if claim.is_wish] + [nbytes] * (
        1 + absent
    )
    return min(nbytes, level_of(wishes, max(_usable(room) - held, 0))), room


def _room_for_buffers() -> int:
    """Return what would be available if none of the job's buffers had been filled."""
    # What a rank fills between two readings is missed, so repeat them while one does.
    deadline, before, room = time.monotonic() + _CLAIM_WAIT_SECONDS, None, 0
    while time.monotonic() < deadline or before is None:
        claimed: Counter[int] = Counter()
        for claim in (each for each in _listed_claims() if not each.is_wish):
            claimed[claim.pid] += claim.nbytes
        filled = sum(itertools.starmap(_filled, claimed.items()))
        if filled == before:
            break
        before, room = filled, filled + available()
    return room


def _cgroup_room() -> Iterator[int]:
    try:
        lines = _OWN_CGROUPS.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, names = _CGROUP, ("memory.max", "memory.current", "")
        elif "memory" in controllers.split(","):
            root = _CGROUP / "memory"
            names = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            with suppress(OSError, ValueError, KeyError):  # absent, or "max"
                yield _room_in(root / group, *names)


def _room_in(group: Path, limit: str, usage: str, prefix: str) -> int:
    room = int((group / limit).read_text()) - int((group / usage).read_text())
    stats = dict(
        line.split() for line in (group / "memory.stat").read_text().splitlines()
    )
    # The page cache counts as used, but the kernel frees it on demand.
    return (
        room + int(stats[f"{prefix}inactive_file"]) + int(stats[f"{prefix}active_file"])
    )


def _claim_prefix() -> str:
    """Return the start of this job's claims. Other jobs have limits of their own."""
    job = [os.environ.get(name) for name in ("MASTER_ADDR", "MASTER_PORT")]
    return f"asyncckpt-{os.getuid()}-{zlib.crc32(ascii(job).encode()):08x}"


def _listed_claims() -> list[_Listed]:
    """Return the claims of this job's processes on this node. None, unless on Linux."""
    pattern = rf"@{_claim_prefix()}-([0-9]+)-([0-9]+)-([0-9]+)-([01])$".encode()
    try:
        found = re.findall(pattern, _SOCKETS.read_bytes(), re.M)
    except OSError:
        return []
    claims = [_Listed(int(p), int(n), int(size), w == b"1") for p, n, size, w in found]
    # A claim stands for the wish that it replaces. And a socket is listed twice if the
    # table shifts while it is read.
    claims.sort(key=lambda claim: not claim.is_wish)
    return list({(claim.pid, claim.number): claim for claim in claims}.values())


def _filled(pid: int, claimed: int) -> int:
    """Return how much of its claims a process has filled. This is slow to read.

    Our buffers are told from its other memory by their flag "do not copy on fork".
    """
    try:
        lines = Path(f"/proc/{pid}/smaps").read_bytes().splitlines()
    except OSError:
        return 0
    filled = resident = 0
    for line in lines:
        if line.startswith(b"Anonymous:"):
            resident = int(line.split()[1]) << 10
        elif line.startswith(b"VmFlags:") and b" dc" in line:
            filled += resident
    return min(filled, claimed)


def _drop_inherited_claims() -> None:
    """Withdraw the claims in a forked worker, which would keep them alive too long."""
    for claim in list(_claims):
        claim.withdraw()


os.register_at_fork(after_in_child=_drop_inherited_claims)
