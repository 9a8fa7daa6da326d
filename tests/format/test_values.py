from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from enum import IntEnum
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asyncckpt import HostMemoryError, UnsupportedStateError, UsageError, register_codec
from asyncckpt.format import codecs, values


def stored(value):
    return msgspec.json.encode(values.encode(value, "object"))


def round_trip(value):
    return values.decode(values.parse(stored(value)))


any_text = st.text(st.characters(exclude_categories=()), max_size=5) | st.just("$")
keys = st.none() | st.integers() | any_text | st.tuples(st.integers(), st.booleans())
leaves = keys | st.booleans() | st.floats() | st.binary() | st.complex_numbers()
nested = st.recursive(
    leaves | st.integers(1 << 62, 1 << 200),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.lists(inner, max_size=3).map(deque)
        | st.dictionaries(keys, inner, max_size=3)
        | st.dictionaries(keys, inner, max_size=3).map(OrderedDict)
    ),
    max_leaves=10,
)


@given(nested)
def test_nested_values_come_back_with_their_types(value):
    assert repr(round_trip(value)) == repr(value)  # tells 1, 1.0 and True apart


@pytest.mark.parametrize(
    "value",
    [
        {"$": "tuple", "v": [1]},
        Counter({30: 1, 80: 2}),
        deque([1, 2], maxlen=2),
        defaultdict(list, a=[1]),
        {3},
        frozenset({"a"}),
        bytearray(b"a"),
        range(1, 9, 2),
        -0.0,
        Path("a/b"),
        date(2020, 2, 29),
        datetime(2020, 2, 29, 1, 2, 3, 4, UTC),
        timedelta(1, 2, 3),
        np.float32("nan"),
        np.int64(7),
        np.bool_(True),
        np.arange(6, dtype=">u2").reshape(2, 3).T,
        np.zeros((0, 2)),
        np.dtype("float16"),
        torch.bfloat16,
        torch.Size([2, 3]),
        torch.device("cuda", 1),
    ],
    ids=repr,
)
def test_what_real_state_dicts_hold_comes_back(value):
    found = round_trip(value)
    assert (type(found), repr(found)) == (type(value), repr(value))


class Level(IntEnum):
    LOW = 1


@pytest.mark.parametrize(
    "value",
    [
        len,
        object(),
        Level.LOW,
        namedtuple("Pair", "a b")(1, 2),
        defaultdict(lambda: 1),
        np.array([object()]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_other_type_is_refused_with_its_path(value):
    with pytest.raises(UnsupportedStateError, match=r"object\['a'\]\[1\] is a .*codec"):
        stored({"a": [0, value]})


def test_a_value_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(UnsupportedStateError, match="holds itself"):
        stored(loop)


@dataclass
class Point:
    x: tuple


def test_a_registered_type_comes_back_only_where_it_is_registered(monkeypatch):
    monkeypatch.setattr(values, "_codecs", {})
    monkeypatch.setattr(values, "_codec_types", {})
    register_codec(Point, lambda point: point.x, Point)
    assert round_trip([Point((1, 2))]) == [Point((1, 2))]
    with pytest.raises(UsageError, match="taken"):
        register_codec(Level, int, Level, name="Point")
    node = values.parse(stored(Point((1, 2))))
    values._codec_types.clear()
    with pytest.raises(UnsupportedStateError, match=r"'Point'.*register_codec"):
        values.decode(node)
    assert values.decode(node, lenient=True) == (1, 2)


def test_metadata_takes_a_loss_tensor_as_its_number():
    data = values.encode_metadata({"loss": torch.tensor(0.5, requires_grad=True)})
    assert repr(values.decode_metadata(data)) == "{'loss': 0.5}"
    with pytest.raises(
        UnsupportedStateError, match=r"metadata\['losses'\] is a tensor"
    ):
        values.encode_metadata({"losses": torch.ones(2)})


def test_what_this_process_lacks_is_no_damage(monkeypatch):
    with pytest.raises(UnsupportedStateError, match="'abacus:0'"):
        values.decode({"$": "torch.device", "v": "abacus:0"})
    monkeypatch.delattr(torch, "float8_e5m2")
    with pytest.raises(UnsupportedStateError, match="lacks the type float8_e5m2"):
        values.decode({"$": "torch.dtype", "v": "float8_e5m2"})
    monkeypatch.setattr(codecs, "b64decode", mock.Mock(side_effect=MemoryError))
    with pytest.raises(HostMemoryError):
        values.decode({"$": "bytes", "v": ""})
