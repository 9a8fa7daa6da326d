"""Background checkpoints for Lightning's ``Trainer``."""

from asyncckpt.integrations.lightning.callback import AsyncCheckpoint

__all__ = ["AsyncCheckpoint"]
