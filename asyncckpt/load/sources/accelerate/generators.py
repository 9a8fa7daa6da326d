"""Each saved rank's random generators. A rank's file is read when it is asked for."""

from __future__ import annotations

import random
import re
from functools import cache
from typing import Any

from asyncckpt.errors import DamagedCheckpointError
from asyncckpt.load.sources.accelerate.listing import AccelerateFiles
from asyncckpt.load.sources.archives import Archive, small_bytes
from asyncckpt.load.sources.contents import WholeTensor

# Python's, NumPy's and torch's, as accelerate and as Trainer call them.
_ACCELERATES_KEYS = ("random_state", "numpy_random_seed", "torch_manual_seed")
_TRAINERS_KEYS = ("python", "numpy", "cpu")
_DEVICE = re.compile(r"torch_([a-z]+)_manual_seed|(cuda|xpu|npu|hpu|mlu|musa)")
_CUDA_BYTES = 16  # a seed and an offset. Before torch 2.1, padding came first.


class Generators:
    def __init__(self, listing: AccelerateFiles) -> None:
        self._listing, self._files = listing, listing.files
        self._archive = cache(self._unopened)
        # Each of accelerate's files also has the count of micro-batches.
        ranks = () if listing.is_trainer else listing.generators
        self._first = min(ranks, default=None)

    def needed(self) -> list[Archive]:
        """Return what ``micro_step`` reads."""
        return [] if self._first is None else [self._archive(self._first)]

    def micro_step(self) -> int | None:
        step = None if self._first is None else self._saved(self._first).get("step")
        return step if type(step) is int and step >= 0 else None

    def of_rank(self, rank: int) -> dict[str, Any]:
        """Return what ``rng.capture`` would have returned on that rank."""
        saved, first = self._saved(rank), self.micro_step()
        if first is not None and saved.get("step") != first:
            raise DamagedCheckpointError(
                f"{self._path(self._first or 0)} and {self._path(rank)} are from two "
                "different saves: accelerator.step differs between them"
            )
        try:
            return self._of_host(saved) | self._of_device(saved, rank)
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as e:
            raise DamagedCheckpointError(
                f"{self._path(rank)} holds no state of random generators: {e!r:.100}"
            ) from None

    def _unopened(self, rank: int) -> Archive:
        blob = self._files.blob(self._listing.generators_name(rank))
        return Archive(self._files.storage, blob)

    def _path(self, rank: int) -> str:
        return self._files.path(self._listing.generators_name(rank))

    def _saved(self, rank: int) -> dict[Any, Any]:
        if not isinstance(saved := self._archive(rank).value, dict):
            raise DamagedCheckpointError(
                f"{self._path(rank)} holds no state of random generators"
            )
        return saved

    def _of_host(self, saved: dict[Any, Any]) -> dict[str, Any]:
        import numpy
        import torch

        from asyncckpt import rng

        keys = _TRAINERS_KEYS if self._listing.is_trainer else _ACCELERATES_KEYS
        python, numpys, torchs = (saved[key] for key in keys)
        host: dict[str, Any] = {
            "python": random.Random(0),
            "numpy": numpy.random.RandomState(0),
            "torch": torch.Generator(),
        }
        host["python"].setstate(python)
        host["numpy"].set_state(numpys)
        data = bytearray(self._bytes(torchs))
        host["torch"].set_state(torch.frombuffer(data, dtype=torch.uint8))
        return {name: rng.pack(generator) for name, generator in host.items()}

    def _of_device(self, saved: dict[Any, Any], rank: int) -> dict[str, Any]:
        matches = (_DEVICE.fullmatch(key) for key in saved if type(key) is str)
        if not (match := next(filter(None, matches), None)):
            return {"device_type": "cpu"}
        kind, found = match[1] or match[2], saved[match[0]]
        states = list(map(self._bytes, found if type(found) is list else [found]))
        drawn = []
        if kind == "cuda":
            states = [state[-_CUDA_BYTES:] for state in states]
            drawn = [state for state in states if any(state[-8:])]
        # The file has every device of its node, and does not say which was the rank's.
        own = drawn[0] if len(drawn) == 1 else states[rank % len(states)]
        gpus = {"gpus": states} if kind == "cuda" and len(states) > 1 else {}
        return {"device_type": kind, "device": own, **gpus}

    def _bytes(self, tensor: Any) -> bytes:
        if not (isinstance(tensor, WholeTensor) and tensor.dtype == "uint8"):
            raise TypeError("a state is not a tensor of bytes")
        return small_bytes(self._files.storage, tensor)
