"""How large each job is."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Size:
    device: str
    width: int
    depth: int
    vocabulary: int
    batch: tuple[int, int]  # sequences and their length, in each forward pass
    accumulation: int  # enough that a step is longer than the copy
    edge_mebibytes: int  # of state, in the checks of capture and memory


SIZES = {
    "full": Size("cuda", 2048, 20, 32000, (4, 2048), 3, 4096),  # takes 36 GiB
    "small": Size("cuda", 1024, 12, 32000, (2, 1024), 6, 1024),  # takes 8 GiB
    "tiny": Size("cpu", 64, 2, 101, (2, 16), 1, 8),
}
