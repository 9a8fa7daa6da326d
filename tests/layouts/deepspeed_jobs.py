"""DeepSpeed engines with experts, tensor parallelism and pipelines, on CPU ranks."""

import importlib
import re
from contextlib import nullcontext
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
from accelerate import DistributedType
from deepspeed.module_inject import layers
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.activation_checkpointing import checkpointing
from deepspeed.utils import groups
from torch import nn
from torch.distributed import device_mesh, distributed_c10d
from torch.nn import functional

from asyncckpt import AsyncCheckpointer
from tests.support import gathers

VOCAB, WIDTH, EXPERTS = 48, 12, 4
PRECISIONS = {
    "fp32": {},
    "bf16": {"bf16": {"enabled": True}},
    # With ZeRO-1, this selects BF16_Optimizer.
    "bf16acc": {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}},
    "fp16": {
        "fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 2}
    },
}
SPECS = [
    {"patterns": [r".*\.up\.weight$"], "partition_type": "column"},
    {"patterns": [r".*\.down\.weight$"], "partition_type": "row"},
]


def cross_entropy(logits, tokens):
    return functional.cross_entropy(logits.float().flatten(0, 1), tokens.flatten())


class Block(nn.Module):
    """An MLP. With ``packed``, ``up`` holds several projections of those sizes."""

    def __init__(self, hidden=16, packed=()):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, sum(packed) or hidden)
        self.down = nn.Linear(packed[0] if packed else hidden, WIDTH)
        self.packed = packed

    def forward(self, x):
        hidden = self.up(self.norm(x))
        if self.packed:
            parts = sum(self.packed) // hidden.shape[-1]
            hidden, gate = hidden.split([n // parts for n in self.packed], -1)
            hidden = hidden * gate.repeat(1, 1, hidden.shape[-1] // gate.shape[-1])
        return x + functional.dropout(self.down(hidden.tanh()), 0.1, self.training)


class ExpertBlock(nn.Module):
    def __init__(self, ep, copies=False, **options):
        super().__init__()
        self.moe = MoE(
            WIDTH, Block(7), EXPERTS, ep, noisy_gate_policy="RSample", **options
        )
        if not copies:  # The experts begin as copies of one.
            for param in self.parameters():
                nn.init.normal_(param, std=0.3)

    def forward(self, x):
        return x + self.moe(x)[0]


class Counting(nn.Module):
    """Has a buffer that differs between data-parallel ranks, and feeds the loss."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total += x.detach().mean()
        return x * (1 + self.total.tanh().item() / 10)


class TrackedDropout(nn.Module):
    """Draws from DeepSpeed's tracker, as Megatron's layers do."""

    def forward(self, x):
        with checkpointing.get_cuda_rng_tracker().fork():
            return functional.dropout(x, 0.2, self.training)


class Model(nn.Module):
    def __init__(self, *blocks):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.Sequential(*blocks)
        self.out = nn.Linear(WIDTH, VOCAB)

    def forward(self, input_ids, labels):
        logits = self.out(self.blocks(self.embed(input_ids)))
        return {"loss": cross_entropy(logits, labels)}


def hub_model(family, **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {
        "vocab_size": VOCAB, "hidden_size": 16, "intermediate_size": 24,
        "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 4,
        "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False,
    }  # fmt: skip
    config = AutoConfig.for_model(family, **sizes | options)
    return AutoModelForCausalLM.from_config(config)


def _unembed(embedding, x):
    return functional.linear(x, embedding.weight)


def _pipeline(job):
    middle = [LayerSpec(Block, hidden) for hidden in (7, 9, 11, 13)]
    if "moe" in job.flags:
        middle = [LayerSpec(ExpertBlock, job.ep) for _ in middle]
    first, last = (
        LayerSpec(nn.Embedding, VOCAB, WIDTH),
        LayerSpec(nn.Linear, WIDTH, VOCAB),
    )
    if "untied" not in job.flags:
        tied = partial(TiedLayerSpec, "embed", nn.Embedding, VOCAB, WIDTH)
        first, last = tied(), tied(forward_fn=_unembed)
    if "halftied" in job.flags:  # DeepSpeed ties only `tied_weight_attr`.
        middle[0] = middle[-1] = TiedLayerSpec("mix", nn.Linear, WIDTH, WIDTH)
    if "counting" in job.flags:
        middle.append(LayerSpec(Counting))
    specs = [first, *middle, last]
    if "plain" in job.flags:
        return nn.Sequential(*(spec.build() for spec in specs))
    cls = PipelineModule
    if "dual" in job.flags:
        from deepspeed.pipe import DualPipeVModule as cls
    return cls(
        specs,
        job.pp,
        job.topology,
        loss_fn=cross_entropy,
        partition_method="uniform",
        seed_layers="seeded" in job.flags,
    )


def _mlp(job, hidden=16, packed=()):
    tracked = [TrackedDropout()] if "tracked" in job.flags else []
    return Model(Block(), Block(hidden, packed), *tracked)


class Shards(nn.Module):
    """The layers that AutoTP puts into only a few kinds of model."""

    def __init__(self, job):
        super().__init__()
        self.ds_autotp_parsed = True
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.gate_up, self.qkv, self.head, self.down = (
            nn.Linear(WIDTH, 24) for _ in range(4)
        )
        if job.tp == 1:
            return
        groups._init_tp_mesh_device(job.tp)
        options = {
            "mp_group": groups.get_tensor_model_parallel_group(),
            "tp_meta": layers.AutoTPMeta(4, 4, 8, training=True),
        }
        self.embed = layers.HiddenParallelEmbedding(self.embed, **options)
        self.gate_up = layers.GateUpPack_LinearLayer(self.gate_up, **options)
        self.qkv = layers.fused_LinearLayer(
            self.qkv, fused_module="GLMBlock", **options
        )
        self.head = layers.LinearAllreduceWithReplicatedInput(self.head, **options)
        self.down = layers.SubParamLinearAllreduce(self.down, shape=(-1, 3), **options)

    def forward(self, input_ids, labels):
        return {"loss": sum(param.sin().sum() for param in self.parameters()) / 1e3}


def _moe(job):
    copies, residual = "copies" in job.flags, "residual" in job.flags
    return Model(Block(), ExpertBlock(job.ep, copies, use_residual=residual))


_ROUTED = {"num_experts_per_tok": 2}
MODELS = {
    "pipe": _pipeline,
    "moe": _moe,
    "mlp": _mlp,
    "odd": partial(_mlp, hidden=13),  # on 2 ranks as torch.chunk cuts it, on 4 not
    "gated": partial(_mlp, packed=(16, 16)),
    "grouped": partial(_mlp, packed=(16, 8)),  # as q beside k under grouped attention
    "llama": lambda _: hub_model("llama"),
    "tiedllama": lambda _: hub_model("llama", tie_word_embeddings=True),
    "shards": Shards,
    "bigcode": lambda _: hub_model("gpt_bigcode", multi_query=True),
    "mixtral": lambda _: hub_model("mixtral", num_local_experts=EXPERTS, **_ROUTED),
    "qwen": lambda _: hub_model(
        "qwen3_moe", num_experts=EXPERTS, moe_intermediate_size=7, **_ROUTED
    ),
}
PRESETS = {"mixtral": "mixtral", "qwen": "qwen3_moe"}
PACKED = {"gated": [2, -1], "grouped": [[16, 8], -1]}


class Job:
    """Built from words, such as ``"moe ep2 zero1 bf16 frozen"``.

    The first names one of `MODELS`. With ``plain`` there is no engine. ``options`` go
    to ``deepspeed.initialize``.
    """

    def __init__(self, words, seed=0, topology=None, **options):
        self.kind, *self.flags = words.split()
        sizes = dict(re.findall(r" (ep|tp|pp|zero)(\d)", words))
        self.ep, self.tp, self.pp = (int(sizes.get(k, 1)) for k in ("ep", "tp", "pp"))
        self.stage = int(sizes.get("zero", 0))
        self.engine, self.topology = None, topology
        _forget_earlier_engines()
        if "init" in self.flags:
            # A transformers class that is first built inside zero.Init cannot be built
            # a second time in that process.
            MODELS[self.kind](self)
        torch.manual_seed(seed)
        config = self._config()
        init = "init" in self.flags
        with deepspeed.zero.Init(config_dict_or_path=config) if init else nullcontext():
            self.module = MODELS[self.kind](self)
        if init:  # transformers leaves some weights unset there.
            with deepspeed.zero.GatheredParameters(list(self.module.parameters()), 0):
                for param in self.module.parameters():
                    nn.init.normal_(param, std=0.1)
        if "zeroed" in self.flags and not seed:  # The shards then have equal bytes.
            for param in self.module.blocks.parameters():
                nn.init.zeros_(param)
        if "frozen" in self.flags:
            for name, param in self.module.named_parameters():
                param.requires_grad_(not re.search(r"norm|down|w2|embed_tokens", name))
        if "plain" in self.flags:
            self.optimizer = _adamw(
                [{"params": self.module.parameters(), "name": "dense"}]
            )
            self.source = {"model": self.module, "optimizer": self.optimizer}
            return
        # DeepSpeed chooses its fused fp16 wrapper by this class, which needs compiling.
        fused = mock.patch("deepspeed.runtime.engine.FusedAdam", torch.optim.AdamW)
        with fused if "fused" in self.flags else nullcontext():
            self.engine, *_ = deepspeed.initialize(
                model=self.module, optimizer=self._optimizer, config=config, **options
            )
        self.source = {"model": self.engine}
        self.lane = dist.get_rank(self.engine.data_parallel_group)
        torch.manual_seed(
            seed + (dist.get_rank() if "apart" in self.flags else self.lane)
        )
        if "tracked" in self.flags:
            tracker = checkpointing.get_cuda_rng_tracker()
            tracker.add("model-parallel-rng", seed + 100 + self.lane)

    def _optimizer(self, params):
        params = [param for param in params if param.requires_grad]
        if any(getattr(param, "allreduce", True) is False for param in params):
            group = {"params": params, "name": "dense"}
            params = split_params_into_different_moe_groups_for_optimizer(group)
        if "unknown" in self.flags:
            return _adamw(params, UnknownAdamW)
        return _adamw(params)

    def _config(self):
        config = {
            "train_micro_batch_size_per_gpu": 2,
            "gradient_accumulation_steps": 4 if "dual" in self.flags else 2,
            "gradient_clipping": 1.0,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            "zero_optimization": {
                "stage": self.stage,
                "reduce_bucket_size": 10_000,
                "allgather_bucket_size": 10_000,
                "stage3_param_persistence_threshold": 20,
                "sub_group_size": 500,
            },
        }
        for flag in self.flags:
            config |= PRECISIONS.get(flag, {})
        if "offload" in self.flags:
            config["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}
        if "hpz" in self.flags:
            config["zero_optimization"]["zero_hpz_partition_size"] = 2
        if "datafirst" in self.flags:
            config["use_data_before_expert_parallelism"] = True
        if self.kind in PRESETS:
            config["expert_parallel"] = {
                "enabled": True,
                "autoep_size": self.ep,
                "preset_model": PRESETS[self.kind],
                "use_grouped_mm": False,
            }
        if self.tp > 1:
            options = config["tensor_parallel"] = {"autotp_size": self.tp}
            if self.kind in ("mlp", "odd", "moe", *PACKED):
                specs = SPECS
                if self.kind in PACKED:
                    packed = {"shape": PACKED[self.kind], "partition_dim": 0}
                    pattern = {"patterns": [r".*1\.up\.weight$"]}
                    specs = [SPECS[0] | pattern | packed, *SPECS]
                options["partition_config"] = {
                    "use_default_specs": False,
                    "layer_specs": specs,
                }
        return config

    def checkpointer(self, path, **options):
        return AsyncCheckpointer(self.source, path, **options)

    def train(self, updates):
        """Return the losses. The data depends only on the count of updates so far."""
        engine, losses = self.engine, []
        for _ in range(updates):
            seed = torch.Generator().manual_seed(
                engine.global_steps * 8 + self.lane if engine else 0
            )
            count = engine.gradient_accumulation_steps() if engine else 1
            batches = torch.randint(VOCAB, (count, 2, 6), generator=seed)
            if engine is None:
                self._train_plain(batches[0])
            elif self.kind == "pipe":
                losses.append(engine.train_batch((b, b) for b in batches).item())
            else:
                for batch in batches:
                    loss = engine(input_ids=batch, labels=batch)["loss"]
                    engine.backward(loss)
                    engine.step()
                    losses.append(loss.item())
        return losses

    def _train_plain(self, batch):
        if self.kind == "pipe":
            cross_entropy(self.module(batch), batch).backward()
        else:
            self.module(input_ids=batch, labels=batch)["loss"].backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def counters(self):
        engine = self.engine
        scale = getattr(engine.optimizer, "cur_scale", None)
        return engine.global_steps, engine.micro_steps, engine.skipped_steps, scale

    def stale_weights(self):
        """The weights that the model computes with, but are not their masters'."""
        masters, stale = self.local_state(), []
        for name, param in self.module.named_parameters():
            with deepspeed.zero.GatheredParameters(param):
                if not torch.equal(param, masters[name].to(param.dtype)):
                    stale.append(name)
        return stale

    def local_state(self):
        """This rank's tensor-parallel or expert part, gathered over its ZeRO group."""
        kind = DistributedType.DEEPSPEED if self.engine else DistributedType.NO
        accelerator = SimpleNamespace(distributed_type=kind)
        model = self.engine or self.module
        optimizer = self.source.get("optimizer")
        if "fused" in self.flags:
            return dict(_fused_state(self.engine))
        state = gathers.full_weights(accelerator, model)
        return state | gathers.full_optimizer_state(accelerator, model, optimizer)

    def whole_state(self):
        """All weights, moments and counts under their global names, on every rank."""
        if self.engine is None:
            return self.local_state()
        found = {}
        for key, value in self.local_state().items():
            name = key.partition("/")[0]
            param = self.module.get_parameter(name)
            if hasattr(param, "gather_params") and value.ndim:
                value = _gather_tensor_parallel(param, value)
            if getattr(param, "allreduce", True) is False:
                group = groups._get_expert_parallel_group(param.group_name)
                if self.kind not in PRESETS:
                    key = _global_expert(key, dist.get_rank(group) * EXPERTS // self.ep)
                elif value.ndim:
                    parts = [torch.empty_like(value) for _ in range(self.ep)]
                    dist.all_gather(parts, value, group)
                    value = torch.cat(parts)
            found[key] = value
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, found)
        for other in everyone:
            for key, value in other.items():
                assert torch.equal(found.setdefault(key, value), value), key
        return found


class UnknownAdamW(torch.optim.AdamW):
    """A subclass may keep any state, so its own is stored for each rank."""


def _adamw(params, cls=torch.optim.AdamW):
    return cls(params, lr=1e-2)


def _fused_state(engine):
    wrapper = engine.optimizer
    for lows, master in zip(wrapper.fp16_groups, wrapper.fp32_groups_flat, strict=True):
        for key, flat in {"": master, **wrapper.optimizer.state[master]}.items():
            parts = engine.unflatten(flat, lows) if flat.ndim else [flat] * len(lows)
            for low, part in zip(lows, parts, strict=True):
                yield (
                    f"{engine.param_names[low]}/{key}".strip("/"),
                    part.detach().clone(),
                )


def _global_expert(key, first):
    pattern = r"(?<=deepspeed_experts\.)\d+"
    return re.sub(pattern, lambda number: str(first + int(number[0])), key)


def _gather_tensor_parallel(param, value):
    """Have the layer gather ``value`` in the place of its weight or bias."""
    layer = param.gather_params.__self__
    stand_in = nn.Parameter(value)
    with mock.patch.object(layer, "_is_bias_param", return_value=value.ndim == 1):
        layer.gather_params([stand_in])
    return stand_in.data


@cache
def _group_of(ranks):
    return distributed_c10d.new_group(list(ranks))


def _shared_group(ranks=None, *_, **__):
    """Engines never free their groups, whose polling threads would fill the CPUs."""
    return _group_of(tuple(sorted(ranks or range(dist.get_world_size()))))


def _forget_earlier_engines():
    """DeepSpeed keeps its process groups and its tracker for the whole process."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    dist.new_group = device_mesh.new_group = _shared_group
    importlib.reload(groups)
    checkpointing.get_cuda_rng_tracker().reset()
