"""What torch.distributed.checkpoint saved loads into any layout, wrapped or bare."""

import pickle
import shutil
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils._pytree import tree_map_only

from asyncckpt import AsyncCheckpointer, DamagedCheckpointError, UnsupportedStateError
from asyncckpt.storage.local import LocalBackend
from tests.foreign.accelerate_runs import Recipe, Run, assert_same
from tests.foreign.fixtures.dcp import write as fixtures
from tests.support import moe, pipelines
from tests.support.accelerators import make_accelerator
from tests.support.dcp_loops import AppState, Models, Optimizers
from tests.support.pipelines import Job, Plan
from tests.support.ranks import run_ranks
from tests.support.servers import BUCKET

UPDATES, MIB = 3, 1 << 20
FIXTURES = sorted(Path(fixtures.__file__).parent.glob("torch-*"))

pytestmark = pytest.mark.usefixtures("own_accelerate")


def load(source, folder, **options):
    return AsyncCheckpointer(source, folder.parent / "run").load(folder, **options)


def by_writer(**options):
    return lambda state, path: dcp.save(
        state, storage_writer=dcp.FileSystemWriter(path, **options)
    )


def as_safetensors(state, path):
    state = {key: each.state_dict() for key, each in state.items()}
    untied = tree_map_only(torch.Tensor, torch.clone, state)
    by_writer(serialization_format=SerializationFormat.SAFETENSORS)(untied, path)


SAVES = {
    "plain": by_writer(),
    "async": lambda state, path: dcp.async_save(state, checkpoint_id=path).result(),
    "threads": by_writer(thread_count=3),
    "a file each": by_writer(single_file_per_rank=False, sync_files=False),
    "each rank alone": lambda state, path: dcp.save(
        state, checkpoint_id=path, use_collectives=False
    ),
    "safetensors": as_safetensors,
}
WRITERS = [*(("fsdp2", save) for save in SAVES), ("fsdp1", "plain"), ("ddp", "plain")]


def wrapped(run, is_flat=False):
    model, optimizer = run.model, run.optimizer.optimizer
    scheduler = {"scheduler": run.scheduler.scheduler}
    if is_flat:
        optimizers = Optimizers([model], [optimizer])
        return {"model": Models([model]), "optimizer": optimizers, **scheduler}
    return {"app": AppState(model, optimizer), **scheduler}


def save_each(root, writers):
    expected, runs = {}, {}
    for strategy, save in writers:
        if strategy not in runs:
            runs = {strategy: Run(Recipe(strategy), 0)}
            runs[strategy].train(0, UPDATES)
        state = runs[strategy].gather()
        for is_flat in (False, True) if save == "plain" else (False,):
            name = f"{strategy} {save}{' flat' * is_flat}"
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                SAVES[save](wrapped(runs[strategy], is_flat), root / name)
            expected[name] = state
    return expected


def go_on(root, cases):
    expected = pickle.loads((root / "expected").read_bytes())
    for name, strategy, form in cases:
        run, label = Run(Recipe(strategy), 1), f"{name} into {strategy}, {form}"
        source = run.accelerator if form == "bare" else wrapped(run, form == "flat")
        assert load(source, root / name).step == UPDATES, label
        assert_same(run.gather(), expected[name], label)
        run.train(UPDATES, UPDATES + 1)
        assert run.gather()["embed.weight/step"] == UPDATES + 1, label


STAGED = {"stages": Plan((1, 1, 1, 1), pp=2), "tp": Plan(data="tp")}


def stage_wrappers(job):
    optimizers = Optimizers(job.stages, job.optimizers)
    return {"model": Models(job.stages), "optimizer": optimizers}


def save_stages(root):
    expected = {}
    for name, plan in STAGED.items():
        (job := Job(plan)).step(0)
        dcp.save(stage_wrappers(job), checkpoint_id=root / name)
        expected[name] = job.gather()
    return expected


def load_stages(root, plan):
    expected = pickle.loads((root / "expected").read_bytes())
    for name in STAGED:
        for is_bare in (False, True):
            job = Job(plan, 1)
            bare = {"model": job.stages, "optimizer": job.optimizers}
            load(bare if is_bare else stage_wrappers(job), root / name)
            pipelines.assert_same(job.gather(), expected[name], f"{name} into {plan}")
            job.step(1)


def wide(seed):
    """24 MiB of weights, and twice that of moments."""
    torch.manual_seed(seed)
    model = fully_shard(nn.Linear(1024, 6 * 1024, bias=False))
    return model, torch.optim.Adam(model.parameters())


def save_wide(root):
    model, optimizer = wide(0)
    model(torch.ones(1024)).square().sum().backward()
    optimizer.step()
    dcp.save({"app": AppState(model, optimizer)}, checkpoint_id=root / "wide")


