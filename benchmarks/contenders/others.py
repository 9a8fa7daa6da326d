"""accelerate, DeepSpeed and TorchSnapshot. None of them calls fsync."""

from __future__ import annotations

import os

import torch.distributed as dist

from benchmarks.contenders.base import Contender, Finish
from benchmarks.job import Job


class SaveState(Contender):
    takes_urls = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if job.spec.strategy == "fsdp2":
            plugin = job.accelerator.state.fsdp_plugin
            plugin.set_state_dict_type("SHARDED_STATE_DICT")  # gathers nothing

    def begin(self, step: int) -> Finish:
        self.job.accelerator.save_state(self.path(step))
        return lambda: None

    def load(self, step: int) -> None:
        self.job.accelerator.load_state(self.path(step))


class DeepSpeed(Contender):
    takes_urls = False
    strategies = ("zero3",)

    def begin(self, step: int) -> Finish:
        self.job.model.save_checkpoint(self.path(step))
        return lambda: None

    def load(self, step: int) -> None:
        self.job.model.load_checkpoint(self.path(step))


class Decoupled(DeepSpeed):
    """Its writer process, which ``job.py`` turns on. It reads the live tensors."""

    def begin(self, step: int) -> Finish:
        super().begin(step)
        return self.job.model._commit_decoupled_checkpoint  # as its next step would

    def load(self, step: int) -> None:
        os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = (
            "1"  # else it refuses its files
        )
        super().load(step)


class TorchSnapshot(Contender):
    strategies = ("plain", "fsdp2")

    def __init__(self, job: Job) -> None:
        from torchsnapshot import Snapshot

        super().__init__(job)
        self._snapshot = Snapshot
        self._state = {"model": job.model, "optimizer": job.inner_optimizer}
        self._group = dist.new_group(backend="gloo") if dist.is_initialized() else None

    def begin(self, step: int) -> Finish:
        return self._snapshot.async_take(self.path(step), self._state, self._group).wait

    def load(self, step: int) -> None:
        self._snapshot(self.path(step), self._group).restore(self._state)
