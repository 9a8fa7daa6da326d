"""State that ranks may hold differently is never taken for replicas."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from asyncckpt import (
    AsyncCheckpointer,
    MismatchError,
    UnsupportedStateError,
    UsageError,
    list_checkpoints,
    open_checkpoint,
)
from tests.cli.conftest import cli
from tests.faults.job import Notes, from_all
from tests.resume.harness import Job, digests, launches
from tests.runtime.helpers import logged
from tests.support.strategies import TinyLM, make_accelerator


def assert_comes_back(source, model, path):
    before = digests(model.state_dict())
    checkpointer = AsyncCheckpointer(source, path)
    checkpoint = checkpointer.save(1).result()
    with torch.no_grad():
        for param in model.parameters():
            param.zero_()
    checkpointer.load()
    assert digests(model.state_dict()) == before
    return checkpoint


def stages_under_one_name(path):
    torch.manual_seed(dist.get_rank())
    stage = nn.Linear(64, 64)
    checkpoint = assert_comes_back({"model": stage}, stage, path)
    with pytest.raises(MismatchError, match="Each rank stored a model/weight"):
        checkpoint.read("model/weight")
    replicas = {"model": nn.parallel.DistributedDataParallel(stage)}
    with pytest.raises(MismatchError, match=r"each rank apart(.|\n)*model/weight"):
        AsyncCheckpointer(replicas, path).load()


def a_layer_added_after_ddp(path):
    job = Job("ddp")
    job.model.module.late = nn.Linear(64, 64)  # each rank has its own seed
    assert_comes_back(job.accelerator, job.model, path)


def a_layer_thawed_after_ddp(path):
    job = Job(
        "ddp", freeze=True, make_optimizer=lambda m: torch.optim.SGD(m.parameters())
    )
    job.model.requires_grad_()
    job.train(1)
    assert_comes_back(job.accelerator, job.model, path)


def a_layer_that_ddp_ignores(path):
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model._ddp_params_and_buffers_to_ignore = ["0.weight", "1.weight"]
    assert_comes_back(
        {"model": nn.parallel.DistributedDataParallel(model)}, model, path
    )


def ddp_under_torch_compile_is_stored_once(path):
    for when, options in (("before", {}), ("by", {"dynamo_backend": "eager"})):
        accelerator, model = make_accelerator("ddp", **options), nn.Linear(512, 512)
        given = model if options else torch.compile(model, backend="eager")
        prepared = accelerator.prepare(given)
        assert "OptimizedModule" in repr(prepared)
        checkpoint = assert_comes_back(accelerator, model, path / when)
        assert checkpoint.nbytes < 1.1 * model.weight.nbytes
        assert "model/weight" in checkpoint.names()


def rows_that_each_forward_pass_renormalises(path):
    accelerator = make_accelerator("ddp")
    model = nn.Embedding(4096, 64, max_norm=1.0)
    adam = torch.optim.Adam(model.parameters(), weight_decay=0.1)
    model, _ = accelerator.prepare(model, adam)
    model(torch.arange(dist.get_rank(), 4096, 2)).sum().backward()
    adam.step()
    moments = digests(adam.state[model.module.weight])
    assert len(set(from_all(repr(moments)))) == 2
    assert_comes_back(accelerator, model, path)
    assert digests(adam.state[model.module.weight]) == moments


def nan_in_a_weight_that_each_rank_stores(path):
    model = nn.parallel.DistributedDataParallel(nn.Embedding(8, 8, max_norm=1.0))
    with AsyncCheckpointer({"model": model}, path, keep_last=1) as checkpointer:
        checkpointer.save(1)
        model.module.weight.data.fill_(torch.nan)
        checkpointer.save(2)
    assert [checkpoint.step for checkpoint in list_checkpoints(path)] == [1, 2]
    assert cli("verify", path, "--step", 2).code == 1


class Reducing(Notes):
    def state_dict(self):
        dist.reduce(total := torch.ones(1), 0)
        return {} if dist.get_rank() else {"total": total}


def an_object_that_only_rank_0_has_tensors_of(path):
    checkpointer = AsyncCheckpointer({"meter": (meter := Reducing())}, path)
    checkpointer.save(1).result()
    checkpointer.load()
    assert from_all(len(meter.state)) == [1, 0]


class Codebook(nn.Linear):
    """Its forward pass moves a weight towards this rank's batch."""

    def forward(self, x):
        self.weight.data.lerp_(x.mean(0), 0.1)
        return super().forward(x)


