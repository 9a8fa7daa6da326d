"""Every strategy and precision resumes bit for bit, in fresh processes."""

import pytest
from accelerate import DistributedDataParallelKwargs

from tests.resume.harness import LAST, first_run, job_of, launches, second_run
from tests.support.strategies import STRATEGIES

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
FP32_GRADIENTS = {"data_types": {"grad_accum_dtype": "fp32"}}
UNUSED = DistributedDataParallelKwargs(find_unused_parameters=True)
RANKS = {"single": 0, "fsdp1_hybrid": 4, "hsdp": 4, "fsdp2_tp": 4}

# By name: the ranks, the strategy, the options of `build`, and `overlap`.
CASES = {
    f"{strategy}-{precision}{'-overlap' * overlap}": (
        RANKS.get(strategy, 2),
        strategy,
        {"precision": precision},
        overlap,
    )
    for strategy in ("single", *STRATEGIES)
    for precision, overlap in (
        ("no", True),
        ("bf16", False),
        ("fp16", strategy.startswith("zero")),
    )
} | {
    "bf16_optimizer": (
        2, "zero1", {"precision": "bf16", "deepspeed_config": FP32_GRADIENTS}, True
    ),
    "zero2-round-robin": (2, "zero2", {"zero": {"round_robin_gradients": True}}, False),
    "zero2-offload": (2, "zero2", {"precision": "bf16", "zero": OFFLOAD}, True),
    "zero3-offload": (
        2,
        "zero3",
        {"precision": "bf16", "zero": {**OFFLOAD, "offload_param": {"device": "cpu"}}},
        True,
    ),
    "zero3-init": (2, "zero3", {"precision": "bf16", "zero_init": True}, False),
    "zero3-on-4": (4, "zero3", {}, False),
    "ddp-on-4-finding-unused": (4, "ddp", {"kwargs_handlers": [UNUSED]}, False),
}  # fmt: skip
CONTROLLED = [name for name in CASES if name.endswith("-no-overlap")]


def first(name, root):
    _, strategy, options, overlap = CASES[name]
    job, outcome = first_run(job_of(strategy, **options), root / name, overlap=overlap)
    job.assert_sharded()
    if name == "bf16_optimizer":
        assert type(job.model.optimizer).__name__ == "BF16_Optimizer"
    control = None
    if name in CONTROLLED:
        job = job_of(strategy, **options)(seed=0)
        control = {"steps": job.train(LAST)[-3:], **job.outcome()}
    return outcome, control


def second(name, root):
    _, strategy, options, _ = CASES[name]
    return second_run(job_of(strategy, **options), root / name)[1]


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    return launches(request, tmp_path_factory, lambda n: CASES[n][0], first, second)


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_equals_the_one_that_went_on(runs, case):
    went_on, resumed = runs(case)
    assert resumed == [outcome for outcome, _ in went_on]


@pytest.mark.parametrize("case", CONTROLLED)
def test_saving_changes_nothing(runs, case):
    for with_a_save, without in runs(case)[0]:
        assert with_a_save == without
