"""Tensors whose chunks stay in the files, unopened until a load asks for them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from math import prod

from asyncckpt.errors import DamagedCheckpointError
from asyncckpt.format.regions import Box, Region, Shape
from asyncckpt.load.sources import safetensors
from asyncckpt.load.sources.archives import Archive
from asyncckpt.load.sources.contents import CutTensor, Part, WholeTensor
from asyncckpt.load.sources.dcp.metadata import NAME, Chunk, Item, blob_finder
from asyncckpt.load.sources.dcp.tiling import Tiling, flaw_of
from asyncckpt.load.sources.files import Blob, Files


class ChunkFiles:
    """The data files of one folder. Each chunk is opened at most once."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self.find = blob_finder(files)
        self._archives: dict[Chunk, Archive] = {}
        self._headers: dict[tuple[str, int], dict[str, WholeTensor]] = {}
        self._lock = threading.Lock()
        # A weight, its moments and the other layers are all cut in the same way.
        self._tilings: dict[tuple[Shape, tuple[Box, ...]], Tiling] = {}

    def archive(self, chunk: Chunk) -> Archive:
        if (archive := self._archives.get(chunk)) is None:
            blob = self._blob(chunk.file).part(chunk.at, chunk.length)
            fresh = Archive(self.files.storage, blob)
            archive = self._archives.setdefault(chunk, fresh)
        return archive

    def tensor(
        self, name: str, item: Item, check: Callable[[], None] | None = None
    ) -> CutTensor:
        """Return the tensor. ``check`` is called whenever a part of it is located."""
        tiling = self._tiling(name, item)

        def locate(chunk: Chunk) -> WholeTensor:
            if check:
                check()
            return self.locate(name, item, chunk)

        def parts(wanted: Region) -> list[Part]:
            return [
                Part(
                    Region(chunk.offset, chunk.size, 0, prod(chunk.size)),
                    partial(locate, chunk),
                    None if item.is_raw(chunk) else self.archive(chunk),
                )
                for chunk in map(item.chunk, tiling.touched(wanted))
            ]

        return CutTensor(item.dtype, item.shape, parts)

    def locate(self, name: str, item: Item, chunk: Chunk) -> WholeTensor:
        if item.is_raw(chunk):
            found = self._header(chunk).get(name)
        else:
            found = self.archive(chunk).value
        if not (
            isinstance(found, WholeTensor)
            and (found.dtype, found.shape) == (item.dtype, chunk.size)
        ):
            raise DamagedCheckpointError(
                f"{self.files.path(chunk.file)} may be from another save than the "
                f"metadata: at byte {chunk.at} it has {_described(found)}, and not "
                f"{item.dtype} {list(chunk.size)} of {name}"
            )
        return found

    def _blob(self, file: str) -> Blob:
        blob = self.find(file)
        assert blob  # The metadata has been checked against the listing.
        return blob

    def _header(self, chunk: Chunk) -> dict[str, WholeTensor]:
        """A safetensors file follows the values, and all its chunks name its start."""
        with self._lock:
            if (key := (chunk.file, chunk.at)) not in self._headers:
                blob, path = self._blob(chunk.file), self.files.path(chunk.file)
                rest = blob.part(chunk.at, blob.size - chunk.at)
                (header,) = safetensors.read_headers(self.files.storage, [rest], [path])
                self._headers[key] = header
        return self._headers[key]

    def _tiling(self, name: str, item: Item) -> Tiling:
        boxes = item.boxes
        if (tiling := self._tilings.get((item.shape, boxes))) is None:
            if flaw := flaw_of(item.shape, boxes):
                raise DamagedCheckpointError(
                    f"in {self.files.path(NAME)}, the chunks of {name} {flaw}"
                )
            tiling = self._tilings[item.shape, boxes] = Tiling(item.shape, boxes)
        return tiling


def _described(value: object) -> str:
    if isinstance(value, WholeTensor):
        return f"{value.dtype} {list(value.shape)}"
    return "no plain tensor" if value is None else f"a {_class_of(value):.100}"


def _class_of(value: object) -> str:
    return str(getattr(value, "name", type(value).__name__))
