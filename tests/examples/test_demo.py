"""The demo and its training script, on a GPT-2 that is small enough for CI."""

import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from asyncckpt import list_checkpoints
from examples.finetune import read_text

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    GPT2LMHeadModel(GPT2Config(n_embd=32, n_layer=2, n_head=2)).save_pretrained(folder)
    AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(folder)
    return folder


def run(folder, *command):
    done = subprocess.run(
        [sys.executable, *command], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_demo_is_killed_and_resumes_exactly(model, tmp_path):
    text = tmp_path / "my text.txt"  # so short that the run spans epochs
    text.write_text("Every save is whole, or it is not there.\r\n" * 40, "utf-8-sig")
    output = run(
        tmp_path,
        EXAMPLES / "demo.py",
        *("--strategy=zero3", f"--model={model}", f"--data={text}"),
        *("--steps=16", "--save-every=4"),
    )
    assert "SIGKILL" in output
    assert "Loaded step" in output
    assert "The resumed run equals the uninterrupted one" in output
    assert list(tmp_path.iterdir()) == [text]


@pytest.mark.long
def test_its_script_runs_unchanged_under_accelerate_launch(model, tmp_path):
    run(
        tmp_path,
        *("-m", "accelerate.commands.launch", "--num_processes=1"),
        *(EXAMPLES / "finetune.py", f"--model={model}", "--steps=3", "--save-every=1"),
    )
    assert [c.step for c in list_checkpoints(tmp_path / "async-checkpoints")] == [2, 3]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_text_reads_the_same_however_it_was_typed(encoding, tmp_path):
    (tmp_path / "text").write_bytes("café\r\nb\rc\n".encode(encoding))
    assert read_text(tmp_path / "text") == "café\nb\nc\n"


@pytest.mark.parametrize("data", [b"caf\xe9", "text".encode("utf-16")])
def test_a_file_that_is_not_text_is_refused(data, tmp_path):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(SystemExit, match="not UTF-8 text"):
        read_text(tmp_path / "text")
