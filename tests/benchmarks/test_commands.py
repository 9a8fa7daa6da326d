"""The benchmarks that are commands of their own still fit the library."""

import json
import subprocess
import sys
from importlib import import_module

import pytest


@pytest.mark.parametrize(
    "name", ["scale", "scale_tier", "foreign_dcp", "foreign_deepspeed"]
)
def test_it_has_all_that_it_imports(name):
    assert callable(import_module(f"benchmarks.{name}").main)


@pytest.mark.long
def test_the_choice_of_a_local_checkpoint_is_timed(tmp_path):
    command = [sys.executable, "-m", "benchmarks.scale_tier", "--tier", tmp_path]
    printed = subprocess.check_output([*command, "--ranks", "24", "--repeats", "1"])
    assert json.loads(printed)["nodes"] == 3
