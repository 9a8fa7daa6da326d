from unittest import mock

import pytest
import torch

from asyncckpt import AsyncCheckpointer
from tests.support.accelerators import forget_accelerate


@pytest.fixture
def own_accelerate():
    with mock.patch.dict("os.environ"):
        yield
    forget_accelerate()


@pytest.fixture
def load(tmp_path):
    def load(state, source, **options):
        torch.save(state, tmp_path / "old.pt")
        with AsyncCheckpointer(source, tmp_path / "run") as checkpointer:
            return checkpointer.load(tmp_path / "old.pt", **options)

    return load
