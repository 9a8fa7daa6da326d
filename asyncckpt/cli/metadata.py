"""A checkpoint's metadata as plain JSON, made without importing torch."""

from __future__ import annotations

import json
import math
from typing import Any

from asyncckpt.errors import CheckpointError, DamagedCheckpointError
from asyncckpt.format import values
from asyncckpt.format.manifest import Manifest


def plain_metadata(manifest: Manifest) -> dict[str, Any]:
    try:
        metadata = _plain(values.parse(manifest.metadata))
    except CheckpointError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError):
        metadata = None
    if not isinstance(metadata, dict):
        raise DamagedCheckpointError("its metadata is malformed")
    return metadata


def value_text(value: Any, *, brief: bool = False) -> str:
    if isinstance(value, float) and brief:
        return f"{value:.5g}"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"{text[:37]}..." if brief and len(text) > 40 else text


def _plain(node: Any) -> Any:
    if isinstance(node, list):
        return [_plain(item) for item in node]
    if not isinstance(node, dict):
        return node
    if "$" not in node:
        return {key: _plain(item) for key, item in node.items()}
    tag, payload = node["$"], node["v"]
    if tag == "dict":
        return {value_text(_plain(key)): _plain(item) for key, item in payload}
    if tag in ("numpy.scalar", "numpy.ndarray"):
        return _simple(values.decode(node).tolist())
    if tag in ("str", "timedelta", "complex", "range"):
        return _simple(values.decode(node))
    if tag in ("deque", "defaultdict"):
        return _plain(payload[tag == "defaultdict"])
    # For all other types the payload is readable as it is: "nan", a date, a dtype's
    # name, a set's items.
    return _plain(payload)


def _simple(value: Any) -> Any:
    if isinstance(value, list):
        return [_simple(item) for item in value]
    is_number = isinstance(value, int | float) and math.isfinite(value)
    return value if is_number else str(value)
