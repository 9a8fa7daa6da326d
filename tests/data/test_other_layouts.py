"""A position carries over to another world size or batch size."""

from functools import partial

import pytest
import torch.distributed as dist
from torch.utils import data

from tests.data.jobs import (
    Flow,
    Job,
    Numbers,
    StatefulFlow,
    case,
    own_generator,
    warnings_logged,
)
from tests.support.ranks import run_ranks

SIZE, GLOBAL_BATCH, STOP = 60, 12, 7  # two batches into the second epoch
numbers = partial(Numbers, SIZE)
WORKERS = {"num_workers": 1, "multiprocessing_context": "fork"}


def world():
    return dist.get_world_size() if dist.is_initialized() else 1


def cases(global_batch):
    sized = partial(case, batch_size=global_batch // world())

    def distributed():
        rank = dist.get_rank() if dist.is_initialized() else 0
        return data.DistributedSampler(range(SIZE), world(), rank)

    return {
        "shuffle": sized(numbers, shuffle=True),
        "own generator": sized(numbers, shuffle=True, generator=own_generator),
        "seedable": sized(numbers, {"use_seedable_sampler": True}, shuffle=True),
        "split": case(
            numbers, {"split_batches": True}, shuffle=True, batch_size=global_batch
        ),
        "dispatched": sized(numbers, {"dispatch_batches": True}, shuffle=True),
        "stateful": sized(numbers, {"use_stateful_dataloader": True}, shuffle=True),
        "iterable": sized(partial(Flow, SIZE)),
        "iterable sharded": sized(
            partial(Flow, SIZE, shuffle=False), {"dispatch_batches": False}
        ),
        "stateful iterable": sized(
            partial(StatefulFlow, SIZE), {"use_stateful_dataloader": True}
        ),
        "distributed sampler": sized(numbers, None, sampler=distributed),
        "persistent": sized(
            partial(Numbers, SIZE, noisy=True),
            shuffle=True,
            generator=own_generator,
            persistent_workers=True,
            **WORKERS,
        ),
    }


def save_all():
    results = {}
    for name, each in cases(GLOBAL_BATCH).items():
        saves = []
        results[name] = Job(each, seed=1).run(saves), saves[STOP]
    return results


def resume_all(saves, global_batch):
    results = {}
    for name, each in cases(global_batch).items():
        job = Job(each, seed=2)
        job.load(saves[name], same_world=False)
        # A save that comes before the loop must keep the position for the next load.
        saved, job = job.save(), Job(each, seed=3)
        job.load(saved)
        with warnings_logged() as warnings:
            results[name] = job.run(), warnings
    return results


def global_batches(ranks, name, epoch, column=0):
    steps = zip(*(rank[name][0][:-1] for rank in ranks), strict=True)
    return [
        sorted(row[column] for entry in step for row in entry[1])
        for step in steps
        if step[0][0] == epoch
    ]


@pytest.fixture(scope="module")
def saved():
    return {count: run_ranks(count, save_all) for count in (0, 2)}


def resume(saved, count, global_batch):
    saves = {name: result[1] for name, result in saved[0].items()}
    return run_ranks(count, resume_all, saves, global_batch)


@pytest.mark.parametrize(("before", "after"), [(2, 0), (0, 2), (2, 3)])
def test_the_same_global_batch_goes_on_from_the_same_sample(saved, before, after):
    resumed = resume(saved[before], after, GLOBAL_BATCH)
    for name in resumed[0]:
        expected = global_batches(saved[before], name, 1)[2:]
        assert global_batches(resumed, name, 1) == expected, name
        last_epoch = [n for batch in global_batches(resumed, name, 2) for n in batch]
        assert sorted(last_epoch) == list(range(SIZE)), name
        assert [rank[name][1] for rank in resumed] == [[]] * len(resumed), name
    for noise in global_batches(resumed, "persistent", 1, column=1):
        assert len(set(noise)) == GLOBAL_BATCH  # no two ranks' workers draw alike


def test_another_global_batch_misses_no_sample_and_says_what_it_repeats(saved):
    resumed = resume(saved[2], 0, 10)
    for name, (_, warnings) in resumed[0].items():
        rest = {n for b in global_batches(saved[2], name, 1)[2:] for n in b}
        seen = [n for batch in global_batches(resumed, name, 1) for n in batch]
        repeated = 0 if name == "stateful iterable" else 4
        assert rest <= set(seen), name
        assert len(seen) == len(rest) + repeated, name
        [warning] = warnings
        assert "was 12 at the save and is now 10" in warning
        assert ("4 samples are seen again" in warning) == bool(repeated)


def own_shares(saved):
    job = Job(case(partial(Numbers, SIZE // world()), None, shuffle=True), seed=1)
    if saved is None:
        saves = []
        job.run(saves)
        return saves[4]
    job.load(saved, same_world=False)
    with warnings_logged() as warnings:
        return [batch.tolist() for batch in job.batches(None)], warnings


def test_ranks_that_share_out_the_data_themselves_keep_their_own_shuffle():
    [saved] = run_ranks(0, own_shares, None)
    (first, warnings), (second, _) = run_ranks(2, own_shares, saved)
    assert len(first) == len(second) == 8 - 2
    assert first != second
    assert any("may be repeated or missed" in warning for warning in warnings)


def read_in_pairs(saved):
    """Both ranks read one share of the data, as under tensor parallelism."""
    sampler = partial(data.DistributedSampler, range(SIZE), 1, 0)
    noisy = partial(Numbers, SIZE, noisy=True)
    job = Job(case(noisy, None, sampler=sampler, **WORKERS), seed=1)
    if saved is None:
        next(job.batches())
        return job.save()
    job.load(saved, same_world=False)
    return [batch.tolist() for batch in job.batches(None)]


def test_the_workers_of_ranks_that_read_one_share_draw_alike():
    [saved] = run_ranks(0, read_in_pairs, None)
    first, second = run_ranks(2, read_in_pairs, saved)
    assert first == second
    assert len(first) == SIZE // 4 - 1
