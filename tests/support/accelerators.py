"""Accelerators that really shard on CPU.

accelerate silently drops its FSDP and DeepSpeed plugins there, which leaves plain DDP.
"""

import os

from accelerate import (
    Accelerator,
    DeepSpeedPlugin,
    DistributedType,
    FullyShardedDataParallelPlugin,
    ParallelismConfig,
    PartialState,
)
from accelerate.state import AcceleratorState, GradientState
from torch.amp import GradScaler
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler


def make_accelerator(strategy, *, zero=None, deepspeed_config=None, **kwargs):
    """A new one, whatever this process built before. ``kwargs`` go to its class."""
    _reset()
    kwargs.setdefault("mixed_precision", "no")
    if strategy.startswith("zero"):
        return _deepspeed(int(strategy[-1]), zero or {}, deepspeed_config or {}, kwargs)
    if strategy in ("single", "ddp"):
        accelerator = Accelerator(cpu=True, **kwargs)
        assert strategy == "ddp" or accelerator.num_processes == 1
    else:
        accelerator = _fsdp(strategy, kwargs)
    if kwargs["mixed_precision"] == "fp16":
        # On CPU accelerate silently gives fp16 neither autocast nor a scaler.
        scaler = ShardedGradScaler if strategy.startswith("fsdp1") else GradScaler
        accelerator.native_amp = True
        accelerator.scaler = scaler("cpu", init_scale=2.0**17, growth_interval=2)
    return accelerator


def forget_accelerate():
    """Forget its singletons, but keep the process group."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def _reset():
    forget_accelerate()
    for name in ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP"):
        os.environ.pop(name, None)
    # accelerate would choose "cpu:0", which FSDP1 rejects as unequal to "cpu".
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    PartialState(cpu=True)


def _fsdp(strategy, kwargs):
    """Make the switch to FSDP that accelerate makes only for other devices."""
    version = 1 if strategy.startswith("fsdp1") else 2
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=version,
        auto_wrap_policy="transformer_based_wrap",
        state_dict_type="SHARDED_STATE_DICT",
        reshard_after_forward="FULL_SHARD" if version == 1 else True,
        use_orig_params=(strategy != "fsdp1_flat") if version == 1 else None,
    )
    accelerator = Accelerator(cpu=True, fsdp_plugin=plugin, **kwargs)
    state = accelerator.state
    state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    state.fsdp_plugin = plugin
    if accelerator.mixed_precision != "no":
        plugin.set_mixed_precision(accelerator.mixed_precision)
    half = accelerator.num_processes // 2
    if strategy == "hsdp":
        config = ParallelismConfig(dp_replicate_size=2, dp_shard_size=half)
        state.parallelism_config = config
        state.device_mesh = config.get_device_mesh("cpu")
    elif strategy == "fsdp2_tp":
        # Only the mesh: accelerate 1.16's TP path imports a name that transformers
        # 5.27 lacks, so `build` shards the model itself.
        config = ParallelismConfig(dp_shard_size=half, tp_size=2)
        state.device_mesh = config.get_device_mesh("cpu")
    return accelerator


def _deepspeed(stage, zero, extra, kwargs):
    """Run DeepSpeed on gloo without compiling any C++ op."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    # DeepSpeed asks for native fp16 instructions, but torch's fallback is enough.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": 0.0,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 10_000,  # the default allocates gigabytes
            "allgather_bucket_size": 10_000,
            "stage3_param_persistence_threshold": 20,
            "sub_group_size": 500,
            **zero,
        },
        **extra,
    }
    plugin = DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)
    # No cpu=True here: it would make accelerate ignore the plugin.
    PartialState().distributed_type = DistributedType.DEEPSPEED
    return Accelerator(deepspeed_plugin=plugin, **kwargs)
