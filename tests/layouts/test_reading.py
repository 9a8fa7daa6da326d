"""A rank fetches only its share, and a reader needs none of the frameworks."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from torch import nn

from asyncckpt.format import hashes
from asyncckpt.storage import Storage
from tests.resume.harness import Job, Launch

BLOCK = 4096
WEIGHTS = 3
STATE_BYTES = 3 * WEIGHTS * 360 * 360 * 4


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Linear(360, 360, bias=False) for _ in range(WEIGHTS))
        )

    def forward(self, tokens):
        return self.layers(tokens.float().repeat(1, 45) / 50).square().mean()


def save(strategy, root):
    job = Job(strategy, make_model=Wide)
    job.train(1)
    with mock.patch.object(hashes, "BLOCK_BYTES", BLOCK):
        job.checkpointer(root / strategy).save(1).result()
    return job.weights(), job.moments()


def load(pair, root):
    source, strategy = pair
    job, fetched = Job(strategy, make_model=Wide, seed=1), []

    def read_into(self, name, offset, out, original=Storage.read_into):
        fetched.append((name.rpartition("/")[2], len(out)))
        original(self, name, offset, out)

    with mock.patch.object(Storage, "read_into", read_into):
        job.checkpointer(root / source).load()
    return job.weights(), job.moments(), fetched


PAIRS = [("zero3", "fsdp2"), ("fsdp2", "zero2"), ("ddp", "zero3")]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    return root, Launch(2, save, [source for source, _ in PAIRS], root)


@pytest.fixture(scope="module")
def loaded(saved):
    return Launch(3, load, PAIRS, saved[0])


@pytest.mark.parametrize("pair", PAIRS, ids="-to-".join)
def test_a_rank_fetches_its_share_and_a_block_at_each_end(saved, loaded, pair):
    ranges = 2 * 3 * WEIGHTS  # each tensor's share may lie with both writers
    small_state = 16 << 10
    for *state, fetched in loaded[pair]:
        assert tuple(state) == saved[1][pair[0]][0]
        total = sum(size for _, size in fetched)
        assert (
            STATE_BYTES / 3
            <= total
            <= STATE_BYTES / 3 + 2 * BLOCK * ranges + small_state
        )


def test_a_plain_process_reads_and_verifies(saved):
    root, launch = saved
    script = """
import hashlib, sys
from asyncckpt import open_checkpoint
checkpoint = open_checkpoint(sys.argv[1])
checkpoint.verify()
assert "optimizer/model/layers.0.weight/exp_avg" in checkpoint.names()
weight = checkpoint.read("model/layers.2.weight")
assert not {"accelerate", "deepspeed"} & set(sys.modules)
assert not sys.modules["torch"].distributed.is_initialized()
print(hashlib.sha1(weight.numpy().tobytes()).hexdigest())
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", script, root / "zero3"],
        cwd=Path(__file__).parents[2],
        text=True,
    )
    assert printed.startswith(launch["zero3"][0][0]["layers.2.weight"][1])
