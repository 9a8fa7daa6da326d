"""torch-checkpointing, the library behind torchtitan's checkpoints."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch_checkpointing import CheckpointManager, ItemSpec
from torch_checkpointing.checkpoint_writer import CheckpointWriterConfig
from torch_checkpointing.config import AsyncCheckpointSaverConfig
from torch_checkpointing.default_resharder import DefaultResharder
from torch_checkpointing.metadata_manager import DefaultMetadataManager
from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

from benchmarks.contenders.base import Contender, Finish
from benchmarks.job import Job

_ITEMS = ("model", "optimizer")


class TorchCheckpointing(Contender):
    """As torchtitan sets it up: a warm buffer, a background copy and a writer process.

    Like ``overlap=True``, it holds the optimizer's next step until the copy has ended.
    """

    takes_urls = False
    strategies = ("plain", "fsdp2")

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if job.spec.device == "cpu":
            DefaultMetadataManager._all_gather_pickled_data = _gather_on_cpu
        item = ItemSpec(requires_copy=True, resharder=DefaultResharder())
        writer = CheckpointWriterConfig(file_write_max_threads=len(_ITEMS))
        self._manager = CheckpointManager.Config(
            items=dict.fromkeys(_ITEMS, item),
            save=AsyncCheckpointSaverConfig(writer_config=writer),
            # Its direct writes are not aligned, so ext4 refuses them with EINVAL.
            storage_config=LocalFileSystemStorageConfig(use_direct_io=False),
        ).build()
        self._weights = job.model.state_dict()  # torchtitan keeps it too
        job.inner_optimizer.register_step_pre_hook(self._fence)
        if job.inner_optimizer.state:
            self._manager.prewarm_staging(self._state())

    def begin(self, step: int) -> Finish:
        return self._manager.save(self.path(step), self._state()).result

    def load(self, step: int) -> None:
        self.job.allocate_moments()
        state = self._manager.load(self.path(step), into=self._state(), strict=True)
        self.job.model.load_state_dict(state["model"])
        self.job.inner_optimizer.load_state_dict(state["optimizer"])

    def _state(self) -> dict[str, Any]:
        optimizer = self.job.inner_optimizer.state_dict()
        return {"model": self._weights, "optimizer": optimizer}

    def _fence(self, *_: object) -> None:
        with self._manager.lock():
            pass


def _gather_on_cpu(_: object, data: Any, group: Any = None) -> dict[int, Any]:
    """Stands in for its exchange of metadata at the first save, which needs CUDA."""
    gathered = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, data, group)
    return dict(enumerate(gathered))
