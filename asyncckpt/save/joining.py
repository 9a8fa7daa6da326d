"""The rounds in which the ranks agree on what each of them writes."""

from __future__ import annotations

import msgspec
from msgspec import Struct

from asyncckpt.distributed import Rendezvous
from asyncckpt.save.history import History
from asyncckpt.save.holdings import Decision, Holdings, RankSets, Report, ReportRequest
from asyncckpt.save.union import Union
from asyncckpt.save.write import Share, Staged


class _Start(Struct, frozen=True):
    """What rank 0 tells the other ranks before they write."""

    replicas: dict[str, int]  # hashes of its own copies of replicated weights
    request: ReportRequest | None  # if ranks hold different tensors


def agree_on_share(rendezvous: Rendezvous, history: History, staged: Staged) -> Share:
    """Return this rank's share. Every rank must have arrived with its holdings."""
    start, union, state = None, None, staged.stager.state
    sets = history.sets(staged.plan, state, rendezvous.rank)
    if rendezvous.rank == 0:
        with rendezvous.heartbeat():
            sent = msgspec.to_builtins(rendezvous.payloads)
            union = Union(msgspec.convert(sent, list[Holdings]), state.groups)
            replicas = sets.of_all_ranks(staged.stager.replicas.hashes)
            start = _Start(replicas, union.request())
    told, decision = rendezvous.broadcast(start, _Start), Decision()
    if told.request:
        staged.status.stage = "comparing the ranks' tensors"
        decision = _join_stages(rendezvous, union, told.request, sets, staged)
    listing = sets.listing(decision)
    return Share(rendezvous, history, staged, told.replicas, listing, union)


def _join_stages(
    rendezvous: Rendezvous,
    union: Union | None,  # on rank 0
    request: ReportRequest,
    sets: RankSets,
    staged: Staged,
) -> Decision:
    stager = staged.stager
    with rendezvous.heartbeat():
        replicas = stager.replicas.hashes
        report = sets.report(request, stager.state, replicas, stager).compressed()
    reports = rendezvous.gather(report, bytes)
    with rendezvous.heartbeat():
        batches = union.compare([*map(Report.decompressed, reports)]) if union else {}
        decision = union.decide([]) if union and not batches else None
    batches, decision = rendezvous.decide(
        (batches, decision), tuple[dict[str, bytes], Decision | None]
    )
    if decision:
        return decision
    # Several ranks or groups may have the same tensor, so compare their bytes.
    with rendezvous.heartbeat():
        own = sets.hashes(batches, stager)
    hashes = rendezvous.gather(own, dict[str, dict[int, str]])
    return rendezvous.decide(union.decide(hashes) if union else None, Decision)