def read_a_share(root):
    (model, optimizer), sizes, read_into = wide(1), [], LocalBackend.read_into

    def counted(storage, name, offset, out, watchdog):
        sizes.append(len(out))
        read_into(storage, name, offset, out, watchdog)

    with mock.patch.object(LocalBackend, "read_into", counted):
        notes = load({"model": model, "optimizer": optimizer}, root / "wide").notes
    assert not any("CRC" in note or "checksum" in note for note in notes)
    assert 24 * MIB <= sum(sizes) < 25 * MIB
    theirs = wide(2)
    dcp.load({"app": AppState(*theirs)}, checkpoint_id=root / "wide")
    ours, wanted = (
        tree_map_only(
            dist.tensor.DTensor, lambda t: t.to_local(), get_state_dict(*pair)
        )
        for pair in ((model, optimizer), theirs)
    )
    torch.testing.assert_close(
        (ours[0], ours[1]["state"]), (wanted[0], wanted[1]["state"]), rtol=0, atol=0
    )


def save_unusual(root):
    """What only several ranks can write."""
    rank, model = dist.get_rank(), fully_shard(fixtures.Net())
    weights = model.state_dict()
    writer = dcp.HuggingFaceStorageWriter(str(root / "hub"), save_distributed=True)
    dcp.save(weights, storage_writer=writer)
    for name, own in {
        "own values": {"seen": {"count": rank, "mean": torch.full((2,), rank)}},
        "own matrices": {"experts": torch.full((2, 2), rank)},
    }.items():
        SAVES["each rank alone"]({"model": weights, **own}, root / name)
    return {"hub": {key: tensor.full_tensor() for key, tensor in weights.items()}}


def save_all(root):
    save_wide(root)
    return save_each(root, WRITERS) | save_stages(root) | save_unusual(root)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("dcp")
    (root / "expected").write_bytes(pickle.dumps(run_ranks(2, save_all, root)[0]))
    return root


def names_of(writers):
    flat = [f"{strategy} plain flat" for strategy, save in writers if save == "plain"]
    return [*map(" ".join, writers), *flat]


@pytest.mark.parametrize("name", names_of(WRITERS))
def test_one_process_goes_on_from_every_way_of_saving(root, name):
    forms = ("bare", "nested", "flat") if "fsdp2 plain" in name else ("bare",)
    go_on(root, [(name, "single", form) for form in forms])


def test_one_process_takes_all_stages(root):
    load_stages(root, Plan())


def on_three_ranks(root):
    cases = [
        ("fsdp2 plain", "zero3", "bare"),
        ("fsdp1 plain flat", "fsdp2", "nested"),
    ]
    go_on(root, cases)
    load_stages(root, Plan((1, 1, 2), pp=3))
    read_a_share(root)


def test_three_ranks_go_on_in_other_layouts_and_each_reads_only_its_share(root):
    run_ranks(3, on_three_ranks, root)


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("ranks", "strategies"),
    [(2, ("ddp", "fsdp1", "fsdp1_flat", "fsdp2")), (4, ("hsdp", "fsdp1_hybrid"))],
)
def test_every_strategy_loads_into_every_other(tmp_path, ranks, strategies):
    writers = [(s, save) for s in strategies for save in ("plain", "each rank alone")]
    expected = run_ranks(ranks, save_each, tmp_path, writers, timeout=280)[0]
    (tmp_path / "expected").write_bytes(pickle.dumps(expected))
    targets = [(s, "bare") for s in ("zero1", "zero3", "fsdp1", "fsdp2")]
    for target in [*targets, ("fsdp2", "nested"), ("fsdp2", "flat")]:
        cases = [(name, *target) for name in names_of(writers)]
        run_ranks(3, go_on, tmp_path, cases, timeout=280)


def test_it_loads_from_a_bucket(root, minio, tmp_path):
    url, client = minio.fresh_url(), minio.client()
    for path in (root / "fsdp2 threads").iterdir():
        key = f"{url.rpartition('/')[2]}/step-3/{path.name}"
        client.put_object(Bucket=BUCKET, Key=key, Body=path.read_bytes())
    run = Run(Recipe("single"), 1)
    with AsyncCheckpointer(
        run.accelerator, minio.fresh_url(), storage_options=minio.options
    ) as checkpointer:
        assert checkpointer.load(url).world_size == 2
    expected = pickle.loads((root / "expected").read_bytes())
    assert_same(run.gather(), expected["fsdp2 threads"])


def test_the_shards_of_the_hugging_face_writer_are_put_together(root, tmp_path):
    expected = pickle.loads((root / "expected").read_bytes())["hub"]
    load({"model": (model := fixtures.Net())}, root / "hub")
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    (tmp_path / "hub").mkdir()
    second = max((root / "hub").iterdir())
    (tmp_path / "hub" / second.name).write_bytes(second.read_bytes())
    with pytest.raises(DamagedCheckpointError, match=r"shard-00001-\* is missing"):
        load({"model": model}, tmp_path / "hub")


