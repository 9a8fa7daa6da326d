"""What could not be read of another tool's checkpoint, for whatever has no job."""

from __future__ import annotations

from collections.abc import Collection

from msgspec import UNSET

from asyncckpt.errors import UnsupportedStateError
from asyncckpt.format import values
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.sources.imported import Imported


def reader_notes(source: CheckpointSource, *, with_unread: bool = True) -> list[str]:
    """Return what was noticed in reading its files."""
    imported = _imported(source)
    return imported.notes + [
        f"Its {name} holds a {cls}, which is not unpickled and so is left out."
        for name, cls in imported.unread.items()
        if with_unread
    ]


def unread_classes(source: CheckpointSource) -> dict[str, str]:
    """Return, by component, the class of an object that was not unpickled."""
    return _imported(source).unread


def unreadable_kinds(source: CheckpointSource) -> dict[str, str]:
    """Return, by kind, why such an object was saved but cannot be read."""
    return _imported(source).unreadable


def require_whole(source: CheckpointSource, names: Collection[str], verb: str) -> None:
    """Refuse to pass on these components, if a part of one would be lost."""
    for name, cls in unread_classes(source).items():
        if name in names:
            raise UnsupportedStateError(
                f"Cannot {verb} {name}: it holds a {cls}, which only its own code can "
                "unpickle. If you trust the file, load it with torch.load, and save "
                "plain tensors."
            )


def _imported(source: CheckpointSource) -> Imported:
    saved = source.without_rng
    raw = saved.index(0).imported if saved.manifest.is_imported else UNSET
    found: Imported = (
        Imported(None, [], {}, []) if raw is UNSET else values.parse(raw, Imported)
    )
    return found
