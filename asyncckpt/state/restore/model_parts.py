"""Puts together a model's saved values from the stages that had its modules."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from asyncckpt.errors import DamagedCheckpointError
from asyncckpt.format import values
from asyncckpt.state.extras import Extras
from asyncckpt.state.models import ModelView
from asyncckpt.state.packing import AdapterSettings, ModelDetails
from asyncckpt.state.restore.context import Context
from asyncckpt.state.restore.stored import SavedPart
from asyncckpt.state.restore.tensors import TensorList

_T = TypeVar("_T")


@dataclass
class JoinedModel:
    nodes: dict[str, dict[str, Any]]  # what modules' own code wrote, by their prefixes
    details: ModelDetails | None  # 0.1.0 stored none
    tensors: TensorList


def details_in(name: str, part: SavedPart) -> ModelDetails | None:
    if part.packed.details is msgspec.UNSET:
        return None
    return values.convert(
        part.packed.details, ModelDetails, f"the details of {name} are"
    )


def join_model(
    context: Context, view: ModelView, live: Extras | None
) -> JoinedModel | None:
    name, stored = view.name, context.stored
    parts = stored.candidates(name, view.part)
    if not parts:
        return None
    for nodes in (part.packed.value for part in parts):
        if not (
            isinstance(nodes, dict) and all(type(n) is dict for n in nodes.values())
        ):
            raise DamagedCheckpointError(f"the extra state of {name} is malformed")
    is_whole = (
        len(parts) == 1 == sum(other.name == name for other in context.job.models)
    )
    if is_whole and not (stored.renames or stored.is_resplit):
        first = parts[0]
        return JoinedModel(
            first.packed.value, details_in(name, first), TensorList(context, first)
        )
    return _Join(context, view, parts).run(live)


class _Join:
    def __init__(
        self, context: Context, view: ModelView, parts: list[SavedPart]
    ) -> None:
        self._context, self._view, self._parts = context, view, parts
        self._tensors = TensorList(context)

    def run(self, live: Extras | None) -> JoinedModel:
        view, adopt = self._view, self._tensors.adopt
        nodes: dict[str, dict[str, Any]] = {}
        ours = {custom.name for custom in view.custom_modules}
        for part, prefix, entries in self._renamed(
            {p: p.packed.value for p in self._parts}
        ):
            if prefix not in ours:  # It is another stage's, or goes with its weights.
                continue
            written = live.entries.get(prefix, {}) if live else entries
            is_first = prefix not in nodes
            found = nodes.setdefault(prefix, {})
            for key, node in entries.items():
                # A module around all stages may write entries for each one's modules.
                is_ours = key in written if "." in key and not prefix else is_first
                if is_ours and key not in found:
                    found[key] = adopt(part, node)
        saved = {part: details_in(view.name, part) for part in self._parts}
        details = {part: found for part, found in saved.items() if found}
        return JoinedModel(
            nodes, self._details(details) if details else None, self._tensors
        )

    def _details(self, saved: dict[SavedPart, ModelDetails]) -> ModelDetails:
        # Without `keys`, the live model is asked how its code lists its tensors.
        details = ModelDetails(adapters={})
        for _, prefix, version in self._renamed(
            {p: d.versions for p, d in saved.items()}
        ):
            details.versions.setdefault(prefix, version)
        for part, prefix, node in self._renamed(
            {p: d.adapters for p, d in saved.items()}
        ):
            if prefix in self._view.adapters and prefix not in details.adapters:
                details.adapters[prefix] = self._tensors.adopt(part, node)
        settings = {
            part: {
                layer: each.values for each in found.settings for layer in each.layers
            }
            for part, found in saved.items()
        }
        by_layer = {layer: each for _, layer, each in reversed(self._renamed(settings))}
        details.settings = [
            AdapterSettings(each, [layer]) for layer, each in by_layer.items()
        ]
        return details

    def _renamed(
        self, by_part: Mapping[SavedPart, Mapping[str, _T]]
    ) -> list[tuple[SavedPart, str, _T]]:
        """List the entries under their modules' live prefixes, the likeliest first."""
        renamed, others = [], []
        for part, entries in by_part.items():
            for prefix, entry in entries.items():
                new = self._context.stored.renames.apply(prefix, [part.rank])
                if new:
                    key = new.key.rstrip(".")
                    renamed.append((part, key and f"{key}.", entry))
                else:
                    others.append((part, prefix, entry))
        return renamed + others
