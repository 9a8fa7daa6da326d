"""An export from start to end: plan the files, stream them, and publish them."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Any

from asyncckpt.errors import (
    DamagedCheckpointError,
    StorageError,
    UsageError,
    bytes_of,
    format_truncated,
)
from asyncckpt.exporting.elements import Elements
from asyncckpt.exporting.find import find_model
from asyncckpt.exporting.plan import ExportOptions, ExportPlan, plan_export
from asyncckpt.exporting.target import old_files, open_target, remove_old
from asyncckpt.format.dtypes import is_float
from asyncckpt.load.checkpoint import Checkpoint, reader_of
from asyncckpt.load.choice import open_source
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.sources.foreign import ForeignSource
from asyncckpt.load.sources.omissions import reader_notes, require_whole
from asyncckpt.load.verify import ByteCount, Progress, complete_crcs
from asyncckpt.log import logger
from asyncckpt.storage import Location, Storage
from asyncckpt.storage.drafts import open_drafts

if TYPE_CHECKING:
    import torch

_FLUSH_BYTES = 16 << 20
_SHORT_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}


def export(
    checkpoint: Checkpoint | str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    model: str = "model",
    dtype: torch.dtype | str | None = None,
    max_shard_size: int | str = "5GB",
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    original_format: bool = False,
) -> list[str]:
    """Write one model's weights as safetensors, and return the files' paths.

    A config is added where the model had one, and a PEFT model becomes an adapter. It
    blocks, needs no process group, and holds only a window of the weights in memory.

    Args:
        checkpoint: A ``Checkpoint``, or the path of one, which may be another tool's.
            A run's path means its newest.
        target: A folder or fsspec URL.
        model: The model's name in the checkpoint, such as ``model_1``. It may
            also name an average of a model's weights, or an object that wraps a model.
        dtype: For the floating-point weights. By default, what the model ran in.
        max_shard_size: Bytes, or text such as ``"2GB"``. Beyond it the weights are
            split into shards with an index.
        overwrite: Replace a model that is already there. Other files always stay.
        storage_options: For each of the two that is a URL. By default a target on the
            same kind of store takes those that ``checkpoint`` was opened with.
        original_format: Give the names and shapes that transformers'
            ``save_pretrained`` writes, such as one tensor for each expert.
    """
    if isinstance(checkpoint, Checkpoint):
        reader = reader_of(checkpoint)
    else:
        reader = open_source(Storage(Location.parse(checkpoint), storage_options), None)
    options = export_options(dtype, max_shard_size, original_format)
    sizes, _ = export_files(reader, target, model, options, overwrite, storage_options)
    return list(sizes)


def export_options(
    dtype: torch.dtype | str | None, max_shard_size: int | str, original_format: bool
) -> ExportOptions:
    _require_bool(original_format, "original_format")
    return ExportOptions(
        _dtype_name(dtype), bytes_of(max_shard_size, "max_shard_size"), original_format
    )


def export_files(
    reader: CheckpointSource,
    target: str | os.PathLike[str],
    model: str,
    options: ExportOptions,
    overwrite: bool,
    storage_options: Mapping[str, Any] | None,
    progress: Progress | None = None,
) -> tuple[dict[str, int], list[str]]:
    """Export. Return each file's size by its path, and notes on the source."""
    _require_bool(overwrite, "overwrite")
    storage = open_target(Location.parse(target), reader, storage_options)
    saved = reader.without_rng if isinstance(reader, ForeignSource) else reader.saved
    with reader.naming_damage():
        found = find_model(saved, model)
        require_whole(reader, [model], "export")
        plan = plan_export(saved, found, options)
        notes = reader_notes(reader, with_unread=False)
    old_files(storage, reader, plan, overwrite)
    if found.averaged:
        from asyncckpt.exporting.pairing import check_pairing  # It imports torch.

        check_pairing(reader, found)
    elements = Elements(reader)
    notes += _write(reader, elements, plan, storage, overwrite, progress)
    for warning in (*plan.warnings, *notes):
        logger.warning("%s", warning)
    if elements.overflowed:
        logger.warning(
            "%s had values too large for the export's dtype, and they are infinite "
            "there. Export as bfloat16 or float32.",
            format_truncated(elements.overflowed, 3),
        )
    return {str(storage.location / file.name): file.size for file in plan.files}, notes


def _write(
    reader: CheckpointSource,
    elements: Elements,
    plan: ExportPlan,
    storage: Storage,
    overwrite: bool,
    progress: Progress | None,
) -> list[str]:
    count = ByteCount(sum(file.size for file in plan.files), progress)
    with open_drafts(storage) as drafts:
        batches = [plan.files] if drafts.holds_many else [[f] for f in plan.files]
        if len(batches) > 1 and old_files(storage, reader, plan, overwrite):
            # The old export goes before the new one is whole, so rule out damage first.
            for file in plan.files:
                for _ in elements.of(file.entries):
                    pass
            complete_crcs(reader)
        published: list[str] = []
        try:
            for batch in batches:
                for file in batch:
                    with drafts.create(file.name, small=not file.entries) as out:
                        count.add(out.write(file.head))
                        _fill(out, elements.of(file.entries), count, drafts.holds_many)
                if batch is batches[-1]:
                    notes = complete_crcs(reader)
                if batch is batches[0]:
                    remove_old(storage, old_files(storage, reader, plan, overwrite))
                drafts.publish()
                published += [file.name for file in batch]
        except DamagedCheckpointError:
            with suppress(StorageError):  # A CRC may have covered parts of them all.
                storage.delete(published)
            raise
    return notes


def _fill(
    out: IO[bytes], parts: Iterable[memoryview], count: ByteCount, is_kept: bool
) -> None:
    unflushed = 0
    for part in parts:
        count.add(written := out.write(part))
        unflushed += written
        if is_kept and unflushed >= _FLUSH_BYTES and sys.platform == "linux":
            # This starts the disk's work now, which would else wait for the last fsync.
            os.posix_fadvise(out.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            unflushed = 0


def _require_bool(value: object, name: str) -> None:
    if not isinstance(value, bool):
        raise UsageError(f"{name} must be True or False, not {value!r}.")


def _dtype_name(dtype: torch.dtype | str | None) -> str | None:
    if dtype is None:
        return None
    name = str(dtype).removeprefix("torch.")
    name = _SHORT_DTYPES.get(name, name)
    if not is_float(name):
        raise UsageError(
            f"dtype must be bfloat16, float16, float32 or float64, not {dtype!r}."
        )
    return name
