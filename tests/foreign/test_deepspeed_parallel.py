"""DeepSpeed's pipelines, MoE layers and universal format, and what is refused."""

import shutil

import pytest
import torch.distributed as dist

from asyncckpt import DamagedCheckpointError, UnsupportedStateError, open_checkpoint
from tests.foreign.deepspeed_runs import assert_holds, cases, convert, edit, read_all
from tests.layouts.deepspeed_jobs import Job
from tests.resume.harness import LAUNCH_SECONDS, Launch, chosen, digests
from tests.support.versions import needs_deepspeed_0_20

# One test waits for all the cases.
pytestmark = [pytest.mark.timeout(LAUNCH_SECONDS), needs_deepspeed_0_20]

TAG = "global_step2"
# Each is a job of `deepspeed_jobs`, and its number of ranks.
PIPE, MOE = "pipe pp2 zero1 bf16 @2", "moe ep2 zero2 bf16 @2"
ZERO2, ZERO3 = "mlp zero2 bf16 frozen @2", "mlp zero3 bf16 frozen @2"
READ = cases(
    [PIPE, MOE],
    [
        "pipe pp1 zero1 @2", "pipe pp2 zero1 frozen counting @2",
        "pipe pp2 zero1 bf16acc @4", "pipe pp4 zero1 fp16 untied @4",
        "pipe pp2 ep2 zero1 moe @4", "moe ep1 zero1 @2", "moe ep2 zero1 bf16acc @2",
        "moe ep2 zero2 fp16 frozen residual @4", "moe ep2 zero1 datafirst @4",
        "moe ep4 zero2 @4",
    ],
)  # fmt: skip
CONVERTED = cases(
    [ZERO2, ZERO3],
    [
        "mlp zero1 bf16acc @2", "mlp zero2 fp16 @4", "tiedllama zero1 @2",
        "tiedllama zero3 bf16 @4", "mlp tp2 zero1 @4", "gated tp2 zero2 bf16 @2",
        "llama tp2 zero3 @4", "mixtral ep2 zero1 @2", "mixtral ep2 zero3 bf16 @4",
    ],
)  # fmt: skip
REFUSED = {
    "mlp tp2 zero1 @2": "tensor or sequence parallelism",
    "mixtral ep2 zero1 @2": "AutoEP",
    "mixtral ep2 zero3 bf16 @4": "AutoEP",
    "pipe pp2 zero0 @2": "pipeline parallelism and no ZeRO",
    "pipe pp2 zero1 halftied @2": "copies of tied_modules.mix.bias",
    "moe ep2 zero0 @2": "MoE layers",
}


def save(case, root):
    words = case.partition(" @")[0]
    job = Job(words)
    job.train(2)
    job.engine.save_checkpoint(str(root / case))
    if case in REFUSED and "mixtral" not in case:
        return None
    saved = job.whole_state()
    if dist.get_rank() == 0 and job.kind not in ("pipe", "moe"):
        convert(root / case / TAG, root / case / "universal")
    dist.barrier()
    job = Job(words, seed=5)
    tag = TAG if job.kind in ("pipe", "moe") else "universal"
    with job.checkpointer(root / "unused") as checkpointer:
        checkpointer.load(root / case / tag)
    assert not job.stale_weights()
    return saved, digests(job.whole_state())


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """Returns the folder of a case, and what each rank saw."""
    root, launches = tmp_path_factory.mktemp("deepspeed"), {}

    def run(case):
        ranks = case[-1]
        if ranks not in launches:
            names = [name for name in chosen(request) if name.endswith(ranks)]
            launches[ranks] = Launch(int(ranks), save, names, root)
        return root / case, launches[ranks][case]

    return run


@pytest.mark.parametrize("case", READ)
def test_pipelines_and_experts_are_read_under_global_names(runs, case):
    folder, results = runs(case)
    for saved, loaded in results:
        assert_holds(read_all(folder / TAG), saved)
        assert loaded == digests(saved)


@pytest.mark.parametrize("case", CONVERTED)
def test_a_universal_checkpoint_equals_the_engines_gather(runs, case):
    folder, results = runs(case)
    for saved, loaded in results:
        assert_holds(read_all(folder / "universal"), saved)
        assert loaded == digests(saved)


@pytest.mark.parametrize("case", cases(list(REFUSED)[:1], list(REFUSED)[1:]))
def test_a_layout_that_cannot_be_read_is_refused_by_name(runs, case):
    folder, _ = runs(case)
    with pytest.raises(UnsupportedStateError, match=REFUSED[case]):
        open_checkpoint(folder / TAG)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        (PIPE, f"{TAG}/layer_02-model_states.pt"),
        (PIPE, f"{TAG}/mp_rank_01_model_states.pt"),
        (PIPE, f"{TAG}/bf16_zero_pp_rank_0_mp_rank_01_optim_states.pt"),
        (MOE, f"{TAG}/layer_0_expert_3_mp_rank_00_model_states.pt"),
        (ZERO2, "universal/zero/out.bias/exp_avg_sq.pt"),
        (ZERO2, "universal/zero/optimizer_state.pt"),
        (ZERO3, "universal/zero_pp_rank_1_mp_rank_00_model_states.pt"),
    ],
)
def test_a_missing_file_is_named(runs, case, name, tmp_path):
    folder = shutil.copytree(runs(case)[0], tmp_path / "copy")
    (folder / name).unlink()
    tag, _, inside = name.partition("/")
    with pytest.raises(DamagedCheckpointError, match=f"{inside} is missing"):
        open_checkpoint(folder / tag)


@pytest.mark.parametrize("case", cases([], ["moe ep2 zero1 datafirst @4"]))
def test_experts_are_not_taken_from_the_wrong_ranks(runs, case, tmp_path):
    """Only the configuration tells their order, and just its path may be saved."""
    folder = shutil.copytree(runs(case)[0] / TAG, tmp_path / TAG)
    edit(folder, "[mz]*.pt", lambda saved: saved.update(ds_config="ds_config.json"))
    with pytest.raises(DamagedCheckpointError, match="different saves"):
        read_all(folder)


@pytest.mark.parametrize("case", [ZERO2])
def test_a_universal_weight_of_another_step_is_named(runs, case, tmp_path):
    folder = shutil.copytree(runs(case)[0] / "universal", tmp_path / "universal")
    edit(folder, "zero/out.bias/step.pt", lambda step: step.add_(1))
    with pytest.raises(DamagedCheckpointError, match=r"out\.bias.* different saves"):
        open_checkpoint(folder)
