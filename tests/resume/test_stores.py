"""Sharded jobs resume exactly from buckets, and across two torchrun nodes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.resume.harness import LAUNCH_SECONDS, Launch, first_run, job_of, second_run
from tests.support.ranks import free_port

SHARDED = ("zero3", "fsdp2")
IN_BUCKETS = [
    (strategy, store) for strategy in SHARDED for store in ("s3", "gcs", "az")
]


def first(case, stores):
    strategy, store = case
    url, options = stores[store]
    make_job = job_of(strategy, precision="bf16")
    job, outcome = first_run(make_job, f"{url}/{strategy}", storage_options=options)
    job.assert_sharded()
    return outcome


def second(case, stores):
    strategy, store = case
    url, options = stores[store]
    make_job = job_of(strategy, precision="bf16")
    return second_run(make_job, f"{url}/{strategy}", storage_options=options)[1]


@pytest.fixture(scope="module")
def in_buckets(moto, gcs, azurite):
    stores = {
        "s3": (moto.fresh_url(), moto.options),
        "gcs": (gcs.fresh_url(), gcs.options),
        "az": (azurite.fresh_url(), azurite.options),
    }
    return [Launch(2, function, IN_BUCKETS, stores) for function in (first, second)]


@pytest.mark.parametrize("case", IN_BUCKETS, ids="-".join)
def test_a_run_resumes_from_a_bucket(in_buckets, case):
    assert in_buckets[1][case] == in_buckets[0][case]


def on_two_nodes(phase, folder):
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2"),
        *("--nproc-per-node=1", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1"),
        f"--master-port={free_port()}",
    ]
    nodes = [
        subprocess.Popen(
            [*command, f"--node-rank={node}", "-m", __name__, phase, folder],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"TORCHDYNAMO_DISABLE": "1"},
        )
        for node in range(2)
    ]
    try:
        assert [node.wait(LAUNCH_SECONDS) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
            node.wait()
    return [json.loads((folder / f"{phase}-{n}.json").read_text()) for n in range(2)]


@pytest.mark.long
def test_a_run_resumes_across_two_nodes(tmp_path):
    went_on = on_two_nodes("first", tmp_path)
    assert on_two_nodes("second", tmp_path) == went_on
    assert went_on[0] != went_on[1]


if __name__ == "__main__":
    import torch.distributed as dist

    from tests.support.strategies import shutdown

    _, phase, folder = sys.argv
    dist.init_process_group("gloo")
    run = first if phase == "first" else second
    outcomes = [run((s, "disk"), {"disk": (folder, None)}) for s in SHARDED]
    Path(folder, f"{phase}-{os.environ['GROUP_RANK']}.json").write_text(
        json.dumps(outcomes)
    )
    shutdown()
