"""Tells whether gradients are waiting for an update. No save can hold those."""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor

from asyncckpt.integrations.lightning.packages import Patches
from asyncckpt.integrations.lightning.weights import is_fsdp1

_Marks = list[tuple[weakref.ref[Tensor], int]]
# An optimizer that has let others step for this many batches may be resting for good.
_LONGEST_WAIT = 32


class Accumulation:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._engine = getattr(trainer.strategy, "deepspeed_engine", None)
        self._is_pending = False
        # Under manual optimization, by each optimizer's id:
        self._stepped: set[int] = set()  # in this batch
        self._waiting: set[int] = set()
        self._passed_over = 0  # batches in which one stepped while another waited
        self._may_differ_by_rank = False
        self._marks: dict[int, _Marks] = {}

    @property
    def is_pending(self) -> bool:
        return bool(self._micro_steps) if self._engine else self._is_pending

    @property
    def holds_up_saves(self) -> bool:
        return self.is_pending and self._passed_over < _LONGEST_WAIT

    def watch(self, patches: Patches) -> None:
        """Under manual optimization, only the optimizers show when they step."""
        if self._engine or self._trainer.lightning_module.automatic_optimization:
            return
        # A rank has no gradient for a weight of which it holds nothing.
        self._may_differ_by_rank = is_fsdp1(self._trainer.lightning_module)
        for optimizer in self._trainer.optimizers:
            self._marks[id(optimizer)] = _marks_of(optimizer)
            hook = optimizer.register_step_post_hook(
                lambda stepped, *_: self._stepped.add(id(stepped))
            )
            patches.callback(hook.remove)

    def end_batch(self, *, has_counted_step: bool) -> None:
        if not self._marks:
            self._is_pending = not has_counted_step and bool(self._trainer.optimizers)
            return
        for optimizer in self._trainer.optimizers:
            key, now = id(optimizer), _marks_of(optimizer)
            if key in self._stepped or not now or key not in self._marks:
                self._waiting.discard(key)
            elif not _are_same(self._marks[key], now):
                self._waiting.add(key)
            if key in self._marks:
                self._marks[key] = now
        self._is_pending = bool(self._waiting)
        if self._may_differ_by_rank:
            any_rank = self._trainer.strategy.reduce_boolean_decision
            self._is_pending = any_rank(self._is_pending, all=False)
        passed_over = self._passed_over + bool(self._stepped)
        self._passed_over = passed_over if self._is_pending else 0
        self._stepped.clear()

    def hide(self, patches: Patches) -> None:
        """Have DeepSpeed's counters say that its last update has just ended."""
        if self._engine:
            count = self._engine.micro_steps - self._micro_steps
            patches.set(self._engine, "micro_steps", count)

    @property
    def _micro_steps(self) -> int:
        """Those since DeepSpeed's last update. Its count goes on across epochs."""
        engine: Any = self._engine
        return int(engine.micro_steps % engine.gradient_accumulation_steps())


def _marks_of(optimizer: Any) -> _Marks:
    params = (param for group in optimizer.param_groups for param in group["params"])
    gradients = (param.grad for param in params)
    return [
        (weakref.ref(each), each._version) for each in gradients if each is not None
    ]


def _are_same(before: _Marks, now: _Marks) -> bool:
    return len(before) == len(now) and all(
        old() is new() and old_version == new_version
        for (old, old_version), (new, new_version) in zip(before, now, strict=True)
    )
