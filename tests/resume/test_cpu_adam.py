"""ZeRO-Offload with DeepSpeed's own Adam, which it compiles with g++ at first use."""

import os
import sysconfig

import pytest

from tests.resume.harness import first_run, job_of, launches, second_run

pytestmark = pytest.mark.long  # for the compiler
SAVED_AT = 25  # far enough for multiplied-up powers of the betas to differ from pow's


def cpu_adam(model):
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # for ninja
    return DeepSpeedCPUAdam(model.parameters(), lr=0.01, weight_decay=0.1)


def offloaded(strategy):
    zero = {"offload_optimizer": {"device": "cpu"}}
    return job_of(strategy, precision="bf16", zero=zero, make_optimizer=cpu_adam)


def first(strategy, root):
    job, outcome = first_run(
        offloaded(strategy), root / strategy, SAVED_AT, overlap=True
    )
    job.assert_sharded()
    return outcome


def second(strategy, root):
    return second_run(offloaded(strategy), root / strategy, SAVED_AT)[1]


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    return launches(request, tmp_path_factory, lambda _: 2, first, second)


@pytest.mark.parametrize("case", ["zero2", "zero3"])
def test_a_resumed_run_equals_the_one_that_went_on(runs, case):
    went_on, resumed = runs(case)
    assert resumed == went_on
