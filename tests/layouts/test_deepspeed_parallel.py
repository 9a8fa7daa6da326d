"""DeepSpeed's MoE layers, AutoEP, AutoTP and pipelines resume exactly, and are re-cut.

A job is its number of ranks and the words of a `deepspeed_jobs.Job`. The oracles are
the uninterrupted run and DeepSpeed's own gathers.
"""

import math
from functools import cache
from itertools import product

import pytest
import torch

from asyncckpt import open_checkpoint
from tests.faults.job import outcome_of
from tests.resume.harness import Launch
from tests.support.versions import needs_deepspeed_0_20

pytestmark = needs_deepspeed_0_20

EXACT = [
    "4 moe ep2 zero2 bf16",
    "2 moe ep2 fp16",
    "4 qwen ep2 zero3 bf16",
    "4 gated tp2 zero1 bf16 tracked",
    "2 odd tp2 zero2",
    "2 grouped tp2",
    "2 mlp tp2 apart",
    "4 pipe pp2 zero1 bf16 seeded",
    "4 pipe pp2 zero1 counting",
    "2 pipe pp2 untied",
    "2 pipe pp2 halftied",
    "2 pipe pp2 zero1 bf16acc offload",
]
MOVES = [
    "4 moe ep2 zero2 bf16 > 4 moe ep4 zero1 bf16acc",
    "4 moe ep2 zero2 bf16 > 1 moe plain",
    "1 moe plain > 2 moe ep2 zero1 bf16acc",
    "4 qwen ep2 zero3 bf16 > 4 qwen ep2 tp2 zero2",
    "4 gated tp2 zero1 bf16 tracked > 4 gated tp4 zero3 tracked",
    "4 gated tp2 zero1 bf16 tracked > 1 gated plain",
    "1 shards plain > 2 shards tp2",
    "4 pipe pp2 zero1 bf16 seeded > 4 pipe pp4 fp16",
    "2 pipe pp2 untied > 1 pipe untied plain",
]
# With a name that the error must give.
NOT_RECUT = {
    "2 grouped tp2 > 1 grouped plain": "blocks.1.up.weight",
    "2 mlp tp2 apart > 1 mlp plain": "norm.weight",
    "2 pipe pp2 halftied > 1 pipe halftied": "tied_modules.mix.bias",
}

