"""The training job whose state the contenders save."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel
from transformers.initialization import no_init_weights

from benchmarks.spec import GIB, Spec
from examples.cpu_launch import shard_on_cpu

GPT2_PARAMETERS = 124_439_808
_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass
class Job:
    spec: Spec
    accelerator: Accelerator
    model: Any
    optimizer: Any
    vocabulary: int

    @property
    def source(self) -> Any:
        """What asyncckpt is given."""
        return self.accelerator

    @property
    def inner_optimizer(self) -> torch.optim.Optimizer:
        optimizer = self.optimizer
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        return optimizer

    def step(self, tokens: Tensor | None = None) -> None:
        if tokens is None:
            tokens = torch.arange(8).unsqueeze(0)
        tokens = tokens.to(self.accelerator.device)
        loss = self.model(input_ids=tokens, labels=tokens)["loss"]
        self.accelerator.backward(loss)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def masters(self) -> list[Tensor]:
        if self.spec.strategy == "zero3":
            return list(self.model.optimizer.fp32_partitioned_groups_flat)
        return list(self.model.parameters())

    def tensors(self) -> list[Tensor]:
        """This rank's part of the weights and of the optimizer's state."""
        state, found = self.inner_optimizer.state, []
        for master in self.masters():
            entry = state.get(master, {})
            found += [master, *(entry[key] for key in sorted(entry))]
        return [local(tensor) for tensor in found]

    def state_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    def allocate_moments(self) -> None:
        """As a first step would, for a contender that loads only in place."""
        state = self.inner_optimizer.state
        for master in self.masters():
            if not state.get(master):
                state[master] = {key: torch.empty_like(master) for key in _MOMENTS}
                state[master]["step"] = torch.zeros((), device=master.device)

    def change(self) -> None:
        """Change every tensor, so that no save can skip any."""
        torch._foreach_add_(self.tensors(), 1.0)

    def fingerprint(self) -> int:
        digest = xxhash.xxh3_64()
        for tensor in self._without_padding():
            digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.intdigest()

    def settle(self) -> None:
        """Wait until the training stream is free."""
        if self.spec.device == "cuda":
            torch.cuda.current_stream().synchronize()

    def meet(self) -> None:
        self.settle()
        if self.spec.ranks > 1:
            dist.barrier()

    def on_any_rank(self, *flags: bool) -> list[bool]:
        values = torch.tensor(flags, dtype=torch.int32, device=self.accelerator.device)
        if self.spec.ranks > 1:
            dist.all_reduce(values)
        return values.bool().tolist()

    def _without_padding(self) -> list[Tensor]:
        if self.spec.strategy != "zero3":
            return self.tensors()
        zero, state, found = self.model.optimizer, self.inner_optimizer.state, []
        for flat, params in zip(self.masters(), zero.fp16_groups, strict=True):
            at = 0
            for param in params:
                size = param.ds_tensor.ds_numel
                real = min(max(param.ds_numel - dist.get_rank() * size, 0), size)
                for tensor in (flat, *(state[flat][key] for key in _MOMENTS)):
                    found.append(tensor.detach()[at : at + real])
                at += size
        return found


class SmallTensors(nn.Module):
    """With AdamW's three for each parameter, ``count`` tensors of 1 KiB or less."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(count // 8))

    def forward(self, input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        ones = torch.ones(16, device=input_ids.device)
        return {"loss": torch.stack([layer(ones) for layer in self.layers]).sum()}


def build(spec: Spec, seed: int = 0) -> Job:
    """The optimizer has not stepped yet."""
    if spec.strategy == "pipeline":
        from benchmarks.pipelined import build_stage

        return build_stage(spec, seed)
    accelerator = _accelerator(spec)
    share_cores(spec)
    torch.manual_seed(seed)
    model = SmallTensors(spec.tensors) if spec.tensors else _language_model(spec)
    vocabulary = 0 if spec.tensors else model.config.vocab_size
    if spec.strategy == "plain":
        model.to(accelerator.device)
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    return Job(spec, accelerator, *accelerator.prepare(model, optimizer), vocabulary)


def gpt2_config(size: float | None) -> GPT2Config:
    """GPT-2, grown or shrunk so that weights and AdamW state take ``size`` GiB."""
    if size is None:
        return GPT2Config()
    parameters = size * GIB / 12
    scale = (parameters / GPT2_PARAMETERS) ** (1 / 3)
    heads = layers = max(int(12 * scale), 1)
    width = 64 * heads
    rest = parameters - layers * (12 * width + 13) * width - 1026 * width
    vocabulary = max(int(rest / width), 256)
    return GPT2Config(
        vocab_size=vocabulary,
        n_embd=width,
        n_layer=layers,
        n_head=heads,
        bos_token_id=0,
        eos_token_id=0,
    )


def local(tensor: Tensor) -> Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def fill_with_noise(tensors: Iterable[Tensor]) -> None:
    noise = torch.randn(1 << 20) * 0.02
    for tensor in tensors:
        for part in tensor.view(-1).split(1 << 19):
            part.copy_(noise[int(torch.randint(1 << 19, ())) :][: len(part)])


def share_cores(spec: Spec) -> None:
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // spec.ranks, 1))


def _language_model(spec: Spec) -> Any:
    if spec.model:
        model = AutoModelForCausalLM.from_pretrained(spec.model, dtype=torch.float32)
    else:
        with no_init_weights():  # drawing every weight would take longer than a trial
            model = GPT2LMHeadModel(gpt2_config(spec.size))
        model.tie_weights()
        fill_with_noise(map(local, model.parameters()))
    if spec.lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=8, task_type="CAUSAL_LM"))
    return model.train()


def _accelerator(spec: Spec) -> Accelerator:
    if spec.strategy == "plain":
        return Accelerator(cpu=spec.device == "cpu")
    if spec.device == "cpu":
        dist.init_process_group("gloo")
        shard_on_cpu(spec.strategy)
        accelerator = Accelerator()
    else:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        accelerator = Accelerator(**_plugin(spec.strategy))
    if spec.strategy == "zero3":  # no prepared loader tells it
        config = accelerator.state.deepspeed_plugin.deepspeed_config
        config["train_micro_batch_size_per_gpu"] = spec.batch[0]
        if spec.contender == "decoupled":
            config["checkpoint"] = {"writer": {"type": "python", "decoupled": True}}
    return accelerator


def _plugin(strategy: str) -> dict[str, Any]:
    if strategy == "zero3":
        return {
            "deepspeed_plugin": DeepSpeedPlugin(zero_stage=3, zero3_init_flag=False)
        }
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        reshard_after_forward=True,
    )
    return {"fsdp_plugin": plugin}
