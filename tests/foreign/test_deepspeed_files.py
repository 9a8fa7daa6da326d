"""Kept checkpoints of the oldest and the newest DeepSpeed, whole and damaged."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from asyncckpt import (
    AsyncCheckpointer,
    DamagedCheckpointError,
    NewerFormatError,
    UnsupportedStateError,
    open_checkpoint,
)
from asyncckpt.format.regions import Region
from asyncckpt.load.sources import deepspeed
from asyncckpt.load.sources.archives import small_bytes
from asyncckpt.load.sources.files import Files
from asyncckpt.storage import Location, Storage
from tests.foreign.deepspeed_runs import TAG, assert_holds, edit, read_all
from tests.foreign.fixtures.deepspeed.write import Model, adamw, decay

FIXTURES = Path(__file__).parent / "fixtures" / "deepspeed"
NEWEST, OLDEST = FIXTURES / "0.20.3", FIXTURES / "0.18.6"
ALL = [f"{version.name}/zero{stage}" for version in (OLDEST, NEWEST) for stage in "023"]
MODEL = "mp_rank_00_model_states.pt"
# ZeRO-2 ran in fp16, and ZeRO-3 in bf16.
HALF, BRAIN = (
    [f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(4)]
    for prefix in ("", "bf16_")
)
MODELS = [f"zero_pp_rank_{rank}_{MODEL}" for rank in range(4)]
FILES = [
    *(("zero2", name) for name in (MODEL, *HALF[:2])),
    *(("zero3", name) for name in (*MODELS[:2], *BRAIN[:2])),
]


@pytest.fixture
def copy_of(tmp_path):
    return lambda name, to=TAG: shutil.copytree(NEWEST / name / TAG, tmp_path / to)


def load(path, **options):
    """Load into plain torch. If that fails, nothing may have changed."""
    model = Model()
    optimizer = adamw(model)
    scheduler = decay(optimizer)
    before = {name: each.clone() for name, each in model.state_dict().items()}
    live = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    with AsyncCheckpointer(live, f"memory://{os.urandom(8).hex()}") as checkpointer:
        try:
            return checkpointer.load(path, **options), model, optimizer, scheduler
        except Exception:
            torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
            assert not optimizer.state
            raise


@pytest.mark.parametrize("name", ALL)
def test_a_kept_checkpoint_loads_as_the_engine_gathered_it(name):
    loaded, model, optimizer, scheduler = load(FIXTURES / name)
    found = dict(model.named_parameters())
    for key, param in model.named_parameters():
        found |= {f"{key}/{k}": v for k, v in optimizer.state.get(param, {}).items()}
    expected = load_file(FIXTURES / name / "expected.safetensors")
    assert found.keys() == expected.keys()
    assert_holds(found, expected)
    assert (loaded.step, loaded.metadata) == (3, {"epoch": 7})
    assert (model.calls, scheduler.last_epoch) == (3, 3)
    options = [(each["lr"], each["weight_decay"]) for each in optimizer.param_groups]
    assert options == [(0.1 / 8, 0.01), (0.1 / 8, 0.0)]


def test_deepspeed_need_not_be_installed(tmp_path):
    program = f"""
import sys
sys.modules["deepspeed"] = None
import asyncckpt
for number, name in enumerate({ALL}):
    source, target = f"{FIXTURES}/{{name}}", f"{tmp_path}/{{number}}"
    asyncckpt.export(source, target, dtype="float32")
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=200)
    for number, name in enumerate(ALL):
        expected = load_file(FIXTURES / name / "expected.safetensors")
        weights = {key: each for key, each in expected.items() if "/" not in key}
        assert_holds(load_file(tmp_path / str(number) / "model.safetensors"), weights)


def test_a_bucket_is_read_like_a_folder(minio):
    url, source = minio.fresh_url(), NEWEST / "zero3"
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    client = minio.client()
    for path in filter(Path.is_file, source.rglob("*")):
        key = f"{prefix}/{path.relative_to(source)}"
        client.put_object(Bucket=bucket, Key=key, Body=path.read_bytes())
    found = read_all(url, storage_options=minio.options)
    assert_holds(found, load_file(source / "expected.safetensors"))


@pytest.mark.parametrize(("name", "file"), FILES)
def test_a_missing_file_is_named_at_once(copy_of, name, file):
    folder = copy_of(name)
    (folder / file).unlink()
    with pytest.raises(DamagedCheckpointError, match=f"{file} is missing"):
        open_checkpoint(folder)


