"""inspect, verify, diff and export take other tools' checkpoints. ls and gc do not."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from asyncckpt import AsyncCheckpointer, DamagedCheckpointError, open_checkpoint
from asyncckpt.storage import Location, Storage
from tests.cli.conftest import cli
from tests.faults.job import contents_of, on_rank_0
from tests.foreign.test_copy import flip
from tests.foreign.test_fitting import Job
from tests.support import strategies
from tests.support.ranks import run_ranks

RECIPES = {"zero2": "bf16", "zero3": "no", "fsdp2": "no", "ddp": "no"}
RANK_1 = "pytorch_model/zero_pp_rank_1_mp_rank_00_optim_states.pt"


def write_both(root):
    """Do all that needs ranks. Each job is saved by accelerate and by us."""
    from deepspeed.utils import zero_to_fp32

    for name, precision in RECIPES.items():
        *job, loader = strategies.build(name, precision=precision, freeze=True)
        for batch in list(loader)[:2]:
            strategies.train_step(*job, batch)
        job[0].save_state(root / name / "theirs")
        with AsyncCheckpointer(job[0], root / name / "ours") as checkpointer:
            checkpointer.save(2)
        if "zero" in name and job[0].is_main_process:
            read = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint
            weights = {
                k: v.float().clone() if v.is_floating_point() else v
                for k, v in read(root / name / "theirs").items()
            }
            save_file(weights, root / name / "fp32.safetensors")
    theirs, copy = root / "zero2/theirs", root / "copy"
    assert on_rank_0(lambda: cli("copy", theirs, copy).code) == 0
    resumed = [resume(path, root / "unused") for path in (theirs, copy)]
    torch.save(resumed, root / f"resumed-{job[0].process_index}.pt")


def resume(path, run):
    *job, loader = strategies.build("fsdp2", seed=4, freeze=True)
    with AsyncCheckpointer(job[0], run) as checkpointer:
        step = checkpointer.load(path).step
    # Dropout makes the losses depend on each rank's random state.
    losses = [strategies.train_step(*job, loader.dataset[n][None]) for n in range(3)]
    return step, losses, job[3].get_last_lr()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("tools")
    run_ranks(2, write_both, root)
    return root


@pytest.fixture
def zero3(root, tmp_path):
    return shutil.copytree(root / "zero3/theirs", tmp_path / "theirs")


@pytest.fixture
def parent(tmp_path):
    """A folder of numbered files, each with a CRC that covers more than its tensor."""
    (tmp_path / "old").mkdir()
    for step in (9, 10):
        flat = torch.full((3 << 18,), float(step))
        weights = {"a.weight": flat[:500], "b.weight": flat[500:1000]}
        torch.save({"model": weights, "step": step}, tmp_path / f"old/step-{step}.pt")
    return tmp_path / "old"


def differences(*arguments):
    found = cli("diff", *arguments, "--json").json["differences"]
    return {each["name"]: each["detail"] for each in found}


def test_each_rank_goes_on_from_a_copy_as_from_the_original(root):
    first, second = (torch.load(root / f"resumed-{rank}.pt") for rank in range(2))
    assert first[0] == first[1] != second[0] == second[1]


def test_inspect_names_the_tool_and_invents_nothing(root, tmp_path):
    report = cli("inspect", root / "zero2/theirs", "--json").json
    assert "ZeRO-2" in report["tool"]
    assert (report["step"], report["world_size"]) == (2, 2)
    assert [report[key] for key in ("time", "lineage", "serial")] == [None] * 3
    assert "1970" not in cli("inspect", root / "zero2/theirs", "--tensors").out
    assert cli("inspect", root / "zero2/ours", "--json").json["tool"] is None
    cli("copy", root / "zero2/theirs", tmp_path)
    assert cli("inspect", tmp_path, "--json").json["tool"] == report["tool"]


def test_inspect_shows_the_readers_notes_and_a_copy_keeps_them(tmp_path):
    (tmp_path / "hub").mkdir()
    save_file({"a.weight": torch.ones(1)}, tmp_path / "hub/model.safetensors")
    (tmp_path / "hub/model.safetensors.index.json").write_text("{}")
    assert "not the shards" in cli("copy", tmp_path / "hub", tmp_path / "run").err
    for place in ("hub", "run"):
        assert "not the shards" in cli("inspect", tmp_path / place).out
        assert open_checkpoint(tmp_path / place).notes == ()


_COMMANDS = """
import sys
from asyncckpt.cli.app import app
root, out = sys.argv[1:]
for name in ("zero3", "fsdp2", "ddp"):
    for words in (["inspect"], ["export", f"{out}/{name}"]):
        words.insert(1, f"{root}/{name}/theirs")
        assert app(words, standalone_mode=False) == 0, words
        assert not {"torch", "deepspeed"} & sys.modules.keys(), words
