"""What ``self.log`` and torchmetrics have gathered so far.

Early stopping and plateau schedulers act on it, so a resume needs it too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from asyncckpt.integrations.interface import is_storable, unwrapped_key
from asyncckpt.integrations.lightning.packages import Patches

_SUMS = ("value", "cumulated_batch_size")


class Logged:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        # The saved sums of the keys that this process has not logged yet.
        self._waiting: dict[str, dict[str, Tensor]] = {}

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        sums = {
            key: {name: getattr(result, name) for name in _SUMS if name in vars(result)}
            for key, result in trainer.fit_loop.epoch_loop._results.items()
            if result.is_tensor and result.meta.on_epoch and not result.has_reset
        }
        latest = trainer._logger_connector._callback_metrics
        return {
            "latest": {k: v for k, v in latest.items() if is_storable(v)},
            "sums": sums | self._waiting,
            "torchmetrics": {
                name: {key: getattr(metric, key) for key in metric._defaults}
                | {"_update_count": metric._update_count}
                for name, metric in self._torchmetrics().items()
                if metric._update_count
            },
        }

    def load_latest(self, state: dict[str, Any]) -> None:
        self._trainer._logger_connector._callback_metrics.update(state["latest"])

    def load_state_dict(self, state: dict[str, Any], patches: Patches) -> None:
        trainer, results = self._trainer, self._trainer.fit_loop.epoch_loop._results
        for name, metric in self._torchmetrics().items():
            for key, value in state["torchmetrics"].get(name, {}).items():
                # The members of a collection share their states until the first update.
                setattr(metric, key, _cloned(value))
        # How a key is reduced and synchronised is known only once it is logged again.
        self._waiting = {k: v for k, v in state["sums"].items() if k not in results}
        if self._waiting:
            trainer._logger_connector._first_loop_iter = False  # or it resets them
            patches.wrap(results, "update_metrics", self._update)

    def end_epoch(self) -> None:
        self._waiting = {}

    def _update(self, original: Callable[..., None], key: str, *args: Any) -> None:
        result = self._trainer.fit_loop.epoch_loop._results[key]
        for name, value in self._waiting.pop(key, {}).items():
            if result.is_tensor and name in vars(result):
                setattr(result, name, value.to(getattr(result, name).device))
        original(key, *args)

    def _torchmetrics(self) -> dict[str, Any]:
        return {
            unwrapped_key(name): module
            for name, module in self._trainer.lightning_module.named_modules()
            if "_update_count" in vars(module) and "_defaults" in vars(module)
        }


def _cloned(value: Any) -> Any:
    if isinstance(value, list):
        return list(value)
    return value.clone() if isinstance(value, Tensor) else value