@pytest.mark.parametrize("kept", [0, 0.5, 0.999])
@pytest.mark.parametrize(("name", "file"), [("zero0", MODEL), *FILES])
def test_a_cut_file_is_named(copy_of, name, file, kept):
    path = copy_of(name) / file
    os.truncate(path, int(path.stat().st_size * kept))
    with pytest.raises(DamagedCheckpointError, match=file):
        load(path.parent)


@pytest.mark.parametrize("other", ["0.20.3/{}/global_step2", f"0.18.6/{{}}/{TAG}"])
@pytest.mark.parametrize(("name", "file"), FILES)
def test_a_file_of_another_save_is_named(copy_of, name, file, other):
    folder = copy_of(name)
    shutil.copy(FIXTURES / other.format(name) / file, folder)
    with pytest.raises(DamagedCheckpointError, match="different saves") as raised:
        load(folder)
    assert file in str(raised.value)


def test_masters_of_another_run_at_the_same_step_are_named(copy_of):
    def perturb(saved):
        for master in saved["optimizer_state_dict"]["single_partition_of_fp32_groups"]:
            master.data += 0.01

    folder = copy_of("zero2")
    edit(folder, HALF[1], perturb)
    with pytest.raises(DamagedCheckpointError, match=f"{HALF[1]}.* do not round"):
        load(folder)


def test_one_weight_that_the_forward_pass_changed_is_no_damage(copy_of):
    folder = copy_of("zero2")
    edit(folder, MODEL, lambda saved: saved["module"]["embed.weight"].mul_(0.5))
    assert_holds(read_all(folder), load_file(NEWEST / "zero2/expected.safetensors"))


@pytest.mark.parametrize(
    ("tag", "has_scheduler"), [(TAG, False), ("last", True), ("last", False)]
)
def test_all_model_files_of_another_step(copy_of, tag, has_scheduler):
    """Unequal counts alone are no proof: a run may once have loaded only weights."""
    folder = copy_of("zero3", tag)
    for file in MODELS[:2]:
        shutil.copy(NEWEST / "zero3" / "global_step2" / file, folder)
    evidence = "different saves: the optimizer has made 3 updates, and the engine 2"
    if not has_scheduler:
        edit(folder, f"*{MODEL}", lambda saved: saved.update(lr_scheduler=None))
    if tag == TAG or has_scheduler:
        with pytest.raises(DamagedCheckpointError, match=evidence):
            load(folder)
    else:
        loaded, *_ = load(folder, only=["model", "optimizer"])
        assert any(evidence in note for note in loaded.notes)


@pytest.mark.parametrize(
    ("name", "origin", "stale"),
    [
        ("zero2", f"zero2/{TAG}/{HALF[1]}", HALF[2]),
        ("zero2", f"zero3/{TAG}/{BRAIN[0]}", BRAIN[0]),
        ("zero2", f"zero3/{TAG}/{MODELS[0]}", MODELS[0]),
        ("zero3", f"zero3/{TAG}/{BRAIN[1]}", BRAIN[3]),
        ("zero3", f"zero3/{TAG}/{MODELS[1]}", MODELS[2]),
        ("zero0", f"zero2/{TAG}/{HALF[0]}", HALF[0]),
    ],
)
def test_a_file_that_an_earlier_save_left_is_named(copy_of, name, origin, stale):
    folder = copy_of(name)
    shutil.copy(NEWEST / origin, folder / stale)
    with pytest.raises(DamagedCheckpointError, match=stale):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("version", "entries", "error", "message"),
    [
        ("0.99.0+abc", {}, None, None),
        ("0.99.0", {"permutation": [1]}, NewerFormatError, "0.99.0.*permutation"),
        ("1.0.0", {}, NewerFormatError, "1.0.0"),
        ("nightly", {}, NewerFormatError, "nightly"),
        ("0.5.10", {}, UnsupportedStateError, "before 0.6"),
        (None, {}, UnsupportedStateError, "before 0.6"),
    ],
)
def test_another_version_is_read_only_if_all_is_familiar(
    copy_of, version, entries, error, message
):
    folder = copy_of("zero2")
    edit(folder, "*.pt", lambda saved: saved.update(ds_version=version))
    edit(folder, "zero*", lambda saved: saved["optimizer_state_dict"].update(entries))
    if error:
        with pytest.raises(error, match=message):
            open_checkpoint(folder)
    else:
        assert_holds(read_all(folder), load_file(NEWEST / "zero2/expected.safetensors"))