_PRECISIONS = ("fp32", "bf16", "fp16")
LONG_EXACT = [
    *(
        f"4 {model} zero{stage} {precision}"
        for model, stages in {
            "moe ep2": 3,
            "qwen ep2": 4,
            "gated tp2": 4,
            "qwen ep2 tp2": 4,
            "pipe pp2": 2,
            "pipe pp2 moe ep2": 2,
        }.items()
        for stage, precision in product(range(stages), _PRECISIONS)
    ),
    *(
        f"4 {model} {options}"
        for model in ("moe ep2", "qwen ep2", "gated tp2", "pipe pp2")
        for options in (
            "zero1 bf16acc",
            "fp16 fused",
            "zero1 bf16 offload",
            "zero1 bf16 frozen",
            "unknown",
            "zero1 unknown",
        )
    ),
    "1 moe zero2",
    "1 pipe zero1",
    "3 pipe pp3 zero1",
    "4 moe ep2 zero2 datafirst residual",
    "4 moe ep4 zero2",
    "4 qwen ep2 zero2 datafirst",
    "4 qwen ep2 zero3 frozen",
    "4 qwen ep2 zero3 offload",
    "4 mixtral ep4 zero3",
    "4 llama tp2 zero3 frozen",
    "4 llama tp4 zero2 bf16",
    "4 tiedllama tp2 zero2",
    "4 tiedllama tp2 zero3 offload",
    "4 bigcode tp2 zero2",
    "4 grouped tp2 zero2",
    "4 grouped tp2 zero3",
    "4 mlp tp2 zero2 apart",
    "4 odd tp2",
    "4 odd tp2 zero2",
    "4 odd tp2 zero3",
    "4 odd tp4 zero2",
    "4 odd tp4 zeroed unstepped",
    "4 odd tp2 zero2 zeroed unstepped",
    "4 grouped tp2 zero2 zeroed unstepped",
    "3 odd tp3",
    "4 shards tp2 zero2",
    "4 pipe pp2 dual zero1 seeded",
    "4 pipe pp2 halftied zero1",
    "4 pipe pp4 seeded",
    # Last, since zero.Init leaves transformers' classes changed.
    "4 llama tp2 zero3 init",
    "4 qwen ep2 zero3 init",
]
LONG_MOVES = [
    *(
        f"{one} > {other}"
        for jobs in (
            ("4 moe ep2 zero1 fp16", "4 moe ep4 zero2", "2 moe ep2", "1 moe plain"),
            (
                "4 qwen ep2 zero3 fp16",
                "4 qwen ep2 tp2 zero1 bf16",
                "2 qwen ep2",
                "1 qwen",
            ),
            (
                "4 gated tp2 zero3 fp16",
                "4 gated tp2 zero2 bf16",
                "2 gated zero3",
                "1 gated plain",
            ),
            ("4 tiedllama tp2 zero2", "4 tiedllama tp4", "1 tiedllama plain"),
            ("4 shards tp2 zero2", "4 shards tp4 zero1", "1 shards plain"),
            (
                "4 pipe pp2 zero1 fp16",
                "3 pipe pp3 zero1",
                "4 pipe pp2 dual",
                "2 pipe pp2",
                "1 pipe",
            ),
            ("4 pipe pp2 untied zero1", "1 pipe untied plain"),
            ("4 pipe pp2 moe ep2 zero1 fp32", "4 pipe moe ep4", "2 pipe pp2 moe"),
        )
        for one, other in product(jobs, jobs)
        if one != other
    ),
    "4 moe ep2 zero2 datafirst residual > 4 moe ep2 zero2 residual",
    "4 moe ep4 copies unstepped > 2 moe ep2 zero2",
    "4 qwen ep2 zero2 datafirst > 4 qwen ep4 zero3",
    "4 qwen ep2 zero3 frozen > 2 qwen ep2 frozen",
    "4 llama tp2 zero3 frozen > 1 llama plain frozen",
    "4 gated tp2 fp16 fused > 1 gated plain",
    "2 odd tp2 zero2 > 4 odd tp4 zero1",
    "4 odd tp2 > 1 odd plain",
    "1 odd plain > 4 odd tp2 zero2",
    "1 odd plain > 4 odd tp2 zero3",
    "4 pipe pp2 zero1 bf16 frozen > 4 pipe pp4 bf16 frozen",
]
LONG_NOT_RECUT = {
    "4 odd tp2 zero2 > 2 odd tp2 zero2": "blocks.1.up.weight",
    "4 odd tp2 zero2 > 4 odd tp2 zero3": "up.weight",
    "4 odd tp2 zero3 > 4 odd tp2 zero2": "blocks.1.up.weight",
    "4 odd tp4 zero2 > 1 odd plain": "blocks.1.up.weight",
    "1 grouped plain > 2 grouped tp2": "blocks.1.up.weight",
    "4 bigcode tp2 zero2 > 1 bigcode plain": "c_attn.weight",
    "4 qwen ep2 zero3 bf16 > 1 qwen plain": "experts.gate_up_proj",
    "4 moe ep2 zero1 unknown > 4 moe ep4 zero1 unknown": "optimizer",
    "4 qwen ep2 unknown > 4 qwen ep2 unknown datafirst": "optimizer",
    "4 gated tp2 unknown > 4 gated tp4 unknown": "optimizer",
    "2 pipe pp2 zero1 bf16acc offload > 1 pipe": "tied_modules.embed.weight",
}


def both(short, long):
    marked = (case for case in long if case not in short)
    return [*short, *(pytest.param(case, marks=pytest.mark.long) for case in marked)]


def build(name, seed=0):
    from tests.layouts.deepspeed_jobs import Job

    return Job(name.partition(" ")[2], seed)


def differing(one, other):
    shared = one.keys() & other.keys()
    unequal = {name for name in shared if not torch.equal(one[name], other[name])}
    return sorted(unequal | one.keys() ^ other.keys())


def save_and_resume(name, root, resumed, moved):
    """Save after two updates. Keep the whole state, and resume, if a test needs it."""
    job = build(name)
    job.train(0 if "unstepped" in name else 2)
    with job.checkpointer(root / name) as checkpointer:
        checkpointer.save(2).result()
    found = {"whole": job.whole_state() if name in moved else None}
    if name in resumed:
        expected, state = (job.train(2), job.counters()), job.local_state()
        job = build(name, seed=5)
        with job.checkpointer(root / name) as checkpointer:
            found["notes"] = list(checkpointer.load().notes)
        found["runs"] = (job.train(2), job.counters()), expected
        found["differing"] = differing(job.local_state(), state)
    return found


