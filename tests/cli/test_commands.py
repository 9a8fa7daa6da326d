"""What ls, inspect, verify, diff and export say, and their exit codes."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from asyncckpt import open_checkpoint
from asyncckpt.format import hashes
from asyncckpt.load import windows
from tests.cli.conftest import ODD_TEXT, cli, folder_of, save_three
from tests.exporting.helpers import flip_last_byte, saved
from tests.faults.job import Job


def states(outcome):
    return [(save["step"], save["state"]) for save in outcome.json]


def test_ls_gives_one_line_to_each_save(run):
    outcome = cli("ls", run)
    header, *lines = outcome.out.splitlines()
    assert (outcome.code, header.split()[:3]) == (0, ["STEP", "STATE", "SIZE"])
    assert [line.split()[:2] for line in lines] == [
        [step, "committed"] for step in ("10", "20", "30")
    ]
    assert folder_of(run, 10).name in lines[0]
    assert "loss=0.25" in lines[0]


def test_metadata_comes_as_plain_json(run):
    (save,) = cli("ls", folder_of(run, 20), "--json").json
    assert save["path"] == str(folder_of(run, 20))
    assert save["metadata"] == {
        "loss": 0.25,
        "gap": "nan",
        "dtype": "bfloat16",
        "shape": [2, 3],
        "counts": {"1": [0, 1]},
        "note": ODD_TEXT,
    }


@pytest.mark.parametrize("lost", ["*.safetensors", "rank-00000.json"])
def test_ls_shows_damaged_and_uncommitted_folders(run, lost):
    (folder_of(run, 10) / "manifest.json").write_text("{")
    next(folder_of(run, 20).glob(lost)).unlink()
    (folder_of(run, 30) / "manifest.json").unlink()
    expected = [(10, "damaged"), (20, "damaged"), (30, "uncommitted")]
    assert states(cli("ls", run, "--json")) == expected
    assert cli("ls", run).err.count("is damaged") == 2


def test_a_newer_format_is_not_called_damage(run):
    body = b'"version":99}'
    manifest = b'{"asyncckpt":"%s",%s' % (hashes.digest(body).encode(), body)
    (folder_of(run, 30) / "manifest.json").write_bytes(manifest)
    assert states(cli("ls", run, "--json"))[-1] == (30, "newer")
    for command in ("verify", "inspect"):
        outcome = cli(command, run)
        assert (outcome.code, "Upgrade asyncckpt" in outcome.err) == (4, True)


def test_inspect_lists_the_objects_and_the_chosen_tensors(run):
    report = cli("inspect", run, "--step", 20, "--only", "model/1", "--json").json
    (model,) = (found for found in report["objects"] if found["name"] == "model")
    assert (report["step"], model["elements"]) == (20, 65 * 64 + 65 * 2 + 1)
    assert {tensor["name"]: tensor["shape"] for tensor in report["tensors"]} == {
        "model/1.weight": [2, 64],
        "model/1.bias": [2],
    }
    text = cli("inspect", run, "--only", "*.weight").out
    assert "64x64" in text
    assert "bias" not in text


def test_verify_finds_a_flipped_bit_in_any_checkpoint_of_a_run(run):
    assert cli("verify", run).code == 0
    flip_last_byte(open_checkpoint(run, 20))
    outcome = cli("verify", run, "--json")
    assert outcome.code == 1
    assert states(outcome) == [(10, "sound"), (20, "damaged"), (30, "sound")]
    assert "does not match its hash" in cli("verify", folder_of(run, 20)).err
    assert cli("verify", run, "--step", 30).code == 0


@pytest.mark.parametrize(
    ("steps", "start", "gap"), [((), 1.5, 0.5), ((10,), 1, 1), ((20, 10), 1.5, 0.5)]
)
def test_diff_measures_what_changed(run, monkeypatch, steps, start, gap):
    monkeypatch.setattr(windows, "window_for", lambda *_: 100)
    outcome = cli("diff", run, *(f"--step={step}" for step in steps), "--json")
    (found,) = outcome.json["differences"]
    assert (outcome.code, found["name"]) == (1, "model/1.weight")
    assert (found["changed"], found["max_abs"]) == (1, gap)
    assert found["relative"] == pytest.approx(gap / (127 + start**2) ** 0.5)


def test_diff_exits_with_0_when_all_is_equal(run, original):
    outcome = cli("diff", run, original, "--step", 20)
    assert (outcome.code, "all equal" in outcome.out) == (0, True)
    assert cli("diff", run, "--only", "model/0").code == 0


class Counted(nn.Module):
    def __init__(self, count, **tensors):
        super().__init__()
        self.count = count
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def get_extra_state(self):
        return self.count


def test_diff_names_each_kind_of_difference(tmp_path):
    zero = torch.zeros
    one = Counted(
        1, old=zero(1), shape=zero(2), dtype=zero(2), sign=zero(1), nan=zero(1)
    )
    other = Counted(
        2,
        new=zero(1),
        shape=zero(3),
        dtype=zero(2).half(),
        sign=-zero(1),
        nan=zero(1) / 0,
    )
    paths = [saved(one, tmp_path / "a").path, saved(other, tmp_path / "b").path]
    found = cli("diff", *paths, "--only", "model", "--json").json["differences"]
    assert {item["name"]: (item["kind"], item["max_abs"]) for item in found} == {
        "model/old": ("removed", None),
        "model/new": ("added", None),
        "model/shape": ("shape", None),
        "model/dtype": ("dtype", 0),
        "model/sign": ("values", 0),
        "model/nan": ("values", "nan"),
        "model": ("state", None),
    }
    assert "shape 2 to 3" in cli("diff", *paths).out


def test_export_writes_the_chosen_step_and_does_not_overwrite(run, tmp_path):
    out = tmp_path / "out"
    outcome = cli("export", run, out, "--step", 20, "--dtype", "float16", "--json")
    (file,) = outcome.json["files"]
    weight = load_file(file["path"])["1.weight"]
    assert (weight.dtype, weight[0, 0]) == (torch.float16, 1.5)
    assert cli("export", run, out).code == 2
    assert "step 30" in cli("export", run, out, "--overwrite").out
    assert load_file(file["path"])["1.weight"][0, 0] == 2


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("ls {run}/nowhere", 3, "does not exist"),
        ("ls {empty}", 3, "no committed checkpoint"),
        ("verify {empty}", 3, "no committed checkpoint"),
        ("gc {run}/nowhere", 3, "does not exist"),
        ("inspect {run} --step 15", 3, "It has steps 30, 20, 10"),
        ("inspect {one}/manifest.json", 2, "one file of a checkpoint"),
        ("inspect {run} --only modle", 2, "No tensor matches"),
        ("diff {run} --only modle", 2, "Nothing matches"),
        ("diff {one}", 2, "Give a second path"),
        ("diff {run} --step 10 --step 20 --step 30", 2, "twice at most"),
        ("export {run} {empty} --dtype int4", 2, "dtype must be"),
        ("export {run} {empty} --model ema", 2, "Choose from"),
        ("export {run} {one}/manifest.json/x", 2, "lies in the checkpoint"),
        ("gc {one}", 2, "Give the run's folder"),
        ("ls s4://bucket/run", 2, "Unknown protocol"),
    ],
)
def test_a_mistake_gets_a_message_and_its_code(
    original, tmp_path, arguments, code, message
):
    places = {"run": original, "one": folder_of(original, 30), "empty": tmp_path}
    words = [word.format(**places) for word in arguments.split()]
    outcome = cli(*words)
    assert (outcome.code, outcome.out) == (code, "")
    assert message in outcome.err
    assert message in cli(*words, "--json").json["message"]


def test_every_command_works_on_a_bucket(moto, tmp_path):
    url, options = moto.fresh_url(), json.dumps(moto.options)
    save_three(url, storage_options=moto.options)
    (tmp_path / "options.json").write_text(options)
    for given in (options, tmp_path / "options.json"):
        assert len(cli("ls", url, "--storage-options", given, "--json").json) == 3
    commands = [("inspect",), ("verify",), ("diff",), ("gc",), ("export", f"{url}/hub")]
    codes = [
        cli(name, url, *rest, ASYNCCKPT_STORAGE_OPTIONS=options).code
        for name, *rest in commands
    ]
    assert codes == [0, 0, 1, 0, 0]
    missing = cli("ls", "s3://no-such-bucket/run", ASYNCCKPT_STORAGE_OPTIONS=options)
    assert (missing.code, "NoSuchBucket" in missing.err) == (4, True)


@pytest.mark.parametrize("options", ['{"secret": "hunter2"', "secret=hunter2", "[1]"])
def test_bad_storage_options_are_not_echoed(original, options):
    outcome = cli("ls", original, ASYNCCKPT_STORAGE_OPTIONS=options)
    assert (outcome.code, "storage options" in outcome.err) == (2, True)
    shown = cli("ls", "--help", ASYNCCKPT_STORAGE_OPTIONS=options).out
    assert "hunter2" not in outcome.err + shown


def test_verify_checks_every_save_of_a_step(tmp_path):
    first, _ = Job().run(tmp_path, [5, 5])
    next(Path(first).glob("*.safetensors")).write_bytes(b"")
    results = cli("verify", tmp_path, "--step", "5", "--json").json
    assert [result["state"] for result in results] == ["damaged", "sound"]
