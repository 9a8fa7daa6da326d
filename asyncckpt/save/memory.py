"""Chooses how much host memory a save takes: its whole share, or a window."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from asyncckpt.errors import format_truncated
from asyncckpt.format.pieces import State
from asyncckpt.log import logger, size_text
from asyncckpt.save.plan import Planner, SavePlan
from asyncckpt.staging.buffers import pool
from asyncckpt.staging.stager import Stager
from asyncckpt.staging.whole_share import WholeShare
from asyncckpt.staging.window import Window, slot_bytes


class Shortage(Struct, frozen=True):
    """A rank that has fewer bytes than it asked for."""

    wanted: int
    window: int
    cause: str


def make_stager(
    state: State, plan: SavePlan, planner: Planner, wanted: int, timeout: float
) -> tuple[Stager, SavePlan, Shortage | None]:
    """Take ``wanted`` bytes, or what fits. ``plan`` is that of the whole share."""
    buffer = pool.acquire(wanted, len(state.groups[0]))
    nbytes = min(wanted, buffer.nbytes)
    if nbytes >= plan.buffer_bytes:
        return WholeShare(state, plan, buffer, timeout), plan, None
    shortage = None
    if nbytes < wanted and buffer.cut_by:
        shortage = Shortage(wanted, nbytes, buffer.cut_by)
    plan = planner.for_window(slot_bytes(nbytes), nbytes)
    return Window(state, plan, buffer, timeout, nbytes), plan, shortage


def warn_of_shortage(by_rank: Sequence[Shortage | None]) -> bool:
    """Return whether there was any."""
    short = {rank: each for rank, each in enumerate(by_rank) if each}
    if not short:
        return False
    rank = max(short, key=lambda rank: short[rank].wanted - short[rank].window)
    logger.warning(
        "Host memory is short%s. Rank %d wanted %s for its snapshot, and %s, so it "
        "saves through a window of %s. Training waits for storage to take the rest. "
        "For a shorter stall, raise the job's memory limit. To choose the window, set "
        "host_memory.",
        f" on ranks {format_truncated(short)}" if len(short) > 1 else "",
        rank,
        size_text(short[rank].wanted),
        short[rank].cause,
        size_text(short[rank].window),
    )
    return True
