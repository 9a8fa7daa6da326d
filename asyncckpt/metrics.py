"""The figures of a save or a load, as a flat mapping and as a log line."""

from __future__ import annotations

from asyncckpt.log import logger, size_text

Metrics = dict[str, float]


def of_save(
    step: int, nbytes: int, stall: float, waited: float, seconds: float
) -> Metrics:
    return {
        "checkpoint/step": step,
        "checkpoint/bytes": nbytes,
        "checkpoint/stall_seconds": stall,
        "checkpoint/wait_seconds": waited,
        "checkpoint/durable_seconds": seconds,
        "checkpoint/bytes_per_second": nbytes / seconds,
    }


def of_load(step: int, nbytes: int, seconds: float) -> Metrics:
    return {
        "checkpoint/step": step,
        "checkpoint/load_bytes": nbytes,
        "checkpoint/load_seconds": seconds,
        "checkpoint/load_bytes_per_second": nbytes / seconds,
    }


def of_run(share_lost: float, age: float | None) -> Metrics:
    figures = {"checkpoint/time_lost_share": share_lost}
    return figures if age is None else figures | {"checkpoint/age_seconds": age}


def log_save(metrics: Metrics, path: str, copied: int) -> None:
    """``copied`` is the bytes that the store took from an earlier checkpoint."""
    waited = metrics["checkpoint/wait_seconds"]
    logger.info(
        "Saved step %d: %s%s, stalled %s%s, durable in %s (%s/s), at %s",
        metrics["checkpoint/step"],
        size_text(metrics["checkpoint/bytes"]),
        f" ({size_text(copied)} unchanged and not sent)" if copied else "",
        _time_text(metrics["checkpoint/stall_seconds"]),
        f" ({_time_text(waited)} of it for the save before)" if waited else "",
        _time_text(metrics["checkpoint/durable_seconds"]),
        size_text(metrics["checkpoint/bytes_per_second"]),
        path,
    )


def log_load(metrics: Metrics, path: str) -> None:
    logger.info(
        "Loaded step %d: %s in %s (%s/s), from %s",
        metrics["checkpoint/step"],
        size_text(metrics["checkpoint/load_bytes"]),
        _time_text(metrics["checkpoint/load_seconds"]),
        size_text(metrics["checkpoint/load_bytes_per_second"]),
        path,
    )


def _time_text(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"
