"""The limits refuse what is too large quickly and by name, and nothing else."""

import json
from collections import OrderedDict, deque
from unittest import mock

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asyncckpt import AsyncCheckpointer, UnsupportedStateError, UsageError
from asyncckpt.format import limits, values
from tests.faults.job import Notes, whole_steps

tricky = st.text('"\\[{,]}:u é\n', max_size=8)
documents = st.recursive(
    tricky | st.integers(0, 9),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(tricky, inner, max_size=4)
    ),
    max_leaves=12,
)


def extent(node):
    """The lists and dicts in parsed JSON, and the commas between their items."""
    if not isinstance(node, list | dict):
        return np.array([0, 0])
    inner = node.values() if isinstance(node, dict) else node
    return sum(map(extent, inner), np.array([1, max(len(node) - 1, 0)]))


def limited(**given):
    return mock.patch.multiple(limits, **{k: int(v) for k, v in given.items()})


@given(documents, st.integers(1, 9))
def test_json_is_refused_exactly_past_a_limit_whatever_its_strings_hold(node, chunk):
    data = msgspec.json.encode([node, 0])
    containers, items = extent([node, 0])
    with limited(_CHUNK_BYTES=chunk, MAX_JSON_CONTAINERS=containers):
        with limited(MAX_JSON_ITEMS=items):
            assert limits.excess(data) is None
            escaped = limits.escape_for_old_readers(data)
        with limited(MAX_JSON_ITEMS=items - 1):
            assert "items" in limits.excess(data)
        with limited(MAX_JSON_CONTAINERS=containers - 1):
            assert "lists and dicts" in limits.excess(data)
    assert json.loads(escaped) == [node, 0]
    assert escaped.count(b"[") + escaped.count(b"{") == containers
    assert escaped.count(b",") == items


def test_escapes_never_take_json_over_the_limit_on_size():
    data = msgspec.json.encode(["{" * 100])
    with limited(MAX_JSON_CONTAINERS=10, MAX_JSON_BYTES=len(data) + 499):
        assert limits.escape_for_old_readers(data) == data


def saved_and_loaded(state, path, **metadata):
    notes = Notes()
    with AsyncCheckpointer({"notes": notes}, path) as checkpointer:
        notes.state = state
        checkpointer.save(1, metadata=metadata).result()
        notes.state = {}
        checkpoint = checkpointer.load()
    return notes.state, checkpoint


TEXTS = {
    "braces": lambda: "{" * 5_000_000,
    "commas": lambda: "," * 17_000_000,
    "quotes and escapes": lambda: '\\"[\\\\"{' * 2_200_000,
    "a key": lambda: {"[" * 5_000_000: 1},
    "many short ones": lambda: ["{[" * 50] * 50_000,
}


@pytest.mark.parametrize("kind", TEXTS)
def test_text_full_of_brackets_is_saved_and_loads(kind, tmp_path):
    state = {"text": TEXTS[kind]()}
    loaded, _ = saved_and_loaded(state, tmp_path)
    assert (loaded == state) is True  # pytest would take minutes to show a difference


def test_metadata_may_be_all_brackets(tmp_path):
    text = "{" * (limits.MAX_METADATA_BYTES - len('{"a":""}'))
    _, checkpoint = saved_and_loaded({}, tmp_path, a=text)
    assert (checkpoint.metadata["a"] == text) is True


def grown(grow, times=40, value=0):
    for _ in range(times):
        value = grow(value)
    return value