def test_without_the_last_shard_a_config_refuses_and_else_a_note_warns(root, tmp_path):
    shutil.copy(min((root / "hub").iterdir()), tmp_path)
    model = nn.ModuleDict({"up": nn.Linear(5, 4, bias=False)})
    checkpointer = AsyncCheckpointer({"model": model}, tmp_path / "run")
    notes = checkpointer.load(tmp_path, strict=False).notes
    assert any("If the last rank's are missing" in note for note in notes)
    (tmp_path / "config.json").write_text('{"vocab_size": 9}')
    with pytest.raises(DamagedCheckpointError, match=r"shard-00002-\* is missing"):
        checkpointer.load(tmp_path, strict=False)


def test_what_differs_between_ranks_that_saved_alone_is_named(root):
    source = {"model": fixtures.Net()}
    notes = load(source, root / "own values").notes
    assert any("differ in seen.count, seen.mean." in note for note in notes)
    with pytest.raises(UnsupportedStateError, match="different tensors as experts"):
        load(source, root / "own matrices")


class Progress:
    """As torchtitan's trainer, which also keeps a loader's state for each rank."""

    def __init__(self, step):
        self.step = step

    def state_dict(self):
        return {"step": self.step, "by_rank": {0: bytes([self.step])}, "unused": {}}

    def load_state_dict(self, state):
        assert state == Progress(state["step"]).state_dict()
        self.step = state["step"]


def with_schedules(seed, make_optimizer):
    torch.manual_seed(seed)
    optimizer = make_optimizer((model := fixtures.Net()).parameters(), lr=0.1)
    schedules = torch.optim.lr_scheduler
    parts = [
        schedules.LambdaLR(optimizer, partial(pow, 0.5)),
        schedules.MultiStepLR(optimizer, [2.0, 3]),
    ]
    return model, optimizer, schedules.SequentialLR(optimizer, parts, [2])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("make_optimizer", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize("form", ["torchtitan", "state_dicts"])
def test_other_trees_go_on_exactly(tmp_path, form, make_optimizer):
    model, optimizer, scheduler = saved = with_schedules(0, make_optimizer)
    fixtures.train(*saved)
    state = {"lr_scheduler": scheduler, "train_state": Progress(7)}
    if form == "torchtitan":  # Its weights are at the top.
        state |= {**model.state_dict(), "optimizer": Optimizers([model], [optimizer])}
    else:
        state |= {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    dcp.save(state, checkpoint_id=tmp_path / "old")
    loaded, progress = with_schedules(1, make_optimizer), Progress(0)
    source = dict(zip(("model", "optimizer", "scheduler"), loaded, strict=True))
    assert load(source | {"train_state": progress}, tmp_path / "old").step == 7
    assert progress.step == 7
    for job in (saved, loaded):
        torch.manual_seed(2)
        fixtures.train(*job)
    found, wanted = (fixtures.gather(*job[:2]) for job in (loaded, saved))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert loaded[2].get_last_lr() == scheduler.get_last_lr()


def save_natively(root):
    model = moe.from_pretrained(root / "base", fsdp_size=2, ep_size=2)
    model.save_pretrained(root / "sharded", distributed_checkpoint=True)


@pytest.mark.long
def test_a_distributed_save_of_transformers_loads_whole(tmp_path):
    moe.save_qwen3_moe(tmp_path / "base")
    moe.save_qwen3_moe(tmp_path / "other", seed=1)
    run_ranks(2, save_natively, tmp_path)
    model, wanted = (moe.from_pretrained(tmp_path / name) for name in ("other", "base"))
    assert load({"model": model}, tmp_path / "sharded").world_size == 2
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("tool", ["dcp", "save_state"])
@pytest.mark.parametrize("folder", FIXTURES, ids=lambda folder: folder.name)
def test_the_files_of_the_oldest_and_the_newest_torch_load(folder, tool, tmp_path):
    accelerator, model = make_accelerator("single"), fixtures.Net()
    optimizer, scheduler = fixtures.optimizer_and_scheduler(model)
    scheduler.milestones.clear()
    accelerator.prepare(model, optimizer)
    accelerator.register_for_checkpointing(scheduler)
    loaded = AsyncCheckpointer(accelerator, tmp_path).load(folder / tool)
    found = fixtures.gather(model, optimizer)
    if tool == "save_state":
        found["draws"] = fixtures.draws()
    expected = load_file(folder / f"{tool}.safetensors")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert loaded.step == fixtures.STEPS
    fixtures.train(model, optimizer, scheduler)
    assert scheduler.get_last_lr() == [pytest.approx(1e-4)]
