"""What one trial runs: one contender, in processes of its own."""

from __future__ import annotations

from dataclasses import dataclass

GIB = 1 << 30
BUCKET_BYTES_PER_SECOND = 100e6  # of the throttled bucket, for the whole job
_LEAST_HOST_MEMORY = 1 << 20

# Each figure's samples, in seconds, bytes or counts.
Samples = dict[str, list[float]]


@dataclass(frozen=True)
class Spec:
    trial: str  # "module.function" in benchmarks.trials
    contender: str
    url: str  # a folder or prefix that is this trial's alone
    size: float | None = None  # GiB of weights and AdamW state; None is GPT-2
    tensors: int = 0  # if set, this many small tensors in place of GPT-2's
    model: str | None = None  # a model on the Hub or in a folder, in place of GPT-2
    lora: bool = False
    strategy: str = "plain"
    ranks: int = 1
    device: str = "cpu"
    saves: int = 2  # after the first
    busy: bool = False  # beside a loop that never lets go of the GIL
    restart: bool = False  # a second set of processes then loads what was saved
    data: str | None = None
    intervals: tuple[int, ...] = ()
    seconds: float = 0  # of training; with kills, the mean time between them
    batch: tuple[int, int] = (1, 128)  # sequences on each rank, and their tokens
    samples: int = 0
    checkout: str | None = None  # where to import asyncckpt from
    tier: str | None = None  # holds the nodes' folders, and is this trial's alone
    is_node_lost: bool = False  # whether the last rank's folder is gone
    every: float = 0  # seconds between saves to the bucket
    local_every: int | float | str = 1  # steps, seconds, or a share of training time
    kills: int = 0
    device_seconds: float = 0  # if set, a step only waits this long, as for a GPU


def window_for(share: int) -> int:
    """The ``host_memory`` that is measured: an eighth of a rank's bytes."""
    return max(share // 8, _LEAST_HOST_MEMORY)


def allowance_for(window: float) -> float:
    """The extra memory that a rank with this ``host_memory`` may take."""
    return 1.1 * window + (64 << 20)


class CannotRun(Exception):
    """The contender does not serve this set-up. The message is the reported reason."""
