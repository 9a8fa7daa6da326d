"""The mean of several checkpoints, against the mean of the models' own state dicts."""

import copy
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from asyncckpt import (
    AsyncCheckpointer,
    DamagedCheckpointError,
    MismatchError,
    UnsupportedStateError,
    UsageError,
    export,
)
from asyncckpt.exporting import mean
from asyncckpt.format import hashes
from asyncckpt.load import windows
from asyncckpt.storage import Storage
from tests.cli.conftest import cli
from tests.exporting.helpers import (
    assert_same_files,
    flip_last_byte,
    gpt2,
    logits,
    moe,
    save,
    saved,
    scramble,
    tensors_in,
)
from tests.exporting.test_files import Odd, assert_same
from tests.support.ranks import run_ranks
from tests.support.strategies import TinyLM, build, full_weights, train_step


def mean_of(states, dtype=None):
    """What is not a float is the last one's."""
    return {
        key: (sum(s[key].double() for s in states) / len(states)).to(dtype or t.dtype)
        if t.is_floating_point()
        else t
        for key, t in states[-1].items()
    }


def save_steps(model, run, count=3, change=scramble, **others):
    states, checkpoints = [], []
    with AsyncCheckpointer({"model": model, **others}, run) as checkpointer:
        for step in range(1, count + 1):
            change(model)
            states.append(copy.deepcopy(model.state_dict()))
            checkpoints.append(checkpointer.save(step).result())
    return checkpoints, states


def holding(**tensors):
    """A module whose weights are the tensors with names in ``w``, and else buffers."""
    module = nn.Module()
    for name, tensor in tensors.items():
        is_weight = name.startswith("w")
        held = nn.Parameter(tensor, False) if is_weight else nn.Buffer(tensor)
        setattr(module, name, held)
    return module


def save_each(models, root):
    return [saved(m, root / f"run-{step}", step) for step, m in enumerate(models)]


@pytest.mark.parametrize("window", [44, 1 << 20])
def test_any_module_in_any_order(tmp_path, monkeypatch, caplog, window):
    monkeypatch.setattr(windows, "window_for", lambda *_: window)
    monkeypatch.setattr(mean, "_CHUNK", 100)
    models = [Odd(seed) for seed in range(3)]
    models[2].norm(torch.randn(4, 7))
    models[2].flags = ~models[0].flags
    models[1].conv = models[2].conv  # The newest two agree, and the oldest does not.
    first, second, third = save_each(models, tmp_path)
    export([second.path, third, Path(first.path)], tmp_path / "out")
    assert_same(tensors_in(tmp_path / "out"), mean_of([m.state_dict() for m in models]))
    assert f"they are those of {third.path}: flags." in caplog.text


def test_it_is_rounded_once_and_never_overflows(tmp_path):
    torch.manual_seed(0)
    models = [
        holding(
            w=torch.randn(999).bfloat16(),
            w_large=torch.tensor([3e38 - 1e37 * n]),
            w_complex=torch.randn(5, dtype=torch.complex64),
            w_double=torch.randn(9, dtype=torch.float64),
        )
        for n in range(5)
    ]
    checkpoints, states = save_each(models, tmp_path), [m.state_dict() for m in models]
    for dtype in (None, torch.float32, torch.float64):
        export(checkpoints, tmp_path / "out", dtype=dtype, overwrite=True)
        found, expected = tensors_in(tmp_path / "out"), mean_of(states, dtype)
        expected["w_complex"] = sum(state["w_complex"] for state in states) / 5
        for key in ("w_complex", "w_double"):
            torch.testing.assert_close(found.pop(key), expected.pop(key))
        assert_same(found, expected)


