"""The folders of ``accelerator.save_state`` load into any layout."""

import pickle
import shutil

import pytest
import torch
from torch import nn

from asyncckpt import (
    AsyncCheckpointer,
    DamagedCheckpointError,
    UnsupportedStateError,
    open_checkpoint,
    rng,
)
from asyncckpt.load.sources import accelerate
from asyncckpt.load.sources.files import Files
from asyncckpt.storage import Location, Storage
from tests.foreign.accelerate_runs import Recipe, Run, assert_same
from tests.support.accelerators import make_accelerator
from tests.support.ranks import run_ranks

UPDATES = 3
DDP, FULL = Recipe("ddp"), Recipe("fsdp1", is_full=True)
SHARDED, ZERO = Recipe("fsdp2", "fp16"), Recipe("zero2", "fp16")
WRITERS = [DDP, FULL, SHARDED, ZERO]
MORE_WRITERS = [
    Recipe("ddp", "fp16"),
    Recipe("fsdp1"),
    Recipe("fsdp1_flat"),
    Recipe("fsdp1_flat", is_full=True),
    Recipe("fsdp2", is_full=True),
    Recipe("zero0"),
    Recipe("zero1", "bf16"),
    Recipe("zero3", "bf16"),
]
TARGETS = [Recipe("zero3", "fp16"), Recipe("fsdp2"), Recipe("zero1"), Recipe("fsdp1")]

pytestmark = pytest.mark.usefixtures("own_accelerate")


def load(source, folder, **options):
    return AsyncCheckpointer(source, folder.parent / "run").load(folder, **options)


def save_and_resume(root, writers):
    """Return what each saved, and whether its resumed run went on as it did."""
    states, resumed = {}, {}
    for recipe in writers:
        run = Run(recipe, 0)
        run.train(0, UPDATES)
        run.save_state(root / str(recipe))
        states[recipe] = run.gather()
        wanted = run.train(UPDATES, UPDATES + 2), run.gather()
        run = Run(recipe, 1)
        notes = load(run.accelerator, root / str(recipe)).notes
        resumed[recipe] = wanted, (run.train(UPDATES, UPDATES + 2), run.gather()), notes
    return states, resumed


def written(root, writers):
    of_ranks = run_ranks(2, save_and_resume, root, writers, timeout=280)
    (root / "expected").write_bytes(pickle.dumps(of_ranks[0][0]))
    return [resumed for _, resumed in of_ranks]


def unusual(notes):
    return [n for n in notes if "position" not in n and "checksum" not in n]


def check_resumed(of_ranks):
    for recipe, (wanted, found, notes) in (e for r in of_ranks for e in r.items()):
        assert found[0] == wanted[0], recipe
        assert_same(found[1], wanted[1], recipe)
        assert unusual(notes) == []


def go_on(root, pairs):
    expected = pickle.loads((root / "expected").read_bytes())
    for writer, target in pairs:
        run, label = Run(target, 1), f"{writer} into {target}"
        checkpoint = load(run.accelerator, root / str(writer))
        assert checkpoint.world_size == 2, label
        assert checkpoint.step == int(expected[writer]["embed.weight/step"]), label
        assert_same(run.gather(), expected[writer], label)
        run.train(UPDATES, UPDATES + 4)
        assert not run.gather()["embed.weight"].equal(expected[writer]["embed.weight"])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("accelerate")
    return root, written(root, WRITERS)


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda recipe: shutil.copytree(
        saved[0] / str(recipe), tmp_path / str(recipe)
    )


def test_the_same_layout_goes_on_as_if_it_had_never_stopped(saved):
    check_resumed(saved[1])


def test_one_process_goes_on_from_every_strategy(saved):
    go_on(saved[0], [(writer, Recipe("single", "fp16")) for writer in WRITERS])


def test_three_ranks_go_on_under_another_strategy(saved):
    pairs = [(SHARDED, TARGETS[0]), (ZERO, TARGETS[1])]
    run_ranks(3, go_on, saved[0], pairs)


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_every_strategy_loads_into_every_other(tmp_path):
    writers = [*WRITERS, *MORE_WRITERS]
    check_resumed(written(tmp_path, writers))
    for ranks, target in [(1, TARGETS[0]), (3, DDP), *((3, t) for t in TARGETS)]:
        run_ranks(ranks, go_on, tmp_path, [(w, target) for w in writers], timeout=280)


