"""`asyncckpt copy` gives a run a whole, verified checkpoint, or gives it none."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from asyncckpt import AsyncCheckpointer, list_checkpoints, open_checkpoint
from asyncckpt.load import assemble
from asyncckpt.save.copying import ours
from asyncckpt.storage.local import LocalBackend
from asyncckpt.storage.objects import ObjectBackend
from tests.cli.conftest import cli
from tests.faults.injection import CAUSE, MODES, failing
from tests.faults.job import contents_of, whole_steps
from tests.foreign.test_fitting import Job, assert_goes_on_alike
from tests.support.ranks import run_ranks

GOLDEN = Path(__file__).parents[1] / "release" / "golden"
HOOKED = GOLDEN / "format-1" / "ddp"  # of two ranks, with hook files, saved by 0.1.0
WHOSE = ("theirs", "ours")
PLACE = ("asyncckpt", "folder", "serial", "lineage", "time")


@pytest.fixture
def old(tmp_path):
    torch.save(Job(0).train(0, 3).state(), tmp_path / "old.pt")
    return tmp_path / "old.pt"


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture(params=WHOSE)
def source(request, old):
    return old if request.param == "theirs" else HOOKED


def copy(*arguments):
    outcome = cli("copy", *arguments, "--json")
    assert outcome.code == 0, outcome.err
    return outcome.json


def saves_in(run):
    return sorted(path.name for path in Path(run).glob("step-*"))


def flip(path, at=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 1
    path.write_bytes(data)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("tool", ["torch.save", "dcp"])
def test_a_job_resumes_from_a_copy_as_from_the_original(tmp_path, run, tool):
    saved, original = Job(0).train(0, 3), tmp_path / "old"
    if tool == "dcp":
        dcp.save(saved.state(), checkpoint_id=original, no_dist=True)
    else:
        torch.save(saved.state(), original)
    before = contents_of(tmp_path)
    with mock.patch.object(assemble, "_LARGEST_SHARD", 5000):  # which cuts tensors
        copied = copy(original, run)
    assert contents_of(tmp_path).items() > before.items()
    assert len(list(Path(copied["path"]).glob("*.safetensors"))) > 5
    assert cli("diff", original, run).out.endswith("all equal, bit for bit.\n")
    job = Job(1)
    with AsyncCheckpointer(job, run) as checkpointer:
        loaded = checkpointer.load()
    with AsyncCheckpointer(Job(1), tmp_path / "other") as checkpointer:
        assert checkpointer.load(original).notes == loaded.notes
    assert (loaded.step, loaded.path) == (3, copied["path"])
    assert_goes_on_alike(saved, job)


def test_every_kind_of_tensor_is_copied_bit_for_bit(tmp_path, run):
    base = torch.arange(6 << 18, dtype=torch.float32)
    tensors = {
        "view": base[5:11],  # Its CRC covers blocks that no tensor has.
        "transposed": torch.rand(5, 7, dtype=torch.float64).T,
        "expanded": torch.arange(3).expand(4, 3),
        "empty": torch.empty(0, 3),
        "scalar": torch.tensor(1.5, dtype=torch.bfloat16),
        "flags": torch.tensor([True, False, True]),
        "complex": torch.randn(3, dtype=torch.complex128),
        "small": torch.rand(3).to(torch.float8_e4m3fnuz),
    }
    torch.save(tensors, tmp_path / "odd.pt")
    assert copy(tmp_path / "odd.pt", run)["notes"] == []
    for name, tensor in tensors.items():
        found = open_checkpoint(run).read(f"model/{name}")
        assert (found.dtype, found.tolist()) == (tensor.dtype, tensor.tolist())
    flip(tmp_path / "odd.pt")
    outcome = cli("copy", tmp_path / "odd.pt", tmp_path / "other")
    assert (outcome.code, saves_in(tmp_path / "other")) == (1, [])
    assert "odd.pt does not match its CRC" in outcome.err


def test_it_says_what_had_no_checksum(tmp_path, run):
    save_file({"a.weight": torch.ones(3)}, tmp_path / "w.safetensors")
    outcome = cli("copy", tmp_path / "w.safetensors", run)
    assert "no checksum in w.safetensors" in outcome.err


@pytest.mark.parametrize(
    ("spoilt", "has_moments", "finite"),
    [
        ("", False, True),
        ("mask", True, True),
        ("mask", False, None),
        ("w", True, False),
    ],
)
def test_a_mask_is_not_taken_for_a_spoilt_weight(
    tmp_path, run, spoilt, has_moments, finite
):
    state = {"model": {"w": torch.ones(2), "mask": torch.ones(2)}}
    state["model"].get(spoilt, torch.ones(2))[1] = -torch.inf
    if has_moments:
        state["optimizer"] = {
            "state": {"w": {"exp_avg": torch.ones(2)}},
            "param_groups": [{"params": ["w"]}],
        }
    torch.save(state, tmp_path / "old.pt")
    copy(tmp_path / "old.pt", run)
    assert cli("inspect", run, "--json").json["finite"] is finite


@pytest.mark.parametrize(
    "original",
    [HOOKED, GOLDEN / "format-1-apart/plain", GOLDEN / "format-1-requires/stages"],
    ids=lambda path: path.name,
)
def test_only_the_place_of_one_of_ours_changes(original, run):
    with mock.patch.object(ours, "FILE_BYTES", 4):  # as if its hook files were large
        copied = contents_of(copy(original, run)["path"])
    files = contents_of(open_checkpoint(original).path)
    before, after = (json.loads(each.pop("manifest.json")) for each in (files, copied))
    assert copied == files
    assert list(before) == list(after)  # So the version that saved it reads it.
    assert {key for key in before if before[key] != after[key]} <= {*PLACE}
    assert whole_steps(run) == [before["step"]]


def test_it_goes_from_store_to_store_and_back(source, run, minio, gcs):
    first, second = minio.fresh_url(), gcs.fresh_url()
    s3, gs = json.dumps(minio.options), json.dumps(gcs.options)
    copy(source, first, "--storage-options", s3)
    copy(first, second, "--storage-options", s3, "--target-storage-options", gs)
    copy(second, run, "--storage-options", gs)
    assert cli("diff", source, run).out.endswith("all equal, bit for bit.\n")
    assert copy(source, first, "--storage-options", s3)["state"] == "present"


@pytest.mark.long
def test_two_stores_may_have_one_url(old, minio, moto):
    url, options = minio.fresh_url(), json.dumps(minio.options)
    copy(old, url, "--storage-options", options)
    there = ("copy", url, url, "--storage-options", options, "--target-storage-options")
    assert cli(*there, options).code == 2
    assert cli(*there, json.dumps(moto.options)).code == 0
    assert whole_steps(url, storage_options=moto.options) == [3]


def save_steps(run, steps):
    with AsyncCheckpointer(Job(5), run, keep_last=1) as checkpointer:
        loaded = checkpointer.load()
        for step in steps:
            checkpointer.save(step, metadata={"run": run.name})
    return loaded


def test_it_becomes_the_newest_and_its_lineage_is_its_own(old, run):
    save_steps(run, [50])
    assert "in place of step-00000050" in copy(old, run)["notes"][0]
    assert save_steps(run, [4, 5]).step == 3
    assert whole_steps(run) == [50, 5]


def test_a_live_job_goes_on_beside_a_copy_of_its_own_checkpoint(tmp_path, run):
    with AsyncCheckpointer(Job(0), run, keep_last=1) as checkpointer:
        checkpointer.save(9).result()
        copy(run, tmp_path / "backup")
        copy(tmp_path / "backup", run)
        checkpointer.save(9).result()  # A copy in its lineage would be its rival.
        checkpointer.save(10).result()
    assert whole_steps(run) == [9, 10]
    assert "load() takes step-00000010" in copy(tmp_path / "backup", run)["notes"][0]


@pytest.mark.parametrize("whose", WHOSE)
def test_repeating_it_never_undoes_a_job_that_has_resumed(tmp_path, old, run, whose):
    if whose == "ours":
        save_steps(old := tmp_path / "ours", [3])
    path = copy(old, run)["path"]
    assert copy(old, run).items() >= {"state": "present", "path": path}.items()
    for step in (3, 4):  # Retention deletes the copy.
        save_steps(run, [step])
        before = contents_of(run)
        assert copy(old, run).items() >= {"state": "resumed", "step": step}.items()
        assert contents_of(run) == before
        assert not os.path.exists(path)


def test_repeating_it_replaces_a_damaged_copy(source, run):
    flip(Path(copy(source, run)["path"], "rank-00000-000.safetensors"))
    assert copy(source, run)["state"] == "copied"
    open_checkpoint(run).verify()


def test_a_file_that_was_saved_again_is_not_taken_for_the_same(tmp_path, run):
    weight = torch.zeros(1000)
    for last in (1, 2):
        weight[-1] = last
        save_file({"a.weight": weight}, tmp_path / "w.safetensors")
        assert copy(tmp_path / "w.safetensors", run)["state"] == "copied"
        assert open_checkpoint(run).read("model/a.weight").equal(weight)
    assert copy(tmp_path / "w.safetensors", run)["state"] == "present"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ours ours", "holds the source"),
        ("{one} ours", "holds the source"),
        ("ours {one}/inner", "lies in the source"),
        ("hub hub/run", "lies in the source"),
        ("parent parent", "holds the source"),
        ("old.pt {one}", "is a checkpoint"),
        ("old.pt dcp", "is a checkpoint"),
        ("ours old.pt", "is a file"),
    ],
)
def test_it_never_writes_into_a_checkpoint(
    tmp_path, old, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(HOOKED, "ours")
    for file in ("hub/weights.pt", "parent/step-3.pt", "dcp/.metadata"):
        os.makedirs(os.path.dirname(file))
        shutil.copy(old, file)
    before = sorted(tmp_path.rglob("*"))
    outcome = cli("copy", *arguments.format(one=open_checkpoint("ours").path).split())
    assert (outcome.code, sorted(tmp_path.rglob("*"))) == (2, before)
    assert message in outcome.err


@pytest.mark.parametrize(
    "file", ["rank-00001-000.safetensors", "rank-00001.json", "hooks/*1/extra/note.txt"]
)
@pytest.mark.parametrize("harm", [flip, os.unlink, lambda file: os.truncate(file, 3)])
def test_damage_in_one_of_ours_is_refused(tmp_path, run, file, harm):
    (path,) = shutil.copytree(HOOKED, tmp_path / "ours").glob(f"*/{file}")
    harm(path)
    outcome = cli("copy", tmp_path / "ours", run)
    assert (outcome.code, saves_in(run)) == (1, [])
    assert f"{tmp_path}/ours/step-" in outcome.err
    assert path.name in outcome.err


def test_a_store_that_garbles_a_file_gets_no_commit(source, run):
    write = LocalBackend.write

    def garbling(backend, file, data, watchdog):
        write(backend, file, data, watchdog)
        if file.name == "rank-00000-000.safetensors":
            flip(Path(file.path))

    with mock.patch.object(LocalBackend, "write", garbling):
        outcome = cli("copy", source, run)
    assert (outcome.code, saves_in(run)) == (4, [])
    assert "does not give back what was written" in outcome.err


def test_files_that_vanish_under_the_commit_take_it_back(source, run):
    commit = LocalBackend.commit

    def after_a_sweep(backend, file, data, watchdog):
        shutil.rmtree(file.parent.path)
        commit(backend, file, data, watchdog)

    with mock.patch.object(LocalBackend, "commit", after_a_sweep):
        assert (cli("copy", source, run).code, saves_in(run)) == (4, [])


def fail_each_call(source, targets, mode, backend, options=None):
    seen, flags = Counter(), ["--storage-options", json.dumps(options or {})]
    for nth, run in enumerate(targets):
        with failing(nth, mode, backend) as injection:
            outcome = cli("copy", source, run, "--json", *flags)
        if not injection.failed:
            break
        error = outcome.json.get("error")
        steps = whole_steps(run, storage_options=options)
        seen.update([injection.failed[0], error])
        if error is None:
            assert len(steps) == 1
            continue
        assert (outcome.code, CAUSE in outcome.err) == (4, True)
        assert mode != "passing"
        if error != "CommitUnknownError":
            assert steps == []
            assert mode == "for good" or options or saves_in(run) == []
    return seen


def quick_only(quick, *choices):
    """Every combination, of which all but one are long."""
    return [
        pytest.param(*case, marks=() if case == quick else pytest.mark.long)
        for case in itertools.product(*choices)
    ]


@pytest.mark.parametrize(
    ("source", "mode"),
    quick_only(("theirs", "late"), WHOSE, MODES),
    indirect=["source"],
)
def test_no_failing_call_leaves_half_a_checkpoint(source, tmp_path, mode):
    targets = (tmp_path / str(number) for number in itertools.count())
    seen = fail_each_call(source, targets, mode, LocalBackend)
    assert {"list", "read_into", "write", "sync_folder", "commit"} <= seen.keys()
    assert ("CommitUnknownError" in seen) == (mode == "late")


@pytest.mark.long
@pytest.mark.parametrize("mode", MODES)
def test_nor_does_one_in_a_bucket(source, minio, mode):
    targets = iter(minio.fresh_url, None)
    seen = fail_each_call(source, targets, mode, ObjectBackend, minio.options)
    assert {"list", "read_into", "write", "commit"} <= seen.keys()


def kill_at_each_call(source, folder, is_thorough):
    with failing(None) as injection:
        copy(source, folder / "whole")
    calls, outcomes = injection.calls, set()
    firsts = {calls.index(name) for name in calls} | {len(calls) - 1}
    for number, nth in enumerate(range(len(calls)) if is_thorough else sorted(firsts)):
        run = folder / str(nth)
        if (child := os.fork()) == 0:
            with failing(nth, instead=lambda: os.kill(os.getpid(), signal.SIGKILL)):
                os._exit(cli("copy", source, run).code)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        committed, debris = whole_steps(run), saves_in(run)
        outcomes.add((len(committed), len(debris)))
        if debris and not committed and number % 2:
            (found,) = cli("gc", run, "--delete", "--job-ended", "--json").json
            assert (found["state"], saves_in(run)) == ("deleted", [])
        elif debris:
            copy(source, run)
            assert len(list_checkpoints(run)) == len(saves_in(run)) == 1
    return outcomes


@pytest.mark.parametrize(
    ("source", "is_thorough"),
    quick_only(("ours", False), WHOSE, (False, True)),
    indirect=["source"],
)
def test_a_kill_at_any_call_leaves_all_or_debris(source, tmp_path, is_thorough):
    outcomes = run_ranks(0, kill_at_each_call, source, tmp_path, is_thorough)[0]
    assert outcomes == {(0, 0), (0, 1), (1, 1)}


def test_ctrl_c_leaves_nothing_and_gc_spares_a_copy_in_flight(source, run):
    seen = []

    def interrupt(*_):
        seen.extend(cli("gc", run, "--delete", "--job-ended", "--json").json)
        raise KeyboardInterrupt

    with mock.patch.object(LocalBackend, "sync_folder", interrupt):
        assert (cli("copy", source, run).code, saves_in(run)) == (130, [])
    assert [each["reason"] for each in seen] == ["its job is still writing it"]


_PEAK = """
import sys
from asyncckpt.cli.app import app
from asyncckpt.load import windows

def peak():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if "VmHWM" in line)

windows.SMALLEST_WINDOW = 2 << 20
before = peak()
app(["copy", *sys.argv[1:]], standalone_mode=False)
print(peak() - before, "torch" in sys.modules)
"""


def test_it_needs_no_torch_and_less_memory_than_one_tensor(tmp_path, run):
    weight = torch.full((24 << 20,), 0.5)
    torch.save({"a.weight": weight}, tmp_path / "big.pt")
    command = [sys.executable, "-c", _PEAK, tmp_path / "big.pt", run]
    grown, has_torch = subprocess.check_output(command, text=True).split()[-2:]
    assert (int(grown) < weight.nbytes / 2, has_torch) == (True, "False")
    assert open_checkpoint(run).read("model/a.weight").equal(weight)
