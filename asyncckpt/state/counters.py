"""The frameworks' own counters, as objects with a ``state_dict``."""

from __future__ import annotations

from typing import Any

_ENGINE = ("global_steps", "global_samples", "micro_steps", "skipped_steps")
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter")
_HYSTERESIS = "cur_hysteresis"  # ZeRO-0 has none in DeepSpeed 0.18


class AcceleratorCounters:
    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def state_dict(self) -> dict[str, int]:
        accelerator = self._accelerator
        return {
            "step": accelerator.step,
            "accumulation": accelerator.gradient_accumulation_steps,
        }

    def load_state_dict(self, state: dict[str, int]) -> None:
        accumulation = self._accelerator.gradient_accumulation_steps
        self._accelerator.step = _rescaled(
            state["step"], state["accumulation"], accumulation
        )

    def is_accumulating(self) -> bool:
        return not self._accelerator.sync_gradients


class EngineCounters:
    """DeepSpeed's step counts and its loss scale."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self._engine, name) for name in _ENGINE}
        state["accumulation"] = self._engine.gradient_accumulation_steps()
        if scaler := self._loss_scaler():
            state["loss_scale"] = {name: getattr(scaler, name) for name in _LOSS_SCALE}
            if hasattr(scaler, _HYSTERESIS):
                state["loss_scale"][_HYSTERESIS] = scaler.cur_hysteresis
        if autocast := self._autocast_scaler():
            state["autocast_scaler"] = autocast.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        engine = self._engine
        for name in _ENGINE:
            setattr(engine, name, state[name])
        engine.micro_steps = _rescaled(
            engine.micro_steps,
            state["accumulation"],
            engine.gradient_accumulation_steps(),
        )
        if (scaler := self._loss_scaler()) and "loss_scale" in state:
            for name in _LOSS_SCALE:
                setattr(scaler, name, state["loss_scale"][name])
            if hasattr(scaler, _HYSTERESIS) and _HYSTERESIS in state["loss_scale"]:
                scaler.cur_hysteresis = state["loss_scale"][_HYSTERESIS]
        if (autocast := self._autocast_scaler()) and state.get("autocast_scaler"):
            autocast.load_state_dict(state["autocast_scaler"])

    def set_updates(self, updates: int) -> None:
        engine = self._engine
        engine.global_steps, engine.skipped_steps = updates, 0
        engine.global_samples = updates * engine.train_batch_size()
        engine.micro_steps = updates * engine.gradient_accumulation_steps()

    def is_accumulating(self) -> bool:
        engine = self._engine
        # accelerate and Trainer set the boundary themselves, and the count lags.
        if engine._is_gradient_accumulation_boundary is not None:
            return not engine._is_gradient_accumulation_boundary
        return bool(engine.micro_steps % engine.gradient_accumulation_steps())

    def _loss_scaler(self) -> Any:
        """Only a dynamic scale is state. A fixed one comes from the configuration."""
        optimizer = self._engine.optimizer
        if getattr(getattr(optimizer, "loss_scaler", None), "dynamic", False):
            return optimizer.loss_scaler
        config = getattr(optimizer, "loss_scale_config", None)
        return config if config and config.dynamic_loss_scale else None

    def _autocast_scaler(self) -> Any:
        return self._engine.torch_autocast_z0_gradscaler or getattr(
            self._engine.optimizer, "torch_autocast_gradscaler", None
        )


def _rescaled(micro_steps: int, saved: int, live: int) -> int:
    """Keep the count on an update boundary when the accumulation has changed."""
    return micro_steps if saved == live else micro_steps // max(saved, 1) * live