def a_weight_that_a_forward_pass_writes_to(path):
    torch.manual_seed(dist.get_rank())
    model = nn.parallel.DistributedDataParallel(Codebook(256, 256))
    model(torch.randn(2, 256)).sum().backward()
    with logged("WARNING") as warned:
        AsyncCheckpointer({"model": model}, path).save(0).result()
        assert_comes_back({"model": model}, model, path)
    assert len(warned) == (dist.get_rank() == 0)
    assert all("copies of model/weight differ" in line for line in warned)

    restarted = AsyncCheckpointer({"model": model}, path / "restarted")
    assert "holds a part of each" in restarted.load(open_checkpoint(path, 0)).notes[0]
    model(torch.randn(2, 256)).sum().backward()
    assert_comes_back({"model": model}, model, path / "restarted")


def ddp_after_gc_freeze_is_stored_once(path):
    accelerator, model = make_accelerator("ddp"), nn.Linear(512, 512)
    prepared = accelerator.prepare(model)
    gc.freeze()
    checkpoint = assert_comes_back(accelerator, prepared, path)
    assert checkpoint.nbytes < 1.1 * model.weight.nbytes
    assert gc.get_freeze_count()


def shards_beside_an_axis_that_no_weight_lies_on(path):
    for axis in ("tp", "dp_replicate"):
        mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=(axis, "dp"))
        torch.manual_seed(dist.get_rank())
        model = fully_shard(nn.Linear(64, 64), mesh=mesh["dp"])
        before = model.weight.to_local().clone()
        checkpointer = AsyncCheckpointer({"model": model}, path / axis)
        checkpointer.save(1).result()
        model.weight.detach().zero_()
        checkpointer.load()
        assert torch.equal(model.weight.to_local(), before)


def assert_refused(source, path, error, text):
    with pytest.raises(error, match=text):
        AsyncCheckpointer(source, path).save(1)
    assert list_checkpoints(path) == []


def a_save_within_an_accumulation(path):
    for strategy in ("ddp", "fsdp2", "zero2"):
        job = Job(strategy, accumulation=4)
        job.train(2)
        assert_refused(job.accelerator, path, UsageError, "gradient accumulation")


class Holder:
    def state_dict(self):
        return {"peers": [dist.group.WORLD]}

    def load_state_dict(self, state):
        raise AssertionError("it is never saved")


def a_process_group_in_an_object(path):
    text = r"(?=.*ProcessGroup)(?=.*holder.*peers)"
    assert_refused({"holder": Holder()}, path, UnsupportedStateError, text)


def the_module_inside_a_wrapper(path):
    for strategy, text in (("zero2", "DeepSpeed engine"), ("fsdp1", "FullySharded")):
        source = {"model": Job(strategy).model.module}
        assert_refused(source, path, UnsupportedStateError, text)
    job = Job("fsdp2")
    job.model.unshard()  # as after a forward pass with no backward
    source = {"model": job.model.embed}
    assert_refused(source, path, UnsupportedStateError, "module that FSDP shards")


def a_model_cast_after_deepspeed(path):
    job = Job("zero2")
    job.model.module.double()
    assert_refused(job.accelerator, path, UnsupportedStateError, "no longer lies in")


def zero_redundancy(path):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = TinyLM()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    source = {"model": model, "optimizer": optimizer}
    assert_refused(source, path, UnsupportedStateError, "ZeroRedundancyOptimizer")


def weights_without_plain_values(path):
    nested = nn.ParameterList([torch.nested.nested_tensor([torch.ones(2)])])
    for model, text in (
        (nn.LazyLinear(3), "model/weight is not initialised"),
        (nn.Linear(3, 3, device="meta"), "model/weight is on the meta device"),
        (nested, "model/0 is nested"),
    ):
        assert_refused({"model": model}, path, UnsupportedStateError, text)


KEPT = (
    stages_under_one_name,
    a_layer_added_after_ddp,
    a_layer_thawed_after_ddp,
    a_layer_that_ddp_ignores,
    rows_that_each_forward_pass_renormalises,
    a_weight_that_a_forward_pass_writes_to,
    nan_in_a_weight_that_each_rank_stores,
    an_object_that_only_rank_0_has_tensors_of,
    ddp_after_gc_freeze_is_stored_once,
    ddp_under_torch_compile_is_stored_once,
    shards_beside_an_axis_that_no_weight_lies_on,
)
REFUSED = (
    a_save_within_an_accumulation,
    a_process_group_in_an_object,
    the_module_inside_a_wrapper,
    a_model_cast_after_deepspeed,
    zero_redundancy,
    weights_without_plain_values,
)


def check(case, root):
    case(root / case.__name__)
    return True


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    return launches(request, tmp_path_factory, lambda _: 2, check)


@pytest.mark.parametrize("case", KEPT)
def test_each_rank_gets_its_own_weights_back(runs, case):
    assert runs(case) == [[True, True]]


@pytest.mark.parametrize("case", REFUSED)
def test_the_first_save_is_refused_by_name(runs, case):
    assert runs(case) == [[True, True]]
