"""Reads the records that a ``.metadata`` has for each chunk, many at a time.

There are as many chunks as ranks times tensors, and every loading rank reads about all
of them. pickle writes each with the same opcodes, so a pattern finds them ten times as
fast as the unpickler would. That still reads any record which looks different.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache
from typing import Any

from asyncckpt.format.limits import MAX_DIMS
from asyncckpt.format.regions import Shape
from asyncckpt.load.sources.unpickle import Record

CHUNK = "torch.distributed.checkpoint.metadata.ChunkStorageMetadata"
_INDEX = "torch.distributed.checkpoint.metadata.MetadataIndex"
_PLACE = "torch.distributed.checkpoint.filesystem._StorageInfo"

_GET = rb"(?:h.|j....)"  # from the memo
_INT = rb"(?:K.|M..|J...[\0-\x7f]|\x8a\x05....[\0-\x7f]|\x8a\x06.....[\0-\x7f])"
_NEW = _GET + rb"\)\x81\x94\}\x94\("  # an object of a class, and its fields' dict
_BUILD = b"ub"
_SIZE = (  # torch.Size, called with a tuple
    rb"%b(?:%b\x85|%b{2}\x86|%b{3}\x87|\(%b{4,%d}t)\x94\x85\x94R\x94"
    % (_GET, _INT, _INT, _INT, _INT, MAX_DIMS)
)
_TEXT = rb"\x8c.[ -~]++\x94"  # Its length is compared afterwards.
_CHUNK = re.compile(_NEW + (_GET + _SIZE) * 2 + _BUILD, re.DOTALL)
_ENTRY = re.compile(
    rb"(%b)(%b|%b)(%b)(%b)(%b)(%b)%b"
    % (
        _NEW + _GET,
        *(_TEXT, _GET),  # the tensor's name
        _GET + _INT + _GET + _SIZE + _BUILD + _NEW + _GET * 3,  # its offset, its file
        *(_INT, _GET, _INT, _BUILD),  # the range in that file
    ),
    re.DOTALL,
)
_OPERANDS = re.compile(rb"(%b)|(%b)|." % (_GET, _INT), re.DOTALL)
UNKEPT = Record("a part of a record")  # in the memo. torch shares none.
_from_bytes = int.from_bytes

Place = tuple[str, int, int]  # a file, and the start and the length of a range in it


class Entries:
    """A key of ``storage_data`` that stands for a run of its entries."""

    def __init__(self) -> None:
        self.all: list[tuple[str, Shape, Place]] = []  # each with a name and an offset


class Runs:
    """The unpickler's shortcut through one pickle."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._memo: list[Any] = []
        # Tensors of one shape repeat the same bytes.
        self._operands: Callable[[bytes], list[Any]] = cache(self._read_operands)
        self._chunk = cache(self._read_chunk)
        self._constants = cache(self._read_constants)

    def __call__(self, at: int, stack: list[Any], memo: list[Any]) -> int:
        self._memo, built = memo, stack[-1]
        if type(built) is Record and built.name == CHUNK:
            return self._chunks(at, stack)
        if type(built) is Record and built.name == _PLACE:
            return self._entries(at, stack)
        return at

    def _chunks(self, at: int, stack: list[Any]) -> int:
        data, memo, match, chunk = self._data, self._memo, _CHUNK.match, self._chunk
        while (found := match(data, at)) and (kept := chunk(found[0])):
            stack.append(kept[0])
            memo += kept
            at = found.end()
        return at

    def _entries(self, at: int, stack: list[Any]) -> int:
        data, memo, match = self._data, self._memo, _ENTRY.match
        entries, constants = Entries(), self._constants
        add = entries.all.append
        while found := match(data, at):
            head, text, middle, start, key, length = found.groups()
            if not (known := constants(head, middle, key)):
                break
            if text[0] == 0x8C and text[1] == len(text) - 3:
                memo += UNKEPT, UNKEPT, (name := text[2:-1].decode())
            elif text[0] != 0x8C and type(name := self._operands(text)[0]) is str:
                memo += UNKEPT, UNKEPT
            else:
                break
            offset, file, kept = known
            memo += kept
            add((name, offset, (file, _number(start), _number(length))))
            at = found.end()
        if entries.all:
            stack += entries, None
        return at

    def _read_operands(self, opcodes: bytes) -> list[Any]:
        """Return the numbers, and what is fetched from the memo, in order."""
        memo, found = self._memo, list[Any]()
        for fetch, number in _OPERANDS.findall(opcodes):
            if number:
                found.append(_number(number))
            elif fetch:
                index = _from_bytes(fetch[1:], "little")
                found.append(memo[index] if index < len(memo) else None)
        return found

    def _read_chunk(self, opcodes: bytes) -> list[Any] | None:
        """Return what the record adds to the memo, which begins with itself."""
        match self._read_operands(opcodes):
            case [Record(name=cls), "offsets", Record(name="torch.Size"), *rest]:
                dims = len(rest) // 2 - 1
            case _:
                return None
        match rest[dims:]:
            case ["sizes", Record(name="torch.Size"), *sizes] if cls == CHUNK:
                offset, size = tuple(rest[:dims]), tuple(sizes)
                chunk = Record(CHUNK, (), {"offsets": offset, "sizes": size})
                return [chunk, UNKEPT, *_of_size(offset), *_of_size(size)]
        return None

    def _read_constants(
        self, head: bytes, middle: bytes, key: bytes
    ) -> tuple[Shape, str, list[Any]] | None:
        """Return an entry's offset and file, and what follows its name in the memo."""
        match self._read_operands(head + middle + key):
            case [
                Record(name=index),
                "fqn",
                "index",
                _,
                "offset",
                Record(name="torch.Size"),
                *numbers,
                Record(name=place),
                "relative_path",
                str(file),
                "offset",
                "length",
            ] if (index, place) == (_INDEX, _PLACE):
                offset = tuple(numbers)
                return offset, file, [*_of_size(offset), UNKEPT, UNKEPT]
        return None


def _number(opcode: bytes) -> int:
    return _from_bytes(opcode[2:] if opcode[0] == 0x8A else opcode[1:], "little")


def _of_size(size: Shape) -> tuple[Any, ...]:
    """A torch.Size leaves its numbers, the call's arguments and itself in the memo."""
    return size, (size,), size
