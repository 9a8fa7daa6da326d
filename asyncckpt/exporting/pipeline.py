"""An export from start to end: plan the files, stream them, and publish them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import IO, Any

import torch

from asyncckpt.errors import UsageError, format_truncated, whole_number
from asyncckpt.exporting.elements import Elements
from asyncckpt.exporting.find import find_model
from asyncckpt.exporting.pairing import check_pairing
from asyncckpt.exporting.plan import (
    ExportedFile,
    ExportOptions,
    ExportPlan,
    plan_export,
)
from asyncckpt.format.dtypes import is_float
from asyncckpt.load.checkpoint import Checkpoint, open_checkpoint, reader_of
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.verify import Progress
from asyncckpt.log import logger
from asyncckpt.storage import Location, Storage
from asyncckpt.storage.drafts import open_drafts

_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]+)?) *(?:([KMGT])(I?))?B?")
_SHARD = re.compile(r"-\d+-of-\d+\.")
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
        checkpoint: A ``Checkpoint``, or the path of one. A run's path means its newest.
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
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = open_checkpoint(checkpoint, storage_options=storage_options)
    options = export_options(dtype, max_shard_size, original_format)
    sizes = export_files(checkpoint, target, model, options, overwrite, storage_options)
    return list(sizes)


def export_options(
    dtype: torch.dtype | str | None, max_shard_size: int | str, original_format: bool
) -> ExportOptions:
    _require_bool(original_format, "original_format")
    return ExportOptions(
        _dtype_name(dtype), _byte_count(max_shard_size), original_format
    )


def export_files(
    checkpoint: Checkpoint,
    target: str | os.PathLike[str],
    model: str,
    options: ExportOptions,
    overwrite: bool,
    storage_options: Mapping[str, Any] | None,
    progress: Progress | None = None,
) -> dict[str, int]:
    """Export, and return each file's size by its path."""
    _require_bool(overwrite, "overwrite")
    reader = reader_of(checkpoint)
    storage = _storage_at(Location.parse(target), reader, storage_options)
    with reader.naming_damage():
        found = find_model(reader.saved, model)
        plan = plan_export(reader.saved, found, options)
    old = _old_files(storage, plan, overwrite)
    check_pairing(reader, found)
    elements = Elements(reader)
    writer = _Writer(elements, sum(file.size for file in plan.files), progress)
    with open_drafts(storage) as drafts:
        if old and not drafts.holds_many:
            # The old export goes before the new one is whole, so rule out damage first.
            for file in [file for file in plan.files if file.entries][1:]:
                for _ in elements.of(file.entries):
                    pass
        batches = [plan.files] if drafts.holds_many else [[f] for f in plan.files]
        for batch in batches:
            for file in batch:
                with drafts.create(file.name, small=not file.entries) as out:
                    writer.fill(file, out)
            if batch is batches[0]:
                _remove(storage, _old_files(storage, plan, overwrite))
            drafts.publish()
    for warning in plan.warnings:
        logger.warning("%s", warning)
    if elements.overflowed:
        logger.warning(
            "%s had values too large for the export's dtype, and they are infinite "
            "there. Export as bfloat16 or float32.",
            format_truncated(elements.overflowed, 3),
        )
    return {str(storage.location / file.name): file.size for file in plan.files}


class _Writer:
    def __init__(
        self, elements: Elements, total: int, progress: Progress | None
    ) -> None:
        self._elements, self._progress = elements, progress
        self._done, self._total = 0, total

    def fill(self, file: ExportedFile, out: IO[bytes]) -> None:
        self._count(out.write(file.head))
        for part in self._elements.of(file.entries):
            self._count(out.write(part.view(torch.uint8).numpy().data))

    def _count(self, nbytes: int) -> None:
        self._done += nbytes
        if self._progress:
            self._progress(self._done, self._total)


def _old_files(storage: Storage, plan: ExportPlan, overwrite: bool) -> list[str]:
    """Return the files that the export must replace."""
    found = [e.name for e in storage.list() if re.fullmatch(plan.replaces, e.name)]
    if found and not overwrite:
        raise UsageError(
            f"{storage.location} already holds {format_truncated(found, 4)}. Choose "
            "another target, or pass overwrite=True (--overwrite) to replace them."
        )
    return found


def _remove(storage: Storage, old: list[str]) -> None:
    """Delete an old export, beginning with the file that makes it loadable."""
    first = [n for n in old if ".safetensors" in n and not _SHARD.search(n)]
    storage.delete(first)
    storage.delete(name for name in old if name not in first)


def _storage_at(
    target: Location, reader: CheckpointSource, options: Mapping[str, Any] | None
) -> Storage:
    source = reader.storage.location / reader.folder.name
    if f"{target}/".startswith(f"{source}/"):
        raise UsageError(
            f"The target lies in the checkpoint {source}, and would be deleted with "
            "it. Choose a folder outside it."
        )
    if options is None and target.protocol == source.protocol:
        return reader.storage.at(target)
    return Storage(target, options)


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


def _byte_count(size: int | str) -> int:
    if isinstance(size, str):
        match = _SIZE.fullmatch(size.strip().upper())
        if not match:
            raise UsageError(
                f"max_shard_size must be a size such as 5GB or 500MiB, not {size!r}."
            )
        power = " KMGT".index(match[2] or " ")
        size = int(float(match[1]) * (1024 if match[3] else 1000) ** power)
    return whole_number(size, "max_shard_size", 1)
