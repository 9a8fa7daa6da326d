"""How much host memory this rank may still take."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from asyncckpt.errors import HostMemoryError
from asyncckpt.log import size_text

_CGROUP = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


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


def has_room(nbytes: int) -> bool:
    """Whether every rank on this node could take as much, with some to spare."""
    return nbytes * ranks_on_node() <= 0.8 * available()


def check_room(nbytes: int, saving: int | None = None) -> None:
    """Refuse a buffer that the kernel would answer with SIGKILL once it is filled.

    ``saving`` ranks take part, which may be fewer than there are on this node.
    """
    ranks, room = ranks_on_node(), available()
    ranks = min(ranks, saving or ranks)
    if nbytes * ranks <= room:
        return
    need = f"{size_text(nbytes)} of host memory on this rank"
    if nbytes <= room:
        # Ranks that were quicker have theirs already, and that is no longer available.
        # It is counted last: while they fill theirs, that errs towards going on.
        room += _held_by_siblings()
        if nbytes * ranks <= room:
            return
        need += f", so {size_text(nbytes * ranks)} for the {ranks} on this node"
    raise HostMemoryError(
        f"The snapshot needs {need}, but only {size_text(room)} is available. Raise "
        "the job's memory limit, or spread it over more nodes."
    )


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
    # The page cache counts as used, but gives way.
    return (
        room + int(stats[f"{prefix}inactive_file"]) + int(stats[f"{prefix}active_file"])
    )


def _held_by_siblings() -> int:
    """Resident bytes in the launcher's other children that are marked as ours are."""
    total = 0
    with suppress(psutil.Error, AttributeError):
        for sibling in psutil.Process().parent().children():
            with suppress(OSError):
                lines = Path(f"/proc/{sibling.pid}/smaps").read_text().splitlines()
                resident = 0
                for line in lines if sibling.pid != os.getpid() else ():
                    if line.startswith("Anonymous:"):
                        resident = int(line.split()[1]) << 10
                    elif line.startswith("VmFlags:") and " dc" in line:
                        total += resident
    return total
