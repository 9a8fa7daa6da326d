"""An export of any module: its bytes, its files, and what it leaves alone."""

import os
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load, load_file
from torch import nn

from asyncckpt import (
    AsyncCheckpointer,
    DamagedCheckpointError,
    StorageError,
    UsageError,
)
from asyncckpt.exporting.pipeline import export
from asyncckpt.format import hashes
from asyncckpt.load import windows
from asyncckpt.storage import Storage
from tests.exporting.helpers import (
    flip_last_byte,
    names_in,
    read_json,
    rewrite_manifest,
    saved,
)

INDEX = "model.safetensors.index.json"


class Odd(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.flags = nn.Buffer(torch.rand(3) > 0.5)
        self.first, self.tied = nn.Linear(31, 37), nn.Linear(31, 37)
        self.tied.weight = self.first.weight
        self.conv = nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm1d(7)
        self.low = nn.Parameter(torch.randn(5).bfloat16())
        self.empty = nn.Parameter(torch.empty(0, 4))
        self.scale = torch.randn(2)

    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, state):
        self.scale = state


def weights_in(folder):
    folder = Path(folder)
    files = {"model.safetensors"}
    if (folder / INDEX).exists():
        files = set(read_json(folder / INDEX)["weight_map"].values())
    return {k: v for file in files for k, v in load_file(folder / file).items()}


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


@pytest.fixture
def checkpoint(tmp_path):
    return saved(Odd(), tmp_path / "run")


@pytest.mark.parametrize("window", [44, 1 << 20])
def test_any_module_exports_its_state_dict(checkpoint, tmp_path, monkeypatch, window):
    monkeypatch.setattr(windows, "window_for", lambda *_: window)
    files = export(tmp_path / "run", tmp_path / "out")
    assert files == [str(tmp_path / "out/model.safetensors")]
    assert names_in(tmp_path / "out") == ["model.safetensors"]
    assert_same(weights_in(tmp_path / "out"), Odd().state_dict())


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 40), st.sampled_from([1, 2, 4, 8])), max_size=6),
    st.integers(8, 100),
)
def test_windows_hold_each_element_once_and_never_too_much(sizes, limit):
    cut = list(windows.cut(sizes, limit))
    covered = [(n, at) for w in cut for n, a, b in w for at in range(a, b)]
    assert covered == [(n, at) for n, size in enumerate(sizes) for at in range(size[0])]
    assert all(sum((b - a) * sizes[n][1] for n, a, b in w) <= limit for w in cut)


def test_large_weights_become_shards_with_an_index(checkpoint, tmp_path):
    export(checkpoint, tmp_path / "out", max_shard_size="1KiB")
    index, expected = read_json(tmp_path / "out" / INDEX), Odd().state_dict()
    shards = sorted(set(index["weight_map"].values()))
    assert names_in(tmp_path / "out") == [*shards, INDEX]
    assert shards[0] == f"model-00001-of-{len(shards):05d}.safetensors"
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in expected.values())
    assert_same(weights_in(tmp_path / "out"), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, "bf16", "torch.bfloat16"])
def test_a_dtype_casts_only_floating_point_weights(checkpoint, tmp_path, dtype):
    export(checkpoint, tmp_path / "out", dtype=dtype)
    assert_same(weights_in(tmp_path / "out"), Odd().bfloat16().state_dict())


def test_a_cast_that_overflows_is_reported(tmp_path, caplog):
    model = nn.Linear(2, 2)
    model.weight.data[0, 0], model.bias.data[0] = 1e6, torch.inf
    export(saved(model, tmp_path / "run"), tmp_path / "out", dtype="float16")
    assert any(m.startswith("weight had values too large") for m in caplog.messages)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtype": "int8"}, "dtype must be"),
        ({"max_shard_size": "big"}, "max_shard_size"),
        ({"max_shard_size": 0}, "max_shard_size"),
        ({"model": "teacher"}, "Choose from 'model'"),
        ({"overwrite": "no"}, "True or False"),
        ({"original_format": "no"}, "True or False"),
    ],
)
def test_a_wrong_argument_writes_nothing(checkpoint, tmp_path, arguments, message):
    with pytest.raises(UsageError, match=message):
        export(checkpoint, tmp_path / "out", **arguments)
    assert not (tmp_path / "out").exists()


