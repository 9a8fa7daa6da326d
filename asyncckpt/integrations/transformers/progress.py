"""The trainer's own state, as an object that a checkpoint holds."""

from __future__ import annotations

import json
from dataclasses import fields
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from msgspec import Struct
from transformers import TrainerState
from transformers.trainer_callback import ExportableState

from asyncckpt import PendingSave
from asyncckpt.integrations.transformers import trl_state
from asyncckpt.integrations.transformers.epochs import Batching, Position

_LEAST_BYTES = 4096


class BestSave(Struct, frozen=True):
    """The save that ``state.best_model_checkpoint`` stands for."""

    step: int
    saves_since: int = 0

    @property
    def mark(self) -> str:
        """A metadata key that only this save has, by which retention keeps it.

        The metric would not do: after a roll-back, an abandoned save may be better.
        """
        return f"best_at_step_{self.step}"


class BestSoFar(Struct, frozen=True):
    save: BestSave | None = None
    metric: float | None = None
    step: int | None = None


class Progress:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.position: Position | None = None
        self.batching: Batching | None = None  # None in a checkpoint of 0.1.0
        self.best: BestSave | None = None
        self.pending_best: PendingSave | None = None
        # The best before that, for a job that resumes locally and finds it lost.
        self.former_best: BestSoFar | None = None
        self.is_for_local_save = False
        self.ran_overrides = False  # whether the trainer's save methods were called
        self.generation: dict[str, Any] | None = None  # as loaded
        self.plain: dict[str, Any] | None = None  # a plain Trainer's state, as loaded
        self._loaded: torch.Tensor | None = None

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        if not self.is_for_local_save:  # Any other has waited for the one before.
            self.name_best()
        return {
            "state": self._encoded() if trainer.is_world_process_zero() else None,
            "position": msgspec.to_builtins(self.position),
            "batching": msgspec.to_builtins(self.batching),
            "best": msgspec.to_builtins(self.best),
            "former_best": msgspec.to_builtins(self.former_best),
            "flos": trainer.current_flos,  # adding them up would take a collective
            "ran_overrides": self.ran_overrides,
            "generation": trl_state.generation_state(trainer),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state["state"]
        self.position = msgspec.convert(state["position"], Position | None)
        self.batching = msgspec.convert(state.get("batching"), Batching | None)
        self.best = msgspec.convert(state["best"], BestSave | None)
        self.former_best = msgspec.convert(state.get("former_best"), BestSoFar | None)
        self._trainer.current_flos = float(state["flos"])
        self.ran_overrides = bool(state.get("ran_overrides"))
        self.generation = state.get("generation")

    def loaded_state(self) -> dict[str, Any]:
        """What ``trainer_state.json`` would hold. This is a collective."""
        state = self.plain or self._broadcast()
        known = {field.name for field in fields(TrainerState)}
        return {key: value for key, value in state.items() if key in known}

    def _broadcast(self) -> Any:
        loaded, self._loaded = self._loaded, None
        text: list[Any] = [None if loaded is None else loaded.numpy().tobytes()]
        if self._trainer.args.world_size > 1:
            dist.broadcast_object_list(text)
        return json.loads(text[0])

    def name_best(self) -> None:
        """Set ``best_model_checkpoint``, once the best save has committed."""
        if (pending := self.pending_best) and pending.done():
            # If the best save failed, this one must fail too: its pruning would drop
            # the former best.
            self.pending_best = None
            self._trainer.state.best_model_checkpoint = pending.result().path

    def _encoded(self) -> torch.Tensor:
        trainer = self._trainer
        callbacks = [*trainer.callback_handler.callbacks, trainer.control]
        stateful = [each for each in callbacks if isinstance(each, ExportableState)]
        state = trainer.state
        current = TrainerState(stateful_callbacks=stateful).stateful_callbacks
        state.stateful_callbacks.update(current)  # a subclass may have entries there
        text = json.dumps({f.name: getattr(state, f.name) for f in fields(state)})
        # It is a tensor, since the log has no size limit, and padded, since each new
        # size needs a new plan.
        size = max(1 << len(text).bit_length(), _LEAST_BYTES)
        return torch.frombuffer(bytearray(text.ljust(size), "ascii"), dtype=torch.uint8)


class PlainProgress:
    """Fills a ``Progress`` from a plain ``Trainer``'s ``trainer_state.json``."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._progress.plain, self._progress.ran_overrides = state, True