"""


def test_they_need_neither_torch_nor_the_tool(root, tmp_path):
    subprocess.run([sys.executable, "-c", _COMMANDS, root, tmp_path], check=True)


@pytest.mark.parametrize("command", ["inspect", "verify"])
@pytest.mark.parametrize("size", [None, 5000])
def test_a_missing_or_cut_file_is_named(zero3, command, size):
    data = (zero3 / RANK_1).read_bytes()
    (zero3 / RANK_1).write_bytes(data[:size]) if size else (zero3 / RANK_1).unlink()
    outcome = cli(command, zero3)
    assert (outcome.code, RANK_1 in outcome.err) == (1, True)


def test_verify_checks_each_one_in_a_parent_folder(parent):
    flip(parent / "step-9.pt")
    outcome = cli("verify", parent, "--json")
    states = [(each["step"], each["state"]) for each in outcome.json]
    assert (outcome.code, states) == (1, [(9, "damaged"), (10, "sound")])
    assert cli("verify", parent, "--step", 10).code == 0
    assert cli("verify", parent, "--step", 11).code == 3
    with pytest.raises(DamagedCheckpointError, match="does not match its CRC"):
        open_checkpoint(parent, 9).verify()
    cli("copy", parent, parent / "async-checkpoints")
    assert "Did you mean" in cli("verify", parent).err


def test_verify_finds_nan_and_says_what_it_cannot_check(tmp_path):
    save_file({"a.weight": torch.tensor([1, torch.nan])}, tmp_path / "w.safetensors")
    (found,) = cli("verify", tmp_path / "w.safetensors", "--json").json
    assert (found["state"], found["non_finite"]) == (
        "non-finite",
        {"model/a.weight": 1},
    )
    assert "no checksum" in found["notes"][0]


def test_ls_and_gc_point_elsewhere_and_delete_nothing(zero3, parent):
    for place in (zero3, parent, parent / "step-9.pt"):
        before = contents_of(parent.parent)
        for words in (["ls"], ["gc", "--delete", "--job-ended"]):
            outcome = cli(*words, place)
            assert "`asyncckpt copy` turns it" in outcome.out + outcome.err
        assert contents_of(parent.parent) == before


@pytest.mark.parametrize("name", RECIPES)
def test_diff_finds_the_same_state_equal(root, tmp_path, name):
    theirs = root / name / "theirs"
    report = cli("diff", theirs, root / name / "ours", "--json").json
    assert (report["differences"], report["compared"] > 70) == ([], True)
    assert "model/tokens_seen" in report["not_compared"][-1]
    cli("copy", theirs, tmp_path)
    report = cli("diff", tmp_path, theirs, "--json").json
    assert (report["differences"], report["not_compared"]) == ([], [])


def test_diff_sees_past_forms_to_what_differs(tmp_path):
    job, old = Job(0).train(0, 3), tmp_path / "old.pt"
    with AsyncCheckpointer(job, tmp_path / "run") as checkpointer:
        checkpointer.save(3)
    state = job.state()
    state["model"] = {f"module.{key}": value for key, value in state["model"].items()}
    for each in state["optimizer"]["state"].values():
        each["step"] = int(each["step"])
    groups = state["optimizer"]["param_groups"]
    for group in groups:
        group["betas"] = list(group["betas"])
        del group["foreach"]
    torch.save(state, old)
    assert differences(old, tmp_path / "run") == {}
    outcome = cli("diff", old, tmp_path / "run", "--only=model", "--only=optimizer")
    assert (outcome.code, "bit for bit" in outcome.out) == (0, False)
    assert "Not compared: optimizer's foreach" in outcome.out

    state["optimizer"]["state"][0]["exp_avg"][0, 0] += 1
    state["optimizer"]["state"][1]["step"] += 1
    state["model"]["module.pos.weight"][0] += 1
    state["scheduler"]["milestones"][7] = 1
    groups[1]["lr"] = 5
    torch.save(state, old)
    assert differences(old, tmp_path / "run") == {
        "model/pos.weight": "13 of 91 values",
        "optimizer/model/embed.weight/exp_avg": "1 of 689 values",
        "optimizer/model/pos.weight/step": "int64 to float32, 1 of 1 values",
        "optimizer": "Python values: lr",
        "scheduler": "Python values: milestones",
    }


def test_diff_finds_a_tied_weights_moments_under_either_name(tmp_path):
    tied = torch.ones(3)
    for name, moment in (("a", 1.0), ("b", 2.0)):
        optimizer = {
            "state": {f"{name}.w": {"exp_avg": torch.tensor([0, 0, moment])}},
            "param_groups": [{"params": [f"{name}.w"], "lr": 1}],
        }
        state = {"model": {"a.w": tied, "b.w": tied}, "optimizer": optimizer}
        torch.save(state, tmp_path / name)
    assert differences(tmp_path / "a", tmp_path / "b") == {
        "optimizer/model/a.w/exp_avg": "1 of 3 values"
    }


def test_diff_takes_steps_of_a_parent_folder_and_tells_damage_apart(parent):
    assert len(differences(parent, "--step", 9)) == 2
    assert cli("diff", parent).code == 2
    flip(parent / "step-9.pt", at=3000)
    assert "CRC" in cli("diff", parent, "--step", 9, "--only", "model").err


@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_export_equals_zero_to_fp32(root, tmp_path, name):
    outcome = cli(
        "export", root / name / "theirs", tmp_path, "--dtype=float32", "--json"
    )
    found = load_file(tmp_path / "model.safetensors")
    assert outcome.json["notes"] == []
    wanted = load_file(root / name / "fp32.safetensors")
    wanted["tokens_seen"] = wanted["tokens_seen"].long()  # DeepSpeed 0.18 casts it.
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("is_local", [True, False])
def test_a_failed_crc_publishes_nothing_and_keeps_the_old_export(
    parent, tmp_path, minio, is_local
):
    url = str(tmp_path / "out") if is_local else minio.fresh_url()
    storage = Storage(Location.parse(url), minio.options)
    flags = ["--max-shard-size=2000", "--storage-options", json.dumps(minio.options)]
    flip(parent / "step-10.pt")
    outcome = cli("export", parent, url, *flags)
    assert (outcome.code, "CRC" in outcome.err, storage.list()) == (1, True, [])
    assert cli("export", parent, url, "--step=9", *flags).code == 0
    before = {e.name: storage.read(e.name, 1 << 20) for e in storage.list()}
    assert cli("export", parent, url, "--overwrite", *flags).code == 1
    assert {e.name: storage.read(e.name, 1 << 20) for e in storage.list()} == before
    assert len(before) == 3


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("theirs", "theirs/fp32", ""),
        ("theirs/pytorch_model", "theirs", ""),
        ("theirs", "theirs", "is the checkpoint or a part"),
        ("theirs", "theirs/pytorch_model", "is the checkpoint or a part"),
        ("old/step-9.pt", "old", ""),
        ("hub", "hub/bf16", ""),
        ("hub", "hub", "is the checkpoint or a part"),
        ("hub/model.safetensors", "hub", "may need that"),
    ],
)
def test_export_changes_no_file_of_its_source(
    zero3, parent, tmp_path, source, target, message
):
    (tmp_path / "hub").mkdir()
    save_file({"a.weight": torch.ones(1)}, tmp_path / "hub/model.safetensors")
    before = contents_of(tmp_path)
    for _ in range(2):
        outcome = cli("export", tmp_path / source, tmp_path / target, "--overwrite")
        assert (outcome.code, message in outcome.err) == (2 if message else 0, True)
    assert contents_of(tmp_path).items() >= before.items()
    assert (contents_of(tmp_path) == before) == bool(message)


def test_an_export_says_what_a_training_checkpoint_cannot_give(root, tmp_path):
    source = root / "zero2/theirs"
    done = cli("export", source, tmp_path, "--original-format")
    assert (done.code, "no record of that format" in done.err) == (4, True)
    (tmp_path / "config.json").write_text("{}")
    assert not cli("export", source, tmp_path, "--json").json["notes"]
    (note,) = cli("export", source, tmp_path, "--overwrite", "--json").json["notes"]
    assert "config.json of the model that was" in note


def test_a_prompt_adapter_is_exported_as_it_was(tmp_path):
    weights = {"prompt_embeddings": torch.rand(2, 3)}
    save_file(weights, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "PROMPT_TUNING"}')
    outcome = cli("export", tmp_path, tmp_path / "out", "--json")
    assert "no checksum" in outcome.json["notes"][0]
    found = load_file(tmp_path / "out/adapter_model.safetensors")
    torch.testing.assert_close(found, weights, rtol=0, atol=0)
