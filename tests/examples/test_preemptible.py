"""The preemptible example: its Slurm script, real torchrun, and loader workers."""

import os
import runpy
import signal
import sys
from pathlib import Path

import pytest
import torch

from asyncckpt import list_checkpoints, open_checkpoint
from tests.support.programs import ROOT, supervised, until
from tests.support.ranks import free_port

pytest_plugins = ["tests.support.programs"]

# One node's worth of what the script asks of Slurm.
STAND_INS = {
    "srun": 'echo $$ > "$0.pid"; while [[ $1 == --* ]]; do shift; done; exec "$@"',
    "scancel": 'kill -s "${1#--signal=}" "$(cat "${0%/*}/srun.pid")"',
    "scontrol": '[ "$1" = show ] && echo 127.0.0.1 || echo "scontrol $*"',
}


def example(*arguments):
    sys.argv[1:] = map(str, arguments)
    runpy.run_path(str(ROOT / "examples/preemptible.py"), run_name="__main__")


@pytest.mark.long
@pytest.mark.skipif(torch.__version__ < "2.10", reason="no --shutdown-timeout")
def test_the_early_signal_ends_in_one_checkpoint_that_resumes_exactly(launch, tmp_path):
    for name, text in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    run, log = tmp_path / "run", tmp_path / "log"
    with supervised(
        ["bash", "examples/preemptible.slurm", run],
        log,
        PATH=f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        PYTHONPATH=str(ROOT),
        CUDA_VISIBLE_DEVICES="",
        MASTER_PORT=str(free_port()),
        SLURM_JOB_ID="7",
        SLURM_JOB_NUM_NODES="1",
        SLURM_NODEID="0",
        SLURM_GPUS_ON_NODE="2",
    ) as job:
        until(
            lambda: "step 1:" in log.read_text() or job.poll() is not None,
            log.read_text,
            seconds=240,
        )
        job.send_signal(signal.SIGUSR1)
        assert job.wait() == 0, log.read_text()
    output = log.read_text()
    found = list_checkpoints(run)
    assert len(found) == 1, output
    assert f"Preempted at step {found[0].step}\n" in output
    assert output.endswith("scontrol requeue 7\n")

    for path in (run, tmp_path / "uninterrupted"):
        for rank in launch(2, example, path, "--steps", found[0].step + 5):
            assert rank.wait() == 0, rank.output
    resumed, expected = open_checkpoint(run), open_checkpoint(path)
    assert resumed.step == expected.step == found[0].step + 5
    names = [name for name in expected.names() if name.startswith(("model", "optim"))]
    assert names
    for name in names:
        assert torch.equal(resumed.read(name), expected.read(name)), name
