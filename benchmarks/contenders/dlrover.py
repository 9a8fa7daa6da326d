"""DLRover's flash checkpoint, to shared memory, without its agent or master."""

from __future__ import annotations

import os

import torch
from dlrover.trainer.torch.flash_checkpoint.checkpointer import StorageType
from dlrover.trainer.torch.flash_checkpoint.ddp import DdpCheckpointer

from benchmarks.contenders.base import Contender, Finish
from benchmarks.job import Job


class Flash(Contender):
    """All ranks are one node, and there is no replica.

    Its class for FSDP uses FSDP1's interface, so each rank hands its plain tensors to
    the class for any ``state_dict``.
    """

    syncs = True  # It writes no file.
    takes_urls = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        ranks = job.spec.ranks
        # It names its shared memory and its sockets after the job.
        os.environ["TORCHELASTIC_RUN_ID"] = os.path.basename(self.url)
        self._state = {str(n): tensor for n, tensor in enumerate(job.tensors())}
        self._checkpointer = DdpCheckpointer(self.url, ranks, ranks)

    def begin(self, step: int) -> Finish:
        self._checkpointer.save_checkpoint(
            step, self._state, storage_type=StorageType.MEMORY
        )
        return lambda: None

    def load(self, step: int) -> None:
        saved = self._checkpointer.load_checkpoint()
        torch._foreach_copy_(
            list(self._state.values()), [saved[k] for k in self._state]
        )
