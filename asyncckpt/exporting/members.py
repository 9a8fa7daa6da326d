"""Checks that several checkpoints hold one model, and pairs their tensors. Pure.

Each is a *member* of the mean. Tools name a weight differently, so a tensor is known by
its key in the model, by the keys that it is tied to, and by its name in an export.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from asyncckpt.errors import MismatchError, UsageError, format_truncated
from asyncckpt.exporting.adapter import adapter_names
from asyncckpt.exporting.model import StoredModel, refusal
from asyncckpt.exporting.plan import ExportPlan, check_tensors
from asyncckpt.format.dtypes import is_float
from asyncckpt.format.pieces import TensorInfo
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.sources.ours import Reader
from asyncckpt.load.sources.recognise import are_one_series
from asyncckpt.storage import Location

# Settings that do not change what the weights compute in inference.
_HARMLESS = re.compile(
    r".*(_version|dtype|dropout\w*|pdrop|drop_path\w*|layerdrop|name_or_path)"
    r"|(pad|bos|eos)_token_id"  # Trainer sets these from the tokenizer.
    r"|use_cache|initializer_range|gradient_checkpointing|inference_mode|auto_mapping"
    r"|_use_default_values|init_lora_weights"
)
_VERSIONS = ("transformers_version", "_diffusers_version", "peft_version")
# Adapters whose change to a weight is not linear in their tensors.
_FACTOR = re.compile(r"(^|\.)(lora_|hada_|lokr_|oft_)")
_BY_PEFT = (
    "For the mean of their changes, export each, and join them with PEFT's "
    "add_weighted_adapter(combination_type='cat')."
)


@dataclass(frozen=True)
class ExportSource:
    reader: CheckpointSource
    model: StoredModel

    @property
    def place(self) -> Location:
        return self.reader.place


def newest_first(readers: Sequence[CheckpointSource]) -> list[CheckpointSource]:
    """Sort by step; of equal steps, the later in the list is the newer."""
    return sorted(readers, key=lambda reader: reader.manifest.step)[::-1]


def check_members(readers: Sequence[CheckpointSource]) -> None:
    """Refuse a checkpoint that is there twice, or is known to have diverged."""
    seen: dict[object, CheckpointSource] = {}
    for reader in readers:
        manifest = reader.manifest
        identity: object = reader.place, manifest.folder
        if isinstance(reader, Reader):  # The indexes' hashes show a copy too.
            identity = manifest.step, tuple(index.hash for index in manifest.indexes)
        if (first := seen.setdefault(identity, reader)) is not reader:
            places = " and ".join(dict.fromkeys(str(r.place) for r in (first, reader)))
            raise UsageError(
                f"Step {manifest.step} was given twice ({places}), and would count "
                "double in the mean. Give each checkpoint once."
            )
        if manifest.finite is False:
            raise MismatchError(
                f"Cannot average {reader.place}: it has non-finite weights, which "
                "would spoil the mean. Choose other steps: `asyncckpt ls` shows which "
                "are finite."
            )


def leader(members: Sequence[ExportSource]) -> ExportSource:
    """Return the one whose description names the files: the newest that has one."""
    described = (m for m in members if m.model.description.library)
    configured = (m for m in members if m.model.description.config)
    return next(chain(described, configured), members[0])


def pair_tensors(
    lead: ExportSource, plan: ExportPlan, member: ExportSource
) -> dict[str, TensorInfo]:
    """Return the member's tensor for each of the leader's keys that the plan reads."""
    entries = (entry for file in plan.files for entry in file.entries)
    wanted = {key: tensor for e in entries for key, tensor in e.sources.items()}
    if member is lead:
        return wanted
    _compare_settings(lead, member)
    ours, theirs = _names(lead.model), _names(member.model)
    by_name = {n: member.model.tensors[key] for key in theirs for n in theirs[key]}
    by_name |= member.model.tensors
    found = {
        key: tensor
        for key in wanted
        if (tensor := next(filter(None, map(by_name.get, ours[key])), None))
    }
    if lacking := [key for key in wanted if key not in found]:
        raise _differ(
            lead, member, f"only the first has {format_truncated(lacking, 3)}"
        )
    known = {name for names in ours.values() for name in names}
    if more := [
        key for key in _exported(member.model) if known.isdisjoint(theirs[key])
    ]:
        raise _differ(lead, member, f"only the second has {format_truncated(more, 3)}")
    for key, other in found.items():
        own = wanted[key]
        if own.shape != other.shape:
            shapes = f"{list(own.shape)} and {list(other.shape)}"
            raise _differ(lead, member, f"{key} has the shapes {shapes}")
        if own.dtype != other.dtype and not all(
            is_float(t.dtype) for t in (own, other)
        ):
            dtypes = f"{own.dtype} and {other.dtype}"
            raise _differ(lead, member, f"{key} has the types {dtypes}")
    with member.reader.naming_damage():
        check_tensors(member.reader.saved, member.model.name, list(found.items()))
    return found


def adapter_warnings(members: Sequence[ExportSource], keys: Sequence[str]) -> list[str]:
    """Refuse the factors of separate trainings, and warn of those of one."""
    if not (factor := next(filter(_FACTOR.search, keys), None)):
        return []
    for member in members[1:]:
        if not _are_one_training(members[0], member):
            raise MismatchError(
                f"Cannot average an adapter's factors, such as {factor}: "
                f"{members[0].place} and {member.place} are not known to be from one "
                f"training, so their factors may be unrelated. {_BY_PEFT}"
            )
    return [
        "The adapter's factors were averaged one by one. That is close to the mean of "
        f"its changes only while the checkpoints are close. {_BY_PEFT}"
    ]


def _are_one_training(one: ExportSource, other: ExportSource) -> bool:
    """Another tool records no lineage, so a series such as ``checkpoint-N`` is one."""
    if one.reader.manifest.lineage != other.reader.manifest.lineage:
        return False
    return isinstance(one.reader, Reader) or are_one_series(one.place, other.place)


def _names(model: StoredModel) -> dict[str, list[str]]:
    """For each key, all that its tensor may be called, with its own names first."""
    description = model.description
    own = {key: [key] for key in model.tensors}
    renames = [description.renamed]
    if description.original:
        renames.append(description.original.renamed)
    if adapter := description.adapter:
        renames = [{k: n for n, k in adapter_names(adapter, model.tensors).items()}]
    for key, name in (pair for each in renames for pair in each.items()):
        own.get(key, []).append(name)
    tied: dict[int, list[str]] = defaultdict(list)
    for key, tensor in model.tensors.items():
        tied[id(tensor)] += own[key]
    return {key: own[key] + tied[id(tensor)] for key, tensor in model.tensors.items()}


def _exported(model: StoredModel) -> list[str]:
    if adapter := model.description.adapter:
        return list(adapter_names(adapter, model.tensors).values())
    return [key for key in model.tensors if key not in model.description.omitted]


def _compare_settings(lead: ExportSource, member: ExportSource) -> None:
    """Compare what both record. Most other tools record no config."""
    one, other = lead.model.description, member.model.description
    if other.obstacle and not other.library:  # such as a config that cannot be read
        raise refusal(f"{member.model.name} of {member.place}", other.obstacle)
    if not all(each.library or each.config for each in (one, other)):
        return
    if one.library != other.library or bool(one.adapter) != bool(other.adapter):
        raise _differ(lead, member, "they are different kinds of model")
    if bool(one.obstacle) != bool(other.obstacle):
        # A conversion such as a square transpose keeps a weight's name and shape.
        raise _differ(lead, member, f"in one, {one.obstacle or other.obstacle}")
    pairs = [(one.config or {}, other.config or {})]
    if one.adapter and other.adapter:
        pairs.append((_unordered(one.adapter.config), _unordered(other.adapter.config)))
        bases = [each.get("base_model_name_or_path") for each in pairs[-1]]
        if bases[0] != bases[1] and not _are_one_training(lead, member):
            raise _differ(lead, member, f"they adapt {bases[0]} and {bases[1]}")
    for first, second in pairs:
        # A later version of a library adds settings.
        is_exact = all(first.get(key) == second.get(key) for key in _VERSIONS)
        if unequal := list(_unequal(first, second, is_exact)):
            listed = format_truncated(unequal, 3)
            raise _differ(lead, member, f"their configs differ in {listed}")


def _unordered(config: dict[str, Any]) -> dict[str, Any]:
    """Sort the names of modules. PEFT keeps them in sets, whose order varies."""
    return {
        key: sorted(map(str, value))
        if "modules" in key and type(value) is list
        else value
        for key, value in config.items()
    }


def _unequal(
    one: dict[str, Any], other: dict[str, Any], is_exact: bool, prefix: str = ""
) -> Iterator[str]:
    for key in one | other:
        if _HARMLESS.fullmatch(key) or not (is_exact or (key in one and key in other)):
            continue
        first, second = one.get(key), other.get(key)
        if type(first) is type(second) is dict and prefix.count(".") < 8:
            yield from _unequal(first, second, is_exact, f"{prefix}{key}.")
        elif first != second:
            yield f"{prefix}{key} ({first!r:.40} and {second!r:.40})"


def _differ(lead: ExportSource, member: ExportSource, how: str) -> MismatchError:
    return MismatchError(
        f"Cannot average {lead.place} and {member.place}, which hold different "
        f"models: {how}. Give checkpoints of one model."
    )
