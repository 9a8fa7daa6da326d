"""Whatever a manifest or an index holds, only our own errors come out."""

import copy
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from asyncckpt import CheckpointError, DamagedCheckpointError, open_checkpoint
from asyncckpt.format import values
from asyncckpt.format.codecs import _BY_TAG
from asyncckpt.format.manifest import decode_manifest
from tests.faults.job import LONG, UNTOUCHED, Job, outcome_of
from tests.load.forgery import (
    as_bytes,
    read_json,
    sealed,
    write_index,
    write_manifest,
)
from tests.support.ranks import run_ranks


def examples(count):
    return settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=count * (15 if LONG else 1),
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
        phases=[Phase.generate],
    )


numbers = st.integers(-2, 30) | st.sampled_from(
    [4096, 2**20, 2**31, 2**40, 2**58, 2**63 - 1, 2**63, -(2**63), 10**30]
)
words = st.text(max_size=4) | st.sampled_from(
    ["float64", "uint1", "bool", "weight", "value", "shard", "model", "model/1.bias"]
)
leaves = numbers | words | st.none() | st.booleans() | st.floats()
tags = st.sampled_from([*_BY_TAG, "tensor", "dict", "user:a"])
trees = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(words, inner, max_size=3)
        | st.fixed_dictionaries({"$": tags, "v": inner})
    ),
    max_leaves=6,
)


def places(tree, path=()):
    """The path of each node. Of the generator's long state, a few will do."""
    keys = tree if isinstance(tree, dict) else ()
    for key in range(len(tree))[:40] if isinstance(tree, list) else keys:
        yield (*path, key)
        yield from places(tree[key], (*path, key))


def mutate(data, tree):
    tree = copy.deepcopy(tree)
    chance = data.draw(st.randoms(use_true_random=True))  # spreads evenly over places
    for _ in range(chance.choice([1, 1, 2, 3])):
        *path, key = chance.choice(list(places(tree)))
        parent = tree
        for step in path:
            parent = parent[step]
        old, how = (
            parent[key],
            chance.choice(["alike", "alike", "any", "drop", "twice"]),
        )
        if how == "drop":
            del parent[key]
        elif how == "twice" and isinstance(parent, list):
            parent.insert(key, copy.deepcopy(old))
        elif how == "alike" and type(old) is int:
            parent[key] = data.draw(numbers | st.sampled_from([old - 1, old + 1]))
        else:
            parent[key] = data.draw(
                words if how == "alike" and old == str(old) else trees
            )
    return tree


@examples(300)
@given(trees)
def test_any_tree_is_a_value_or_is_refused(tree):
    with suppress(CheckpointError):
        assert values.decode_metadata(as_bytes({"a": tree})).keys() == {"a"}


@examples(200)
@given(st.binary() | trees.map(lambda tree: as_bytes({"version": 1, "tensors": tree})))
def test_bytes_that_are_no_manifest_are_refused_with_or_without_a_seal(data):
    for candidate in data, sealed(data):
        with pytest.raises(DamagedCheckpointError):
            decode_manifest(candidate)


def save_replicated(folder):
    return Job(hooks=True).run(folder, [1])[0]


def load_mutants(folder):
    job, seen = Job(hooks=True), set()
    sound_manifest, sound_index = read_json(folder)

    @examples(200)
    @given(st.data())
    def check(data):
        manifest, index = copy.deepcopy(sound_manifest), sound_index
        if in_index := data.draw(st.booleans()):
            index = mutate(data, index)
        write_index(folder, manifest, as_bytes(index))
        write_manifest(
            folder, as_bytes(manifest if in_index else mutate(data, manifest))
        )

        checkpoint = outcome_of(open_checkpoint, folder)
        if not isinstance(checkpoint, CheckpointError):
            outcome_of(checkpoint.verify)
            for name in checkpoint.names():
                outcome_of(checkpoint.read, name)
        job.notes.state, job.optimizer.param_groups[0] = {}, dict(group)
        job.become(UNTOUCHED)
        loaded = outcome_of(
            job.checkpointer(folder).load, strict=data.draw(st.booleans())
        )
        assert loaded is not None
        seen.add(type(loaded).__name__)
        if isinstance(loaded, CheckpointError) and "do not train on" not in str(loaded):
            assert job.step_held() == UNTOUCHED, loaded

    group = dict(job.optimizer.param_groups[0])
    check()
    return seen


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("ranks", [0, 2], ids=["same layout", "re-cut"])
def test_a_mutant_loads_or_is_refused_with_nothing_changed(tmp_path, ranks):
    folder = run_ranks(ranks, save_replicated, tmp_path)[0]
    (seen,) = run_ranks(0, load_mutants, folder, timeout=1700)
    assert {"Checkpoint", "DamagedCheckpointError", "MismatchError"} <= seen
