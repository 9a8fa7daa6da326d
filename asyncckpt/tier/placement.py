"""Which ranks share a folder, and which nodes keep each node's replicas. Pure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct


class Node(Struct, frozen=True, array_like=True):
    """The ranks that see the same folder."""

    ranks: list[int]
    host: str


def nodes_of(seen: Sequence[tuple[int, str]]) -> list[Node]:
    """Group the ranks, given for each the first rank that it sees, and its host."""
    nodes: dict[int, Node] = {}
    for rank, (first, host) in enumerate(seen):
        nodes.setdefault(first, Node([], host)).ranks.append(rank)
    return list(nodes.values())


def backups_of(hosts: Sequence[str], replicas: int) -> list[list[int]]:
    """For each node, the nodes that keep its replicas: on other hosts, if possible."""
    count, turns, taken = min(replicas, len(hosts) - 1), [], Counter[str]()
    for host in hosts:
        turns.append(taken[host])
        taken[host] += 1
    # A ring that takes one node of each host in turn, so that the load is even.
    order = {host: number for number, host in enumerate(taken)}
    ring = sorted(range(len(hosts)), key=lambda node: (turns[node], order[hosts[node]]))
    backups: list[list[int]] = [[] for _ in hosts]
    for at, node in enumerate(ring):
        others, used, chosen = ring[at + 1 :] + ring[:at], {hosts[node]}, backups[node]
        for other in others:
            if len(chosen) == count or len(used) == len(taken):
                break
            if hosts[other] not in used:
                used.add(hosts[other])
                chosen.append(other)
        for other in others:
            if len(chosen) == count:
                break
            if other not in chosen:
                chosen.append(other)
    return backups


class Placement:
    """The job's nodes, as one rank sees them. A node is known by its number here."""

    def __init__(self, nodes: list[Node], rank: int, replicas: int) -> None:
        self.nodes, self._rank = nodes, rank
        self.own = next(n for n, node in enumerate(nodes) if rank in node.ranks)
        self.is_leader = nodes[self.own].ranks[0] == rank
        self.backups = backups_of([node.host for node in nodes], replicas)

    @property
    def replicas(self) -> int:
        return len(self.backups[0])

    def server(self, node: int) -> int:
        """The rank of ``node`` that this one reads from."""
        ranks, own = self.nodes[node].ranks, self.nodes[self.own].ranks
        return ranks[(own.index(self._rank) + self.own) % len(ranks)]

    def to_replicate(self) -> list[tuple[int, int]]:
        """The ranks whose files this one copies to its node, each with its own node."""
        own = self.nodes[self.own].ranks
        backed_up = [
            (rank, node)
            for node, backups in enumerate(self.backups)
            if self.own in backups
            for rank in self.nodes[node].ranks
        ]
        return backed_up[own.index(self._rank) :: len(own)]

    def bytes_by_node(self, by_rank: Sequence[int]) -> list[int]:
        """What one checkpoint takes on each node, with the replicas that it keeps."""
        sizes = [0] * len(self.nodes)
        for number, node in enumerate(self.nodes):
            nbytes = sum(by_rank[rank] for rank in node.ranks)
            for holder in (number, *self.backups[number]):
                sizes[holder] += nbytes
        return sizes
