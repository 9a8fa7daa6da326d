"""``asyncckpt inspect``."""

from __future__ import annotations

from collections import defaultdict
from math import prod
from typing import Annotated, Any

import typer

from asyncckpt.cli.ls import summary
from asyncckpt.cli.metadata import value_text
from asyncckpt.cli.options import (
    AsJson,
    Only,
    PathArgument,
    Step,
    StorageOptions,
    is_foreign,
    is_selected,
    open_storage,
    path_of,
)
from asyncckpt.cli.output import (
    Column,
    Exit,
    local_time,
    print_json,
    print_table,
    say,
    shape_text,
)
from asyncckpt.errors import UsageError, format_truncated
from asyncckpt.format.manifest import Manifest, Saved
from asyncckpt.format.pieces import TensorInfo, component_of
from asyncckpt.load.checkpoint import open_step
from asyncckpt.load.sources.omissions import reader_notes
from asyncckpt.log import size_text

_FACTS = (Column(""), Column("", wraps=20))
_OBJECTS = (
    Column("OBJECT", wraps=20),
    Column("TYPE", spare=3, wraps=20),
    Column("TENSORS", right=True, spare=2),
    Column("ELEMENTS", right=True, spare=1),
    Column("SIZE", right=True),
)
_TENSORS = (
    Column("TENSOR", wraps=60),
    Column("DTYPE", spare=3),
    Column("SHAPE"),
    Column("SIZE", right=True, spare=2),
    Column("NOTE", spare=1, wraps=20),
)


def inspect(
    path: PathArgument,
    step: Step = None,
    tensors: Annotated[
        bool, typer.Option("--tensors", help="List every tensor too.")
    ] = False,
    only: Only = None,
    as_json: AsJson = False,
    storage_options: StorageOptions = None,
) -> Exit:
    """Show what a checkpoint holds. It reads no weights."""
    reader = open_step(open_storage(path, storage_options), step)
    manifest = reader.manifest
    with reader.naming_damage():
        report = summary(path_of(reader), manifest)
        report["notes"] = reader_notes(reader)
    report["tool"] = manifest.strategy if manifest.is_imported else None
    if is_foreign(reader):
        report |= dict.fromkeys(("serial", "lineage", "time"))
    chosen = [
        tensor
        for tensor in manifest.tensors
        if any(is_selected(name, only) for name in (tensor.name, *tensor.aliases))
    ]
    if only and not chosen:
        raise UsageError(
            f"No tensor matches {format_truncated(only)}. The checkpoint holds "
            f"{format_truncated(manifest.components)}."
        )
    report["objects"] = _objects(manifest)
    copies = (rank for each in manifest.components.values() for rank in each.copies)
    report["stages"] = sorted({*manifest.homes, *copies})
    report["hook_files"] = [file.name for file in manifest.attachments or ()]
    if as_json:
        print_json(report | {"tensors": [_tensor(t, reader.saved) for t in chosen]})
        return Exit.FINE
    print_table(_FACTS, _facts(report), header=False)
    say()
    print_table(_OBJECTS, [_object_row(found) for found in report["objects"]])
    if tensors or only:
        say()
        print_table(_TENSORS, [_tensor_row(t, reader.saved) for t in chosen])
    return Exit.FINE


def _objects(manifest: Manifest) -> list[dict[str, Any]]:
    held = defaultdict(list)
    for tensor in manifest.tensors:
        held[component_of(tensor.name, manifest.components)].append(tensor)
    return [
        {
            "name": name,
            "kind": component.kind,
            "type": component.type,
            "copies": component.copies,
            "tensors": len(held[name]),
            "elements": sum(prod(tensor.shape) for tensor in held[name]),
            "nbytes": sum(tensor.nbytes for tensor in held[name]),
        }
        for name, component in manifest.components.items()
    ]


def _tensor(tensor: TensorInfo, saved: Saved) -> dict[str, Any]:
    return {
        "name": tensor.name,
        "dtype": tensor.dtype,
        "used_as": tensor.used_as or tensor.dtype,
        "shape": tensor.shape,
        "nbytes": tensor.nbytes,
        "aliases": tensor.aliases,
        "per_rank": not saved.is_shared(tensor),
        "first_rank": saved.holders(tensor)[0],
    }


def _facts(report: dict[str, Any]) -> list[tuple[str, Any]]:
    facts = [
        ("path", report["path"]),
        ("step", report["step"]),
        ("size", size_text(report["nbytes"])),
        ("ranks", report["world_size"]),
        ("written by" if report["tool"] else "strategy", report["strategy"]),
    ]
    if report["time"]:
        label = "copied" if report["tool"] else "saved"
        facts.insert(2, (label, local_time(report["time"])))
    if report["stages"]:
        facts.append(
            ("stages", f"begin at rank {format_truncated(report['stages'], 16)}")
        )
    for found in filter(lambda found: found["copies"], report["objects"]):
        ranks = format_truncated(found["copies"], 16)
        facts.append(("collisions", f"{found['name']} differs on ranks {ranks}"))
    if report["finite"] is False:
        facts.append(("weights", "some are NaN or infinite"))
    for number, (key, value) in enumerate(report["metadata"].items()):
        facts.append(("" if number else "metadata", f"{key} = {value_text(value)}"))
    if report["hook_files"]:
        facts.append(("other files", format_truncated(report["hook_files"])))
    return facts + [("note", note) for note in report["notes"]]


def _object_row(found: dict[str, Any]) -> list[Any]:
    return [
        found["name"],
        found["type"] or found["kind"],
        f"{found['tensors']:,}",
        f"{found['elements']:,}",
        size_text(found["nbytes"]),
    ]


def _tensor_row(tensor: TensorInfo, saved: Saved) -> list[Any]:
    notes = []
    if tensor.used_as not in (None, tensor.dtype):
        notes.append(f"used as {tensor.used_as}")
    if tensor.aliases:
        notes.append(f"also {format_truncated(tensor.aliases, 3)}")
    if not saved.is_shared(tensor) and saved.manifest.world_size > 1:
        notes.append("per rank")
    if saved.is_staged(tensor.name):
        notes.append(f"stage of rank {saved.holders(tensor)[0]}")
    shape, size = shape_text(tensor.shape), size_text(tensor.nbytes)
    return [tensor.name, tensor.dtype, shape, size, "; ".join(notes)]
