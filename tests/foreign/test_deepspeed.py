"""What DeepSpeed's engine saves on two ranks goes on training in any layout."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from asyncckpt import (
    DamagedCheckpointError,
    MismatchError,
    UnsupportedStateError,
    export,
)
from tests.foreign.deepspeed_runs import (
    SAVED_AT,
    TAG,
    Run,
    assert_holds,
    cases,
    convert,
    edit,
    read_all,
)
from tests.resume.harness import LAUNCH_SECONDS, Launch, chosen, digests

pytestmark = pytest.mark.timeout(LAUNCH_SECONDS)  # One test waits for all the cases.

RESUMED = cases(
    [
        "zero0", "zero0 bf16 frozen", "zero0 fp16 fused", "zero1 frozen extra",
        "zero2 fp16 robin aligned", "zero3 bf16 frozen extra warmup",
    ],
    [
        "zero0 fp16", "zero0 static", "zero0 bf16 shuffled", "zero0 bf16 slow",
        "zero0 bf16 fused frozen", "zero0 bf16 wrapped empty", "zero0 frozen extra",
        "zero1 bf16 acc",
        "zero1", "zero1 bf16", "zero1 fp16 twice", "zero1 bf16 acc frozen",
        "zero2", "zero2 bf16 robin", "zero2 bf16 aligned", "zero2 bf16 elastic",
        "zero2 static frozentie", "zero2 bf16 wrapped empty", "zero2 sgd",
        "zero2 bf16 offload", "zero2 bf16 cpuadam", "zero2 bf16 warmup twice",
        "zero3", "zero3 fp16", "zero3 fp16 frozentie init", "zero3 bf16 onegroup",
        "zero3 bf16 hpz frozen", "zero3 wrapped empty", "zero3 sgd",
        "zero3 bf16 params frozen", "zero3 bf16 cpuadam", "zero3 bf16 shuffled twice",
    ],
)  # fmt: skip
# The saved layout, the live one, and the live number of ranks.
MOVED = cases(
    [
        "zero3 frozen extra > fsdp2 frozen extra > 3",
        "zero1 frozen extra > fsdp1 frozen extra > 3",
        "zero3 frozen extra > ddp frozen extra > 1",
        "zero2 fp16 robin aligned > zero3 fp16 > 1",
    ],
    [
        *(
            f"{saved} > {live} > {ranks}"
            for saved in ("zero0", "zero2 robin", "zero3")
            for live in ("ddp", "fsdp1", "fsdp2", "zero1")
            for ranks in (1, 3)
        ),
        "zero0 > zero3 > 3",
        "zero3 bf16 > fsdp2 bf16 > 3",
        "zero0 bf16 > zero2 bf16 > 3",
        "zero1 bf16 acc > zero3 bf16 > 3",
        "zero3 bf16 cpuadam > fsdp2 bf16 > 3",
        "zero2 bf16 > zero3 bf16 cpuadam > 1",
        "zero3 frozentie > fsdp2 frozentie > 3",
        "zero3 wrapped > ddp > 3",
        "zero2 sgd > fsdp2 sgd > 3",
    ],
)
WITHOUT_OPTIMIZER = {
    "zero2 adafactor": "'RMS' belongs to a flat vector",
    "zero0 bf16 slow shuffled": "could not be matched",
}
EXCLUDED = ["zero2 frozen excluded", "zero3 frozen frozentie excluded"]


def save(words, root):
    run = Run(words)
    run.updates(0, SAVED_AT)
    run.save(root / words)
    saved = run.gathered()
    return saved, run.updates(SAVED_AT, 3), run.ending()


def resume(words, root):
    run = Run(words, seed=5)
    if words in WITHOUT_OPTIMIZER:
        with pytest.raises(MismatchError, match="Saved, but cannot be read"):
            run.load(root / words)
        return run.load(root / words, strict=False).notes
    if words in EXCLUDED:
        with pytest.raises(MismatchError) as raised:
            run.load(root / words)
        return str(raised.value), run.load(root / words, strict=False).notes
    loaded = run.load(root / words)
    facts = loaded.step, loaded.metadata, loaded.notes
    return facts, run.updates(SAVED_AT, 3), run.ending()


def on_two_ranks(words, root):
    return save(words, root), resume(words, root)


def move(case, root):
    saved, live, _ = case.split(" > ")
    run = Run(live, seed=5)
    run.load(root / saved / TAG)
    loaded = run.gathered()
    if dist.get_world_size() > 1 and "sgd" not in live:  # It looks at Adam's moments.
        run.assert_sharded()
    return loaded, run.updates(SAVED_AT, 3)


class Launches:
    """Each number of ranks is launched once, for all the selected cases."""

    def __init__(self, names, root):
        self.root, self._moves, self._names = root, {}, names
        saved = dict.fromkeys(name.partition(" > ")[0] for name in names)
        self.two = Launch(2, on_two_ranks, saved, root)

    def moved(self, case):
        ranks = case[-1]
        if ranks not in self._moves:
            names = [name for name in self._names if name.endswith(f"> {ranks}")]
            self._moves[ranks] = Launch(int(ranks), move, names, self.root)
        return self._moves[ranks][case]


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    return Launches(chosen(request), tmp_path_factory.mktemp("deepspeed"))


@pytest.mark.parametrize("case", RESUMED)
def test_the_same_layout_resumes_exactly(runs, case):
    for (_, *went_on), ((step, metadata, _), *resumed) in runs.two[case]:
        assert resumed == went_on
        assert (step, metadata) == (SAVED_AT, {"epoch": 7})


@pytest.mark.parametrize("case", RESUMED)
def test_what_is_read_equals_the_engines_gather(runs, case):
    (gathered, *_), _ = runs.two[case][0]
    if case.startswith("zero0") and not ("16" in case or "static" in case):
        # Only a live optimizer can name the state of a plain one.
        gathered = {name: each for name, each in gathered.items() if "/" not in name}
    assert_holds(read_all(runs.root / case / TAG), gathered)


@pytest.mark.parametrize(
    "case",
    cases(
        ["zero2 fp16 robin aligned", "zero3 bf16 frozen extra warmup"],
        ["zero2 bf16 robin", "zero3 fp16 frozentie init", "zero3 bf16 hpz frozen"],
    ),
)
def test_an_export_equals_that_of_zero_to_fp32(runs, case, tmp_path):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    runs.two[case]
    theirs = get_fp32_state_dict_from_zero_checkpoint(runs.root / case)
    export(runs.root / case, tmp_path, dtype="float32")
    ours = load_file(tmp_path / "model.safetensors")
    assert theirs.keys() - ours.keys() <= {"head.weight"}  # which is tied
    assert_holds(ours, {name: theirs[name].float() for name in ours})


@pytest.mark.parametrize("case", MOVED)
def test_another_layout_goes_on(runs, case):
    (saved, losses, _), _ = runs.two[case.partition(" > ")[0]][0]
    for loaded, own_losses in runs.moved(case):
        assert digests(loaded) == digests(saved)
        assert own_losses == pytest.approx(losses, rel=1e-2 if "16" in case else 1e-5)


@pytest.mark.parametrize("case", cases([], WITHOUT_OPTIMIZER))
def test_state_that_cannot_be_named_is_refused_or_left_out_with_a_note(runs, case):
    _, notes = runs.two[case][0]
    assert any(WITHOUT_OPTIMIZER[case] in note for note in notes)


@pytest.mark.parametrize("case", cases([], EXCLUDED))
def test_excluded_frozen_weights_are_missing_and_never_empty(runs, case):
    (gathered, *_), (error, notes) = runs.two[case][0]
    assert not any("ZeRO-3" in note for note in notes)
    assert "pos.weight" in error
    found = read_all(runs.root / case)
    lost = {"pos.weight", "blocks.0.gate", "blocks.1.up.bias"}
    if "frozentie" in case:
        lost.add("embed.weight")
        assert "head.weight" not in found
    assert gathered.keys() - found.keys() == lost
    assert_holds(found, {k: v for k, v in gathered.items() if k not in lost})


@pytest.mark.parametrize("case", cases([], ["zero0 bf16 slow"]))
def test_masters_that_only_their_order_tells_apart_get_a_note(runs, case):
    _, ((_, _, notes), *_) = runs.two[case][0]
    assert any("blocks.0.gate" in note and "order" in note for note in notes)


@pytest.mark.parametrize("case", cases([], ["zero2 bf16 robin"]))
def test_a_conversion_that_mixed_the_weights_up_is_refused(runs, case, tmp_path):
    (gathered, *_), _ = runs.two[case][0]
    convert(runs.root / case / TAG, tmp_path / "universal")
    name = "blocks.0.qkv.weight"
    converted = torch.load(tmp_path / "universal" / "zero" / name / "fp32.pt")
    assert not torch.equal(converted["param"], gathered[name])
    with pytest.raises(UnsupportedStateError, match="round_robin_gradients"):
        read_all(tmp_path / "universal")
    edit(tmp_path, "universal/*.pt", lambda saved: saved.update(ds_config="a path"))
    with pytest.raises(DamagedCheckpointError, match="do not round"):
        read_all(tmp_path / "universal")
