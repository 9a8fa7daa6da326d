"""Runs that 0.2.0 stored go on in every later version as they would have."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import AutoTokenizer

from asyncckpt import AsyncCheckpointer, LocalTier, export, open_checkpoint
from asyncckpt.storage import Location
from asyncckpt.tier.folder import location_for
from tests.release import make_golden_runs as golden
from tests.support.ranks import run_ranks

GOLDEN = Path(__file__).parent / "golden" / "format-1-runs"
EXPECTED = json.loads((GOLDEN / "expected.json").read_text())
# Another processor or torch may round the later steps in another way.
CLOSE = {"rel": 1e-4, "abs": 1e-5}


def test_a_lightning_job_goes_on_in_mid_epoch_with_its_average(tmp_path):
    run = shutil.copytree(GOLDEN / "lightning", tmp_path / "run")
    ranks = run_ranks(2, golden.lightning, run, 1, golden.END)
    for found, wanted in zip(ranks, EXPECTED["lightning"], strict=True):
        assert found == pytest.approx(wanted, **CLOSE)


def test_a_trainer_goes_on_and_exports_its_tokenizer(tmp_path):
    export(GOLDEN / "trainer", tmp_path / "model")
    assert AutoTokenizer.from_pretrained(tmp_path / "model").encode("the a") == [2, 3]
    run = shutil.copytree(GOLDEN / "trainer", tmp_path / "run")
    trainer = golden.trainer(tmp_path / "output", run, 4, seed=1)
    trainer.train(resume_from_checkpoint=True)
    found = next(trainer.model.parameters())[0].tolist()
    assert found == pytest.approx(EXPECTED["trainer"], **CLOSE)


def test_a_run_knows_its_best_and_what_was_rolled_back(tmp_path):
    assert open_checkpoint(GOLDEN / "rolled-back", "best").step == 1
    (file,) = export(GOLDEN / "rolled-back", tmp_path, last=2)
    assert load_file(file)["weight"].item() == 2.0


def test_a_local_checkpoint_is_resumed(tmp_path):
    run, tier = shutil.copytree(GOLDEN / "tiered/run", tmp_path / "run"), tmp_path / "t"
    node = location_for(Location.parse(tier), Location.parse(run))
    shutil.copytree(GOLDEN / "tiered/node", Path(node.path)).chmod(0o700)
    source, local = golden.counter(), LocalTier(tier, replicas=0)
    with AsyncCheckpointer(source, run, local=local) as checkpointer:
        assert checkpointer.load().step == 2
    assert source["model"].weight.item() == 2
