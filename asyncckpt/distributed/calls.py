"""The calls that ranks compare, and the errors for ranks that do not match. Pure."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from msgspec import Struct

from asyncckpt.errors import RankError, format_truncated

_EVERY_RANK = (
    "Every rank must make this call, with the same arguments. Do not put it under "
    "`if accelerator.is_main_process:` or any other condition that differs by rank."
)


class Call(Struct, frozen=True, omit_defaults=True):
    """A rank's call. ``moment`` grows as its program runs on."""

    text: str
    moment: tuple[int, int] = (0, 0)
    repeated: bool = False
    payload: Any = None  # for rank 0, and not compared


class Verdict(Struct, omit_defaults=True):
    """The outcome of one round: a result or an error."""

    result: Any = None
    error: tuple[str, str] | None = None  # class and message
    ahead: list[int] = []  # the ranks that had gone on to a later call


def compare(calls: list[Call]) -> Verdict:
    """Return an error verdict unless all ranks made the same call."""
    moments = {call.moment for call in calls}
    by_text = defaultdict(list)
    for rank, call in enumerate(calls):
        by_text[call.text].append(rank)
    # A repeated call must not be paired with one from a later point in training.
    out_of_step = len(moments) > 1 and any(call.repeated for call in calls)
    if len(by_text) == 1 and not out_of_step:
        return Verdict()
    what = format_truncated(
        (f"{ranks_text(ranks)} called {text}" for text, ranks in by_text.items()),
        4,
        "; ",
    )
    when = ", at different points in training" if len(by_text) == 1 else ""
    latest = max(moments)
    ahead = [
        r for r, call in enumerate(calls) if call.moment == latest and len(moments) > 1
    ]
    message = f"The ranks are out of step: {what}{when}. {_EVERY_RANK}"
    return Verdict(error=(RankError.__name__, message), ahead=ahead)


def still_waiting(call: Call, absent: list[int], seconds: float) -> str:
    ranks = ranks_text(absent)
    return f"{call.text} has waited {seconds:.0f} s for {ranks}. {_EVERY_RANK}"


def never_came(call: Call, absent: list[int], seconds: float) -> Verdict:
    ranks = ranks_text(absent)
    message = f"{call.text} gave up after {seconds:.0f} s on {ranks}. {_EVERY_RANK}"
    return Verdict(error=(RankError.__name__, message))


def fell_silent(call: Call, silent: list[int], seconds: float) -> Verdict:
    message = (
        f"{call.text} heard no more from {ranks_text(silent)}, which may have died or "
        f"frozen. See the log there; the timeout is {seconds:g} s."
    )
    return Verdict(error=(RankError.__name__, message))


def ranks_text(ranks: list[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {format_truncated(ranks)}"
