"""Trainer's ``checkpoint-N`` loads into a loop of the user's own, in any layout."""

import json
import pickle
import shutil

import pytest
import torch
import transformers

from asyncckpt import AsyncCheckpointer, DamagedCheckpointError, open_checkpoint
from asyncckpt.load.sources import accelerate
from asyncckpt.load.sources.files import Files
from asyncckpt.storage import Location, Storage
from tests.foreign.accelerate_runs import Recipe, Run, assert_same, gather, on_the_cpu
from tests.integrations import trainers
from tests.support import moe
from tests.support.ranks import run_ranks

STEPS, WARMUP = 2, 10
MODELS = {"gpt2": trainers.gpt2, "lora": trainers.lora}
DDP, LORA = (Recipe("ddp"), "gpt2"), (Recipe("ddp"), "lora")
SHARDED, ZERO = (Recipe("fsdp2"), "gpt2"), (Recipe("zero3", "bf16"), "gpt2")
WRITERS = [DDP, LORA, SHARDED, ZERO]
RECIPES = [
    *map(Recipe, ("ddp", "fsdp1", "fsdp2", "zero2")),
    *(Recipe(strategy, is_full=True) for strategy in ("fsdp1", "fsdp2")),
    Recipe("zero3", "bf16"),
]

pytestmark = pytest.mark.usefixtures("own_accelerate")


def train(folder, recipe, make_model, **arguments):
    if recipe.strategy.startswith("fsdp"):
        arguments["fsdp_config"] = {
            "version": int(recipe.strategy[-1]),
            "sync_module_states": False,
            "state_dict_type": f"{'FULL' if recipe.is_full else 'SHARDED'}_STATE_DICT",
        }
    if recipe.precision == "bf16":
        arguments |= {"bf16": True, "use_cpu": True}
    trainer = trainers.make_trainer(
        folder,
        plain=True,
        strategy=recipe.strategy,
        make_model=make_model,
        max_steps=STEPS,
        warmup_steps=WARMUP,
        lr_scheduler_type="constant_with_warmup",
        adam_beta2=0.95,
        **arguments,
    )
    with on_the_cpu():
        trainer.train()
    parts = trainer.model_wrapped, trainer.optimizer, trainer.lr_scheduler
    return gather(trainer.accelerator, *parts)


def folder_of(root, writer):
    return root / f"{writer[0]}-{writer[1]}"


def write(root, writers):
    return {w: train(folder_of(root, w), w[0], MODELS[w[1]]) for w in writers}


def written(root, writers):
    expected = run_ranks(2, write, root, writers, timeout=280)[0]
    (root / "expected").write_bytes(pickle.dumps(expected))
    return root


def loop(recipe, make_model):
    def with_the_same_base():
        torch.manual_seed(0)
        model = make_model()
        with torch.no_grad():
            for param in (p for p in model.parameters() if p.requires_grad):
                param.add_(1)
        return model

    return Run(
        recipe,
        1,
        make_model=with_the_same_base,
        make_optimizer=trainers_optimizer,
        make_scheduler=lambda o: transformers.get_constant_schedule_with_warmup(
            o, WARMUP
        ),
    )


def trainers_optimizer(model):
    trainable = [p for p in model.parameters() if p.requires_grad]
    groups = (
        [p for p in trainable if (p.ndim > 1) == decays] for decays in (True, False)
    )
    return torch.optim.AdamW([{"params": group} for group in groups if group])


def go_on(root, pairs):
    expected = pickle.loads((root / "expected").read_bytes())
    for writer, target in pairs:
        run, label = loop(target, MODELS[writer[1]]), f"{writer} into {target}"
        checkpointer = AsyncCheckpointer(run.accelerator, root / "run")
        checkpoint = checkpointer.load(folder_of(root, writer))
        assert (checkpoint.step, checkpoint.world_size) == (STEPS, 2), label
        assert not any("two different" in note for note in checkpoint.notes), label
        before, wanted = run.gather(), expected[writer]
        if writer[1] == "lora":  # The base is not saved, and ZeRO had rounded it.
            wanted = wanted | {n: t for n, t in before.items() if is_frozen(n)}
        assert_same(before, wanted, label)
        batch = transformers.default_data_collator(trainers.samples(2))
        run.accelerator.backward(run.model(**batch).loss)
        run.optimizer.step()
        after = run.gather()
        assert {int(after[n]) for n in after if n.endswith("/step")} == {STEPS + 1}


def is_frozen(name):
    return name.startswith("base_model.") and "lora_" not in name


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return written(tmp_path_factory.mktemp("trainer"), WRITERS)


@pytest.fixture
def copy_of(root, tmp_path):
    name = f"checkpoint-{STEPS}"
    return lambda writer: shutil.copytree(
        folder_of(root, writer) / name, tmp_path / name
    )


def test_one_process_goes_on_from_every_strategy(root):
    go_on(root, [(writer, Recipe("single")) for writer in WRITERS])


