"""Runs an unchanged accelerate script with real FSDP or ZeRO sharding on the CPU.

    torchrun --nproc-per-node 2 examples/cpu_launch.py --strategy zero3 script.py ...

On a CPU, accelerate silently ignores its FSDP and DeepSpeed settings. This makes the
switch that it makes only for GPUs, so that sharding can be tried on any machine. On
GPUs, use `accelerate launch` instead.
"""

import argparse
import os
import runpy
import sys

STRATEGIES = ("ddp", "fsdp1", "fsdp2", "zero0", "zero1", "zero2", "zero3")


def with_fsdp(init, accelerator, version, *args, **kwargs):
    from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState

    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=version,
        auto_wrap_policy="transformer_based_wrap",
        reshard_after_forward="FULL_SHARD" if version == 1 else True,
        use_orig_params=True if version == 1 else None,
    )
    init(accelerator, *args, **kwargs | {"cpu": True, "fsdp_plugin": plugin})
    state = accelerator.state
    state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    state.fsdp_plugin = plugin
    if accelerator.mixed_precision != "no":
        plugin.set_mixed_precision(accelerator.mixed_precision)


def with_zero(init, accelerator, stage, *args, **kwargs):
    import deepspeed
    from accelerate import DeepSpeedPlugin, DistributedType, PartialState

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # needs a compiler
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": 0.0,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 10_000_000,  # the default allocates gigabytes
            "allgather_bucket_size": 10_000_000,
            "stage3_gather_16bit_weights_on_model_save": True,
        },
    }
    plugin = DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)
    PartialState().distributed_type = DistributedType.DEEPSPEED
    # With cpu=True, accelerate would ignore the plugin.
    init(accelerator, *args, **kwargs | {"cpu": False, "deepspeed_plugin": plugin})


def shard_on_cpu(strategy):
    """Make every ``Accelerator`` in this process use ``strategy``."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    # accelerate would choose "cpu:0", which FSDP1 rejects as unequal to "cpu".
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    # DeepSpeed compiles small helpers as it starts, which takes long and needs g++.
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    from accelerate import Accelerator, PartialState

    PartialState(cpu=True)
    init = Accelerator.__init__

    def sharded_init(self, *args, **kwargs):
        if strategy == "ddp":
            init(self, *args, **kwargs | {"cpu": True})
        else:
            switch = with_fsdp if strategy.startswith("fsdp") else with_zero
            switch(init, self, int(strategy[-1]), *args, **kwargs)

    Accelerator.__init__ = sharded_init


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--strategy", choices=STRATEGIES, required=True)
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this under torchrun")
    shard_on_cpu(args.strategy)
    sys.argv = [args.script, *args.arguments]
    sys.path[0] = os.path.dirname(os.path.abspath(args.script))
    runpy.run_path(args.script, run_name="__main__")


if __name__ == "__main__":
    main()
