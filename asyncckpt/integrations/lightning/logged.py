"""What ``self.log`` and torchmetrics have gathered so far.

Early stopping and plateau schedulers act on it, so a resume needs it too.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor

from asyncckpt.integrations.interface import is_storable, unwrapped_key
from asyncckpt.integrations.lightning.packages import Patches

_SUMS = ("value", "cumulated_batch_size")
# State that torchmetrics, its Running and its MinMaxMetric keep beside `_defaults`.
_UNDECLARED = ("_update_count", "_num_vals_seen", "min_val", "max_val")
_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step")


class Logged:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._results = trainer, trainer.fit_loop.epoch_loop._results
        # What was saved of the keys that this process has not logged yet.
        self._waiting: dict[str, dict[str, Any]] = {}
        self._stand_ins: list[str] = []

    def state_dict(self) -> dict[str, Any]:
        metrics = self._torchmetrics()
        names = {id(metric): name for name, metric in metrics.items()}
        keys = {
            key: _describe(result, names.get(id(result.value)))
            for key, result in self._results.items()
            if result.meta.on_epoch and not result.has_reset
        }
        latest = self._trainer._logger_connector._callback_metrics
        return {
            "latest": {k: v for k, v in latest.items() if is_storable(v)},
            "keys": keys | self._waiting,
            "torchmetrics": {
                name: _state_of(metric)
                for name, metric in metrics.items()
                # A wrapper such as Running does not count its updates.
                if metric._update_count
                or hasattr(metric, "base_metric")
                or hasattr(metric, "min_val")
            },
        }

    def load_latest(self, state: dict[str, Any]) -> None:
        self._trainer._logger_connector._callback_metrics.update(state["latest"])

    def load_state_dict(self, state: dict[str, Any], patches: Patches) -> None:
        for name, metric in self._torchmetrics().items():
            for key, value in state["torchmetrics"].get(name, {}).items():
                # The members of a collection share their states until the first update.
                setattr(metric, key, _cloned(value))
        # Lightning refuses a key that is logged with other options than before, so
        # each waits for this launch's own call of self.log.
        self._waiting = {
            k: v for k, v in state["keys"].items() if k not in self._results
        }
        if self._waiting:
            # Lightning would reset the sums in what seems to be an epoch's first batch.
            self._trainer._logger_connector._first_loop_iter = False
            patches.wrap(self._results, "update_metrics", self._update)

    def restore_rest(self) -> None:
        """At the epoch's end, bring back the keys that were not logged again."""
        waiting, self._waiting = self._waiting, {}
        strategy = self._trainer.strategy
        metrics = self._torchmetrics() if waiting else {}
        for key, saved in waiting.items():
            value = saved["sums"].get("value", metrics.get(saved["metric"]))
            if value is not None:
                self._results.log(
                    value=value.to(strategy.root_device),
                    sync_dist_fn=strategy.reduce,
                    batch_size=1,
                    **saved["options"],
                )
                _set_sums(self._results[key], saved)
                self._stand_ins.append(key)

    def end_epoch(self) -> None:
        while self._stand_ins:
            del self._results[self._stand_ins.pop()]

    def _update(self, original: Callable[..., None], key: str, *args: Any) -> None:
        if saved := self._waiting.pop(key, None):
            _set_sums(self._results[key], saved)
        original(key, *args)

    def _torchmetrics(self) -> dict[str, Any]:
        return {
            unwrapped_key(name): module
            for name, module in self._trainer.lightning_module.named_modules()
            if "_update_count" in vars(module) and "_defaults" in vars(module)
        }


def _describe(result: Any, metric: str | None) -> dict[str, Any]:
    meta = result.meta
    options = {name: getattr(meta, name) for name in _OPTIONS} | {
        "reduce_fx": meta.reduce_fx.__name__,
        "sync_dist": meta.sync.should,
        "rank_zero_only": meta.sync.rank_zero_only,
    }
    held = [name for name in _SUMS if result.is_tensor and name in vars(result)]
    sums = {name: getattr(result, name) for name in held}
    return {"options": options, "sums": sums, "metric": metric}


def _set_sums(result: Any, saved: dict[str, Any]) -> None:
    for name, value in saved["sums"].items():
        if result.is_tensor and name in vars(result):
            setattr(result, name, value.to(getattr(result, name).device))


def _state_of(metric: Any) -> dict[str, Any]:
    state = {key: getattr(metric, key) for key in metric._defaults}
    for key, join in metric._reductions.items():
        # Thousands of small tensors, one from each batch, would be slow to save.
        is_joined = getattr(join, "__name__", "") == "dim_zero_cat"
        if is_joined and isinstance(parts := state[key], list) and parts:
            with suppress(RuntimeError, TypeError):  # They do not fit together.
                state[key] = [join(parts)]
    return state | {
        key: vars(metric)[key] for key in _UNDECLARED if key in vars(metric)
    }


def _cloned(value: Any) -> Any:
    if isinstance(value, list):
        return list(value)
    return value.clone() if isinstance(value, Tensor) else value