def test_a_target_in_the_checkpoint_or_on_a_file_is_refused(checkpoint, tmp_path):
    with pytest.raises(UsageError, match="lies in the checkpoint"):
        export(checkpoint, f"{checkpoint.path}/hub")
    (tmp_path / "file").write_text("mine")
    with pytest.raises(StorageError, match="file"):
        export(checkpoint, tmp_path / "file", overwrite=True)
    assert (tmp_path / "file").read_text() == "mine"


def test_one_of_several_models_is_chosen_by_name(tmp_path):
    models = {"model": Odd(1), "model_ema": Odd(2)}
    with AsyncCheckpointer(models, tmp_path / "run") as checkpointer:
        checkpointer.save(1)
    for name, model in models.items():
        export(tmp_path / "run", tmp_path / name, model=name)
        assert_same(weights_in(tmp_path / name), model.state_dict())


@pytest.mark.parametrize(
    ("old", "new"), [("1KB", "1GB"), ("1GB", "1KB"), ("1KB", "5KB")]
)
def test_only_overwrite_replaces_a_model_and_nothing_stale_stays(tmp_path, old, new):
    out = tmp_path / "out"
    export(saved(Odd(1), tmp_path / "a"), out, max_shard_size=old)
    (out / "tokenizer.json").write_text("mine")
    newer = saved(Odd(2), tmp_path / "b")
    with pytest.raises(UsageError, match="overwrite=True"):
        export(newer, out, max_shard_size=new)
    assert_same(weights_in(out), Odd(1).state_dict())
    files = export(newer, out, max_shard_size=new, overwrite=True)
    assert names_in(out) == sorted([*map(os.path.basename, files), "tokenizer.json"])
    assert_same(weights_in(out), Odd(2).state_dict())


def test_damage_leaves_the_old_export_as_it_was(checkpoint, tmp_path):
    export(saved(Odd(1), tmp_path / "old"), tmp_path / "out")
    flip_last_byte(checkpoint)
    with pytest.raises(DamagedCheckpointError):
        export(checkpoint, tmp_path / "out", overwrite=True)
    assert names_in(tmp_path / "out") == ["model.safetensors"]
    assert_same(weights_in(tmp_path / "out"), Odd(1).state_dict())


def test_at_every_moment_the_target_holds_the_old_the_new_or_no_model(
    checkpoint, tmp_path, monkeypatch
):
    out, seen = tmp_path / "out", []
    export(saved(Odd(1), tmp_path / "old"), out, max_shard_size="1KB")

    def looking(call):
        def look(*args, **kwargs):
            call(*args, **kwargs)
            seen.append(weights_in(out) if (out / INDEX).exists() else None)

        return look

    for name in ("fsync", "unlink", "replace"):
        monkeypatch.setattr(os, name, looking(getattr(os, name)))
    export(checkpoint, out, max_shard_size="1KB", overwrite=True)
    gap = [at for at, weights in enumerate(seen) if weights is None]
    assert 0 < gap[0] <= gap[-1] < len(seen) - 1
    for at, weights in enumerate(seen):
        if weights is not None:
            assert_same(weights, Odd(1 if at < gap[0] else 0).state_dict())


