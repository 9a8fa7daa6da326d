"""Folders and files of weights: which is read, and how bad ones are refused."""

import json
import random
import shutil

import pytest
import torch
from safetensors import SafetensorError, deserialize
from safetensors.torch import load_file, save, save_file

from asyncckpt import (
    AsyncCheckpointer,
    CheckpointError,
    CheckpointNotFoundError,
    DamagedCheckpointError,
    UnsupportedStateError,
    UsageError,
    export,
    open_checkpoint,
)
from tests.exporting.helpers import gpt2, read_json

STATE = {"a.weight": torch.arange(6.0).view(2, 3), "b": torch.tensor(7)}
INDEX = "model.safetensors.index.json"


def weights_at(path):
    checkpoint = open_checkpoint(path)
    return {n.removeprefix("model/"): checkpoint.read(n) for n in checkpoint.names()}


def assert_holds(path, expected):
    torch.testing.assert_close(weights_at(path), expected, rtol=0, atol=0)


def write(folder, name, state=STATE):
    (save_file if name.endswith(".safetensors") else torch.save)(state, folder / name)


def write_shards(folder, pattern, index):
    names = {
        key: pattern.format(f"0000{n + 1}-of-00002") for n, key in enumerate(STATE)
    }
    for key, name in names.items():
        write(folder, name, {key: STATE[key]})
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": names}))


def with_header(table, data):
    text = json.dumps(table).encode()
    return len(text).to_bytes(8, "little") + text + data


@pytest.mark.parametrize(
    "name",
    [
        "model.safetensors",
        "pytorch_model.bin",
        "adapter_model.bin",
        "diffusion_pytorch_model.fp16.safetensors",
        "consolidated.safetensors",
        "mine.pth",
    ],
)
def test_a_folder_with_one_file_of_weights(name, tmp_path):
    write(tmp_path, name)
    write(tmp_path, "training_args.bin", {})
    assert_holds(tmp_path, STATE)
    assert_holds(tmp_path / name, STATE)
    assert_holds((tmp_path / name).rename(tmp_path / "no-suffix"), STATE)


@pytest.mark.parametrize(
    ("pattern", "index"),
    [
        ("model-{}.safetensors", INDEX),
        ("pytorch_model-{}.bin", "pytorch_model.bin.index.json"),
        ("model.bf16-{}.safetensors", "model.safetensors.index.bf16.json"),
        ("mine-{}.safetensors", "mine.safetensors.index.json"),
    ],
)
def test_shards(pattern, index, tmp_path):
    write_shards(tmp_path, pattern, index)
    assert_holds(tmp_path, STATE)
    assert_holds(tmp_path / index, STATE)
    (tmp_path / index).unlink()
    with pytest.raises(DamagedCheckpointError, match=r"index.json is missing"):
        open_checkpoint(tmp_path)


def test_of_several_files_it_takes_that_of_from_pretrained_or_asks(tmp_path):
    other = {"c": torch.ones(1)}
    write(tmp_path, "model.fp16.safetensors", other)
    write(tmp_path, "model.bf16.safetensors", other)
    with pytest.raises(
        CheckpointNotFoundError, match=r"model.bf16.safetensors, model.fp16"
    ):
        open_checkpoint(tmp_path)
    write(tmp_path, "pytorch_model.bin", other)
    write(tmp_path, "model.safetensors")
    assert_holds(tmp_path, STATE)
    (tmp_path / "config.json").write_text(
        '{"transformers_weights": "model.fp16.safetensors"}'
    )
    assert_holds(tmp_path, other)
    write(tmp_path, "adapter_model.safetensors", other)
    with pytest.raises(UsageError, match="both a model and an adapter"):
        open_checkpoint(tmp_path)
    (tmp_path / "model_index.json").touch()
    (tmp_path / "unet").mkdir()
    with pytest.raises(UsageError, match=r"diffusers pipeline.*: unet"):
        open_checkpoint(tmp_path)


def test_every_type_and_no_alignment(tmp_path):
    dtypes = (
        "uint8 float64 bfloat16 bool int32 float8_e4m3fn float4_e2m1fn_x2 complex64"
    )
    table, data = {"__metadata__": None}, b""
    for name in dtypes.split():
        dtype = getattr(torch, name)
        raw = torch.arange(3 * dtype.itemsize, dtype=torch.uint8) % 2
        [(_, entry)] = deserialize(save({name: raw.view(dtype)}))
        span = [len(data), len(data := data + entry.pop("data"))]
        table[name] = entry | {"data_offsets": span}
    empty = {"dtype": "F32", "shape": [0, 2], "data_offsets": [0, 0]}
    table |= {f"{n:0400}": empty for n in range(100)}  # more than the first read takes
    (file := tmp_path / "a.safetensors").write_bytes(with_header(table, data))
    ours, theirs = weights_at(file), load_file(file)
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(ours[name].view(torch.uint8), tensor.view(torch.uint8))


