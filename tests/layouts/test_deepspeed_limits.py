"""Which model-parallel DeepSpeed set-ups are refused, and how the others meet data."""

from functools import partialmethod
from types import SimpleNamespace
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.module_inject.layers import GatherReplacedLayerParams
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from asyncckpt import UnsupportedStateError, export
from tests.layouts.deepspeed_jobs import VOCAB, Job
from tests.resume.harness import launches
from tests.support.versions import needs_deepspeed_0_20

pytestmark = needs_deepspeed_0_20


def assert_refused(job, path, text, **options):
    with pytest.raises(UnsupportedStateError, match=text):
        job.checkpointer(path, **options).save(1).result()


def own_group():
    groups = [dist.new_group([rank]) for rank in range(dist.get_world_size())]
    return groups[dist.get_rank()]


def an_mpu(path):
    alone = own_group()
    mpu = SimpleNamespace(
        get_data_parallel_group=lambda: alone,
        get_data_parallel_rank=lambda: 0,
        get_data_parallel_world_size=lambda: 1,
        get_model_parallel_group=lambda: dist.group.WORLD,
        get_model_parallel_rank=dist.get_rank,
        get_model_parallel_world_size=dist.get_world_size,
    )
    assert_refused(Job("mlp", mpu=mpu), path, "through an mpu")


def a_pipeline_with_a_model_axis(path):
    job = Job("pipe", topology=PipeModelDataParallelTopology(1, 2, 1))
    assert_refused(job, path, "a topology with a model axis")


def moe_layers_with_autotp(path):
    assert_refused(Job("moe ep2 tp2"), path, "MoE layers and AutoTP together")


def secondary_partitions(path):
    assert_refused(Job("mlp tp2 zero3 hpz"), path, "zero_hpz_partition_size")


def a_part_of_the_expert_parallel_ranks(path):
    assert_refused(Job("moe ep2"), path, "process_group", process_group=own_group())


def a_weight_added_to_an_expert(path):
    job = Job("moe ep2")
    expert = job.module.blocks[1].moe.deepspeed_moe.experts.deepspeed_experts[0]
    expert.adapter = nn.Parameter(torch.ones(3))
    assert_refused(job, path, r"0\.adapter.*treats as a dense one")


def gathered_shards(path):
    job = Job("mlp tp2")
    layer = job.module.blocks[0].up
    with GatherReplacedLayerParams(list(layer.parameters()), layer):
        assert_refused(job, path, "outside GatherReplacedLayerParams")


def an_older_deepspeed(path):
    job = Job("pipe pp2")
    with mock.patch.object(deepspeed, "__version_minor__", 18):
        assert_refused(job, path, "pipeline parallelism only from DeepSpeed 0.20")


def a_checkpointer_for_each_shard(path):
    """With the data-parallel ranks as its group, a shard is an ordinary weight."""
    path, group = path / str(dist.get_rank()), own_group()
    job = Job("mlp tp2 zero1")
    job.train(1)
    job.checkpointer(path, process_group=group).save(1).result()
    expected = job.train(2)
    job = Job("mlp tp2 zero1", seed=5)
    job.checkpointer(path, process_group=group).load()
    assert job.train(2) == expected


def samples():
    tokens = torch.randint(VOCAB, (20, 6), generator=torch.Generator().manual_seed(1))
    return TensorDataset(tokens, tokens)


def a_pipeline_reads_on_from_its_loader(path):
    """A middle stage reads no data, so it has no position to save."""

    def run(seed, updates):
        job = Job(f"pipe pp{dist.get_world_size()}", seed)
        with job.checkpointer(path, overlap=True) as checkpointer:
            resumed = checkpointer.load()
            assert not (resumed and resumed.notes), resumed.notes
            batches = iter(checkpointer.batches(DataLoader(samples(), 2), epochs=3))
            losses = []
            for step in range(updates):
                losses.append(job.engine.train_batch(batches).item())
                if not resumed and step == 2:
                    checkpointer.save(3)
        return losses

    assert run(0, 7)[3:] == run(5, 4)


def a_pipeline_that_owns_its_data_says_so(path):
    no_workers = partialmethod(DeepSpeedEngine.deepspeed_io, num_local_io_workers=0)
    with mock.patch.object(DeepSpeedEngine, "deepspeed_io", no_workers):
        job = Job("pipe pp3", training_data=samples())
    job.engine.train_batch()
    with job.checkpointer(path) as checkpointer:
        checkpointer.save(1).result()
        (note,) = checkpointer.load().notes
    assert "training_data from the start" in note


def an_export_of_autoeps_experts(path):
    Job("qwen ep2").checkpointer(path).save(1).result()
    for original in (False, True):
        with pytest.raises(UnsupportedStateError, match="AutoEP gave its experts"):
            export(path, path.parent / "exported", original_format=original)


REFUSED = (
    an_mpu,
    a_pipeline_with_a_model_axis,
    moe_layers_with_autotp,
    secondary_partitions,
    a_part_of_the_expert_parallel_ranks,
    a_weight_added_to_an_expert,
    gathered_shards,
    an_export_of_autoeps_experts,
    an_older_deepspeed,
)
ON_THREE = a_pipeline_reads_on_from_its_loader, a_pipeline_that_owns_its_data_says_so


def check(case, root):
    case(root / case.__name__)
    return True


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    return launches(
        request, tmp_path_factory, lambda c: 3 if c in ON_THREE else 2, check
    )


@pytest.mark.parametrize("case", REFUSED)
def test_the_first_save_is_refused_by_name(runs, case):
    assert runs(case) == [[True, True]]


@pytest.mark.parametrize("case", [a_checkpointer_for_each_shard, *ON_THREE])
def test_the_job_resumes(runs, case):
    assert all(runs(case)[0])
