"""What gives a model's stored tensors their meaning."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from asyncckpt.state import adapters
from asyncckpt.state.extras import Extras, Keys
from asyncckpt.state.models import ModelView
from asyncckpt.state.packing import Packer


class AdapterSettings(Struct):
    values: dict[str, str]
    layers: list[str]


class ModelDetails(Struct, omit_defaults=True):
    """Modules are named by their prefixes, as for the extra state."""

    # Either list tells which weights train. The shorter one is stored.
    frozen: list[str] = []
    trained: list[str] | None = None
    keys: Any = {}  # each module's `Keys`, encoded
    versions: dict[str, int] = {}  # each `_version` other than 1
    adapters: Any = {}  # each adapter layer's state, encoded
    settings: list[AdapterSettings] = []


def details_of(view: ModelView, extras: Extras, packer: Packer) -> ModelDetails:
    details = ModelDetails(frozen=[p.name for p in view.weights if p.frozen])
    if 2 * len(details.frozen) > len(view.weights):
        details.frozen = []
        details.trained = [p.name for p in view.weights if not p.frozen]
    if not (view.custom_modules or view.adapters):
        return details
    details.keys = packer.node(
        {name: _fields(keys) for name, keys in extras.keys.items()}, "keys"
    )
    details.versions = {
        custom.name: custom.module._version
        for custom in view.custom_modules
        if custom.module._version != 1
    }
    states = {name: adapters.state_of(layer) for name, layer in view.adapters.items()}
    details.adapters = packer.node({k: v for k, v in states.items() if v}, "adapters")
    alike: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for name, layer in view.adapters.items():
        alike.setdefault(tuple(adapters.settings_of(layer).items()), []).append(name)
    details.settings = [
        AdapterSettings(dict(values), layers)
        for values, layers in alike.items()
        if values
    ]
    return details


def _fields(keys: Keys) -> dict[str, Any]:
    found = {field: getattr(keys, field) for field in keys.__struct_fields__}
    return {field: value for field, value in found.items() if value}
