"""Golden checkpoints for each entry of ``requires``, and of 0.1.0's pipelines."""

import json
from pathlib import Path
from unittest import mock

import pytest
from safetensors.torch import load_file

from asyncckpt import AsyncCheckpointer, MismatchError, open_checkpoint
from tests.release import make_golden_layouts as golden
from tests.support.pipelines import assert_same
from tests.support.ranks import run_ranks
from tests.support.versions import is_older

GOLDEN = Path(__file__).parent / "golden"
FEATURES = [
    GOLDEN / "format-1-requires" / n for n in ("stages", "packing", "composites")
]
APART = [GOLDEN / "format-1-apart" / n for n in ("plain", "ddp", "fsdp2", "wrappers")]


def resume(paths, whole):
    for path in paths:
        job = golden.build(path.name, 1, whole=whole)
        AsyncCheckpointer(job.source, path).load()
        assert_same(
            job.gather(), load_file(path.with_suffix(".safetensors")), path.name
        )
        job.step(1)


def test_each_resumes_in_its_own_layout():
    run_ranks(golden.RANKS, resume, FEATURES[:2] + APART, False)


def test_those_with_a_requirement_load_into_one_process():
    # An older torchao cannot build the newer one's moments.
    run_ranks(0, resume, FEATURES[: 2 if is_older("torchao", "0.16") else 3], True)


def test_a_subclass_of_another_version_is_a_mismatch_and_not_damage():
    from torchao.optim.subclass_8bit import OptimState8bit

    refusing = {"__tensor_unflatten__": mock.Mock(side_effect=TypeError("too many"))}
    with (
        mock.patch.multiple(OptimState8bit, **refusing),
        pytest.raises(MismatchError, match="version of its library that saved it"),
    ):
        resume(FEATURES[2:], True)


@pytest.mark.parametrize("path", APART, ids=lambda path: path.name)
def test_one_stage_of_an_old_pipeline_is_not_taken_for_the_whole(path):
    open_checkpoint(path).verify()
    with pytest.raises(MismatchError):
        resume([path], True)


def required_by(checkpoint):
    return json.loads(Path(checkpoint.path, "manifest.json").read_bytes())["requires"]


@pytest.mark.parametrize("path", FEATURES, ids=lambda path: path.name)
def test_each_requires_its_feature_and_verifies(path):
    checkpoint = open_checkpoint(path)
    checkpoint.verify()
    assert required_by(checkpoint) == [path.name]


def make_all(root):
    for path in FEATURES:
        golden.make(root, path.name)


def test_a_save_still_names_what_it_requires(tmp_path):
    run_ranks(golden.RANKS, make_all, tmp_path)
    for path in FEATURES:
        assert required_by(open_checkpoint(tmp_path / path.name)) == [path.name]
