"""Experts on some ranks, then on others, then in the files of ``save_pretrained``."""

import contextlib
import io
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from asyncckpt import list_checkpoints
from tests.support.ranks import free_port, run_ranks
from tests.support.versions import trains_experts

SCRIPT = str(Path(__file__).parents[2] / "examples" / "moe.py")


def run_script(arguments):
    sys.argv = [SCRIPT, *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(SCRIPT, run_name="__main__")
    return output.getvalue()


def forked(ranks, *arguments):
    """As under torchrun, without each rank's slow imports."""
    return run_ranks(ranks, run_script, arguments)[0]


def torchrun(ranks, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run"]
    command += [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    command += [f"--master-port={free_port()}", SCRIPT, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def losses(output):
    found = re.findall(r"step (\d+): held-out loss (\S+)", output)
    return {int(step): float(loss) for step, loss in found}


@trains_experts
@pytest.mark.parametrize(
    ("launch", "before", "after"),
    [(forked, 3, 2), pytest.param(torchrun, 4, 2, marks=pytest.mark.long)],
)
def test_experts_move_to_other_ranks_and_export_as_save_pretrained_writes_them(
    tmp_path, monkeypatch, launch, before, after
):
    monkeypatch.setenv("TEST_BACKEND", "")  # The script starts its own process group.
    run, ours, theirs = str(tmp_path / "run"), tmp_path / "ours", tmp_path / "theirs"
    first = losses(launch(before, run, "--steps=2"))
    outputs = f"--export={ours}", f"--save-pretrained={theirs}"
    second = losses(launch(after, run, "--steps=4", *outputs))
    assert first[0] > first[2] == pytest.approx(second[2], abs=1e-5)
    assert second[4] < second[2]
    assert [checkpoint.step for checkpoint in list_checkpoints(run)] == [2, 4]

    assert {p.name for p in ours.iterdir()} == {p.name for p in theirs.iterdir()}
    # The order of the tensors in the file, and its header's padding, may differ.
    exported, saved = (load_file(each / "model.safetensors") for each in (ours, theirs))
    assert "model.layers.1.mlp.experts.11.up_proj.weight" in exported
    torch.testing.assert_close(exported, saved, rtol=0, atol=0)
    for path in theirs.glob("*.json"):
        assert json.loads((ours / path.name).read_text()) == json.loads(
            path.read_text()
        )