VAST = {
    "lists": lambda: grown(lambda v: [v, v]),
    "dicts": lambda: grown(lambda v: {"a": v, "b": v}),
    "tuples": lambda: grown(lambda v: (v, v)),
    "numbered": lambda: grown(lambda v: OrderedDict({0: v, 1: v})),
    "deques": lambda: grown(lambda v: deque([v] * 4), 20),
    "sets": lambda: grown(lambda v: frozenset((v, n) for n in range(4)), 20),
    "at several depths": lambda: grown(lambda v: [v, [v]]),
    "of tensors": lambda: grown(lambda v: [v, v], value=torch.ones(1)),
    "wide": lambda: grown(lambda v: [v] * 1000, 4),
    "one text": lambda: ["x" * 1_000_000] * 1_000_000,
    "one key": lambda: [{"x" * 1_000_000: 0}] * 1_000_000,
    "one blob": lambda: [bytes(1_000_000)] * 1_000_000,
}


@pytest.mark.parametrize("kind", VAST)
def test_a_small_value_that_stands_for_a_vast_one_is_refused_with_little_work(
    kind, tmp_path, monkeypatch
):
    calls, node = iter(range(50_000)), values._Encoder.node

    def counted(*arguments):
        assert next(calls, None) is not None, "too much work"
        return node(*arguments)

    monkeypatch.setattr(values._Encoder, "node", counted)
    notes = Notes()
    with AsyncCheckpointer({"notes": notes}, tmp_path) as checkpointer:
        with pytest.raises(UsageError, match=r"limit of 4 MiB at metadata\['vast'\]"):
            checkpointer.save(1, metadata={"vast": VAST[kind]()})
        notes.state = {"vast": VAST[kind]()}
        with pytest.raises(UnsupportedStateError, match=r"notes\['vast'\].* limit of"):
            checkpointer.save(2).result()
        notes.state = {}
        checkpointer.save(3)
    assert whole_steps(tmp_path) == [3]


def test_a_large_value_that_appears_twice_comes_back_in_both_places(tmp_path):
    large = [torch.arange(3), *range(2000)]
    loaded, _ = saved_and_loaded({"a": large, "b": large, "c": [large]}, tmp_path)
    for found in loaded["a"], loaded["b"], loaded["c"][0]:
        assert found[0].tolist() == [0, 1, 2]
        assert found[1:] == large[1:]


def test_a_value_that_appears_again_further_down_may_nest_too_deep():
    large = grown(lambda v: [v], 60, "x" * 2000)
    with pytest.raises(UnsupportedStateError, match="deeper than 100"):
        values.encode([large, grown(lambda v: [v], 60, large)], "notes")


@given(
    st.recursive(
        tricky | st.integers() | st.binary(max_size=3) | st.frozensets(st.integers()),
        lambda inner: (
            st.lists(inner).map(lambda items: items * 2)
            | st.tuples(inner)
            | st.dictionaries(tricky | st.integers(), inner)
        ),
        max_leaves=8,
    )
)
def test_a_value_that_is_just_within_the_limits_is_encoded(value):
    node = values.encode([value], "notes")
    containers, items = extent(node)
    with (
        mock.patch.multiple(values, _REUSED_BYTES=0, MAX_METADATA_BYTES=0),
        limited(MAX_JSON_BYTES=len(msgspec.json.encode(node))),
        limited(MAX_JSON_CONTAINERS=containers, MAX_JSON_ITEMS=items),
    ):
        assert values.encode([value], "notes") == node


def test_a_tensor_of_too_many_dimensions_is_told_the_limit(tmp_path):
    refusal = r"notes\['a'\]\[0\] has 33 dimensions, over the limit of 32"
    with pytest.raises(UnsupportedStateError, match=refusal):
        saved_and_loaded({"a": [torch.ones([1] * 33)]}, tmp_path)


def test_the_most_dimensions_of_a_tensor_and_of_an_array_come_back(tmp_path):
    state = {
        "tensor": torch.rand([2, *[1] * 30, 3]),
        "small": np.arange(6).reshape([2, *[1] * 62, 3]),
        "large": np.arange(60_000).reshape([2, *[1] * 62, -1]),
    }
    loaded, _ = saved_and_loaded(state, tmp_path)
    for name, value in state.items():
        assert loaded[name].shape == value.shape
        assert loaded[name].reshape(-1).tolist() == value.reshape(-1).tolist()