def load_elsewhere(move, root):
    source, target = move.split(" > ")
    job = build(target, seed=5)
    before = job.local_state()
    with job.checkpointer(root / source) as checkpointer:
        loaded = outcome_of(checkpointer.load)
    if isinstance(loaded, Exception):
        return {"error": loaded, "changed": differing(job.local_state(), before)}
    return {
        "whole": job.whole_state(),
        "notes": list(loaded.notes),
        "stale": job.stale_weights(),
        "losses": job.train(1),
    }


class Runs:
    """The selected cases share launches. Those that save come first."""

    def __init__(self, request, root):
        self.root, self._launch = root, cache(Launch)
        chosen = {"job": [], "move": [], "refused": []}
        for item in request.session.items:
            if item.module is request.module:
                for kind, case in item.callspec.params.items():
                    chosen[kind].append(case)
        self._moves = list(dict.fromkeys(chosen["move"] + chosen["refused"]))
        self._jobs = list(dict.fromkeys([*map(source_of, self._moves), *chosen["job"]]))
        self._needs = tuple(chosen["job"]), tuple(map(source_of, chosen["move"]))

    def saved(self, name):
        batch = batch_with(name, [job for job in self._jobs if job[0] == name[0]])
        ranks, args = int(name[0]), (self.root, *self._needs)
        return self._launch(ranks, save_and_resume, batch, *args)[name]

    def loaded(self, move):
        ranks = move.split(" > ")[1][0]
        batch = batch_with(move, [m for m in self._moves if f"> {ranks}" in m])
        for each in batch:
            self.saved(source_of(each))
        return self._launch(int(ranks), load_elsewhere, batch, self.root)[move]


def source_of(move):
    return move.split(" > ")[0]


def batch_with(case, cases, size=20):
    """Return the cases that share a launch, which must end within a test's time."""
    start = cases.index(case) // size * size
    return tuple(cases[start : start + size])


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    return Runs(request, tmp_path_factory.mktemp("runs"))


@pytest.mark.parametrize("job", both(EXACT, LONG_EXACT))
def test_the_same_layout_goes_on_bit_for_bit(runs, job):
    for found in runs.saved(job):
        resumed, uninterrupted = found["runs"]
        assert resumed == uninterrupted
        assert found["differing"] == []
        assert found["notes"] == []


@pytest.mark.timeout(900)
@pytest.mark.parametrize("move", both(MOVES, LONG_MOVES))
def test_another_layout_gets_the_weights_and_moments(runs, move):
    saved = runs.saved(source_of(move))[0]["whole"]
    for found in runs.loaded(move):
        assert found.get("error") is None
        assert differing(found["whole"], saved) == []
        assert found["stale"] == []
        assert all(map(math.isfinite, found["losses"]))
        assert [note for note in found["notes"] if "RNG" not in note] == []


@pytest.mark.parametrize("move", MOVES)
def test_a_reader_sees_the_whole_model(runs, move):
    source = source_of(move)
    saved, checkpoint = (
        runs.saved(source)[0]["whole"],
        open_checkpoint(runs.root / source),
    )
    for name in (name for name in saved if "/" not in name):
        assert torch.equal(checkpoint.read(f"model/{name}"), saved[name]), name
        moment = checkpoint.read(f"optimizer/model/{name}/exp_avg")
        assert torch.equal(moment, saved[f"{name}/exp_avg"]), name


@pytest.mark.timeout(900)
@pytest.mark.parametrize("refused", both(NOT_RECUT, LONG_NOT_RECUT))
def test_what_cannot_be_recut_is_refused_by_name(runs, refused):
    found = runs.loaded(refused)
    assert [each.get("changed") for each in found] == [[]] * len(found)
    errors = [each["error"] for each in found]
    assert {type(error).__name__ for error in errors} == {"MismatchError"}
    name = (NOT_RECUT | LONG_NOT_RECUT)[refused]
    assert any(name in str(error) for error in errors), errors[0]