def test_weights_in_an_order_that_their_memory_denies_are_refused(copy_of):
    def swap(saved):
        first, *rest = saved["param_shapes"][0].items()
        saved["param_shapes"][0] = dict([first, *reversed(rest)])

    folder = copy_of("zero2")
    edit(folder, MODEL, swap)
    with pytest.raises(DamagedCheckpointError, match="order the weights differently"):
        open_checkpoint(folder)


def test_buffers_that_differed_between_ranks_get_a_note(copy_of):
    folder = copy_of("zero3")
    assert not any("calls" in note for note in load(folder)[0].notes)
    edit(folder, MODELS[1], lambda saved: saved["module"]["calls"].add_(1))
    assert any("different values of calls" in note for note in load(folder)[0].notes)


@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_the_configuration_may_be_just_a_path(copy_of, name):
    folder = copy_of(name)
    edit(folder, "*.pt", lambda saved: saved.update(ds_config="ds_config.json"))
    assert_holds(read_all(folder), load_file(NEWEST / name / "expected.safetensors"))


def test_offload_to_nvme_is_refused(copy_of):
    folder = copy_of("zero3")
    (folder / "offloaded_tensors" / "rank0").mkdir(parents=True)
    with pytest.raises(UnsupportedStateError, match=r"NVMe.*load_checkpoint"):
        open_checkpoint(folder)


def test_moments_of_only_some_weights_are_not_passed_off_as_all(copy_of):
    def forget(saved):
        del saved["optimizer_state_dict"]["optimizer_state_dict"]["state"][1]

    folder = copy_of("zero3")
    edit(folder, "*optim_states.pt", forget)
    assert not any("/" in name for name in read_all(folder))
    loaded, *_ = load(folder, strict=False)
    assert any("partial offload" in note for note in loaded.notes)


def test_a_weight_that_zero_3_did_not_save_is_missing_and_never_empty(copy_of):
    def forget(saved):
        saved.update(frozen_param_shapes={}, frozen_param_fragments={})

    folder = copy_of("zero3")
    edit(folder, f"*{MODEL}", forget)
    assert "up.bias" not in read_all(folder)
    loaded, *_ = load(folder, strict=False)
    assert any(note.startswith("It lacks up.bias") for note in loaded.notes)


@pytest.mark.parametrize(
    "key", ["param_shapes", "module", "shared_params", "dp_world_size"]
)
@pytest.mark.parametrize("value", [-1, "text", [[]], [{"embed.weight": (1 << 62, 4)}]])
def test_a_malformed_entry_is_named(copy_of, key, value):
    folder = copy_of("zero2")
    edit(folder, MODEL, lambda saved: saved.update({key: value}))
    with pytest.raises(DamagedCheckpointError, match=MODEL):
        open_checkpoint(folder)


def test_a_share_of_a_thousand_ranks_opens_only_its_own_files(tmp_path):
    ranks, needed = 1024, (0, 6, 7, 1023)
    shapes = {f"w{number}": (2 * ranks, 2) for number in range(20)}
    model = {
        "module": dict.fromkeys(shapes, torch.empty(0)),
        "param_shapes": [shapes],
        "global_steps": 0,
        "dp_world_size": ranks,
        "ds_version": "0.20.3",
    }
    for rank in range(ranks):
        own = tmp_path / f"zero_pp_rank_{rank}_{MODEL}"
        optimizer = tmp_path / HALF[0].replace("rank_0_", f"rank_{rank}_")
        own.touch()
        optimizer.write_bytes(bytes(4 * 4 * len(shapes)))  # unreadable
        if rank in needed:
            wrapper = {
                "partition_count": ranks,
                "fp32_flat_groups": [torch.arange(80.0) + 100 * rank],
                "optimizer_state_dict": {
                    "state": {},
                    "param_groups": [{"params": [0]}],
                },
            }
            torch.save(model, own)
            torch.save(
                {"optimizer_state_dict": wrapper, "ds_version": "0.20.3"}, optimizer
            )
    storage = Storage(Location.parse(tmp_path))
    weight = deepspeed.read(Files(storage)).state["model"]["w3"]
    parts = weight.parts(Region((12, 0), (4, 2), 0, 8))
    data = b"".join(small_bytes(storage, part.locate()) for part in parts)
    found = torch.frombuffer(bytearray(data), dtype=torch.float32).tolist()
    assert found == [612, 613, 614, 615, 712, 713, 714, 715]
    with pytest.raises(DamagedCheckpointError, match="zero_pp_rank_8_"):
        next(iter(weight.parts(Region((16, 0), (1, 2), 0, 2)))).locate()
