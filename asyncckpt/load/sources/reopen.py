"""Opens a checkpoint that was seen before, whoever wrote it."""

from __future__ import annotations

from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.sources.foreign import FOREIGN
from asyncckpt.load.sources.ours import Reader
from asyncckpt.load.sources.recognise import open_file, open_foreign
from asyncckpt.storage import Storage
from asyncckpt.storage.catalog import Folder, gone


def reopen(storage: Storage, folder: Folder, saved_as: str) -> CheckpointSource:
    """Open the checkpoint that was saved as ``saved_as``, and no other."""
    if not saved_as.startswith(FOREIGN):
        return Reader.open(storage, folder, saved_as)
    place = storage.at(storage.location / folder.name) if folder.name else storage
    source = open_file(place) or open_foreign(place)
    if source is None or source.manifest.folder != saved_as:
        raise gone(storage, folder, is_ours=False)
    return source
