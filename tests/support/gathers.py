"""Whole weights and optimizer state, by the frameworks' own means. All collectives."""

import torch
import torch.distributed as dist
from accelerate import DistributedType
from torch.distributed.fsdp import (
    FSDPModule,
    FullOptimStateDictConfig,
    FullStateDictConfig,
    StateDictType,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.tensor import DTensor

_WRAPPERS = ("_fsdp_wrapped_module.", "_checkpoint_wrapped_module.", "_orig_mod.")


def full_weights(accelerator, model):
    """The fp32 (master) weights by name, on every rank."""
    return {
        _plain(name): value.detach().float().clone()
        for name, value in _weights(accelerator, model)
    }


def full_optimizer_state(accelerator, model, optimizer):
    """Elementwise state and counts, as ``{"<weight>/<key>": tensor}`` on every rank."""
    model = getattr(model, "_orig_mod", model)
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        found = dict(_deepspeed_state(model))
    elif isinstance(model, FSDP):
        with FSDP.state_dict_type(
            model,
            StateDictType.FULL_STATE_DICT,
            FullStateDictConfig(offload_to_cpu=False),
            FullOptimStateDictConfig(offload_to_cpu=False),  # else it frees the shards
        ):
            found = FSDP.optim_state_dict(model, optimizer.optimizer)["state"]
    else:
        if isinstance(model, FSDPModule):
            model.reshard()  # a forward pass leaves the root's weights gathered
        named = _inner(model).named_parameters()
        found = {name: optimizer.state.get(param, {}) for name, param in named}
    return {
        f"{_plain(name)}/{key}": torch.as_tensor(_whole(value)).detach().float().clone()
        for name, state in found.items()
        for key, value in state.items()
        if value is not None
    }


def assert_sharded(strategy, accelerator, model, optimizer):
    """This rank holds only its part. Call it after an update, so that moments exist."""
    whole = sum(w.numel() for w in full_weights(accelerator, model).values())
    inner = optimizer
    while hasattr(inner, "optimizer"):
        inner = inner.optimizer
    moments = sum(_local(s["exp_avg"]).numel() for s in inner.state.values() if s)
    weights = sum(_local(param).numel() for param in model.parameters())
    parts = accelerator.num_processes
    if strategy in ("single", "ddp", "zero0"):
        parts = 1
    elif strategy in ("hsdp", "fsdp1_hybrid", "fsdp2_tp"):
        parts //= 2
    if strategy == "ddp" and accelerator.num_processes > 1:
        assert isinstance(getattr(model, "_orig_mod", model), _DDP), type(model)
    if strategy.startswith("zero"):
        assert model.zero_optimization_stage() == int(strategy[-1])
    limit = whole * (1 / parts + 0.15)  # rows divide unevenly, and there is padding
    assert 0 < moments <= limit, f"{strategy} holds {moments} of {whole} moments"
    if strategy not in ("zero1", "zero2"):
        assert weights <= limit, f"{strategy} holds {weights} of {whole} weights"


_DDP = torch.nn.parallel.DistributedDataParallel


def _plain(name):
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return name


def _inner(model):
    model = getattr(model, "_orig_mod", model)
    return model.module if isinstance(model, _DDP) else model


def _whole(value):
    return value.full_tensor() if isinstance(value, DTensor) else value


def _local(tensor):
    if isinstance(tensor, DTensor):
        return tensor.to_local()
    return getattr(tensor, "ds_tensor", tensor)


def _weights(accelerator, model):
    model = _inner(model)
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        from deepspeed import zero
        from deepspeed.utils import safe_get_full_fp32_param

        masters = _masters(model.optimizer)
        for name, param in model.module.named_parameters():
            if param in masters:
                master = _cut(model.optimizer, masters[param], param)
            else:
                master = param.requires_grad and safe_get_full_fp32_param(param)
            with zero.GatheredParameters(param):
                yield name, master if torch.is_tensor(master) else param
    elif isinstance(model, FSDP):
        with FSDP.summon_full_params(model, writeback=False):
            yield from model.named_parameters()
    else:
        for name, param in model.named_parameters():
            yield name, _whole(param)


def _masters(wrapper):
    """By weight, the tensor that the inner optimizer steps for it.

    Only where ``safe_get_full_*`` has no answer, or a wrong one.
    """
    if hasattr(wrapper, "fp32_groups"):  # stage 0 in bf16 or fp16
        pairs = zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True)
        return {p: m for lows, highs in pairs for p, m in zip(lows, highs, strict=True)}
    if getattr(wrapper, "round_robin_gradients", False):
        parts = wrapper.single_partition_of_fp32_groups
        pairs = zip(wrapper.bit16_groups, parts, strict=True)
        return {param: part for params, part in pairs for param in params}
    return {}


def _cut(wrapper, tensor, param):
    if not getattr(wrapper, "round_robin_gradients", False):
        return tensor
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor.detach())
    flat = torch.cat(parts)
    return flat.narrow(0, param.storage_offset(), param.numel()).view_as(param)


def _deepspeed_state(engine):
    from deepspeed.utils import safe_get_full_optimizer_state

    wrapper = engine.optimizer
    inner = getattr(wrapper, "optimizer", wrapper)
    masters = _masters(wrapper)
    example = next(iter(inner.state.values()), {})
    for name, param in engine.module.named_parameters():
        if not param.requires_grad:
            continue
        if inner is wrapper or param in masters:
            state = inner.state.get(masters.get(param, param), {})
            yield (
                name,
                {
                    key: _cut(wrapper, value, param) if _is_moment(value) else value
                    for key, value in state.items()
                },
            )
        else:
            if example and hasattr(param, "_hp_mapping"):
                _link(wrapper)
            yield (
                name,
                {
                    key: safe_get_full_optimizer_state(param, key)
                    if _is_moment(value)
                    else value
                    for key, value in example.items()
                },
            )


def _is_moment(value):
    return torch.is_tensor(value) and value.ndim > 0


def _link(wrapper):
    """DeepSpeed links the moments after the first group's step, and so misses some."""
    if not getattr(wrapper, "_linked_by_tests", False):
        wrapper._linked_by_tests = True
        wrapper._hp_optimizer_states_linked = False
        wrapper._lazy_init_hp_params_optimizer_state()
