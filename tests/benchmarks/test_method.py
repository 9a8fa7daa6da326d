"""The benchmark's own checks and sums."""

from types import SimpleNamespace

import pytest
import torch
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM, GPT2LMHeadModel

from benchmarks import contenders, report
from benchmarks.__main__ import parse
from benchmarks.contenders.floors import Floor
from benchmarks.job import Job, SmallTensors, gpt2_config
from benchmarks.pipelined import deepseek_config
from benchmarks.scale_job import PipelineJob
from benchmarks.spec import GIB, CannotRun, Spec
from benchmarks.trials import saving

ALONE = SimpleNamespace(
    device="cpu", process_index=0, is_main_process=True, backward=torch.Tensor.backward
)


def record(contender, **samples):
    return {"spec": {"trial": "", "contender": contender}, "samples": samples}


def build(spec):
    model = SmallTensors(16)
    optimizer = torch.optim.AdamW(model.parameters())
    return Job(spec, ALONE, model, optimizer, 0)


@pytest.mark.parametrize("name", ["floor", "dcp-tuned"])
def test_a_trial_gives_a_sample_for_each_save_and_load(name, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "build", build)
    samples = saving.save_and_load(Spec("", name, str(tmp_path), saves=2))
    assert [len(samples[f]) for f in ("first_stall", "durable", "load")] == [1, 2, 2]


def test_a_load_that_restores_nothing_is_no_result(tmp_path, monkeypatch):
    class Idle(Floor):
        def load(self, step):
            pass

    monkeypatch.setattr(saving, "build", build)
    monkeypatch.setattr(contenders, "find", lambda name: Idle)
    with pytest.raises(CannotRun, match="did not restore"):
        saving.save_and_load(Spec("", "idle", str(tmp_path), saves=1))


@pytest.mark.parametrize("size", [0.1, 1.39, 14])
def test_the_state_has_the_size_that_was_asked_for(size):
    with torch.device("meta"):
        model = GPT2LMHeadModel(gpt2_config(size))
    model.tie_weights()
    assert 12 * model.num_parameters() == pytest.approx(size * GIB, rel=0.01)


@pytest.mark.parametrize("size", [0.1, 1.39, 14])
def test_the_mixture_of_experts_has_that_size_too(size):
    with torch.device("meta"):
        model = DeepseekV3ForCausalLM(deepseek_config(size))
    assert 12 * model.num_parameters() == pytest.approx(size * GIB, rel=0.01)


def test_the_simulated_stages_hold_each_tensor_of_deepseek_v3_once():
    with torch.device("meta"):
        model = DeepseekV3ForCausalLM(DeepseekV3Config())
    job = PipelineJob(1024, 16)
    held = [each for stage in range(16) for each in job.tensors(stage).items()]
    assert sorted(held) == sorted((n, t.shape) for n, t in model.state_dict().items())


def test_a_pipelines_ratio_to_dcp_is_judged_by_the_dense_models():
    def beside_dcp(stall, load):
        ours = record("asyncckpt", stall=[stall], load=[load])
        return [ours, record("dcp-tuned", stall=[1], load=[2])]

    suites = {"fsdp2": beside_dcp(0.5, 0.4), "pipeline": beside_dcp(0.4, 0.6)}
    text = " ".join(report.markdown({"suites": suites}).split())
    judged = "/ tuned DCP, over that ratio in fsdp2 | pipeline | 1.1x |"
    assert f"Stall {judged} 0.80x | met |" in text
    assert f"Load {judged} 1.50x | **missed** |" in text


def test_a_window_is_judged_by_its_worst_peak_and_by_the_floors_time_to_durable():
    mib = 1 << 20
    peaks = {"window_save": [87 * mib], "window_load": [0, 0, 348 * mib]}
    records = [
        record("floor", stall=[0.1], durable=[0.5]),
        record("window", stall=[0.4], window=[100 * mib], **peaks),
        record("save_state", stall=[0.8]),
    ]
    text = " ".join(report.markdown({"suites": {"state": records}}).split())
    judged = "with a window / (1.1x the window + 64 MiB) | state | 1x |"
    assert f"a save {judged} 0.50x | met |" in text
    assert f"a load {judged} 2.00x | **missed** |" in text
    assert "floor's time to durable | state | 1.15x | 0.80x | met |" in text
    assert "save_state's | state | 1x | 0.50x | met |" in text


def test_rounds_are_pooled_and_a_miss_and_an_absent_peer_are_reported():
    absent = {"spec": {"trial": "", "contender": "dcp"}, "error": "not installed"}
    records = [
        record("floor", stall=[0.1]),
        record("asyncckpt", stall=[0.11, 0.9]),
        absent,
        record("asyncckpt", stall=[0.12]),
    ]
    text = " ".join(report.markdown({"suites": {"state": records}}).split())
    assert "| asyncckpt | 120 (110-900) |" in text
    assert "| 1.15x | 1.20x | **missed** |" in text
    assert "tuned DCP | state | 0.2x | not measured |" in text
    assert "DCP, default did not run: not installed" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("stat", "no suite 'stat'"),
        ("--size 0", "0 is too small"),
        ("--device cuda --ranks 99", "needs as many GPUs"),
        ("--report --out nowhere", "nowhere holds no results.json"),
    ],
)
def test_a_mistake_in_the_options_is_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        parse(arguments.split())
    assert message in capsys.readouterr().err
