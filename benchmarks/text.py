"""The text that the training trials learn from."""

from __future__ import annotations

import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import IterableDataset
from transformers import AutoTokenizer

from benchmarks.job import Job
from benchmarks.spec import CannotRun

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