def removing(*names):
    def change(folder, root):
        for path in (folder / name for name in names):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    return change


def cutting(name):
    def change(folder, root):
        (folder / name).write_bytes((folder / name).read_bytes()[:-100])

    return change


def copying(recipe, name, target=None):
    def change(folder, root):
        shutil.copy(root / str(recipe) / name, folder / (target or name))

    return change


@pytest.mark.parametrize(
    ("recipe", "change", "message"),
    [
        (DDP, removing("optimizer.bin"), r"optimizer\.bin is missing, though sched"),
        (DDP, removing("model.safetensors"), r"model\.safetensors is missing"),
        (DDP, removing("random_states_0.pkl"), r"random_states_0\.pkl is missing"),
        (DDP, cutting("optimizer.bin"), r"optimizer\.bin is cut short"),
        (DDP, cutting("scheduler.bin"), r"scheduler\.bin is cut short"),
        (DDP, cutting("random_states_0.pkl"), r"random_states_0\.pkl is cut short"),
        (DDP, copying(DDP, "scheduler.bin", "optimizer.bin"), "holds no state_dict"),
        (DDP, copying(DDP, "scheduler.bin", "random_states_0.pkl"), "no state of ran"),
        (DDP, copying(DDP, "scheduler.bin", "scheduler_2.bin"), r"_1\.bin is missing"),
        (FULL, removing("optimizer.bin"), r"optimizer\.bin is missing"),
        (SHARDED, removing("optimizer_0"), "optimizer_0 is missing"),
        (SHARDED, removing("pytorch_model_fsdp_0"), "pytorch_model_fsdp_0 is missing"),
        (SHARDED, removing("optimizer_0/__1_0.distcp"), r"_0/__1_0\.distcp is missing"),
        (SHARDED, copying(FULL, "optimizer.bin"), "are from two different saves"),
        (ZERO, removing("pytorch_model"), "pytorch_model is missing"),
        (ZERO, copying(DDP, "optimizer.bin"), "are from two different saves"),
    ],
)
def test_a_bad_folder_is_refused_by_name_and_changes_nothing(
    saved, copy_of, recipe, change, message
):
    change(folder := copy_of(recipe), saved[0])
    run = Run(Recipe("single"), 1)
    before = run.gather(), rng.capture(torch.device("cpu"))
    with pytest.raises(DamagedCheckpointError, match=message):
        load(run.accelerator, folder)
    assert_same(run.gather(), before[0])
    assert rng.capture(torch.device("cpu")) == before[1]


def test_the_weights_of_a_folder_without_its_optimizer_load_by_their_own_path(copy_of):
    for recipe, name in ((DDP, "model.safetensors"), (SHARDED, "pytorch_model_fsdp_0")):
        wanted = open_checkpoint(folder := copy_of(recipe)).read("model/pos.weight")
        removing("optimizer.bin" if recipe == DDP else "optimizer_0")(folder, None)
        model = Run(Recipe("single"), 1).model
        load({"model": model}, folder / name)
        assert model.pos.weight.equal(wanted)


def test_fsdps_files_for_each_rank_are_refused(copy_of):
    folder = copy_of(FULL)
    (folder / "pytorch_model_fsdp.bin").rename(folder / "pytorch_model_fsdp_rank0.bin")
    with pytest.raises(UnsupportedStateError, match=r"fsdp_rank0\.bin holds one rank"):
        open_checkpoint(folder)


def test_zeros_masters_win_over_the_weights_beside_them(saved, copy_of):
    copying(DDP, "model.safetensors")(folder := copy_of(ZERO), saved[0])
    wanted = pickle.loads((saved[0] / "expected").read_bytes())[ZERO]["pos.weight"]
    assert open_checkpoint(folder).read("model/pos.weight").equal(wanted)


def contents_of(folder):
    return accelerate.read(Files(Storage(Location.parse(folder))))


def edit(path, **changes):
    torch.save(torch.load(path, weights_only=False) | changes, path)


def test_a_rank_reads_no_later_ranks_generators(copy_of):
    (folder := copy_of(DDP)).joinpath("random_states_2.pkl").write_bytes(b"damaged")
    edit(folder / "random_states_1.pkl", step=77)
    contents = contents_of(folder)
    assert contents.world_size == 3
    rng.check(contents.rng(0))
    with pytest.raises(DamagedCheckpointError, match=r"_1\.pkl are from two different"):
        contents.rng(1)


