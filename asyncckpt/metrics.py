"""The figures of a save or a load, as a flat mapping and as a log line."""

from __future__ import annotations

from asyncckpt.log import logger, size_text

Metrics = dict[str, float]

LOCAL_STEP = "checkpoint/local_step"
_AHEAD = "checkpoint/local_steps_ahead"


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


def of_landing(step: int, stall: float, seconds: float, replicas: int) -> Metrics:
    return {
        LOCAL_STEP: step,
        "checkpoint/local_stall_seconds": stall,
        "checkpoint/local_seconds": seconds,
        "checkpoint/local_replicas": replicas,
    }


def of_sources(node: int, peers: int, run: int) -> Metrics:
    """Where the bytes came from that all ranks read, in a load with a local tier."""
    return {
        "checkpoint/load_node_bytes": node,
        "checkpoint/load_peer_bytes": peers,
        "checkpoint/load_run_bytes": run,
    }


def of_tiers(local_step: float, durable_step: int) -> Metrics:
    return {LOCAL_STEP: local_step, _AHEAD: max(local_step - durable_step, 0)}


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
        _sources_text(metrics, path),
    )


def _sources_text(metrics: Metrics, path: str) -> str:
    if "checkpoint/load_run_bytes" not in metrics:
        return path
    if _AHEAD not in metrics:
        return f"the run, and not the local tier: {path}"
    places = {"node": "the ranks' own nodes", "peer": "other nodes", "run": "the run"}
    parts = (
        f"{size_text(nbytes)} from {place}"
        for name, place in places.items()
        if (nbytes := metrics[f"checkpoint/load_{name}_bytes"])
    )
    ahead = int(metrics[_AHEAD])
    read = f" ({text})" if (text := ", ".join(parts)) else ""
    return f"the local tier{read}, {ahead} step{'s' * (ahead != 1)} ahead of the run"


def _time_text(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"