def test_three_ranks_go_on_under_another_strategy(root):
    run_ranks(3, go_on, root, [(DDP, Recipe("zero2"))])


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("model", MODELS)
def test_every_strategy_loads_into_every_other(tmp_path, model):
    writers = [(recipe, model) for recipe in RECIPES]
    written(tmp_path, writers)
    for ranks, target in [(0, "single"), (3, "fsdp1"), (3, "fsdp2"), (3, "zero3")]:
        pairs = [(writer, Recipe(target)) for writer in writers]
        run_ranks(ranks, go_on, tmp_path, pairs, timeout=280)


def test_experts_are_fused_again_under_an_optimizer_that_had_them_fused(tmp_path):
    def make_model():
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")

    moe.save_qwen3_moe(tmp_path / "base")
    wanted = train(tmp_path / "old", Recipe("ddp"), make_model)
    run = loop(Recipe("single"), make_model)
    AsyncCheckpointer(run.accelerator, tmp_path / "run").load(tmp_path / "old")
    assert_same(run.gather(), wanted)


def test_its_progress_and_config_are_kept_and_its_arguments_never_opened(copy_of):
    for writer in (DDP, ZERO):
        folder = copy_of(writer)
        (folder / "training_args.bin").write_bytes(b"damaged")
        progress = json.loads((folder / "trainer_state.json").read_text())
        progress["log_history"][0]["loss"] = float("inf")
        (folder / "trainer_state.json").write_text(json.dumps(progress))
        contents = accelerate.read(Files(Storage(Location.parse(folder))))
        assert contents.state["trainer_state"] == progress
        assert contents.exports["model"]["config"]["model_type"] == "gpt2"
        shutil.rmtree(folder)


def test_save_only_model_loads_the_weights_and_says_so(tmp_path):
    wanted = train(tmp_path / "old", Recipe("ddp"), trainers.gpt2, save_only_model=True)
    run = loop(Recipe("single"), trainers.gpt2)
    loaded = AsyncCheckpointer(run.accelerator, tmp_path / "run").load(tmp_path / "old")
    assert loaded.step == STEPS
    assert any("optimizer" in note for note in loaded.notes)
    assert all(p.equal(wanted[name]) for name, p in run.model.named_parameters())


def test_an_output_dir_means_its_newest_checkpoint_and_not_its_final_model(copy_of):
    folder = copy_of(DDP)
    for name in ("trainer_state.json", "model.safetensors", "training_args.bin"):
        shutil.copy(folder / name, folder.parent)
    assert any("exp_avg" in name for name in open_checkpoint(folder.parent).names())


@pytest.mark.parametrize(
    ("writer", "name"),
    [
        (DDP, "optimizer.pt"),
        (DDP, "scheduler.pt"),
        (DDP, "trainer_state.json"),
        (DDP, "model.safetensors"),
        (DDP, "rng_state_0.pth"),
        (LORA, "adapter_model.safetensors"),
        (SHARDED, "optimizer_0"),
        (SHARDED, "pytorch_model_fsdp_0"),
        (ZERO, "scheduler.pt"),
        (ZERO, f"global_step{STEPS}"),
    ],
)
def test_a_missing_file_is_named_and_nothing_changes(copy_of, tmp_path, writer, name):
    path = copy_of(writer) / name
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    run = loop(Recipe("single"), MODELS[writer[1]])
    before = run.gather()
    with pytest.raises(DamagedCheckpointError, match=f"{name} is missing"):
        AsyncCheckpointer(run.accelerator, tmp_path / "run").load(path.parent)
    assert_same(run.gather(), before)


def test_files_of_two_saves_are_refused_if_proven_and_else_noted(tmp_path):
    train(tmp_path / "old", Recipe("ddp"), trainers.gpt2, save_steps=1)
    run = loop(Recipe("single"), trainers.gpt2)
    checkpointer = AsyncCheckpointer(run.accelerator, tmp_path / "run")
    earlier, later = (tmp_path / "old" / f"checkpoint-{step}" for step in (1, 2))
    assert not any("saves" in note for note in checkpointer.load(later).notes)
    shutil.copy(earlier / "optimizer.pt", later)
    with pytest.raises(DamagedCheckpointError, match=r"scheduler\.pt are from two"):
        checkpointer.load(later)
    shutil.copy(earlier / "scheduler.pt", later)
    note = "optimizer.pt is at step 1 and trainer_state.json at step 2. They may be"
    assert any(note in each for each in checkpointer.load(later).notes)


@pytest.mark.parametrize(
    "text", ['{"global_step": 2', '{"global_step": "2"}', "[]", "[" * 200 + "]" * 200]
)
def test_a_malformed_trainer_state_is_refused(copy_of, text):
    ((folder := copy_of(DDP)) / "trainer_state.json").write_text(text)
    with pytest.raises(
        DamagedCheckpointError, match=r"trainer_state\.json (is|has no)"
    ):
        open_checkpoint(folder)
