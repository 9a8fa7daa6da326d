"""Checkpoints that releases stored. Every later version must load them, whole.

Beside each lies what the framework gathered, and what the saving job did next.
"""

from pathlib import Path

import pytest
from safetensors.torch import load_file

from asyncckpt import AsyncCheckpointer, open_checkpoint
from tests.release import make_golden as golden
from tests.release.test_docs import python_blocks
from tests.support import strategies
from tests.support.ranks import run_ranks

FORMATS = [Path(__file__).parent / "golden" / name for name in ["format-1"]]
each_format = pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)


def expected(folder, strategy, *prefixes):
    tensors = load_file(folder / f"{strategy}.safetensors")
    return {name: t for name, t in tensors.items() if name.startswith(prefixes)}


def assert_equal(found, wanted):
    assert wanted
    assert found.keys() == wanted.keys()
    assert [name for name in wanted if not found[name].equal(wanted[name])] == []


def resume(folder, saved, strategy):
    job = strategies.build(strategy, precision=golden.RECIPES[saved], seed=9)
    accelerator, model, optimizer, scheduler, loader = job
    tracker, notes = golden.Tracker(filled=False), []
    accelerator.register_for_checkpointing(tracker)
    accelerator.register_load_state_pre_hook(
        lambda models, at: notes.append(Path(at, golden.HOOK_FILE).read_text())
    )
    with AsyncCheckpointer(accelerator, folder / saved, run_hooks=True) as checkpointer:
        checkpoint = checkpointer.load()
        follows = golden.what_follows(
            accelerator, scheduler, checkpointer.batches(loader)
        )
    assert (checkpoint.step, checkpoint.metadata) == (golden.STEP, golden.METADATA)
    assert repr(tracker.state) == repr(golden.Tracker(filled=True).state)
    assert notes == [golden.HOOK_TEXT]
    state = golden.gathered(accelerator, model, optimizer)
    assert_equal(state, expected(folder, saved, "model/", "optimizer/"))
    if strategy == saved:
        rank = f"rank{accelerator.process_index}/"
        assert_equal(follows, expected(folder, saved, rank))


def resume_all(folder, strategy):
    for saved in golden.RECIPES:
        resume(folder, saved, strategy or saved)


@each_format
def test_each_resumes_in_its_own_layout(folder):
    run_ranks(golden.RANKS, resume_all, folder, None)


@each_format
def test_each_loads_into_one_process(folder):
    run_ranks(0, resume_all, folder, "single")


@each_format
@pytest.mark.parametrize("strategy", golden.RECIPES)
def test_each_verifies_and_reads_with_our_reader_and_the_documented_one(
    folder, strategy
):
    checkpoint = open_checkpoint(folder / strategy)
    checkpoint.verify()
    wanted = expected(folder, strategy, "model/", "optimizer/")
    assert_equal({name: checkpoint.read(name).float() for name in wanted}, wanted)
    documented = {}
    exec(python_blocks("docs/format.md")[0], documented)
    for name, tensor in wanted.items():
        found = documented["read_float32"](checkpoint.path, name)
        assert found.tolist() == tensor.tolist(), name
