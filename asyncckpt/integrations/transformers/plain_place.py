"""Where the data goes on after a plain ``Trainer``'s checkpoint, which has no position.

Trainer finds its place from the step. That is right in any layout while the global
batch is the same, which the saved ``epoch`` can confirm.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import has_length

from asyncckpt.integrations.interface import sampler_name
from asyncckpt.integrations.transformers.epochs import Batching

# Their order depends on nothing but the seed and the epoch.
_REPEATABLE = ("SeedableRandomSampler", "SequentialSampler")


class PlainPlace:
    """``folder`` holds the saved ``trainer_state.json``."""

    def __init__(
        self, trainer: Any, folder: str, ranks: int | None, *, by_trainer: bool
    ) -> None:
        state = json.loads(Path(folder, TRAINER_STATE_NAME).read_text())
        self._trainer, self.ranks, self._by_trainer = trainer, ranks, by_trainer
        self._epoch: float = state.get("epoch") or 0.0
        self._batch, self._steps = state.get("train_batch_size"), state.get("max_steps")
        self._start = 0, 0
        #: Whether the stream is entered at the saved epoch, and not as by Trainer.
        self.enters_stream = False

    def start(self, epoch: int, skip: int, *, is_stream: bool) -> tuple[int, int]:
        """Given Trainer's, return the epoch to enter and the batches to skip."""
        args = self._trainer.args
        # In a stream, Trainer counts every update as one of the first epoch.
        self.enters_stream = (
            is_stream
            and bool(self._steps)
            and not args.ignore_data_skip
            and (self._is_recut() or not self._by_trainer)
        )
        if self.enters_stream:
            updates = math.ceil(round(self._epoch % 1 * self._steps, 4))
            epoch, skip = int(self._epoch), updates * args.gradient_accumulation_steps
        self._start = epoch, skip
        return self._start

    def losses(self, loader: Any, batching: Batching) -> Iterator[str]:
        """Say what does not carry over. Our loader speaks of the RNG itself."""
        trainer, (epoch, skip) = self._trainer, self._start
        if self._by_trainer and self.ranks not in (None, trainer.args.world_size):
            yield (
                f"The RNG state of the {self.ranks} saved ranks does not carry over "
                "to this layout, so random draws such as dropout will differ."
            )
        if trainer.args.ignore_data_skip:
            return
        if not has_length(loader):
            if skip and self._is_recut():
                yield (
                    "Trainer's checkpoint does not say how much of a stream it has "
                    "read. This job goes on from the same sample only if the global "
                    f"batch was {batching.global_batch} then too, and the stream's "
                    "order depends on neither the ranks nor the batch size."
                )
            elif not self.enters_stream and self._epoch > epoch + 1:
                yield (
                    "Trainer loses its place in a stream after the first epoch, so the "
                    "stream starts again."
                )
        elif not self._is_same_place(len(loader), batching):
            yield (
                f"Step {trainer.state.global_step} was at epoch {self._epoch:.6g}, but "
                f"with a global batch of {batching.global_batch} it is at "
                f"{epoch + skip / max(len(loader), 1):.6g}. Trainer finds its place "
                "from the step, so samples are repeated or missed. To go on from the "
                "same sample, restore the global batch with "
                "gradient_accumulation_steps or per_device_train_batch_size."
            )
        elif skip and self._is_recut() and sampler_name(loader) not in _REPEATABLE:
            yield (
                "Trainer's checkpoint does not hold the order of this loader, so some "
                "samples of this epoch may be repeated or missed."
            )

    def _is_recut(self) -> bool:
        """Whether the ranks or their batch size have changed."""
        trainer = self._trainer
        return self.ranks not in (None, trainer.args.world_size) or (
            self._batch not in (None, trainer._train_batch_size)
        )

    def _is_same_place(self, length: int, batching: Batching) -> bool:
        """Whether some accumulation of this global batch gives the saved epoch.

        That is a share of the epoch's batches, and their last one may be short.
        """
        args, (epoch, skip) = self._trainer.args, self._start
        samples, total = batching.samples or 0, batching.global_batch
        updates = skip // args.gradient_accumulation_steps
        rounded = math.floor if args.dataloader_drop_last else math.ceil
        shares = [(skip, length)] + [
            (updates * accumulation, rounded(samples * accumulation / total))
            for accumulation in range(1, total + 1)
            if total % accumulation == 0
        ]
        return any(
            batches and math.isclose(self._epoch, epoch + taken / batches)
            for taken, batches in shares
        )
