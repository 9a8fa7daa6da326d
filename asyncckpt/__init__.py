"""Checkpoint distributed PyTorch training without stopping it."""

from importlib import import_module
from typing import TYPE_CHECKING

from asyncckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CommitUnknownError,
    DamagedCheckpointError,
    HostMemoryError,
    MismatchError,
    MissingDependencyError,
    NewerFormatError,
    RankError,
    StorageError,
    UnsupportedStateError,
    UsageError,
    WaitTimeoutError,
)

if TYPE_CHECKING:
    from asyncckpt.checkpointer import AsyncCheckpointer
    from asyncckpt.exporting.pipeline import export
    from asyncckpt.format.best import Best
    from asyncckpt.format.values import register_codec
    from asyncckpt.load.checkpoint import Checkpoint, list_checkpoints, open_checkpoint
    from asyncckpt.runtime.options import LocalTier
    from asyncckpt.save.pending import PendingSave

__all__ = [
    "AsyncCheckpointer",
    "Best",
    "Checkpoint",
    "CheckpointError",
    "CheckpointNotFoundError",
    "CommitUnknownError",
    "DamagedCheckpointError",
    "HostMemoryError",
    "LocalTier",
    "MismatchError",
    "MissingDependencyError",
    "NewerFormatError",
    "PendingSave",
    "RankError",
    "StorageError",
    "UnsupportedStateError",
    "UsageError",
    "WaitTimeoutError",
    "export",
    "list_checkpoints",
    "open_checkpoint",
    "register_codec",
]

# Imported on first use, so that listing checkpoints does not wait for torch.
_HOMES = {
    "AsyncCheckpointer": "checkpointer",
    "Best": "format.best",
    "Checkpoint": "load.checkpoint",
    "LocalTier": "runtime.options",
    "PendingSave": "save.pending",
    "export": "exporting.pipeline",
    "list_checkpoints": "load.checkpoint",
    "open_checkpoint": "load.checkpoint",
    "register_codec": "format.values",
}

if not TYPE_CHECKING:  # Otherwise a type checker would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'asyncckpt' has no attribute {name!r}")
        return getattr(import_module(f"asyncckpt.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
