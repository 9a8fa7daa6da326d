import json
import shutil
from typing import NamedTuple

import numpy
import pytest
import torch
from typer.testing import CliRunner

from asyncckpt import AsyncCheckpointer
from asyncckpt.cli.app import app

ODD_TEXT = "[bold red]x[/]\x1b]0;title\x07\nforged"


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def cli(*arguments, **environment):
    result = CliRunner().invoke(
        app, list(map(str, arguments)), env=environment, catch_exceptions=False
    )
    return Outcome(result.exit_code, result.stdout, result.stderr)


def folder_of(run, step):
    return next(run.glob(f"step-{step:08d}-*"))


def save_three(path, **options):
    """From one save to the next, one weight grows by 0.5 and nothing else changes."""
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 2))
    model.register_buffer("[red]\x1b[2J", torch.tensor([torch.nan]))
    torch.nn.init.ones_(model[1].weight)
    metadata = {
        "loss": numpy.float32(0.25),
        "gap": float("nan"),
        "dtype": torch.bfloat16,
        "shape": torch.Size([2, 3]),
        "counts": {1: numpy.arange(2)},
        "note": ODD_TEXT,
    }
    with AsyncCheckpointer({"model": model}, path, **options) as checkpointer:
        for step in (10, 20, 30):
            checkpointer.save(step, metadata=metadata)
            model[1].weight.data[0, 0] += 0.5


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    run = tmp_path_factory.mktemp("original")
    save_three(run)
    return run


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")
