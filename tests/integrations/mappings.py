"""Training jobs without accelerate: plain torch, a DeepSpeed engine, and Fabric."""

import importlib
import os
from dataclasses import dataclass
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from tests.support.tiny import CONTEXT, VOCAB, Block, TinyLM

# Set it to lightning.fabric to test that package instead.
FABRIC = os.environ.get("TEST_FABRIC", "lightning_fabric")


@dataclass
class Job:
    source: dict
    loader: object
    step: object  # takes a batch, and returns its loss
    optimizer: object
    micro_batches: int = 1


def data():
    generator = torch.Generator().manual_seed(1)
    return list(torch.randint(VOCAB, (16, CONTEXT + 1), generator=generator))


def distributed_loader():
    return DataLoader(rows := data(), 2, sampler=DistributedSampler(rows))


def shard(model, mesh):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def loop(model, optimizer, loader, backward, outside=None):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(_innermost(optimizer), 0.9)

    def step(batch):
        loss = model(batch)
        if outside is not None:
            loss = loss * outside.exp().mean()
        backward(loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        return loss.item()

    source = {"net": model, "adam": optimizer, "lr": scheduler}
    return Job(source, loader, step, optimizer)


def adamw(model, *outside):
    groups = [{"params": model.parameters()}, *({"params": [p]} for p in outside)]
    return torch.optim.AdamW(groups, lr=1e-2)


def plain_torch(wrap):
    model, outside = wrap(TinyLM()), torch.nn.Parameter(torch.rand(3))
    optimizer = adamw(model, outside)
    return loop(model, optimizer, distributed_loader(), torch.Tensor.backward, outside)


def zero_config(stage):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    return {
        "train_micro_batch_size_per_gpu": 2,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 10_000,  # the default allocates gigabytes
            "allgather_bucket_size": 10_000,
            "stage3_param_persistence_threshold": 20,
        },
    }


def raw_engine(stage, *, all_four=False):
    import deepspeed

    config = zero_config(stage) | {
        "gradient_accumulation_steps": 2,
        "bf16": {"enabled": stage == 3},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-2, "torch_adam": True}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9}},
    }
    model = TinyLM()
    engine, optimizer, _, scheduler = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )

    def step(batch):
        engine.backward(loss := engine(batch))
        engine.step()
        return loss.item()

    source = {"adam": optimizer, "lr": scheduler} if all_four else {}
    return Job({**source, "net": engine}, distributed_loader(), step, optimizer, 2)


def fabric_job(kind):
    package = importlib.import_module(FABRIC)
    strategies, model = package.strategies, TinyLM()
    outside = [] if kind.startswith("zero") else [torch.nn.Parameter(torch.rand(3))]
    if kind == "ddp":
        strategy = "ddp"
    elif kind == "fsdp2":
        strategy = strategies.ModelParallelStrategy(
            lambda model, mesh: shard(model, mesh["data_parallel"]),
            data_parallel_size=2,
            tensor_parallel_size=1,
        )
    elif kind == "fsdp1":
        # Fabric refuses the class itself on a CPU, and cannot wrap a model there.
        strategy = type("OnCpu", (strategies.FSDPStrategy,), {})()
        model = FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy([Block]),
            use_orig_params=True,
            device_id=torch.device("cpu"),
        )
    else:
        strategy = strategies.DeepSpeedStrategy(
            config=zero_config(int(kind[-1])),
            process_group_backend="gloo",
            parallel_devices=[torch.device("cpu", index) for index in range(2)],
        )
    fabric = package.Fabric(accelerator="cpu", devices=2, strategy=strategy)
    with mock.patch.multiple(  # Fabric's checks that DeepSpeed runs on GPUs
        strategies.deepspeed,
        CUDAAccelerator=object,
        _validate_device_index_selection=lambda _: None,
    ):
        fabric.launch()
    if kind == "fsdp2":
        model = fabric.setup(model)
        optimizer = fabric.setup_optimizers(adamw(model, *outside))
    else:
        model, optimizer = fabric.setup(model, adamw(model, *outside))
    loader = fabric.setup_dataloaders(DataLoader(data(), 2, shuffle=True))
    return loop(model, optimizer, loader, fabric.backward, *outside)


def _fully_shard(model):
    return shard(model, init_device_mesh("cpu", (dist.get_world_size(),)))


JOBS = {
    "torch_ddp": partial(plain_torch, DistributedDataParallel),
    "torch_fsdp2": partial(plain_torch, _fully_shard),
    "engine_zero1": partial(raw_engine, 1, all_four=True),
    "engine_zero3": partial(raw_engine, 3),
    **{
        f"fabric_{kind}": partial(fabric_job, kind)
        for kind in ("ddp", "fsdp1", "fsdp2", "zero2", "zero3")
    },
}


def make_job(name, seed):
    torch.manual_seed(seed)
    job = JOBS[name]()
    if name.endswith("zero3"):
        _clear_padding(job.optimizer)
    torch.manual_seed(seed + 100 * dist.get_rank())
    return job


def _clear_padding(zero):
    """DeepSpeed 0.18 leaves it uninitialised, so no two runs would have the same."""
    for params, master in zip(
        zero.fp16_groups, zero.fp32_partitioned_groups_flat, strict=True
    ):
        parts = master.data.split([param.ds_tensor.ds_numel for param in params])
        for param, part in zip(params, parts, strict=True):
            part[max(param.ds_numel - dist.get_rank() * len(part), 0) :] = 0


def local_state(job):
    """This rank's share of the weights that are stepped, and of their moments."""
    optimizer = _innermost(job.optimizer)
    found = [(param, state["exp_avg"]) for param, state in optimizer.state.items()]
    return [
        [_local(tensor).flatten().tolist() for tensor in pair]
        for pair in found
        if _local(pair[0]).numel()
    ]


def _innermost(optimizer):
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def _local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
