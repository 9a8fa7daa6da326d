"""``torch.distributed.checkpoint.async_save``, as it comes and at its best."""

from __future__ import annotations

import os
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.checkpoint.stateful import Stateful

from benchmarks import meters
from benchmarks.contenders.base import Contender, Finish
from benchmarks.job import Job

_THREADS = 4


class AppState(Stateful):
    """The wrapper of PyTorch's recipe."""

    def __init__(self, job: Job) -> None:
        self.model, self.optimizer = job.model, job.inner_optimizer
        # Unflattened, the stages' parameter groups would have the same keys.
        is_flat = job.spec.strategy == "pipeline"
        self._options = StateDictOptions(flatten_optimizer_state_dict=is_flat)

    def state_dict(self) -> dict[str, Any]:
        both = get_state_dict(self.model, self.optimizer, options=self._options)
        return dict(zip(("model", "optimizer"), both, strict=True))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
            options=self._options,
        )


class Default(Contender):
    """As in PyTorch's recipe."""

    syncs = True
    strategies = ("plain", "fsdp2", "pipeline")

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._app = AppState(job)
        # Its background collectives must not mix with those of training.
        self.group = dist.new_group(backend="gloo") if dist.is_initialized() else None

    def begin(self, step: int) -> Finish:
        return dcp.async_save(
            self._app.state_dict(),
            checkpoint_id=self.path(step),
            process_group=self.group,
        ).result

    def load(self, step: int) -> None:
        state = self._app.state_dict()
        dcp.load(state, storage_reader=self.reader(step), process_group=self.group)
        self._app.load_state_dict(state)

    def reader(self, step: int) -> Any:
        kind = dcp.FileSystemReader if meters.is_local(self.url) else FsspecReader
        return kind(self.path(step))


class Tuned(Default):
    """One stager for all saves, pinned on CUDA; cached plans; several writers."""

    kind = AsyncCheckpointerType.THREAD

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        cuda = job.spec.device == "cuda"
        apart = self.kind == AsyncCheckpointerType.PROCESS
        self._stager = DefaultStager(
            StagingOptions(
                use_pinned_memory=cuda,
                use_shared_memory=apart,
                use_async_staging=apart,
                use_non_blocking_copy=cuda and apart,
            )
        )
        self._planner = dcp.DefaultSavePlanner(enable_plan_caching=True)

    def begin(self, step: int) -> Finish:
        return self.start(step).result

    def start(self, step: int) -> Any:
        return dcp.async_save(
            self._app.state_dict(),
            storage_writer=self.writer(step),
            planner=self._planner,
            process_group=self.group,
            async_checkpointer_type=self.kind,
            async_stager=self._stager,
        )

    def writer(self, step: int) -> Any:
        kind = dcp.FileSystemWriter if meters.is_local(self.url) else FsspecWriter
        return kind(self.path(step), thread_count=_THREADS, per_thread_copy_ahead=0)


class InProcess(Tuned):
    """Copies in the background into shared memory, which another process writes out.

    Like ``overlap=True``, it holds the optimizer's next step until the copy has ended.
    """

    kind = AsyncCheckpointerType.PROCESS

    def __init__(self, job: Job) -> None:
        if not dist.is_initialized():  # it needs a process group even on one rank
            os.environ["MASTER_ADDR"] = "127.0.0.1"
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            dist.init_process_group(
                "gloo", store=dist.HashStore(), rank=0, world_size=1
            )
        super().__init__(job)
        self._staged: Any = None
        job.inner_optimizer.register_step_pre_hook(self._fence)

    def begin(self, step: int) -> Finish:
        response = self.start(step)
        self._staged = response.staging_completion
        return response.upload_completion.result

    def _fence(self, *_: object) -> None:
        if self._staged:
            self._staged.result()


class Connector(Tuned):
    """Tuned DCP through Amazon's S3 connector."""

    def __init__(self, job: Job) -> None:
        from s3torchconnector import S3ClientConfig
        from s3torchconnector._s3client import S3Client

        super().__init__(job)
        self._region = os.environ.get("AWS_REGION", "us-east-1")
        endpoint = os.environ.get("AWS_ENDPOINT_URL")
        config = S3ClientConfig(force_path_style=bool(endpoint))
        self._client = S3Client(self._region, endpoint=endpoint, s3client_config=config)

    def writer(self, step: int) -> Any:
        from s3torchconnector.dcp import S3StorageWriter

        writer = S3StorageWriter(self._region, self.path(step), thread_count=_THREADS)
        writer.fs._client = self._client  # its constructor takes no endpoint
        return writer

    def reader(self, step: int) -> Any:
        from s3torchconnector.dcp import S3StorageReader

        reader = S3StorageReader(self._region, self.path(step))
        reader.fs._client = self._client
        return reader
