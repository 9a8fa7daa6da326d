"""Tokens per second of real training, with and without saves."""

from __future__ import annotations

import sysconfig
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset
from transformers import AutoTokenizer

from benchmarks import contenders, meters
from benchmarks.contenders.base import Contender
from benchmarks.job import Job, build
from benchmarks.spec import CannotRun, Samples, Spec

_CHUNK = 1 << 16


class Stream(IterableDataset):
    """Token sequences without end. Each rank takes its share of the documents."""

    def __init__(self, job: Job) -> None:
        self._spec, self._rank = job.spec, job.accelerator.process_index

    def __iter__(self) -> Iterator[Tensor]:
        spec, tokens = self._spec, []
        length = spec.batch[1]
        encode = str.encode  # bytes are the tokens of a model that has no tokenizer
        if spec.model:
            encode = AutoTokenizer.from_pretrained(spec.model).encode
        while True:
            idle = True
            for number, text in enumerate(_documents(spec.data)):
                if number % spec.ranks == self._rank:
                    tokens += encode(text)
                    idle = idle and not text
                while len(tokens) >= length:
                    yield torch.tensor(tokens[:length])
                    del tokens[:length]
            if idle:
                raise CannotRun(f"{spec.data} has too little text for every rank")


def train(spec: Spec) -> Samples:
    """Stretches with saves lie between stretches without, in the same processes."""
    job, samples = build(spec), defaultdict(list)
    job.step()
    samples["bytes"].append(sum(tensor.nbytes for tensor in job.tensors()))
    contender = contenders.find(spec.contender)(job)
    batches = iter(contender.batches(DataLoader(Stream(job), spec.batch[0])))
    job.step(next(batches))
    contender.save(0)  # its costs are not those of a run's steady state
    contender.wait()
    job.step(next(batches))
    stretch, step = max(spec.intervals), 1
    for interval in (0, *spec.intervals, 0):
        steps = -(-stretch // interval) * interval if interval else -(-stretch // 2)
        job.meet()
        start = time.perf_counter()
        for number in range(steps):
            if interval and number % interval == 0:
                called = time.perf_counter()
                contender.save(step)
                job.settle()
                samples[f"stall_{interval}"].append(time.perf_counter() - called)
            _step(job, contender, next(batches), samples, saving=bool(interval))
            step += 1
        contender.wait()  # as the next save would
        job.meet()
        seconds = (time.perf_counter() - start) / steps
        samples[f"every_{interval}" if interval else "no_saves"].append(seconds)
        if job.accelerator.is_main_process and meters.is_local(spec.url):
            for saved in Path(spec.url).iterdir():
                meters.remove(str(saved))
    return samples


def _step(
    job: Job, contender: Contender, batch: Tensor, samples: Samples, *, saving: bool
) -> None:
    # Rank 0's view of the upload decides, so that all ranks keep the same steps.
    uploading, start = contender.in_flight, time.perf_counter()
    job.step(batch)
    job.settle()
    if job.accelerator.is_main_process and (uploading or not saving):
        figure = "step_in_flight" if uploading else "step"
        samples[figure].append(time.perf_counter() - start)


def _documents(data: str | None) -> Iterator[str]:
    """Text files, or a dataset on the Hub. By default, all installed Python source."""
    root = Path(data or sysconfig.get_path("purelib"))
    if not root.exists():
        from datasets import load_dataset

        name, _, subset = str(data).partition(":")
        rows = load_dataset(name, subset or None, split="train", streaming=True)
        yield from (row["text"] for row in rows)
        return
    for path in root.rglob("*" if data else "*.py") if root.is_dir() else [root]:
        if path.is_file():
            with path.open(errors="replace") as file:
                while text := file.read(_CHUNK):
                    yield text
