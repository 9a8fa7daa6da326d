"""The ways to save whose cost is compared."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from asyncckpt import AsyncCheckpointer
from benchmarks.gpu.bare import Bare, timed
from benchmarks.spec import window_for

IsDurable = Callable[[], bool]


class Contender:
    """``save`` is called between two steps. ``job`` maps names to the objects."""

    def __init__(self, job: dict[str, Any], folder: Path, device: str) -> None:
        self.job, self.folder, self.device = job, folder, device

    def save(self, step: int) -> IsDurable:
        raise NotImplementedError

    def load(self, step: int) -> None:
        raise NotImplementedError

    def finish(self) -> float | None:
        """With training paused: write what ``save`` did not, and give the seconds."""
        return None

    def state(self) -> dict[str, Any]:
        return {name: obj.state_dict() for name, obj in self.job.items()}

    def tensors(self) -> list[torch.Tensor]:
        weights = [weight.detach() for weight in self.job["model"].parameters()]
        states = self.job["optimizer"].state.values()
        return weights + [tensor for state in states for tensor in state.values()]


class Ours(Contender):
    def __init__(self, *args: Any, overlap: bool = False, window: bool = False) -> None:
        super().__init__(*args)
        share = sum(tensor.nbytes for tensor in self.tensors())
        self._checkpointer = AsyncCheckpointer(
            self.job,
            self.folder,
            overlap=overlap,
            host_memory=window_for(share) if window else None,
        )

    def save(self, step: int) -> IsDurable:
        return self._checkpointer.save(step).done

    def finish(self) -> None:
        self._checkpointer.wait()

    def load(self, step: int) -> None:
        self._checkpointer.load(step)


class BareCopy(Contender):
    """Its lost time is the copy's alone: it writes only once training is paused."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._bare = Bare(self.tensors(), self.device)

    def save(self, step: int) -> IsDurable:
        self._bare.copy()
        return lambda: True

    def finish(self) -> float:
        return timed(partial(self._bare.write, self.folder), self.device)

    def load(self, step: int) -> None:
        self._bare.load(self.folder)


class TunedDcp(Contender):
    """A reused pinned stager, a cached plan and eight writers.

    In a ``process``, it also stages beside the next forward and backward pass.
    """

    def __init__(self, *args: Any, process: bool = False) -> None:
        super().__init__(*args)
        os.environ["MASTER_ADDR"] = "127.0.0.1"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        on_gpu = self.device == "cuda"
        staging = StagingOptions(
            use_pinned_memory=on_gpu,
            use_shared_memory=process,
            use_async_staging=process,
            use_non_blocking_copy=on_gpu and process,
        )
        stager = DefaultStager(staging)
        # torch 2.11 closes this after each save, which frees its buffers and breaks it.
        stager._state_dict_stager.close = lambda: None
        self._options = {
            "async_stager": stager,
            "planner": dcp.DefaultSavePlanner(enable_plan_caching=True),
            "async_checkpointer_type": AsyncCheckpointerType[
                "PROCESS" if process else "THREAD"
            ],
        }
        self._staged: list[Future[None]] = []
        self._upload: Future[Any]
        self.job["optimizer"].register_step_pre_hook(self._await_staging)

    def save(self, step: int) -> IsDurable:
        writer = dcp.FileSystemWriter(
            self.folder / str(step), thread_count=8, per_thread_copy_ahead=0
        )
        reply = dcp.async_save(self.state(), storage_writer=writer, **self._options)
        if not isinstance(reply, Future):
            self._staged.append(reply.staging_completion)
            reply = reply.upload_completion
        self._upload = reply
        return reply.done

    def finish(self) -> None:
        self._upload.result()

    def load(self, step: int) -> None:
        dcp.load(self.state(), checkpoint_id=self.folder / str(step))

    def _await_staging(self, *_: object) -> None:
        while self._staged:
            self._staged.pop().result()


class TorchSave(Contender):
    def save(self, step: int) -> IsDurable:
        with open(self.folder / str(step), "wb") as file:
            torch.save(self.state(), file)
            file.flush()
            os.fsync(file.fileno())
        return lambda: True

    def load(self, step: int) -> None:
        state = torch.load(self.folder / str(step), mmap=True, map_location="cpu")
        for name, obj in self.job.items():
            obj.load_state_dict(state[name])


# In the order in which they run, so that a lack of time costs the last.
CONTENDERS: dict[str, Callable[..., Contender]] = {
    "bare pinned copy": BareCopy,
    "asyncckpt": Ours,
    "asyncckpt, overlap": partial(Ours, overlap=True),
    "asyncckpt, window": partial(Ours, window=True),
    "asyncckpt, window, overlap": partial(Ours, window=True, overlap=True),
    "DCP, tuned": TunedDcp,
    "torch.save": TorchSave,
    "DCP, tuned, in a process": partial(TunedDcp, process=True),
}
