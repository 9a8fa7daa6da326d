"""A checkpoint of any strategy and world size loads into any other."""

from functools import cache
from importlib.metadata import version

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)

from asyncckpt import AsyncCheckpointer, open_checkpoint
from tests.resume.harness import Job, Launch, digests
from tests.support import strategies
from tests.support.strategies import TinyLM, adamw, decay

GLOBAL_BATCH = 12
# By the number of ranks. 0 is one process without a process group.
LAYOUTS = {
    0: ("bare", "single"),
    1: ("fsdp1", "fsdp2", "zero3"),
    2: ("ddp", "ddp-wrapped", "fsdp1_flat", "fsdp2-wrapped", "zero1", "zero3"),
    3: ("ddp", "fsdp1-wrapped", "fsdp2", "zero2", "zero3"),
    4: ("fsdp1", "fsdp1_hybrid", "fsdp2", "hsdp", "fsdp2_tp", "zero2", "zero3"),
}
ALL = [f"{layout}@{ranks}" for ranks in LAYOUTS for layout in LAYOUTS[ranks]]


def make_model():
    # Our oracle, `full_tensor`, is wrong in torch 2.9 where FSDP cuts TP unevenly.
    return TinyLM(hidden=32 if torch.__version__ < "2.10" else 30, depth=1)


def wrapped_model():
    model = make_model()
    apply_activation_checkpointing(
        model, check_fn=lambda m: isinstance(m, torch.nn.LayerNorm)
    )
    if not version("accelerate").startswith("1.12."):  # it fails on a compiled part
        # Only the wrapper matters here, and compiling would take seconds.
        model.blocks[0].up = torch.compile(model.blocks[0].up, backend="eager")
    return model


class Bare(Job):
    """Plain torch, given as a mapping."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.model = make_model()
        self.optimizer = adamw(self.model)
        self.scheduler = decay(self.optimizer)
        self.loader = list(torch.randint(50, (9, GLOBAL_BATCH, 8)))
        self.accelerator = strategies.make_accelerator("single")  # for the gathers

    def checkpointer(self, path):
        names = ("model", "optimizer", "scheduler")
        return AsyncCheckpointer({name: getattr(self, name) for name in names}, path)


def twins(name):
    """How many ranks read the same samples."""
    return 2 if "_tp" in name else 1


def job_in(name, seed):
    layout, ranks = name.split("@")
    if layout == "bare":
        return Bare(seed)
    strategy, _, wrapped = layout.partition("-")
    torch.compiler.set_stance("force_eager")
    return Job(
        strategy,
        seed=seed,
        make_model=wrapped_model if wrapped else make_model,
        batch_size=GLOBAL_BATCH // max(int(ranks), 1) * twins(name),
    )


def save(name, root):
    """Each layout trains from another seed, so that no two checkpoints are alike."""
    job = job_in(name, ALL.index(name))
    with job.checkpointer(root / name) as checkpointer:
        batches = checkpointer.batches(job.loader)
        job.train(2, batches)
        checkpointer.save(2)
    if name != "bare@0":
        job.assert_sharded()
    rate = job.optimizer.param_groups[0]["lr"]
    return job.weights(), job.moments(), rate, next(batches).tolist()


def load_all(name, root):
    """One job takes each checkpoint in turn: the first when fresh, then mid-script."""
    job, found = job_in(name, 99), {}
    for source in sources_of(name):
        with job.checkpointer(root / "unused") as checkpointer:
            notes = checkpointer.load(root / source).notes
            rate = job.optimizer.param_groups[0]["lr"]
            seen = job.weights(), job.moments(), rate
            ((batch, loss, _),) = job.train(1, checkpointer.batches(job.loader))
        found[source] = *seen, batch, float(loss), notes
    return found


def sources_of(name):
    """Every fourth layout, so that each is read by several of each world size."""
    at = ALL.index(name)
    return [ALL[(at + step) % len(ALL)] for step in (1, 5, 9, 13, 17, 21)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("layouts")


def launched(function, root):
    @cache
    def on(ranks):
        return Launch(
            ranks, function, [n for n in ALL if n.endswith(f"@{ranks}")], root
        )

    return lambda name: on(int(name[-1]))[name]


@pytest.fixture(scope="module")
def saved(root):
    results = launched(save, root)
    return {name: results(name) for name in ALL}


@pytest.fixture(scope="module")
def loaded(root, saved):
    return launched(load_all, root)


@pytest.mark.parametrize("target", ALL)
def test_weights_moments_and_rate_are_the_saved_ones(saved, loaded, target):
    for of_rank in loaded(target):
        for source, found in of_rank.items():
            assert found[:3] == saved[source][0][:3], source


@pytest.mark.parametrize("target", ALL)
def test_training_goes_on_from_the_same_samples(saved, loaded, target):
    for source in sources_of(target):
        assert all(0 < found[source][4] < 6 for found in loaded(target))  # the loss
        if "bare@0" not in (source, target):  # it has data of its own
            ours, theirs = (
                loaded(target)[:: twins(target)],
                saved[source][:: twins(source)],
            )
            samples = [row for found in ours for row in found[source][3]]
            assert samples == [row for seen in theirs for row in seen[3]], source


@pytest.mark.parametrize("target", ALL)
def test_what_does_not_carry_over_is_reported(loaded, target):
    for source, found in loaded(target)[0].items():
        notes = "\n".join(found[5])
        resized = max(source[-1], "1") != max(target[-1], "1")
        regrouped = ("_tp" in source) != ("_tp" in target)
        assert ("RNG state" in notes) == (resized or regrouped), (source, notes)
        assert ("curve bends" in notes) == resized, (source, notes)
        assert "Not restored" not in notes, source


@pytest.mark.parametrize("source", ALL)
def test_no_wrapper_shows_in_a_name_and_read_gives_the_whole(root, saved, source):
    checkpoint = open_checkpoint(root / source)
    weights, moments, *_ = saved[source][0]
    names = [name for name in checkpoint.names() if name.startswith("model/")]
    assert sorted(names) == sorted(f"model/{key}" for key in make_model().state_dict())
    assert digests({n: checkpoint.read(f"model/{n}") for n in weights}) == weights
    read = {name: checkpoint.read(f"optimizer/model/{name}") for name in moments}
    assert digests(read) == moments


@pytest.mark.parametrize("source", ALL)
def test_replicas_are_stored_once(root, saved, source):
    once = 3 * sum(param.nbytes for param in make_model().parameters())
    per_rank = 8400  # random state and counts
    assert open_checkpoint(root / source).nbytes < once + per_rank * len(saved[source])
