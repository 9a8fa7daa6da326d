"""Stages x experts x FSDP: each layout loads the others' checkpoints, and trains."""

import json
import math
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from asyncckpt import AsyncCheckpointer, open_checkpoint
from tests.cli.conftest import cli
from tests.support.pipelines import VOCAB, WIDTH, Job, Plan, assert_same
from tests.support.ranks import run_ranks

STEP = 2
PLANS = {
    0: [Plan(), Plan((1, 3))],
    2: [
        Plan((2, 2), pp=2),
        Plan((1, 1, 1, 1), pp=2),
        Plan(data="fsdp", ep=2),
        Plan(data="ddp"),
    ],
    3: [Plan((2, 1, 1), pp=3, data="fsdp")],
    4: [
        Plan((3, 1), pp=2, data="fsdp"),
        Plan((1, 1, 1, 1), pp=2, data="fsdp", ep=2),
        Plan((1, 3), pp=2, data="ddp"),
        Plan((2, 2), pp=2, data="tp"),
        Plan((2, 2), pp=2),
        Plan(data="fsdp", ep=2),
    ],
}
# Every other layout ties its embeddings, and so loads only those that do.
ALL = [
    (ranks, replace(plan, tied=tied))
    for ranks, plans in PLANS.items()
    for plan in plans
    for tied in (False, True)
]


def folder(root, ranks, plan):
    return root / f"{ranks}-{plan}"


def plans_on(ranks):
    return [plan for count, plan in ALL if count == ranks]


def save_all(root, ranks):
    found = {}
    for plan in plans_on(ranks):
        job = Job(plan)
        with AsyncCheckpointer(job.source, folder(root, ranks, plan)) as checkpointer:
            for step in range(STEP):
                job.step(step)
                checkpointer.save(step + 1)  # The second one reuses the buffer.
            state = job.gather()
            losses = job.step(STEP)
        found[ranks, plan] = state, losses, job.gather()
    return found


def load_all(root, ranks, sources):
    saved = pickle.loads((root / "expected").read_bytes())
    rank = torch.distributed.get_rank() if ranks else 0
    for number, plan in enumerate(plans_on(ranks)):
        others = [
            key for key in ALL if key[1].tied == plan.tied and key != (ranks, plan)
        ]
        chosen = (others * 2)[number * sources % len(others) :][:sources]
        job = Job(plan, seed=1)
        for key in [(ranks, plan), *chosen[: len(others)]]:
            label, (state, losses, after) = f"{key} into {plan}", saved[key]
            notes = AsyncCheckpointer(job.source, folder(root, *key)).load().notes
            assert [n for n in notes if not n.startswith(("The RNG", "Group"))] == [], (
                label
            )
            assert_same(job.gather(), state, label)
            found = job.step(STEP)
            assert all(map(math.isfinite, found)), label
            if key == (ranks, plan):
                assert_same(job.gather(), after, label)
                assert rank or found == losses


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines")
    found = {}
    for ranks in PLANS:
        found |= run_ranks(ranks, save_all, root, ranks)[0]
    (root / "expected").write_bytes(pickle.dumps(found))
    return root, found


@pytest.mark.parametrize(
    "sources", [1, pytest.param(len(ALL), marks=pytest.mark.long, id="all")]
)
@pytest.mark.parametrize("ranks", PLANS)
def test_each_layout_resumes_exactly_and_loads_the_others(saved, ranks, sources):
    sources = sources if ranks else len(ALL)
    run_ranks(ranks, load_all, saved[0], ranks, sources, timeout=280)


@pytest.mark.parametrize(("ranks", "plan"), ALL, ids=str)
def test_read_verify_and_inspect_see_every_stage(saved, ranks, plan):
    root, found = saved
    checkpoint = open_checkpoint(folder(root, ranks, plan))
    checkpoint.verify()
    state = found[ranks, plan][0]
    wanted = {n: t for n, t in state.items() if n.startswith(("model/", "optimizer/"))}
    if plan.tied:  # An optimizer that has the weight once knows it by one name.
        wanted = {n: t for n, t in wanted.items() if "r/model/head" not in n}
    assert_same({name: checkpoint.read(name) for name in wanted}, wanted)
    listed = cli("inspect", checkpoint.path, "--json").json["tensors"]
    assert wanted.keys() <= {n for t in listed for n in (t["name"], *t["aliases"])}


@pytest.mark.parametrize(
    ("ranks", "plan"), [(r, p) for r, p in ALL if p.pp > 1 and p.tied], ids=str
)
def test_embeddings_tied_across_stages_are_stored_once(saved, ranks, plan):
    tied, untied = (
        open_checkpoint(folder(saved[0], ranks, replace(plan, tied=is_tied)))
        for is_tied in (True, False)
    )
    assert untied.nbytes - tied.nbytes == 3 * VOCAB * WIDTH * 4  # with its two moments


def test_stages_that_hold_copies_store_them_once(saved):
    two, four = (
        json.loads(
            cli("inspect", folder(saved[0], ranks, Plan((2, 2), pp=2)), "--json").out
        )
        for ranks in (2, 4)
    )
    weights = next(
        found["nbytes"] for found in two["objects"] if found["name"] == "model"
    )
    per_rank = 2 * 16_000  # random state, counters and buffers
    assert 3 * weights < two["nbytes"] < four["nbytes"] < two["nbytes"] + per_rank
    files = Path(open_checkpoint(folder(saved[0], 4, Plan((2, 2), pp=2))).path)
    index = json.loads((files / "rank-00001.json").read_bytes())
    assert not [
        name for name in index["pieces"] if name.endswith(("weight", "exp_avg"))
    ]


def resave(root, source, plan):
    job = Job(plan, seed=2)
    AsyncCheckpointer(job.source, folder(root, *source)).load()
    with AsyncCheckpointer(job.source, root / "again") as checkpointer:
        checkpointer.save(1).result()
        job.optimizers[-1].param_groups[-1]["betas"] = (0.5, 0.5)
        job.stages[-1].layers["3"].router.bias.data[0] += 1
        checkpointer.save(2)


def test_diff_compares_across_splits(saved):
    root, source = saved[0], (4, Plan((1, 1, 1, 1), pp=2, data="fsdp", ep=2))
    run_ranks(0, resave, root, source, Plan((1, 3)))
    only = "--only", "model", "--only", "optimizer", "--json"
    paths = folder(root, *source), root / "again"
    assert cli("diff", *paths, "--step", STEP, "--step", 1, *only).json["equal"]
    found = cli("diff", *paths, *only).json["differences"]
    assert [each["name"] for each in found] == [
        "model/layers.3.router.bias",
        "optimizer",
    ]
