import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from peft import PeftModel
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from asyncckpt import list_checkpoints
from tests.support.ranks import free_port

SCRIPT = Path(__file__).parents[2] / "examples" / "trainer_lora.py"


def save_tiny_model(folder):
    words = {word: n for n, word in enumerate(["?", "the", "a", "is", "of", ".", ","])}
    tokenizer = Tokenizer(models.WordLevel(words, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="?")
    fast.save_pretrained(folder)
    config = GPT2Config(vocab_size=len(words), n_embd=8, n_layer=1, n_head=1)
    GPT2LMHeadModel(config).save_pretrained(folder)


def run(folder):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", SCRIPT]
    command += ["--model=model", "--steps=4", "--save-every=2"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.long
def test_a_second_run_resumes_and_ends_with_the_same_adapter(tmp_path):
    save_tiny_model(tmp_path / "model")
    run(tmp_path)
    adapter = tmp_path / "lora" / "adapter_model.safetensors"
    whole = adapter.read_bytes()
    adapter.unlink()
    _, last = list_checkpoints(tmp_path / "lora" / "_async-checkpoints")
    assert last.world_size == 2
    assert "eval_loss" in last.metadata  # it is the best, so the adapter is step 4's
    shutil.rmtree(last.path)
    assert "Loaded step 2" in run(tmp_path)
    assert adapter.read_bytes() == whole
    base = GPT2LMHeadModel.from_pretrained(tmp_path / "model")
    weights = PeftModel.from_pretrained(base, adapter.parent).state_dict()
    assert any(value.any() for name, value in weights.items() if "lora_B" in name)