def test_what_all_share_keeps_its_bits(tmp_path):
    torch.manual_seed(0)
    noise = torch.randint(256, (64, 8), dtype=torch.uint8)
    kinds = (torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn)
    same = {f"w{n}": noise.clone().view(dtype) for n, dtype in enumerate(kinds)}
    same["w_nan"] = torch.tensor([0x7F81, -1], dtype=torch.int16).view(torch.bfloat16)
    same["w_packed"] = noise
    # One element of these moves, and the others must not.
    rest = torch.tensor([-0.0, -torch.inf, *torch.rand(99, dtype=torch.float64)])
    moving = {"w_single": rest.float(), "w_double": rest.double() / 3}
    models = [
        holding(
            **same,
            **{k: torch.cat([t, t.new_tensor([n])]) for k, t in moving.items()},
        )
        for n in range(7)
    ]
    export(save_each(models, tmp_path), tmp_path / "out")
    found = tensors_in(tmp_path / "out")
    for key, tensor in (same | moving).items():
        part = found[key][: len(tensor)]
        assert torch.equal(part.view(torch.uint8), tensor.view(torch.uint8)), key
    assert [float(found[key][-1]) for key in moving] == pytest.approx([3, 3])


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("w", torch.float8_e4m3fn),
        ("w", torch.int64),
        ("codes", torch.uint8),
        ("qweight", torch.int32),
    ],
)
def test_quantised_weights_that_differ_are_refused_by_name(tmp_path, name, dtype):
    models = [holding(**{name: torch.full((2, 2), n).to(dtype)}) for n in (1, 3)]
    with pytest.raises(MismatchError, match=f"Cannot average {name} .* have no mean"):
        export(save_each(models, tmp_path), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_values_that_are_packed_into_floats_are_refused(tmp_path):
    files = [tmp_path / f"{n}.safetensors" for n in (1, 2)]
    for file in files:
        packed = torch.rand(4, 1).bfloat16()
        save_file({"a.weight": packed, "a.weight.absmax": torch.ones(1)}, file)
    with pytest.raises(MismatchError, match=r"a\.weight \(bfloat16\)"):
        export(files, tmp_path / "out")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: holding(w=torch.ones(3)), r"w has the shapes \[3\] and \[2\]"),
        (lambda: holding(w=torch.ones(2), b=torch.ones(1)), "only the first has b"),
        (lambda: holding(w=torch.ones(2).char()), "w has the types int8 and float32"),
    ],
)
def test_different_models_are_refused(tmp_path, other, message):
    with pytest.raises(MismatchError, match=message):
        export(save_each([holding(w=torch.ones(2)), other()], tmp_path), tmp_path / "o")


def test_a_weight_that_only_an_older_one_has_is_refused(tmp_path):
    models = [nn.Linear(2, 2), nn.Linear(2, 2, bias=False)]
    with pytest.raises(MismatchError, match="only the second has bias"):
        export(save_each(models, tmp_path), tmp_path / "out")


def test_configs_must_agree_in_what_changes_the_result(tmp_path):
    changes = [{}, {"resid_pdrop": 0.3, "use_cache": False}, {"n_inner": 48}]
    plain, harmless, other = save_each([gpt2(**each) for each in changes], tmp_path)
    export([plain, harmless], tmp_path / "out")
    with pytest.raises(MismatchError, match=r"differ in n_inner \(48 and None\)"):
        export([plain, other], tmp_path / "other")


def test_the_one_without_a_usable_model_is_named(tmp_path):
    good, other = saved(gpt2(), tmp_path / "a", 9), save({"net": Odd()}, tmp_path / "b")
    with pytest.raises(UsageError, match=f"{other.path}: The checkpoint has no model"):
        export([good, other], tmp_path / "out")
    gpt2().save_pretrained(tmp_path / "c")
    (tmp_path / "c/config.json").write_text("{")
    with pytest.raises(UnsupportedStateError, match=f"model of {tmp_path}/c: config"):
        export([good, tmp_path / "c"], tmp_path / "out")


def test_a_checkpoint_counts_once(tmp_path):
    (first, second), _ = save_steps(Odd(), tmp_path / "run", 2)
    copied = cli("copy", first.path, tmp_path / "copies", "--json").json["path"]
    save_file({"w": torch.ones(1)}, file := tmp_path / "model.safetensors")
    for twice in ([second, tmp_path / "run"], [first, second, copied], [file, file]):
        with pytest.raises(UsageError, match="was given twice"):
            export(twice, tmp_path / "out")
    with pytest.raises(UsageError, match="is empty"):
        export([], tmp_path / "out")


