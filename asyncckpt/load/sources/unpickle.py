"""Reads a pickle without importing anything that it names, or calling it.

``pickle.Unpickler`` with a ``find_class`` of ours would run no code either, but a few
bytes could still end the process: it allocates whatever length or memo index it is
given, hashes keys of any depth, and consults the registry of extensions.
"""

from __future__ import annotations

import pickle
import struct
import threading
from collections.abc import Callable
from itertools import repeat
from typing import Any

from asyncckpt.errors import DamagedCheckpointError, NewerFormatError
from asyncckpt.load.sources.pickle_limits import PickleBudget
from asyncckpt.load.sources.pickle_objects import Objects
from asyncckpt.load.sources.pickle_tensors import FindStorage
from asyncckpt.load.sources.records import Record
from asyncckpt.threads import collector_paused

__all__ = ["CutPickleError", "Record", "unpickle", "unpickle_at"]

_PROTOCOL = 5
_OPCODES_PER_CHECK = 1024
_OPEN_MARKS = 10_000  # Records may nest deeper than plain values.
_INT_BYTES = 1024  # Python refuses to print a number that is much longer.
_LARGE_BYTES = 1 << 20
_one_large_pickle = (
    threading.Lock()
)  # Pauses that overlap could leave the collector off.
_uint32, _int32 = struct.Struct("<I").unpack_from, struct.Struct("<i").unpack_from
_double = struct.Struct(">d").unpack_from


# Is given the place, the stack and the memo after each object is built. It may do what
# the next opcodes would, and returns the place to go on from.
Shortcut = Callable[[int, list[Any], list[Any]], int]


class CutPickleError(DamagedCheckpointError):
    """The bytes ended before the pickle did."""


def unpickle(
    data: bytes,
    what: str,
    find: FindStorage | None = None,
    shortcut: Shortcut | None = None,
) -> Any:
    """Return the value in ``data``, with a ``Record`` for each object of a class.

    Without its records, it is a tree within our limits. So is all that a record holds.
    """
    return unpickle_at(data, 0, what, find, shortcut)[0]


def unpickle_at(
    data: bytes,
    at: int,
    what: str,
    find: FindStorage | None = None,
    shortcut: Shortcut | None = None,
) -> tuple[Any, int]:
    """Return the value of the pickle that starts at ``at``, and where it ends."""
    machine = _Machine(data, at, what, find)
    machine.shortcut = shortcut
    if len(data) < _LARGE_BYTES:
        return _run(machine)
    with _one_large_pickle, collector_paused():
        return _run(machine)


def _run(machine: _Machine) -> tuple[Any, int]:
    what = machine.budget.what
    try:
        value = machine.run()
    except (IndexError, OverflowError, TypeError, ValueError, struct.error) as error:
        if machine.at >= len(machine.data):
            raise CutPickleError(f"{what} has a pickle that is cut short") from None
        reason = (
            "it uses a value that is absent" if type(error) is IndexError else error
        )
        raise DamagedCheckpointError(
            f"{what} has a malformed pickle, near byte {machine.at}: {reason!s:.100}"
        ) from None
    machine.budget.check_expanded([value], count_bytes=True)
    # Records repeat the names of their fields, which no reader spells out each time.
    machine.budget.check_expanded(machine.objects.hidden(), count_bytes=False)
    return value, machine.at


