"""Who backs up whom, and which local checkpoints count."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from asyncckpt.format.names import Attempt
from asyncckpt.tier.choice import Inventory, choose
from asyncckpt.tier.folder import NodeCopy
from asyncckpt.tier.placement import Placement, backups_of, nodes_of


@given(st.lists(st.sampled_from("abcd"), min_size=1, max_size=12), st.integers(0, 4))
def test_replicas_are_on_as_many_other_hosts_as_there_are(hosts, replicas):
    for node, backups in enumerate(backups_of(hosts, replicas)):
        holders = {node, *backups}
        assert len(holders) == len(backups) + 1 == min(replicas + 1, len(hosts))
        assert len({hosts[n] for n in holders}) == min(len(holders), len(set(hosts)))


@given(st.integers(1, 6), st.integers(1, 4), st.integers(0, 3))
def test_equal_hosts_keep_equally_many(hosts, nodes_on_each, replicas):
    names = [str(host) for host in range(hosts) for _ in range(nodes_on_each)]
    kept = Counter(node for backups in backups_of(names, replicas) for node in backups)
    assert len({kept[node] for node in range(len(names))}) == 1


@given(st.lists(st.integers(0, 4), min_size=1, max_size=12), st.integers(0, 3))
def test_each_ranks_files_are_fetched_once_by_each_backup(folders, replicas):
    nodes = nodes_of([(folders.index(folder), "host") for folder in folders])
    views = [Placement(nodes, rank, replicas) for rank in range(len(folders))]
    copies = Counter(
        (view.own, rank) for view in views for rank, _ in view.to_replicate()
    )
    copies.update((view.own, rank) for rank, view in enumerate(views))
    assert set(copies.values()) == {1}
    assert set(Counter(rank for _, rank in copies).values()) == {1 + views[0].replicas}
    on_node = Counter(node for node, _ in copies)
    assert views[0].bytes_by_node([1] * len(views)) == [
        on_node[n] for n in range(len(nodes))
    ]


def held(step, serial, follows, ranks=(0,), manifest_bytes=9):
    folder = Attempt(step, serial, "0" * 8, "1" * 8).folder
    return NodeCopy(folder, list(ranks), 0, True, manifest_bytes, follows, 2)


def steps(choice):
    return [candidate.attempt.step for candidate in choice.candidates]


def test_only_what_follows_the_runs_newest_counts():
    nodes = [Inventory([held(30, 1, ["1-a"]), held(20, 2, ["1-a", "2-b"])], "1-a")]
    assert steps(choose(nodes, "1-a")) == [20, 30]
    assert choose(nodes, "1-a").candidates[0].undrained == [2]
    assert steps(choose(nodes, "2-b")) == [20]
    for newest in "3-c", None:
        assert (steps(choice := choose(nodes, newest)), len(choice.stale)) == ([], 2)


def test_one_node_that_saw_a_later_commit_shows_the_roll_back():
    nodes = [Inventory([held(20, 2, ["1-a", "2-b"])], "1-a"), Inventory([], "2-b")]
    assert steps(choose(nodes, "1-a")) == []


def test_one_sound_manifest_serves_all_nodes():
    nodes = [Inventory([held(5, 1, [], [0, 1])]), Inventory([held(5, 1, ["1-a"], [1])])]
    (candidate,) = choose(nodes, "1-a").candidates
    assert (candidate.manifests, candidate.holders) == ([(1, 9)], [[0], [0, 1]])
    assert choose(nodes[:1], "1-a").unreadable == [candidate.folder]
    assert not choose([Inventory([held(5, 1, [], manifest_bytes=0)])], "1-a").unreadable
