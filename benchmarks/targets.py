"""The project's targets, each a ratio of medians."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from benchmarks.contenders import FLOORS, OURS
from benchmarks.results import Row, rows_of
from benchmarks.spec import allowance_for

Rows = dict[str, Row]


class Target(NamedTuple):
    suites: tuple[str, ...]
    text: str
    limit: float  # at most
    measure: Callable[[Rows], float]
    unit: str = "x"
    dense: str = ""  # another suite, whose rows it also gets, as "dense NAME"


def _ratio(figure: str, to: str, of: str = "asyncckpt") -> Callable[[Rows], float]:
    return lambda rows: rows[of][figure] / rows[to][figure]


def _own(figure: str, to: str, scale: float = 1) -> Callable[[Rows], float]:
    return lambda rows: scale * rows["asyncckpt"][figure] / rows["asyncckpt"][to]


def _to_best_peer(figure: str) -> Callable[[Rows], float]:
    def measure(rows: Rows) -> float:
        peers = (row for name, row in rows.items() if name not in OURS + FLOORS)
        best = min(peer[figure] for peer in peers if figure in peer.samples)
        return rows["asyncckpt"][figure] / best

    return measure


def _to_dense(figure: str, of: str) -> Callable[[Rows], float]:
    """How the ratio to tuned DCP compares with the same ratio for the dense model."""
    ours = _ratio(figure, "dcp-tuned", of)
    dense = _ratio(figure, "dense dcp-tuned", "dense asyncckpt")
    return lambda rows: ours(rows) / dense(rows)


def _per_tensor(rows: Rows) -> float:
    ours = rows["asyncckpt"]
    return 1e6 * (ours["stall"] - rows["floor"]["stall"]) / ours["tensors"]


def _of_allowance(figure: str) -> Callable[[Rows], float]:
    """The largest sample of any rank, since one peak is enough to end a job."""

    def measure(rows: Rows) -> float:
        row = rows["window"]
        return max(row.samples[figure]) / allowance_for(row["window"])

    return measure


def _best_tier(figure: str) -> Callable[[Rows], float]:
    return lambda rows: min(row[figure] for row in rows.values() if row.name == "local")


_LOCAL, _FAILURES = ("local", "local-disk"), ("failures", "failures-idle")
_DISK, _S3 = ("state", "fsdp2", "zero3"), ("s3", "s3-tls")
_FLOOR = (*_DISK, "pipeline")
_DCP = ("state", "fsdp2")
TARGETS = (
    Target(_FLOOR, "Stall / floor's copy", 1.15, _ratio("stall", "floor")),
    Target(
        ("small", "many"),
        "Stall beyond the floor, for each tensor",
        3,
        _per_tensor,
        " µs",
    ),
    Target(
        _DISK,
        "Stall with overlap / floor's copy",
        0.1,
        _ratio("stall", "floor", "overlap"),
    ),
    Target(
        (*_DISK, "many"), "First stall / later stall", 1.5, _own("first_stall", "stall")
    ),
    Target(_FLOOR, "Time to durable / floor", 1.3, _ratio("durable", "floor")),
    Target(_DCP, "Time to durable / tuned DCP", 0.25, _ratio("durable", "dcp-tuned")),
    Target(_DCP, "CPU time / tuned DCP", 0.2, _ratio("cpu", "dcp-tuned")),
    Target(_DISK, "Extra memory / state", 1.1, _own("memory", "bytes")),
    *(
        Target(
            suites,
            f"Extra memory of {what} with a window / (1.1x the window + 64 MiB)",
            1,
            _of_allowance(figure),
        )
        for suites, what, figure in (
            (_DISK, "a save", "window_save"),
            (_DISK, "a load", "window_load"),
            (("state",), "a new job's load", "window_restart"),
        )
    ),
    Target(
        _DISK,
        "Stall with a window / floor's time to durable",
        1.15,
        lambda rows: rows["window"]["stall"] / rows["floor"]["durable"],
    ),
    Target(
        _DCP,
        "Stall with a window / save_state's",
        1,
        _ratio("stall", "save_state", "window"),
    ),
    Target(
        ("zero3",),
        "Stall with a window / DeepSpeed's, which save_state calls",
        1,
        _ratio("stall", "deepspeed", "window"),
    ),
    Target(_FLOOR, "Load / floor", 1.15, _ratio("load", "floor")),
    *(
        Target(
            ("pipeline",),
            f"{figure.title()}{how} / tuned DCP, over that ratio in fsdp2",
            1.1,  # a tie
            _to_dense(figure, name),
            dense="fsdp2",
        )
        for figure in ("stall", "load")
        for name, how in (("asyncckpt", ""), ("stateful", " through Stateful"))
    ),
    Target(_S3, "Upload time / obstore", 1.25, _ratio("durable", "obstore")),
    Target(_S3, "Upload time / best peer", 1, _to_best_peer("durable")),
    Target(_S3, "Download time / obstore", 1.25, _ratio("busy_load", "obstore")),
    Target(_S3, "Download time / best peer", 1, _to_best_peer("busy_load")),
    Target(
        ("lora",),
        "Bytes sent by a later save / state",
        3,
        _own("sent", "bytes", 100),
        "%",
    ),
    Target(
        ("tenfold",),
        "Time to durable, ten times the state",
        11,
        _ratio("durable", "asyncckpt", "asyncckpt x10"),
    ),
    Target(
        ("tenfold",),
        "Load, ten times the state",
        11,
        _ratio("load", "asyncckpt", "asyncckpt x10"),
    ),
    *(
        Target(
            ("budget",),
            f'Training time lost under every="2%", {store} store',
            3,
            lambda rows, name=name: 100 * rows[name]["lost"],
            "%",
        )
        for name, store in (("budget", "fast"), ("budget-throttled", "throttled"))
    ),
    Target(
        ("local",),
        "Stall of a local save / floor's copy",
        1.15,
        _ratio("stall", "local-floor", "local"),
    ),
    *(
        Target(_LOCAL, text, 1.3, _ratio(figure, floor, "local"))
        for text, figure, floor in (
            ("Time until it is complete / floor", "complete", "local-floor"),
            ("The same / floor that writes no replica", "complete", "sending-floor"),
            ("Resume from the node / floor", "restart", "local-floor"),
            ("Resume with a node lost / floor", "restart_lost", "local-floor"),
        )
    ),
    Target(
        ("local",),
        "Resume from the node / from the bucket",
        0.1,
        _ratio("restart", "bucket", "local"),
    ),
    Target(
        ("local",),
        "Resume with a node lost / from the bucket",
        0.25,
        lambda rows: rows["local"]["restart_lost"] / rows["bucket"]["restart"],
    ),
    Target(
        _FAILURES,
        "Time lost to failures and saves / the bucket alone at its best",
        0.25,
        _best_tier("wasted_to_best"),
    ),
    Target(
        _FAILURES,
        "The same, with the start-up of processes",
        0.25,
        _best_tier("with_start_up_to_best"),
    ),
    Target(
        ("resume",),
        "Skipped samples that are read",
        0,
        lambda rows: rows["asyncckpt"]["skipped_read"],
        "",
    ),
)


def measured(results: dict[str, Any]) -> Iterator[tuple[Target, str, float | None]]:
    """Each target's value in each suite that ran. None if a row for it is lacking."""
    for target in TARGETS:
        for suite in target.suites:
            rows: Rows = {}
            for row in sorted(rows_of(results, suite), key=lambda r: r.spec.size or 0):
                name = row.label if row.spec.kills else row.name
                rows[name + " x10" * (name in rows)] = row
            dense = {f"dense {row.name}": row for row in rows_of(results, target.dense)}
            try:
                value = target.measure(rows | dense)
            except (KeyError, ValueError):
                value = None
            if rows:
                yield target, suite, value
