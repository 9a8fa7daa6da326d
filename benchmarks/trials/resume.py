"""What it costs to get back to a place deep in an epoch."""

from __future__ import annotations

import time
from collections.abc import Iterator
from itertools import islice

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader, Dataset

from asyncckpt import AsyncCheckpointer
from benchmarks.spec import CannotRun, Samples, Spec

_BATCHES = 10_000  # in an epoch
_DONE = 9_000


class Counting(Dataset):
    def __init__(self, length: int) -> None:
        self.length, self.reads = length, []

    def __len__(self) -> int:
        return self.length

    def __getitems__(self, indices: list[int]) -> list[int]:
        self.reads += indices
        return indices


def resume(spec: Spec) -> Samples:
    """Save after nine tenths of a shuffled epoch, and resume in a new job."""
    accelerator, data, loader = _job(spec)
    with AsyncCheckpointer(accelerator, spec.url) as checkpointer:
        batches = iter(checkpointer.batches(loader))
        seen = torch.zeros(spec.samples, dtype=torch.bool)
        for batch in islice(batches, _DONE):
            seen[batch] = True
            data.reads.clear()
        saved = checkpointer.save(_DONE).result()
        expected = next(batches)

    accelerator, data, loader = _job(spec)
    start = time.perf_counter()
    resumed: Iterator[torch.Tensor]
    if spec.contender == "asyncckpt":
        checkpointer = AsyncCheckpointer(accelerator, f"{spec.url}/again")
        checkpointer.load(saved)
        resumed = iter(checkpointer.batches(loader))
    else:
        resumed = iter(accelerator.skip_first_batches(loader, _DONE))
    first = next(resumed)
    seconds = time.perf_counter() - start
    if not torch.equal(first, expected):
        raise CannotRun("it resumed at another batch")
    return {
        "first_batch": [seconds],
        "skipped": [int(seen.sum())],
        "skipped_read": [int(seen[data.reads].sum())],
    }


def _job(spec: Spec) -> tuple[Accelerator, Counting, DataLoader]:
    config = DataLoaderConfiguration(use_seedable_sampler=True, data_seed=0)
    accelerator = Accelerator(cpu=True, dataloader_config=config)
    data = Counting(spec.samples)
    loader = DataLoader(
        data, spec.samples // _BATCHES, shuffle=True, collate_fn=torch.tensor
    )
    _, loader = accelerator.prepare(torch.nn.Linear(1, 1), loader)
    return accelerator, data, loader
