"""An export from start to end: plan the files, stream them, and publish them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from asyncckpt.errors import (
    UsageError,
    bytes_of,
    flag_of,
    format_truncated,
    whole_number,
)
from asyncckpt.exporting.elements import Elements, SingleReader, WeightReader
from asyncckpt.exporting.find import find_model
from asyncckpt.exporting.members import (
    ExportSource,
    adapter_warnings,
    check_members,
    leader,
    newest_first,
    pair_tensors,
)
from asyncckpt.exporting.plan import ExportOptions, ExportPlan, plan_export
from asyncckpt.exporting.target import Target, open_target
from asyncckpt.exporting.tokenizer import tokenizer_files
from asyncckpt.exporting.write import write_files
from asyncckpt.format.dtypes import is_float
from asyncckpt.load.ancestors import with_ancestors
from asyncckpt.load.checkpoint import Checkpoint, reader_of
from asyncckpt.load.choice import open_source
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.sources.omissions import reader_notes, require_whole
from asyncckpt.load.verify import Progress, complete_crcs
from asyncckpt.log import logger
from asyncckpt.storage import Location, Storage

if TYPE_CHECKING:
    import torch

_Given = Checkpoint | str | os.PathLike[str]
_SHORT_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}


def export(
    checkpoint: _Given | Sequence[_Given],
    target: str | os.PathLike[str],
    *,
    model: str = "model",
    dtype: torch.dtype | str | None = None,
    max_shard_size: int | str = "5GB",
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    original_format: bool = False,
    last: int | None = None,
) -> list[str]:
    """Write one model's weights as safetensors, and return the files' paths.

    A config and a tokenizer are added where the checkpoint has them, and a PEFT model
    becomes an adapter. It blocks, needs no process group, and holds only a window of
    the weights in memory. A failure leaves nothing behind.

    Args:
        checkpoint: A ``Checkpoint``, or the path of one, which may be another tool's.
            A run's path means its newest. A list gives the mean of their weights.
        target: A folder or fsspec URL.
        model: The model's name in the checkpoint, such as ``model_1``. It may
            also name an average of a model's weights, or an object that wraps a model.
        dtype: For the floating-point weights. By default, what the model ran in.
        max_shard_size: Bytes, or text such as ``"2GB"``. Beyond it the weights are
            split into shards with an index.
        overwrite: Replace a model that is already there, and its tokenizer if the
            checkpoint has one. Other files always stay.
        storage_options: For each of the two that is a URL. By default a target on the
            same kind of store takes those that ``checkpoint`` was opened with.
        original_format: Give the names and shapes that transformers'
            ``save_pretrained`` writes, such as one tensor for each expert.
        last: Write the mean of this many: ``checkpoint``, and those before it in the
            same training.
    """
    options = export_options(dtype, max_shard_size, original_format)
    given = list(checkpoint) if isinstance(checkpoint, list | tuple) else [checkpoint]
    readers = choose([_open(each, storage_options) for each in given], last)
    sizes, _ = export_files(readers, target, model, options, overwrite, storage_options)
    return list(sizes)


def _open(given: Any, storage_options: Mapping[str, Any] | None) -> CheckpointSource:
    if isinstance(given, Checkpoint):
        return reader_of(given)
    return open_source(Storage(Location.parse(given), storage_options), None)


def choose(given: list[CheckpointSource], last: int | None) -> list[CheckpointSource]:
    """Return the checkpoints to export, newest first."""
    if not given:
        raise UsageError("The list of checkpoints is empty. Give one or more.")
    if last is None:
        chosen = newest_first(given)
    elif len(given) > 1:
        raise UsageError(
            "last (--last) counts back from one checkpoint, and several were given. "
            "Give just the newest, or leave last out."
        )
    else:  # Not sorted by step: another tool's files may record none.
        chosen = with_ancestors(given[0], whole_number(last, "last", 1))
    if len(chosen) > 1:
        check_members(chosen)
    return chosen


def export_options(
    dtype: torch.dtype | str | None, max_shard_size: int | str, original_format: bool
) -> ExportOptions:
    return ExportOptions(
        _dtype_name(dtype),
        bytes_of(max_shard_size, "max_shard_size"),
        flag_of(original_format, "original_format"),
    )


def export_files(
    readers: Sequence[CheckpointSource],
    target: str | os.PathLike[str],
    model: str,
    options: ExportOptions,
    overwrite: bool,
    storage_options: Mapping[str, Any] | None,
    progress: Progress | None = None,
) -> tuple[dict[str, int], list[str]]:
    """Export what `choose` returned. Return each file's size by its path, and notes."""
    flag_of(overwrite, "overwrite")
    storage = open_target(Location.parse(target), readers, storage_options)

    # 1. Find the model in each checkpoint, and plan the files by one of them.
    members, notes = [], []
    for reader in readers:
        with reader.naming_damage(), _naming(reader, if_several=readers):
            members.append(ExportSource(reader, find_model(reader.without_rng, model)))
            require_whole(reader, [model], "export")
            notes += reader_notes(reader, with_unread=False)
    lead = leader(members)
    with lead.reader.naming_damage():
        plan = plan_export(lead.reader.without_rng, lead.model, options)
    weights, cautions = _weights(members, lead, plan)

    # 2. Read the newest one's tokenizer, and refuse a target that is taken.
    tokenizer, left_out = tokenizer_files(readers[0])
    place = Target(storage, readers, plan, tokenizer, overwrite)
    for member in (member for member in members if member.model.averaged):
        from asyncckpt.exporting.pairing import check_pairing  # It imports torch.

        check_pairing(member.reader, member.model)

    # 3. Stream the weights into the files, and publish those.
    def complete_checks() -> list[str]:
        return [note for reader in readers for note in complete_crcs(reader)]

    elements = Elements(weights)
    notes += write_files(place, elements, complete_checks, progress)
    left_out += place.notes
    notes = list(dict.fromkeys((*notes, *cautions, *weights.warnings(), *left_out)))
    for warning in (*plan.warnings, *notes):
        logger.warning("%s", warning)
    if elements.overflowed:
        logger.warning(
            "%s had values too large for the export's dtype, and they are infinite "
            "there. Export as bfloat16 or float32.",
            format_truncated(elements.overflowed, 3),
        )
    return {str(storage.location / file.name): file.size for file in place.files}, notes


@contextmanager
def _naming(
    reader: CheckpointSource, if_several: Sequence[CheckpointSource]
) -> Iterator[None]:
    """Say which of the checkpoints lacks the model."""
    try:
        yield
    except UsageError as error:
        if len(if_several) == 1:
            raise
        raise UsageError(f"{reader.place}: {error}") from None


def _weights(
    members: list[ExportSource], lead: ExportSource, plan: ExportPlan
) -> tuple[WeightReader, list[str]]:
    """Return what reads the plan's weights, and any warnings about their mean."""
    if len(members) == 1:
        return SingleReader(lead.reader, lead.model.tensors), []
    from asyncckpt.exporting.mean import MeanReader  # It imports torch.

    tensors = [pair_tensors(lead, plan, member) for member in members]
    warnings = adapter_warnings(members, list(tensors[0]))
    return MeanReader(members, tensors, lead.model), warnings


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
