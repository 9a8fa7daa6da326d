"""The training time that a save costs: what all steps lose until it is durable."""

from __future__ import annotations

import os
import shutil
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.gpu.bare import timed
from benchmarks.gpu.contenders import CONTENDERS, Contender, IsDurable
from benchmarks.gpu.decoder import Decoder
from benchmarks.gpu.sizes import Size

_SAVES, _WARM_UP_STEPS, _BASE_STEPS = 3, 12, 4


class Training:
    """It reads each loss before the backward pass, as most loops do."""

    def __init__(self, size: Size) -> None:
        self._size = size
        with torch.device(size.device):
            self.model = Decoder(size.width, size.depth, size.vocabulary)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)

    def step(self) -> None:
        size = self._size
        for _ in range(size.accumulation):
            tokens = torch.randint(size.vocabulary, size.batch).to(size.device)
            with torch.autocast(size.device, torch.bfloat16):
                loss = self.model(tokens)
            loss.item()
            loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def seconds(self, steps: int) -> list[float]:
        return [timed(self.step, self._size.device) for _ in range(steps)]


def measure(name: str, size: Size, folder: str, seconds: float) -> dict[str, float]:
    """Figures for one contender. It saves less often if ``seconds`` run short."""
    deadline = time.monotonic() + seconds
    training = Training(size)
    training.seconds(2)
    job = {"model": training.model, "optimizer": training.optimizer}
    contender = CONTENDERS[name](job, Path(folder), size.device)
    early = training.seconds(_WARM_UP_STEPS)
    saves: list[dict[str, float]] = []
    took = 0.0
    # A further save, and then the load, may each take as long as the last save did.
    while not saves or (len(saves) < _SAVES and time.monotonic() + 2 * took < deadline):
        began = time.monotonic()
        shutil.rmtree(folder)
        os.mkdir(folder)
        saves.append(_one_save(training, contender, len(saves)))
        took = time.monotonic() - began
    steady = saves[1:] or saves
    figures = {key: statistics.median(s[key] for s in steady) for key in saves[0]}
    return figures | {
        "saves": len(saves),
        "first lost": saves[0]["lost"],
        "warm-up lost": sum(early) - len(early) * saves[0]["step"],
        "weights": sum(weight.numel() for weight in training.model.parameters()),
        "bytes": sum(tensor.nbytes for tensor in contender.tensors()),
        "load": _cold_load(contender, len(saves) - 1),
    }


def _one_save(training: Training, contender: Contender, step: int) -> dict[str, float]:
    base = statistics.median(training.seconds(_BASE_STEPS))
    with ThreadPoolExecutor(1) as watcher:
        start = time.perf_counter()
        durable_at = watcher.submit(_when, contender.save(step))
        steps = len(training.seconds(2))
        stall = time.perf_counter() - start - steps * base
        while not durable_at.done():
            steps += len(training.seconds(1))
        lost = time.perf_counter() - start - steps * base
    writing = contender.finish()
    durable = durable_at.result() - start if writing is None else lost + writing
    return {"step": base, "stall": stall, "lost": lost, "durable": durable}


def _when(is_durable: IsDurable) -> float:
    while not is_durable():
        time.sleep(0.01)
    return time.perf_counter()


def _cold_load(contender: Contender, step: int) -> float:
    for path in filter(Path.is_file, contender.folder.rglob("*")):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    weight = contender.tensors()[0].zero_()
    seconds = timed(lambda: contender.load(step), contender.device)
    assert weight.any(), "the load left the weights as they were"
    return seconds
