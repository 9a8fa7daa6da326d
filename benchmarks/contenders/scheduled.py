"""asyncckpt deciding by itself when to save, and a control that saves nothing."""

from __future__ import annotations

from typing import Any

from asyncckpt import PendingSave
from benchmarks import throttled
from benchmarks.contenders.base import Contender
from benchmarks.contenders.floors import Idle
from benchmarks.contenders.ours import Ours
from benchmarks.spec import Samples

_UPLOAD_SECONDS = 2.0  # of one checkpoint, to the throttled store
_FIXED_STEPS = 10


class Scheduled(Contender):
    def maybe_save(self, step: int) -> bool:
        """Whether a save began."""
        raise NotImplementedError

    @property
    def is_saving(self) -> bool:
        raise NotImplementedError

    def end_step(self, step: int) -> None:
        pass


class Budget(Ours, Scheduled):
    _pending: PendingSave | None = None

    def options(self) -> dict[str, Any]:
        return {"every": "2%", "keep_last": 2}

    def maybe_save(self, step: int) -> bool:
        pending = self._checkpointer.maybe_save(step)
        self._pending = pending or self._pending
        return pending is not None

    @property
    def is_saving(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def own_figures(self) -> Samples:
        metrics = self._checkpointer.metrics
        names = {"own_share": "time_lost_share", "durable": "durable_seconds"}
        return {
            figure: [metrics[f"checkpoint/{name}"]]
            for figure, name in names.items()
            if f"checkpoint/{name}" in metrics
        }


class Throttled(Budget):
    takes_urls = False

    def location(self) -> str:
        return throttled.url_of(self.url)

    def options(self) -> dict[str, Any]:
        pacer = throttled.Pacer(self.job.state_bytes() / _UPLOAD_SECONDS)
        return super().options() | {"storage_options": {"pacer": pacer}}


class Fixed(Throttled):
    def options(self) -> dict[str, Any]:
        return super().options() | {"every": _FIXED_STEPS}

    def end_step(self, step: int) -> None:
        # The next save would wait. Waiting here leaves a moment with none in flight.
        if (step + 1) % _FIXED_STEPS == 0:
            self._checkpointer.wait()


class Pretending(Idle, Scheduled):
    """It claims to have a save in flight for the last third of every 30 steps."""

    _step = 0

    def maybe_save(self, step: int) -> bool:
        self._step = step
        return step % 30 == 21

    @property
    def is_saving(self) -> bool:
        return self._step % 30 >= 21