class _Machine:
    """Pickle's stack machine. A mark starts a new stack, and sets the old one aside."""

    def __init__(
        self, data: bytes, at: int, what: str, find: FindStorage | None
    ) -> None:
        self.data, self.at = data, at
        self.budget = PickleBudget(len(data), what)
        self.memo: list[Any] = []
        self.outer: list[list[Any]] = []
        self.shortcut: Shortcut | None = None
        self.objects = Objects(self.budget, self.memo, find)

    def run(self) -> Any:
        """Run the frequent opcodes in line, and the most frequent sequences at once.

        A slice past the end is short, but reading the next opcode then fails.
        """
        data, at, memo, outer = self.data, self.at, self.memo, self.outer
        budget, objects = self.budget, self.objects
        stack: list[Any] = []
        top: Any
        made = 0  # tuples and dicts, most of which only serve to make something else
        try:
            while True:
                for _ in repeat(None, _OPCODES_PER_CHECK):
                    code = data[at]
                    at += 1
                    if code == 0x68:  # BINGET
                        stack.append(memo[data[at]])
                        at += 1
                    elif code == 0x4B:  # BININT1
                        stack.append(data[at])
                        at += 1
                    elif code == 0x6A:  # LONG_BINGET
                        at += 4
                        stack.append(memo[_uint32(data, at - 4)[0]])
                    elif code > 0x71:
                        if code == 0x86:  # TUPLE2
                            top = stack.pop()
                            stack[-1] = (stack[-1], top)
                            made += 1
                        elif code == 0x94:  # MEMOIZE
                            memo.append(stack[-1])
                        elif code == 0x85:  # TUPLE1
                            top = (stack.pop(),)
                            made += 1
                            if data[at : at + 3] == b"\x94R\x94":  # to call with
                                at += 3
                                memo.append(top)
                                stack[-1] = top = objects.call(stack[-1], top)
                                memo.append(top)
                            else:
                                stack.append(top)
                        elif code == 0x75:  # SETITEMS
                            top, stack = stack, outer.pop()
                            objects.update(stack[-1], top)
                        elif code == 0x72:  # LONG_BINPUT
                            at += 4
                            self._put(_uint32(data, at - 4)[0], stack[-1])
                        elif code == 0x8C:  # SHORT_BINUNICODE
                            start, at = at + 1, at + 1 + data[at]
                            stack.append(str(data[start:at], "utf-8", "surrogatepass"))
                        elif code == 0x89:  # NEWFALSE
                            stack.append(False)
                        elif code == 0x74:  # TUPLE
                            top, stack = stack, outer.pop()
                            stack.append(tuple(top))
                            budget.items += len(top)
                            made += 1
                        else:
                            stack, at = self._rare(at, stack)
                    elif code == 0x29:  # EMPTY_TUPLE
                        if data[at : at + 5] == b"\x81\x94}\x94(":  # to start an object
                            at += 5
                            stack[-1] = top = objects.instance(stack[-1], ())
                            stack.append({})
                            memo += top, stack[-1]
                            outer.append(stack)
                            stack = []
                            made += 1
                        else:
                            stack.append(())
                    elif code == 0x62:  # BUILD
                        top = stack.pop()
                        stack[-1] = objects.build(stack[-1], top)
                        if self.shortcut:
                            at = self.shortcut(at, stack, memo)
                    elif code == 0x4D:  # BININT2
                        at += 2
                        stack.append(data[at - 2] | data[at - 1] << 8)
                    elif code == 0x4A:  # BININT
                        at += 4
                        stack.append(_int32(data, at - 4)[0])
                    elif code == 0x71:  # BINPUT
                        self._put(data[at], stack[-1])
                        at += 1
                    elif code == 0x28:  # MARK
                        outer.append(stack)
                        stack = []
                    elif code == 0x52:  # REDUCE
                        top = stack.pop()
                        stack[-1] = objects.call(stack[-1], top)
                    elif code == 0x58:  # BINUNICODE
                        start = at = at + 4
                        at += _uint32(data, at - 4)[0]
                        stack.append(str(data[start:at], "utf-8", "surrogatepass"))
                    elif code == 0x2E:  # STOP
                        if outer or len(stack) != 1:
                            at -= 1
                            raise ValueError("it stops before its value is whole")
                        return stack[0]
                    else:
                        stack, at = self._rare(at, stack)
                self._check(stack, made)
        finally:
            self.at = max(self.at, at)

    def _check(self, stack: list[Any], made: int) -> None:
        if len(self.outer) > _OPEN_MARKS:
            raise ValueError("it nests too deeply")
        self.budget.check(
            (made + len(self.objects.records)) // 4,
            max(len(stack) + sum(map(len, self.outer)), len(self.memo) // 2),
        )

    def _put(self, index: int, value: Any) -> None:
        memo = self.memo
        if index == len(memo):
            memo.append(value)
        elif 0 <= index < len(memo):
            memo[index] = value
        elif index == 1:  # Python 2 counted from 1.
            memo += Record("nothing"), value
        else:
            raise ValueError("it numbers its values out of order")

    def _rare(self, at: int, stack: list[Any]) -> tuple[list[Any], int]:
        """Run the opcode before ``at``. Return the stack and place to go on with."""
        self.at, objects = at, self.objects
        match code := self.data[at - 1 : at]:
            case pickle.BINPERSID:
                stack[-1] = objects.persistent(stack[-1])
            case pickle.NONE:
                stack.append(None)
            case pickle.BINFLOAT:
                stack.append(_double(self._take(8))[0])
            case pickle.EMPTY_DICT:
                stack.append(self._counted({}))
            case pickle.NEWOBJ:
                stack[-2:] = [objects.instance(stack[-2], stack[-1])]
            case pickle.GLOBAL:
                stack.append(objects.named(self._line(), self._line()))
            case pickle.PROTO:
                if (protocol := self._number(1)) > _PROTOCOL:
                    raise NewerFormatError(
                        f"{self.budget.what} uses pickle protocol {protocol}, and this "
                        f"version reads up to {_PROTOCOL}. Upgrade asyncckpt."
                    )
            case pickle.NEWTRUE:
                stack.append(True)
            case pickle.EMPTY_LIST:
                stack.append(self._counted([]))
            case pickle.APPEND:
                objects.extend(stack[-2], [stack.pop()])
            case pickle.SETITEM:
                objects.update(stack[-3], [stack.pop(-2), stack.pop()])
            case pickle.TUPLE3:
                stack[-3:] = [self._counted((stack[-3], stack[-2], stack[-1]))]
            case pickle.STACK_GLOBAL:
                stack[-2:] = [objects.named(stack[-2], stack[-1])]
            case pickle.FRAME:
                self._number(8)
            case pickle.EMPTY_SET:
                stack.append(self._counted(set()))
            case pickle.NEWOBJ_EX:
                cls, args, keywords = stack.pop(-3), stack.pop(-2), stack.pop()
                stack.append(objects.instance(cls, (args, keywords)))
            case pickle.POP if stack:
                stack.pop()
            case pickle.DUP:
                stack.append(stack[-1])
            case pickle.PUT:
                self._put(int(self._line()), stack[-1])
            case pickle.GET:
                if (index := int(self._line())) < 0:
                    raise IndexError
                stack.append(self.memo[index])
            case pickle.PERSID:
                stack.append(objects.persistent(self._line()))
            case pickle.EXT1 | pickle.EXT2 | pickle.EXT4:
                number = self._number(1 << code[0] - pickle.EXT1[0])
                stack.append(objects.named("copyreg", f"extension_{number}"))
            case _ if code in _END_A_MARK:
                items, stack = stack, self.outer.pop()
                self._since_mark(code, items, stack)
            case _:
                stack.append(self._constant(code))
        return stack, self.at

    def _since_mark(self, code: bytes, items: list[Any], stack: list[Any]) -> None:
        objects = self.objects
        match code:
            case pickle.APPENDS:
                objects.extend(stack[-1], items)
            case pickle.ADDITEMS:
                objects.add(stack[-1], items)
            case pickle.FROZENSET:
                stack.append(self._counted(frozenset(objects.add(set(), items))))
            case pickle.LIST:
                stack.append(self._counted([]))
                objects.extend(stack[-1], items)
            case pickle.DICT:
                stack.append(self._counted({}))
                objects.update(stack[-1], items)
            case pickle.INST | pickle.OBJ:
                if code == pickle.INST:
                    items.insert(0, objects.named(self._line(), self._line()))
                self.budget.items += len(items)
                stack.append(objects.instance(items[0], tuple(items[1:])))

    def _constant(self, code: bytes) -> Any:
        match code:
            case pickle.LONG1 | pickle.LONG4:
                digits = self._sized(1 if code == pickle.LONG1 else 4)
                if len(digits) > _INT_BYTES:
                    raise ValueError(f"it has a number of over {_INT_BYTES} bytes")
                return int.from_bytes(digits, "little", signed=True)
            case pickle.SHORT_BINBYTES:
                return self._sized(1)
            case pickle.BINBYTES:
                return self._sized(4)
            case pickle.BINBYTES8:
                return self._sized(8)
            case pickle.BYTEARRAY8:
                return bytearray(self._sized(8))
            case pickle.BINUNICODE8:
                return self._sized(8).decode("utf-8", "surrogatepass")
            case (
                pickle.SHORT_BINSTRING | pickle.BINSTRING
            ):  # as torch.load decodes them
                return self._sized(4 if code == pickle.BINSTRING else 1).decode()
            case pickle.UNICODE:
                return self._line("raw-unicode-escape")
            case pickle.FLOAT:
                return float(self._line())
            case pickle.INT | pickle.LONG:
                if len(text := self._line().removesuffix("L")) > 2 * _INT_BYTES:
                    raise ValueError(f"it has a number of over {_INT_BYTES} bytes")
                return text == "01" if text in ("00", "01") else int(text)
        self.at -= 1
        raise ValueError(f"it has the unknown opcode {code[0]:#04x}")

    def _counted(self, container: Any) -> Any:
        self.budget.containers += 1
        return container

    def _take(self, length: int) -> bytes:
        self.at += length
        if self.at > len(self.data):
            raise IndexError
        return self.data[self.at - length : self.at]

    def _number(self, length: int) -> int:
        return int.from_bytes(self._take(length), "little")

    def _sized(self, length: int) -> bytes:
        return self._take(self._number(length))

    def _line(self, encoding: str = "utf-8") -> str:
        end = self.data.find(b"\n", self.at)
        length = len(self.data) if end < 0 else end - self.at
        return self._take(length + 1)[:-1].decode(encoding)


_END_A_MARK = {
    pickle.ADDITEMS,
    pickle.APPENDS,
    pickle.DICT,
    pickle.FROZENSET,
    pickle.INST,
    pickle.LIST,
    pickle.OBJ,
    pickle.POP,  # with nothing after the mark
    pickle.POP_MARK,
}