@pytest.mark.parametrize(
    ("offsets", "own"), [((0, 0, 8), 2), ((0, 0, 0), 1), ((4, 8, 12), 1), ((8,), 0)]
)
def test_a_ranks_gpu_is_the_one_that_drew_or_else_its_own_number(copy_of, offsets, own):
    states = [
        torch.tensor([seed, at]).view(torch.uint8) for seed, at in enumerate(offsets)
    ]
    edit(
        (folder := copy_of(DDP)) / "random_states_1.pkl", torch_cuda_manual_seed=states
    )
    rng.check(state := contents_of(folder).rng(1))
    packed = [each.numpy().tobytes() for each in states]
    assert (state["device_type"], state["device"]) == ("cuda", packed[own])
    assert state.get("gpus", packed[:1]) == packed


class Tally:
    def __init__(self, count):
        self.count = count

    def state_dict(self):
        return {"count": self.count, "seen": {3: torch.full((2,), self.count)}}

    def load_state_dict(self, state):
        self.count = state["count"]
        assert state["seen"][3].tolist() == [self.count] * 2


def gan(seed, **options):
    """Two of everything, and registered objects of every kind."""
    accelerator = make_accelerator("single", gradient_accumulation_steps=2, **options)
    torch.manual_seed(seed)
    models = [nn.Linear(3, 3) for _ in range(3)]
    optimizers = [torch.optim.Adam(model.parameters()) for model in models[:2]]
    schedulers = [
        torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma)
        for optimizer, gamma in zip(optimizers, (0.5, 0.7), strict=True)
    ]
    accelerator.prepare(*models[:2], *optimizers, schedulers[0])
    tallies = [Tally(seed), Tally(seed + 10)]
    accelerator.register_for_checkpointing(
        schedulers[1], tallies[0], models[2], schedulers[0], tallies[1]
    )
    for model, optimizer, scheduler in zip(
        models, optimizers, schedulers, strict=False
    ):
        for _ in range(2 - seed):
            model(torch.randn(3)).sum().backward()
            optimizer.step()
            scheduler.step()
    accelerator.step = 4 + 2 * seed
    return accelerator, [*models, *optimizers, *schedulers, *tallies]


@pytest.mark.parametrize("safe", [True, False])
def test_several_models_and_registered_objects_load_as_by_load_state(tmp_path, safe):
    gan(0)[0].save_state(tmp_path / "saved", safe_serialization=safe)
    found = []
    for is_ours in (False, True):
        accelerator, objects = gan(1)
        if is_ours:
            assert unusual(load(accelerator, tmp_path / "saved").notes) == []
        else:
            accelerator.load_state(tmp_path / "saved")
        states = [each.state_dict() for each in objects]
        found.append((states, accelerator.step, torch.rand(2)))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_model_that_a_hook_saved_in_a_folder_is_found(tmp_path):
    def hook(models, weights, folder):
        (tmp_path / "saved" / "unet").mkdir()
        torch.save(weights.pop(), f"{folder}/unet/diffusion_pytorch_model.bin")

    run = Run(Recipe("single"), 0)
    run.train(0, 1)
    run.accelerator.register_save_state_pre_hook(hook)
    run.save_state(tmp_path / "saved")
    wanted, run = run.gather(), Run(Recipe("single"), 1)
    load(run.accelerator, tmp_path / "saved")
    assert_same(run.gather(), wanted)


def test_an_optimizer_from_another_save_is_noted(tmp_path):
    run = Run(Recipe("single"), 0)
    for step in (1, 2):
        run.train(step - 1, step)
        run.save_state(tmp_path / str(step))
    shutil.copy(tmp_path / "1" / "optimizer.bin", tmp_path / "2")
    (note,) = unusual(load(run.accelerator, tmp_path / "2").notes)[:1]
    assert "may be from two different saves" in note


def test_the_state_of_a_loader_is_named_as_unused(tmp_path):
    run = Run(Recipe("single"), 0, stateful_loader=True)
    run.save_state(tmp_path / "saved")
    notes = load(run.accelerator, tmp_path / "saved").notes
    assert any("dl_state_dict.bin was not used" in note for note in notes)
