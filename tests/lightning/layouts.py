"""Lightning's strategies, with real sharding on CPU ranks."""

import importlib
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from accelerate import DistributedType
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    parallelize_module,
)
from torch.utils.data import DataLoader, DistributedSampler

from tests.integrations.mappings import zero_config
from tests.lightning.jobs import PACKAGES, make_trainer, module_class, rows
from tests.support import gathers
from tests.support.tiny import Block, TinyLM

STRATEGIES = ("ddp", "fsdp1", "fsdp2", "tp", "zero2", "zero3")
GLOBAL_BATCH = 4


def run(layout, call="fit", *, package=PACKAGES[0], seed=0, dropout=0.1, **options):
    """Return the module, whose ``seen`` has the gathered state at the start and end."""
    pl = importlib.import_module(package)
    arguments = {"ckpt_path": options.pop("ckpt_path", None)}
    torch.manual_seed(seed)
    module = _module(layout, package, dropout)
    world = dist.get_world_size() if dist.is_initialized() else 1
    with ExitStack() as patches:
        strategy = _strategy(pl, layout, world, patches)
        trainer = make_trainer(package, strategy=strategy, devices=world, **options)
        if layout.startswith(
            "zero"
        ):  # It takes the local rank from the device's index.
            strategy.parallel_devices = [torch.device("cpu", n) for n in range(world)]
        torch.manual_seed(
            seed + (0 if layout == "tp" or world == 1 else dist.get_rank())
        )
        module.result = getattr(trainer, call)(module, **arguments)
    return module


def gathered(module):
    """The whole weights and moments, by the framework's own means."""
    trainer = module.trainer
    if hasattr(module.net, "reshard"):
        module.net.reshard()  # A validation leaves its weights gathered.
    model, optimizer = trainer.strategy.model, trainer.optimizers[0]
    accelerator, wrapped = _as_accelerate(trainer), optimizer
    if isinstance(model, FullyShardedDataParallel):
        wrapped = SimpleNamespace(optimizer=optimizer)
    state = gathers.full_weights(accelerator, model)
    state |= gathers.full_optimizer_state(accelerator, model, wrapped)
    return {name: value.tolist() for name, value in state.items()}


def _as_accelerate(trainer):
    is_zero = hasattr(trainer.strategy, "deepspeed_engine")
    return SimpleNamespace(
        distributed_type=DistributedType.DEEPSPEED if is_zero else DistributedType.NO,
        num_processes=trainer.world_size,
    )


def _module(layout, package, dropout):
    class Sharded(module_class(package)):
        def __init__(self):
            super().__init__()
            self.net = TinyLM(dropout, hidden=32, depth=1)
            self.seen = {}

        def train_dataloader(self):
            shares = 1 if layout == "tp" else self.trainer.world_size
            data, rank = rows(5 * GLOBAL_BATCH), self.global_rank % shares
            sampler = DistributedSampler(data, shares, rank)
            return DataLoader(data, GLOBAL_BATCH // shares, sampler=sampler)

        def training_step(self, batch, batch_idx):
            self.note("batch", sorted(batch.sum(1).tolist()))
            return super().training_step(batch, batch_idx)

        def on_train_start(self):
            if self.global_step:
                self.seen["start"] = gathered(self)

        def on_train_end(self):
            self.seen["end"] = gathered(self)
            model = self.trainer.strategy.model
            if layout == "tp":
                assert self.net.blocks[0].up.weight.to_local().shape[0] == 16
            else:
                gathers.assert_sharded(
                    layout,
                    _as_accelerate(self.trainer),
                    model,
                    *self.trainer.optimizers,
                )

    class Parallel(Sharded):
        def configure_model(self):
            if layout == "tp":
                plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
                mesh = self.device_mesh["tensor_parallel"]
                parallelize_module(self.net.blocks[0], mesh, plan)
            else:
                for part in (*self.net.blocks, self.net):
                    fully_shard(part, mesh=self.device_mesh["data_parallel"])

    return Parallel() if layout in ("fsdp2", "tp") else Sharded()


def _strategy(pl, layout, world, patches):
    strategies = pl.strategies
    if layout in ("single", "ddp"):
        return "auto" if layout == "single" else "ddp"
    if layout in ("fsdp2", "tp"):
        sizes = (1, world) if layout == "tp" else (world, 1)
        return strategies.ModelParallelStrategy(*sizes)
    if layout.startswith("fsdp1"):

        class OnCpu(strategies.FSDPStrategy):
            """Lightning refuses its own class on a CPU, and gives FSDP no device."""

            def _setup_model(self, model):
                return FullyShardedDataParallel(
                    model,
                    auto_wrap_policy=ModuleWrapPolicy([Block]),
                    use_orig_params=True,
                    device_id=torch.device("cpu"),
                )

        return OnCpu(state_dict_type="sharded")
    patches.enter_context(
        mock.patch.multiple(  # Lightning's checks that DeepSpeed runs on GPUs
            strategies.deepspeed,
            CUDAAccelerator=object,
            _validate_device_index_selection=lambda _: None,
        )
    )
    config = zero_config(int(layout[-1]))
    config.pop("gradient_accumulation_steps", None)
    return strategies.DeepSpeedStrategy(config=config, process_group_backend="gloo")
