"""The scripts of docs/recipes.md: killed, resumed, and compared with whole runs."""

import os
import runpy
import shutil
import signal
import sys
from itertools import count
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

from asyncckpt import list_checkpoints
from tests.support.programs import ROOT, until

pytest_plugins = ["tests.support.programs"]


def run_example(name, run, dies_after, *arguments):
    """Return its globals. It is killed after ``dies_after`` updates and a commit."""

    def die(*_):
        if next(updates) == dies_after:
            until(lambda: list_checkpoints(run))
            os.kill(os.getpid(), signal.SIGKILL)

    updates = count()
    register_optimizer_step_pre_hook(die)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sys.argv[1:] = arguments
    return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def finish(ranks):
    for rank in ranks:
        assert rank.wait() == 0, rank.output
    return ranks[0].output


def kill(ranks):
    """The rank that dies first may make the other fail."""
    assert -signal.SIGKILL in [rank.wait() for rank in ranks], ranks[0].output


def steps_run(output):
    lines = (line for line in output.splitlines() if line.startswith("step "))
    return {int(line.split()[1].rstrip(":")): line for line in lines}


def titan(folder, dies_after, *arguments):
    """Leave the weights and moments, as torch gathers them, in ``state.pt``."""
    run = f"{folder}/run"
    with mock.patch.object(dist, "destroy_process_group"):
        job = run_example(
            "titan_style.py", run, dies_after, run, "--interval=2", *arguments
        )
    state = {"tokens": job["train_state"].ntokens_seen}
    for name, param in job["model"].named_parameters():
        assert param.to_local().numel() < param.numel()
        moments = job["optimizers"][0].state[param]
        state[name] = [
            each.detach().full_tensor()
            for each in (param, moments["exp_avg"], moments["exp_avg_sq"])
        ]
    if dist.get_rank() == 0:
        torch.save(state, f"{folder}/state.pt")
    dist.barrier()
    dist.destroy_process_group()


def test_the_titan_loop_resumes_exactly_and_on_other_ranks(launch, tmp_path):
    whole, killed, two, three = (tmp_path / name for name in "abcd")
    expected = steps_run(finish(launch(2, titan, whole, None, "--steps=6")))
    kill(launch(2, titan, killed, 3, "--steps=6"))
    for folder in (two, three):
        shutil.copytree(killed, folder)
    resumed = steps_run(finish(launch(2, titan, killed, None, "--steps=6")))
    assert resumed == {step: expected[step] for step in range(3, 7)}
    ends = [torch.load(folder / "state.pt") for folder in (killed, whole)]
    torch.testing.assert_close(*ends, rtol=0, atol=0)

    # The same samples follow on two ranks and on three. Only the order of sums differs.
    for ranks, folder in ((2, two), (3, three)):
        job = launch(ranks, titan, folder, None, "--steps=4", "--restart-data")
        assert [*steps_run(finish(job))] == [3, 4]
    ends = [torch.load(folder / "state.pt") for folder in (three, two)]
    for end in ends:  # Keys' biases have no gradient but noise, which Adam scales up.
        for n in range(2):
            del end[f"layers.{n}.self_attn.in_proj_bias"]
    torch.testing.assert_close(*ends, rtol=1e-3, atol=1e-5)


def lora(folder, dies_after):
    arguments = "--max-train-steps=7", "--checkpointing-steps=4"
    run = f"{folder}/checkpoints"
    job = run_example(
        "diffusers_lora.py", run, dies_after, f"--output-dir={folder}", *arguments
    )
    if os.environ["RANK"] == "0":
        check_exports(folder, job["unet"].module, job["ema"], job["lora_layers"])


@torch.no_grad()
def check_exports(folder, unet, ema, layers):
    """Each export, loaded into the base model, computes what the live model does."""
    from diffusers import DDIMScheduler, StableDiffusionPipeline

    def base():
        model = type(unet).from_config(unet.config)
        weights = unet.state_dict().items()
        model.load_state_dict(
            {k.replace(".base_layer", ""): v for k, v in weights if "lora_" not in k}
        )
        return model

    inputs = torch.randn(1, 4, 8, 8), 5, torch.randn(1, 3, 8)
    outputs = {"last": unet(*inputs).sample}
    ema.copy_to(layers)
    outputs["ema"] = unet(*inputs).sample
    assert not torch.equal(*outputs.values())
    for name, expected in outputs.items():
        scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
        pipeline = StableDiffusionPipeline(
            None, None, None, base(), scheduler, None, None, None, False
        )
        pipeline.load_lora_weights(f"{folder}/{name}")
        model = base()
        model.load_lora_adapter(f"{folder}/{name}", use_safetensors=True, prefix="unet")
        for each in (pipeline.unet, model):
            assert torch.equal(each(*inputs).sample, expected)


def test_the_diffusers_loop_resumes_exactly_and_exports_both_loras(launch, tmp_path):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    expected = steps_run(finish(launch(2, lora, whole, None)))
    kill(launch(2, lora, killed, 5))
    output = finish(launch(2, lora, killed, None))
    assert steps_run(output) == {step: expected[step] for step in (5, 6, 7)}
    for name in ("last", "ema"):
        file = f"{name}/pytorch_lora_weights.safetensors"
        ends = load_file(killed / file), load_file(whole / file)
        torch.testing.assert_close(*ends, rtol=0, atol=0)
