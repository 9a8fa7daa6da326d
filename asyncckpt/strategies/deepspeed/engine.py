"""What an engine holds besides its model: an optimizer, counters and a loss scale."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.activation_checkpointing.checkpointing import (
    get_cuda_rng_tracker,
)

from asyncckpt.strategies.deepspeed.zero import is_wrapper
from asyncckpt.strategies.layout import Layout, rescale_micro_steps
from asyncckpt.strategies.optimizers import OptimizerView, Slot, slots_of

_ENGINE = ("global_steps", "global_samples", "micro_steps", "skipped_steps")
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter")
_HYSTERESIS = "cur_hysteresis"  # ZeRO-0 has none in DeepSpeed 0.18


class EngineCounters:
    """An engine's optimizer and scheduler. Its state is its counts and loss scale."""

    name = "deepspeed"

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self.optimizer, self.scheduler = engine.optimizer, engine.lr_scheduler

    def owns(self, optimizer: Any) -> bool:
        engine = self._engine
        own = engine.optimizer, engine.basic_optimizer, engine.client_optimizer
        return any(optimizer is each for each in own)

    def optimizer_view(self, layout: Layout) -> OptimizerView | None:
        wrapper = self.optimizer
        if wrapper is None or type(wrapper).__name__ == "DeepSpeedZeRoOffload":
            return None
        # An engine that was built with no optimizer, to evaluate, wraps a placeholder.
        if type(getattr(wrapper, "optimizer", wrapper)).__name__ == "DummyOptim":
            return None
        if not is_wrapper(wrapper):
            return OptimizerView(wrapper, slots_of(wrapper))
        inner = wrapper.optimizer
        slots, attached = slots_of(inner), nullcontext
        if hasattr(wrapper, "sub_group_to_group_id"):
            slots = [
                Slot(master, wrapper.sub_group_to_group_id[sub], _stepper(wrapper, sub))
                for sub, master in enumerate(wrapper.fp32_partitioned_groups_flat)
            ]
            attached = partial(_attached, wrapper)  # type: ignore[assignment]
        relink = partial(_relink, wrapper, inner)
        return OptimizerView(inner, slots, attached, relink, keeps_tensors=True)

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self._engine, name) for name in _ENGINE}
        state["accumulation"] = self._engine.gradient_accumulation_steps()
        if scaler := self._loss_scaler():
            state["loss_scale"] = {name: getattr(scaler, name) for name in _LOSS_SCALE}
            if hasattr(scaler, _HYSTERESIS):
                state["loss_scale"][_HYSTERESIS] = scaler.cur_hysteresis
        if autocast := self._autocast_scaler():
            state["autocast_scaler"] = autocast.state_dict()
        if self._engine.pipeline_parallelism:  # With seed_layers, it seeds each layer.
            state["micro_offset"] = self._engine.module.micro_offset
        if tracked := get_cuda_rng_tracker().get_states():
            packed = {name: each.numpy().tobytes() for name, each in tracked.items()}
            state["rng_tracker"] = {"owner": self._position(), "states": packed}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        engine = self._engine
        if "updates" in state:  # from a checkpoint that was saved without an engine
            self.set_updates(state["updates"])
        else:
            for name in _ENGINE:
                setattr(engine, name, state[name])
            engine.micro_steps = rescale_micro_steps(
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
        if engine.pipeline_parallelism:
            engine.module.micro_offset = state.get("micro_offset", engine.micro_steps)
        # Another layout is given rank 0's state, but its ranks must not draw alike.
        if (saved := state.get("rng_tracker")) and saved["owner"] == self._position():
            tracker = get_cuda_rng_tracker()
            tracked = {
                name: torch.frombuffer(bytearray(packed), dtype=torch.uint8)
                for name, packed in saved["states"].items()
            }
            tracker.set_states(tracker.get_states() | tracked)

    def set_updates(self, updates: int) -> None:
        engine = self._engine
        engine.global_steps, engine.skipped_steps = updates, 0
        engine.global_samples = updates * engine.train_batch_size()
        engine.micro_steps = updates * engine.gradient_accumulation_steps()
        if engine.pipeline_parallelism:
            engine.module.micro_offset = engine.micro_steps

    def is_accumulating(self) -> bool:
        engine = self._engine
        # accelerate and Trainer set the boundary themselves, and the count lags.
        if engine._is_gradient_accumulation_boundary is not None:
            return not engine._is_gradient_accumulation_boundary
        return bool(engine.micro_steps % engine.gradient_accumulation_steps())

    def _position(self) -> list[Any]:
        """What must be unchanged for this rank to take a saved generator."""
        engine = self._engine
        where = [dist.get_rank(), dist.get_world_size(), engine.autotp_size() or 1]
        return [*where, engine.device.type]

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


def _stepper(wrapper: Any, sub: int) -> Any:
    """Return a sub-group's optimizer. Under partial offload there are two."""
    if hasattr(wrapper, "_sub_group_optimizer"):
        return wrapper._sub_group_optimizer(sub)
    stayed = wrapper.offload_optimizer and wrapper.subgroup_to_device[sub] != "cpu"
    return wrapper.backup_optimizer if stayed else wrapper.optimizer


@contextmanager
def _attached(wrapper: Any) -> Iterator[None]:
    """Fill the groups of ZeRO-3's inner optimizer, which are empty between steps."""
    wrapper._clear_fp32_optimizer_param_groups()
    wrapper._set_fp32_optimizer_param_groups()
    try:
        yield
    finally:
        wrapper._clear_fp32_optimizer_param_groups()


def _relink(wrapper: Any, inner: Any) -> None:
    """Point DeepSpeed's per-parameter views of the moments at the loaded ones."""
    if hasattr(wrapper, "_hp_optimizer_states_linked"):
        wrapper._hp_optimizer_states_linked = False
        if any(inner.state.values()):
            wrapper._lazy_init_hp_params_optimizer_state()