def test_a_changed_header_is_refused_whenever_the_library_refuses_it(tmp_path):
    good, draw, refused = save(STATE, {"format": "pt"}), random.Random(0), 0
    file = tmp_path / "a.safetensors"
    for _ in range(200):
        data = bytearray(good)
        at = draw.choice([n for n, byte in enumerate(good[:-32]) if byte])
        data[at : at + draw.randint(0, 2)] = bytes([draw.choice(b'0123489-,"[}\xff')])
        file.write_bytes(data)
        try:
            deserialize(bytes(data))
        except SafetensorError:
            refused += 1
            with pytest.raises(CheckpointError, match=r"a\.safetensors"):
                open_checkpoint(file)
        else:
            assert len(weights_at(file)) == 2
    assert 100 < refused < 200


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    gpt2().save_pretrained(folder, max_shard_size=9000)
    return folder


def cut(file):
    file.write_bytes(file.read_bytes()[:-1])


def from_another_save(file):
    save_file(load_file(file) | {"transformer.h.2.ln_1.bias": torch.ones(12)}, file)


def without_a_tensor(file):
    save_file({k: t.clone() for k, t in [*load_file(file).items()][1:]}, file)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.unlink(), "lists, is missing"),
        (cut, "is cut short: it should have"),
        (lambda file: file.write_bytes(b""), "is cut short"),
        (lambda file: file.write_bytes(file.read_bytes() + b"x"), "is too long"),
        (lambda file: file.write_text("<!DOCTYPE html>"), "is not a safetensors file"),
        (lambda file: file.write_text("version https://git-lfs.github"), "Git LFS"),
        (from_another_save, "two different saves: only the shard has"),
        (without_a_tensor, "two different saves: only the index has"),
    ],
)
def test_a_bad_shard_is_named(damage, message, sharded, tmp_path):
    folder = shutil.copytree(sharded, tmp_path / "hub")
    [shard] = folder.glob("model-00002-*")
    damage(shard)
    with pytest.raises(DamagedCheckpointError, match=f"{shard.name}.*{message}"):
        open_checkpoint(folder)


def test_an_index_leads_to_no_file_outside_its_folder(tmp_path):
    write(tmp_path, "outside.safetensors")
    (tmp_path / "hub").mkdir()
    names = dict.fromkeys(STATE, "../outside.safetensors")
    (tmp_path / "hub" / INDEX).write_text(json.dumps({"weight_map": names}))
    with pytest.raises(DamagedCheckpointError, match="is missing"):
        open_checkpoint(tmp_path / "hub")


def test_a_bad_config_hinders_only_an_export(sharded, tmp_path):
    folder = shutil.copytree(sharded, tmp_path / "hub")
    for text in ("{", "[]", '{"a":' * 40 + "1" + "}" * 40):
        (folder / "config.json").write_text(text)
        assert weights_at(folder)
        with pytest.raises(UnsupportedStateError, match=r"config\.json is"):
            export(folder, tmp_path / "out")
    (folder / "config.json").write_text('{"model_type": "x", "limit": Infinity}')
    export(folder, tmp_path / "out")
    limit = read_json(tmp_path / "out" / "config.json")["limit"]
    assert limit == {"__float__": "Infinity"}


def test_a_training_dict_keeps_its_parts(tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    write(tmp_path, "last.pt", state | {"epoch": 3})
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.metadata == {"epoch": 3}
    assert torch.equal(checkpoint.read("model/bias"), model.bias)
    assert sum("momentum_buffer" in name for name in checkpoint.names()) == 2


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (torch.nn.Linear(2, 2), "a whole pickled module, a torch.nn.*Linear"),
        ({"model": torch.nn.ReLU(), "epoch": 1}, "a whole pickled module"),
        (torch.ones(2), "holds a tensor, and not a dict"),
        ([STATE], "holds a list"),
    ],
)
def test_a_file_without_a_state_dict_is_refused(value, message, tmp_path):
    write(tmp_path, "a.pt", value)
    with pytest.raises(UnsupportedStateError, match=message):
        open_checkpoint(tmp_path / "a.pt")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_large_tensor_at_an_odd_byte_is_read_and_cast(tmp_path, dtype):
    weight = torch.randn(300, 200)
    entry = {"dtype": "F32", "shape": [300, 200], "data_offsets": [0, weight.nbytes]}
    header = json.dumps({"weight": entry}).encode().ljust(101)
    data = len(header).to_bytes(8, "little") + header + weight.numpy().tobytes()
    (path := tmp_path / "odd.safetensors").write_bytes(data)
    model = torch.nn.Linear(200, 300, bias=False, dtype=dtype)
    AsyncCheckpointer({"model": model}, tmp_path / "run").load(path)
    assert torch.equal(model.weight, weight.to(dtype))
    (file,) = export(path, tmp_path / "export")
    assert torch.equal(load_file(file)["weight"], weight)
