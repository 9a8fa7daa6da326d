"""What a pickle's opcodes do to objects: a few known things, or else make a record."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from itertools import chain
from typing import Any

from asyncckpt.load.sources import pickle_numpy, pickle_tensors
from asyncckpt.load.sources.pickle_limits import PickleBudget
from asyncckpt.load.sources.pickle_tensors import FindStorage, Tensors
from asyncckpt.load.sources.records import MAPPINGS, Record, held_by

_NAME_LENGTH = 1000
_KEYS_PER_CHECK = 256
_PYTHON_2 = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_PYTHON_2_TYPES = {"builtins.long": "builtins.int", "builtins.unicode": "builtins.str"}
_FACTORIES = {
    f"builtins.{cls.__name__}": cls for cls in (bool, dict, float, int, list, set, str)
}
_PLAIN = {
    "_codecs.encode",
    "builtins.bytearray",
    "builtins.bytes",
    "builtins.complex",
    "builtins.frozenset",
    "builtins.set",
    "collections.Counter",
    "collections.OrderedDict",
    "collections.defaultdict",
    "collections.deque",
}


class Objects:
    """Makes the objects of one pickle. None of them is shared with another pickle."""

    def __init__(
        self, budget: PickleBudget, memo: list[Any], find: FindStorage | None
    ) -> None:
        self._budget, self._memo = budget, memo
        self._tensors = Tensors(find)
        self.records: list[Record] = []
        self._attributes: list[Any] = []
        self._memo_slots: dict[Record, int] = {}  # of those that a state may replace

    def hidden(self) -> list[Any]:
        """List the containers that a walk through the plain ones would not reach."""
        return held_by(self.records) + self._attributes

    def named(self, module: Any, name: Any) -> Record:
        if not (type(module) is type(name) is str):
            raise ValueError("the name of a global is not text")
        if len(module) + len(name) > _NAME_LENGTH:
            raise ValueError("the name of a global is too long")
        self._budget.copied += len(module) + len(name)
        name = f"{_PYTHON_2.get(module, module)}.{name}"
        return self._keep(Record(_PYTHON_2_TYPES.get(name, name)))

    def persistent(self, persistent_id: Any) -> Record:
        return self._keep(self._tensors.storage(persistent_id))

    def instance(self, cls: Any, args: Any) -> Record:
        if type(cls) is not Record or type(args) is not tuple:
            raise ValueError("it calls what cannot be called")
        record = Record(cls.name, args)
        self.records.append(record)
        return record

    def call(self, function: Any, args: Any) -> Any:
        if type(function) is not Record or type(args) is not tuple:
            raise ValueError("it calls what cannot be called")
        name, value = function.name, None
        if name == "torch.Size" and len(args) == 1 and type(args[0]) is tuple:
            return args[0]
        if name in _PLAIN and len(args) <= 2:
            value = self._plain(name, args)
        elif name in pickle_tensors.CALLED:
            value = self._tensors.called(name, args)
        elif name in pickle_numpy.CALLED:
            value = pickle_numpy.called(name, args, self._budget)
        if value is None:
            value = self._keep(Record(name, args))
            if name in pickle_numpy.BUILT:
                self._memo_slots[value] = len(self._memo)
        return value

    def build(self, target: Any, state: Any) -> Any:
        """Give ``target`` its state, and return what takes its place."""
        if type(target) is Record:
            target.state = state
            if target in self._memo_slots:
                return self._replaced(target)
        elif type(target) is OrderedDict and type(state) is dict:
            # A module's state_dict keeps its submodules' versions in this attribute.
            if type(versions := state.get("_metadata")) in MAPPINGS:
                vars(target)["_metadata"] = versions
                self._attributes.append(versions)
        else:
            raise ValueError("it sets the state of what has none")
        return target

    def extend(self, target: Any, items: list[Any]) -> None:
        self._budget.items += len(items)
        if type(target) is Record:
            target = target.appended
        elif type(target) is not list and type(target) is not deque:
            raise ValueError("it appends to what is no list")
        target.extend(items)

    def update(self, target: Any, items: list[Any]) -> None:
        """Set keys and values, which alternate in ``items``."""
        if type(target) not in MAPPINGS:
            if type(target) is not Record:
                raise ValueError("it sets items of what is no dict")
            target = target.items
        budget, size = self._budget, len(items)
        if size & 1:
            raise ValueError("it has a key without a value")
        if size > 2 * _KEYS_PER_CHECK:
            for at in range(0, size, 2 * _KEYS_PER_CHECK):
                self.update(target, items[at : at + 2 * _KEYS_PER_CHECK])
            return
        values = iter(items)
        for key in values:
            if type(key) is tuple or type(key) is frozenset:
                budget.check_key(key)
            target[key] = next(values)
        budget.items += size >> 1
        if budget.items % _KEYS_PER_CHECK < size >> 1:
            budget.check()

    def add(self, target: Any, items: Iterable[Any]) -> set[Any]:
        if type(target) is not set:
            raise ValueError("it adds to what is no set")
        budget = self._budget
        for item in items:
            budget.check_key(item)
            target.add(item)
            budget.items += 1
            if not budget.items % _KEYS_PER_CHECK:
                budget.check()
        return target

    def _keep(self, record: Record) -> Record:
        self.records.append(record)
        return record

    def _replaced(self, record: Record) -> Any:
        slot = self._memo_slots.pop(record)
        if (value := pickle_numpy.built(record, self._budget)) is None:
            return record
        if slot < len(self._memo) and self._memo[slot] is record:
            self._memo[slot] = value
        return value

    def _plain(self, name: str, args: tuple[Any, ...]) -> Any:
        # An empty deque takes ten times the memory of a list.
        self._budget.containers += 10 if name == "collections.deque" else 1
        match name, *args:
            case ("collections.OrderedDict",):
                return OrderedDict()
            case "collections.OrderedDict", list() as pairs:  # as Python 2 wrote it
                if any(type(pair) is not list or len(pair) != 2 for pair in pairs):
                    raise ValueError("it has a key without a value")
                return self._filled(OrderedDict(), pairs)
            case "collections.Counter", dict() as counts:
                return self._filled(Counter(), counts.items())
            case "collections.defaultdict", Record(name=factory):
                return defaultdict(_FACTORIES.get(factory))
            case ("collections.defaultdict",):
                return defaultdict()
            case ("collections.deque",):
                return deque()
            case "collections.deque", tuple(()), int(maxlen):
                return deque(maxlen=maxlen)
            case "builtins.set", list() as items:
                return self.add(set(), items)
            case "builtins.frozenset", list() as items:
                return frozenset(self.add(set(), items))
            case "builtins.complex", float(real), float(imaginary):
                return complex(real, imaginary)
            case "_codecs.encode", str(text), str("latin1"):
                self._budget.copy(len(text))
                return text.encode("latin1")
            case "builtins.bytearray", bytes(data):
                self._budget.copy(len(data))
                return bytearray(data)
            case ("builtins.bytearray",):
                return bytearray()
            case ("builtins.bytes",):
                return b""
        return None

    def _filled(self, target: Any, pairs: Iterable[Iterable[Any]]) -> Any:
        self.update(target, list(chain.from_iterable(pairs)))
        return target
