"""Tells which validations deserve a save under ``keep_best``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from asyncckpt import Best, PendingSave
from asyncckpt.integrations.interface import (
    format_truncated,
    has_failed,
    logger,
    score,
)
from asyncckpt.integrations.lightning.progress import Progress


class BestScores:
    """The scores of the run's best checkpoints. Lower is better."""

    def __init__(self, progress: Progress, rule: Best) -> None:
        self._trainer, self._rule = progress.job.trainer, rule
        self._scores = progress.best_scores.setdefault(f"{rule.mode} {rule.metric}", [])
        self._uncommitted: list[tuple[PendingSave, float]] = []
        self._has_warned = False

    def admit(self, metadata: Mapping[str, Any]) -> float | None:
        """Count the score, and return it, if it is among the best. Rank 0 decides."""
        self.forget_lost_saves()
        scores, count = self._scores, self._rule.count
        value = score(self._rule, metadata)
        if value is not None and len(scores) >= count and value >= scores[count - 1]:
            value = None
        if (value := self._trainer.strategy.broadcast(value)) is None:
            return None
        scores[:] = sorted([*scores, value])[:count]
        return float(value)

    def follow(self, pending: PendingSave, value: float) -> None:
        self._uncommitted.append((pending, value))

    def follow_instead(self, lost: PendingSave, again: PendingSave) -> None:
        self._uncommitted = [
            (again if pending is lost else pending, value)
            for pending, value in self._uncommitted
        ]

    def warn_unless_logged(self) -> None:
        logged, metric = self._trainer.callback_metrics, self._rule.metric
        if not (metric in logged or self._has_warned) and self._trainer.is_global_zero:
            self._has_warned = True
            logger.warning(
                "keep_best ranks by %r, which has not been logged, so no checkpoint "
                "is kept as the best. Pass it to self.log, or name one of: %s.",
                metric,
                format_truncated(logged) or "(nothing was logged)",
            )

    def forget_lost_saves(self) -> None:
        for pending, value in [each for each in self._uncommitted if each[0].done()]:
            self._uncommitted.remove((pending, value))
            if has_failed(pending) and value in self._scores:
                self._scores.remove(value)
                if self._trainer.is_global_zero:
                    logger.warning(
                        "Step %d was among the best by %s, but its save was lost.",
                        pending.step,
                        self._rule.metric,
                    )
