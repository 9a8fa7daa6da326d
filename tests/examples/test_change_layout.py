"""ZeRO-3 on 2 ranks, to S3, to FSDP2 on 3 ranks, to ``from_pretrained``."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from tests.cli.conftest import cli
from tests.support.servers import free_port

EXAMPLES = Path(__file__).parents[2] / "examples"
# distilbert/distilgpt2 also passes, in a few minutes.
MODEL = os.environ.get("TEST_MODEL")


def launch(server, ranks, strategy, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run"]
    command += [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    command += [f"--master-port={free_port()}", EXAMPLES / "cpu_launch.py"]
    command += [f"--strategy={strategy}", EXAMPLES / "change_layout.py", *arguments]
    environment = os.environ | {
        "AWS_ACCESS_KEY_ID": server.options["key"],
        "AWS_SECRET_ACCESS_KEY": server.options["secret"],
        "AWS_ENDPOINT_URL": server.options["endpoint_url"],
        "FSSPEC_S3_ENDPOINT_URL": server.options["endpoint_url"],
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    return done.stdout, dict(
        re.findall(r"step (\d+): held-out loss (\S+)", done.stdout)
    )


@pytest.mark.long
def test_a_run_changes_its_layout_and_exports_the_same_logits(minio, tmp_path):
    model, url = MODEL or tmp_path / "model", minio.fresh_url()
    if not MODEL:
        config = GPT2Config(n_embd=32, n_layer=2, n_head=2)
        GPT2LMHeadModel(config).save_pretrained(model)
        AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(model)
    common = (url, f"--model={model}")
    _, first = launch(minio, 2, "zero3", *common, "--steps=3", "--batch-size=3")
    output, second = launch(
        minio, 3, "fsdp2", *common, "--steps=6", f"--export={tmp_path / 'hub'}"
    )
    assert first["0"] != first["3"] == second["3"] != second["6"]
    assert "differ from the live model's by 0 at most" in output
    saves = cli(
        "ls", url, "--json", "--storage-options", json.dumps(minio.options)
    ).json
    layouts = [(save["step"], save["strategy"], save["world_size"]) for save in saves]
    assert layouts == [(3, "ZeRO-3", 2), (6, "FSDP2", 3)]
