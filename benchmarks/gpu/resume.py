"""Exact resume on two ranks, under each strategy.

A case trains three steps, saves, and trains three more. New processes then load and
must repeat those three, loss for loss.
"""

from __future__ import annotations

import math
import os
from dataclasses import dataclass

import torch
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin
from accelerate.utils import GradScalerKwargs

from asyncckpt import AsyncCheckpointer
from benchmarks.gpu.decoder import Decoder
from tests.cuda.checks import keep_busy
from tests.support.accelerators import make_accelerator

STEPS, VOCABULARY = 3, 1001
_KINDS = {"ddp": "MULTI_", "fsdp": "FSDP", "zero": "DEEPSPEED"}
_WINDOW = "1MiB"  # On a GPU, the largest tensors exceed it.


@dataclass(frozen=True)
class Case:
    strategy: str
    precision: str
    offload: bool = False
    overlap: bool = False
    window: bool = False

    def __str__(self) -> str:
        options = (o for o in ("offload", "overlap", "window") if getattr(self, o))
        return " ".join([self.strategy, self.precision, *options])


_SHARDED = ("fsdp2", "zero3", "fsdp1", "zero2", "zero1")
CASES = [
    *(Case(strategy, "bf16") for strategy in ("ddp", *_SHARDED)),
    *(Case(strategy, "fp16", overlap=True) for strategy in ("ddp", *_SHARDED)),
    Case("fsdp2", "bf16", window=True),
    Case("ddp", "bf16", overlap=True, window=True),
    Case("zero3", "fp16", offload=True, overlap=True, window=True),
    *(Case(strategy, "bf16", offload=True) for strategy in _SHARDED),
    Case("fsdp2", "bf16", offload=True, overlap=True),
    Case("zero3", "fp16", offload=True, overlap=True),
]


def train(case: Case, device: str, folder: str, resumes: bool) -> list[float]:
    """On one rank: the losses of the three steps after the save, or after the load."""
    accelerator = _on_gpu(case) if device == "cuda" else _on_cpu(case)
    kind = _KINDS[case.strategy.rstrip("123")]
    assert accelerator.distributed_type.name.startswith(kind), accelerator.state
    assert accelerator.num_processes == 2
    torch.manual_seed(int(resumes))
    model = Decoder(512 if device == "cuda" else 64, 2, VOCABULARY, dropout=0.1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    if case.strategy.startswith("zero"):  # There is no loader to take it from.
        config = accelerator.state.deepspeed_plugin.deepspeed_config
        config["train_micro_batch_size_per_gpu"] = 2
    model, optimizer = accelerator.prepare(model, optimizer)
    torch.manual_seed(10 * resumes + accelerator.process_index)

    def steps() -> list[torch.Tensor]:
        losses = []
        for _ in range(STEPS):
            loss = model(torch.randint(VOCABULARY, (2, 33), device=accelerator.device))
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        return losses

    window = _WINDOW if case.window else None
    with AsyncCheckpointer(
        accelerator, folder, overlap=case.overlap, host_memory=window
    ) as checkpointer:
        if resumes:
            checkpointer.load(STEPS)
        else:
            steps()
            keep_busy(accelerator.device)
            checkpointer.save(STEPS)
        losses = [float(loss) for loss in steps()]
    assert all(map(math.isfinite, losses)), losses
    if not resumes:  # In fp16, a run whose every step overflowed would prove little.
        names = checkpointer.load(STEPS).names()
        assert any(name.endswith("/exp_avg") for name in names), "no step was taken"
    return losses


def _zero_options(case: Case, *, pinned: bool) -> dict[str, object]:
    offload = {"device": "cpu", "pin_memory": pinned}
    parts = ["optimizer", "param"][: case.offload * (1 + (case.strategy == "zero3"))]
    return {f"offload_{part}": offload for part in parts}


def _loss_scale(case: Case) -> dict[str, object]:
    scaled = {"fp16": {"enabled": True, "initial_scale_power": 8}}
    return scaled if case.precision == "fp16" else {}


def _on_cpu(case: Case) -> Accelerator:
    """FSDP has nowhere to offload to, so there such a case is a plain one."""
    torch.distributed.init_process_group("gloo")
    accelerator = make_accelerator(
        case.strategy,
        mixed_precision=case.precision,
        zero=_zero_options(case, pinned=False) | {"sub_group_size": 10**9},
        deepspeed_config=_loss_scale(case),
    )
    if accelerator.scaler:
        accelerator.scaler._init_scale = 2.0**8
    return accelerator


def _on_gpu(case: Case) -> Accelerator:
    if torch.cuda.device_count() == 1:
        # NCCL lets two ranks share a GPU only if they seem to be on different hosts.
        host = f"host-{os.environ['RANK']}"
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NCCL_HOSTID=host)
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.use_deterministic_algorithms(True, warn_only=True)
    for kernel in ("flash", "mem_efficient", "cudnn"):  # Their gradients vary.
        getattr(torch.backends.cuda, f"enable_{kernel}_sdp")(False)
    options: dict[str, object] = {}
    if case.strategy.startswith("fsdp"):
        os.environ["ACCELERATE_USE_FSDP"] = "true"
        version = int(case.strategy[-1])
        options["fsdp_plugin"] = FullyShardedDataParallelPlugin(
            fsdp_version=version,
            auto_wrap_policy="transformer_based_wrap",
            reshard_after_forward="FULL_SHARD" if version == 1 else True,
            use_orig_params=True if version == 1 else None,
            cpu_offload=case.offload,
        )
    elif case.strategy.startswith("zero"):
        zero = {
            "stage": int(case.strategy[-1]),
            "overlap_comm": True,
            "reduce_bucket_size": 5_000_000,  # the default allocates gigabytes
            "allgather_bucket_size": 5_000_000,
            **_zero_options(case, pinned=True),
        }
        config = {
            "zero_optimization": zero,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": 1.0,
            "zero_force_ds_cpu_optimizer": False,  # which would be compiled first
            **_loss_scale(case),
        }
        options["deepspeed_plugin"] = DeepSpeedPlugin(config, zero3_init_flag=False)
    scaler = GradScalerKwargs(init_scale=2.0**8)
    return Accelerator(
        mixed_precision=case.precision, kwargs_handlers=[scaler], **options
    )