@pytest.mark.parametrize("spoilt", [0, 1, 2])
def test_non_finite_weights_are_refused_whoever_saved_them(tmp_path, spoilt):
    models = [nn.Linear(3, 3) for _ in range(3)]
    models[spoilt].bias.data[1] = torch.inf if spoilt else torch.nan
    ours = save_each(models, tmp_path)
    with pytest.raises(MismatchError, match=f"average {ours[spoilt].path}: it has non"):
        export(ours, tmp_path / "out")
    files = [tmp_path / f"ckpt_{n}.pt" for n in range(3)]
    for model, file in zip(models, files, strict=True):
        torch.save(model.state_dict(), file)
    with pytest.raises(MismatchError, match=f"average {files[spoilt]}: its bias has"):
        export(files, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_damage_in_an_older_one_is_found_and_named(tmp_path):
    checkpoints, _ = save_steps(nn.Linear(9, 9), tmp_path / "run")
    flip_last_byte(checkpoints[0])
    with pytest.raises(DamagedCheckpointError) as caught:
        export(checkpoints, tmp_path / "out")
    assert [each.path in str(caught.value) for each in checkpoints] == [1, 0, 0]
    assert not (tmp_path / "out").exists()


def test_three_tools_and_a_tied_weight(tmp_path):
    from transformers import AutoModelForCausalLM

    model = gpt2()
    [ours], states = save_steps(model, tmp_path / "run", 1)
    scramble(model).save_pretrained(tmp_path / "checkpoint-2")
    states.append(copy.deepcopy(model.state_dict()))
    states.append(scramble(model).state_dict())
    torch.save({"model": states[-1], "step": 3}, tmp_path / "loop.pt")  # with no config
    export([ours, tmp_path / "checkpoint-2", tmp_path / "loop.pt"], tmp_path / "out")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_same(loaded.state_dict(), mean_of(states))
    assert "lm_head.weight" not in tensors_in(tmp_path / "out")


def test_the_original_format(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "window_for", lambda *_: 3000)
    model = moe()
    _, states = save_steps(model, tmp_path / "run")
    export(tmp_path / "run", tmp_path / "ours", last=3, original_format=True)
    model.load_state_dict(mean_of(states))
    model.save_pretrained(tmp_path / "theirs")
    assert_same_files(tmp_path / "ours", tmp_path / "theirs")


def test_an_ema(tmp_path):
    from diffusers.training_utils import EMAModel

    model, states = nn.Sequential(nn.Linear(9, 9), nn.Linear(9, 9)), []
    ema = EMAModel(model.parameters(), min_decay=0.5)

    def train(model):
        ema.step(scramble(model).parameters())
        ema.copy_to((shadow := copy.deepcopy(model)).parameters())
        states.append(shadow.state_dict())

    save_steps(model, tmp_path / "run", change=train, ema=ema)
    export(tmp_path / "run", tmp_path / "out", model="ema", last=3)
    assert_same(tensors_in(tmp_path / "out"), mean_of(states))


def lora():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
    return get_peft_model(gpt2(), config)


def test_the_factors_of_one_training_are_averaged_with_a_warning(tmp_path, caplog):
    from peft import PeftModel

    model = lora()
    checkpoints, states = save_steps(model, tmp_path / "run")
    export(checkpoints, tmp_path / "out")
    assert "factors were averaged one by one" in caplog.text
    model.load_state_dict(mean_of(states))
    loaded = PeftModel.from_pretrained(gpt2(), tmp_path / "out")
    assert torch.equal(logits(loaded), logits(model))
    other = saved(scramble(lora()), tmp_path / "other")
    with pytest.raises(MismatchError, match="add_weighted_adapter"):
        export([checkpoints[1], other], tmp_path / "refused")


def test_adapters_that_peft_saved(tmp_path):
    model, folders = lora(), [tmp_path / f"run/checkpoint-{n}" for n in (5, 10)]
    for folder in folders:
        scramble(model).save_pretrained(folder)
    config = json.loads((file := folders[0] / "adapter_config.json").read_text())
    config["target_modules"].reverse()
    file.write_text(json.dumps(config))
    export(tmp_path / "run", tmp_path / "out", last=2)
    assert_same(tensors_in(tmp_path / "out"), mean_of(list(map(tensors_in, folders))))
    file.write_text(json.dumps(config | {"lora_alpha": 1}))
    with pytest.raises(MismatchError, match="lora_alpha"):
        export(folders, tmp_path / "refused")


@pytest.mark.parametrize("names", ["math code", "seed1 seed2", "1 2", "step-1 epoch-2"])
def test_adapters_that_only_lie_side_by_side_are_not_one_training(tmp_path, names):
    folders = [tmp_path / "adapters" / name for name in names.split()]
    for folder in folders:
        scramble(lora()).save_pretrained(folder)
    with pytest.raises(MismatchError, match="add_weighted_adapter"):
        export(folders, tmp_path / "out")


def test_configs_of_no_known_library_are_compared(tmp_path):
    folders = [tmp_path / name for name in ("relu", "gelu")]
    for folder in folders:
        folder.mkdir()
        save_file({"w": torch.rand(3)}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps({"act": folder.name}))
    with pytest.raises(MismatchError, match="configs differ in act"):
        export(folders, tmp_path / "out")


@pytest.mark.parametrize("order", [1, -1])
def test_converted_weights_do_not_mix_with_unconverted(tmp_path, monkeypatch, order):
    from transformers import conversion_mapping
    from transformers.core_model_loading import Transpose, WeightConverter

    def mapping(*_, **__):
        name = "attn.c_proj.weight"  # which is square
        return [WeightConverter(name, name, [Transpose(0, 1)])]

    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", mapping)
    ours, theirs = saved(gpt2(), tmp_path / "run", step=0), tmp_path / "theirs"
    export(ours, theirs, original_format=True)
    with pytest.raises(MismatchError, match="a second time"):
        export([ours, theirs][::order], tmp_path / "out", original_format=True)


def train_and_save(root, layouts):
    gathered = []
    for step, (strategy, precision) in enumerate(layouts):
        job = build(strategy, precision=precision, seed=step)
        train_step(*job[:4], next(iter(job[4])))
        with AsyncCheckpointer(job[0], root / strategy) as checkpointer:
            checkpointer.save(step)
        gathered.append(full_weights(*job[:2]))
    return gathered


@pytest.mark.long
def test_layouts_world_sizes_and_master_weights(tmp_path, monkeypatch):
    layouts = [(name, "no") for name in ("ddp", "fsdp1", "fsdp2")]
    layouts += [("zero1", "bf16"), ("zero3", "bf16")]
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    gathered = run_ranks(3, train_and_save, tmp_path, layouts, timeout=280)[0]
    masters = gathered[-1]["pos.weight"]
    assert not torch.equal(masters, masters.bfloat16().float())
    alone = TinyLM()
    states = [dict(alone.named_parameters()), *gathered]
    paths = [saved(alone, tmp_path / "alone", 0), *(tmp_path / s for s, _ in layouts)]
    monkeypatch.setattr(windows, "window_for", lambda *_: 1000)
    for dtype in (None, torch.float32):  # By default it is what the newest ran in.
        export(paths, tmp_path / "out", dtype=dtype, overwrite=True)
        found = tensors_in(tmp_path / "out")
        assert torch.equal(found.pop("head.weight"), found["embed.weight"])
        assert found.pop("tokens_seen") > 0
        weights = [{key: state[key].detach() for key in found} for state in states]
        assert_same(found, mean_of(weights, dtype or torch.bfloat16))


def test_each_byte_is_read_about_once(tmp_path, monkeypatch):
    monkeypatch.setattr(hashes, "BLOCK_BYTES", 4096)
    checkpoints, _ = save_steps(nn.Linear(512, 512), tmp_path / "run", 4)
    sizes, read_into = [], Storage.read_into

    def counting(self, name, offset, out):
        sizes.append(len(out))
        read_into(self, name, offset, out)

    monkeypatch.setattr(Storage, "read_into", counting)
    export(checkpoints, tmp_path / "out")
    assert 1 <= sum(sizes) / sum(each.nbytes for each in checkpoints) < 1.1
    assert max(sizes) < checkpoints[0].nbytes / 8


_ALONE = """
import sys, torch
from asyncckpt import export
from asyncckpt.load import windows

def peak():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if "VmHWM" in line)

windows.SMALLEST_WINDOW = 8 << 20
before = peak()
export(sys.argv[1], sys.argv[2], last=8)
print(peak() - before)
"""


@pytest.mark.long
def test_the_mean_of_eight_needs_less_memory_than_one_tensor(tmp_path):
    model = holding(w=torch.zeros(32 << 20))
    with AsyncCheckpointer({"model": model}, tmp_path / "run") as checkpointer:
        for step in range(8):
            model.w.fill_(step)
            checkpointer.save(step)
    command = [sys.executable, "-c", _ALONE, tmp_path / "run", tmp_path / "out"]
    grown = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert grown < model.w.nbytes
    assert tensors_in(tmp_path / "out")["w"].eq(3.5).all()
    shutil.rmtree(tmp_path / "run")