def test_the_drafts_of_a_killed_export_are_cleared_by_the_next(checkpoint, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/.asyncckpt-0123456789abcdef.part").write_text("half")
    export(checkpoint, tmp_path / "out")
    assert names_in(tmp_path / "out") == ["model.safetensors"]


def describe_as(checkpoint, description):
    def change(manifest):
        model = msgspec.structs.replace(
            manifest.components["model"], export=description
        )
        return {"components": manifest.components | {"model": model}}

    rewrite_manifest(checkpoint, change)


def test_a_manifest_chooses_no_file_name(checkpoint, tmp_path):
    renamed = {"low": "../low"}
    describe_as(checkpoint, {"library": "../x", "config": {}, "renamed": renamed})
    export(checkpoint, tmp_path / "out")
    assert names_in(tmp_path) == ["out", "run"]
    assert names_in(tmp_path / "out") == ["config.json", "model.safetensors"]


def test_a_malformed_description_is_damage(checkpoint, tmp_path):
    describe_as(checkpoint, {"tied": 3})
    with pytest.raises(DamagedCheckpointError, match="description of model"):
        export(checkpoint, tmp_path / "out")


@pytest.mark.parametrize("store", ["moto", "gcs"])
def test_source_and_target_may_each_be_a_bucket(store, request, tmp_path):
    import fsspec

    server = request.getfixturevalue(store)
    run, out, options = server.fresh_url(), server.fresh_url(), server.options
    checkpoint = saved(Odd(), run, storage_options=options)
    export(run, tmp_path, storage_options=options)
    assert_same(weights_in(tmp_path), Odd().state_dict())

    local = saved(Odd(1), tmp_path / "run")
    export(local, out, max_shard_size="1KB", storage_options=options)
    with pytest.raises(UsageError, match="already holds"):
        export(checkpoint, out)  # with the options that it was opened with
    files = export(checkpoint, out, overwrite=True)
    fs = fsspec.filesystem(server.protocol, skip_instance_cache=True, **options)
    assert [os.path.basename(name) for name in fs.ls(out)] == ["model.safetensors"]
    assert_same(load(fs.cat_file(files[0])), Odd().state_dict())


def keys_under(server, url):
    bucket, prefix = url.removeprefix("s3://").split("/", 1)
    listing = server.client().list_objects_v2(Bucket=bucket, Prefix=prefix)
    return {
        os.path.basename(item["Key"]): item["ETag"]
        for item in listing.get("Contents", ())
    }


def test_an_interrupted_upload_leaves_nothing(checkpoint, moto, monkeypatch):
    out, write, count = moto.fresh_url(), Storage.write, iter(range(99))
    options = {"max_shard_size": "1KB", "storage_options": moto.options}
    export(checkpoint, out, **options)

    def interrupted(*args):
        if next(count) == 1:
            raise KeyboardInterrupt
        return write(*args)

    monkeypatch.setattr(Storage, "write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        export(checkpoint, out, overwrite=True, **options)
    assert keys_under(moto, out) == {}


def test_damage_in_a_later_shard_leaves_a_bucket_as_it_was(tmp_path, moto, monkeypatch):
    monkeypatch.setattr(hashes, "BLOCK_BYTES", 4096)
    model = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(4)))
    checkpoint, out = saved(model, tmp_path), moto.fresh_url()
    options = {"max_shard_size": "70KB", "storage_options": moto.options}
    export(checkpoint, out, **options)
    before = keys_under(moto, out)
    shard = max(Path(checkpoint.path).iterdir(), key=lambda path: path.stat().st_size)
    last = model[3].weight.detach().numpy().tobytes()[-64:]
    shard.write_bytes(shard.read_bytes().replace(last, bytes(64)))
    with pytest.raises(DamagedCheckpointError):
        export(checkpoint, out, overwrite=True, **options)
    assert keys_under(moto, out) == before


_ALONE = """
import sys, torch
for name in ("accelerate", "deepspeed", "transformers", "peft"):
    sys.modules[name] = None
from asyncckpt.load import windows
from asyncckpt.exporting.pipeline import export

def peak():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if "VmHWM" in line)

windows.SMALLEST_WINDOW = 8 << 20
before = peak()
export(sys.argv[1], sys.argv[2], dtype="bfloat16")
print(peak() - before)
"""


def test_it_needs_no_framework_and_less_memory_than_one_tensor(tmp_path):
    model = nn.Embedding(40 << 10, 1024, _weight=torch.full((40 << 10, 1024), 0.5))
    saved(model, tmp_path / "run")
    command = [sys.executable, "-c", _ALONE, tmp_path / "run", tmp_path / "out"]
    grown = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert grown < model.weight.nbytes / 2
    assert torch.equal(weights_in(tmp_path / "out")["weight"], model.weight.bfloat16())
