"""A `*_optim_states.pt`: a rank's slice of each vector of masters and moments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from asyncckpt.errors import NewerFormatError, format_truncated
from asyncckpt.format.dtypes import is_float
from asyncckpt.load.sources.archives import scalar
from asyncckpt.load.sources.contents import WholeTensor
from asyncckpt.load.sources.deepspeed.errors import CONVERT, malformed, refusal
from asyncckpt.load.sources.deepspeed.model_file import (
    NEWEST,
    Count,
    ModelFile,
    Ranks,
    job_facts,
)
from asyncckpt.load.sources.deepspeed.trained import loss_scale_of
from asyncckpt.load.sources.files import convert
from asyncckpt.load.sources.unpickle import Record
from asyncckpt.storage import Storage

MASTER = ""  # its key among a vector's moments
# The single numbers in torch's optimizers that do not depend on which weights they see.
_COUNTERS = ("step", "mu_product", "eta", "mu")
# Other options may be measured on a rank's own slice.
_SHARED_OPTIONS = ("lr", "initial_lr", "betas", "eps", "weight_decay", "step")
_UNUSED = {
    "clip_grad", "ds_version", "dynamic_loss_scale", "group_paddings", "overflow",
    "param_slice_mappings", "universal_checkpoint_info",
}  # fmt: skip


class _TorchState(Struct):
    state: dict[int, dict[str, Any]]
    param_groups: list[dict[str, Any]]


class Inner:
    """The state_dict of the optimizer inside one of DeepSpeed's wrappers."""

    def __init__(self, value: Any, slots: int, path: str) -> None:
        found = convert(value, _TorchState, path)
        members = [
            convert(g.get("params"), list[int], path) for g in found.param_groups
        ]
        if [slot for each in members for slot in each] != list(range(slots)):
            raise malformed(path, "its optimizer and its master weights do not match")
        self.states = [found.state.get(slot, {}) for slot in range(slots)]
        self.groups = list(
            zip(map(options_of, found.param_groups), members, strict=True)
        )


class _Wrapper(Struct):
    partition_count: Ranks | list[Ranks]
    zero_stage: Any = None
    loss_scaler: Any = None
    # stages 1 and 2, and BF16_Optimizer
    single_partition_of_fp32_groups: list[Any] | None = None
    base_optimizer_state: Any = None
    base_optimizer_state_step: Any = None
    param_alignment_paddings: list[list[Count]] | None = None
    # stage 3
    fp32_flat_groups: list[Any] | None = None
    optimizer_state_dict: Any = None
    ds_zero_partition_groups: Any = None


class _Saved(Struct):
    optimizer_state_dict: dict[str, Any]
    ds_config: Any = None
    ds_version: Any = None


class OptimizerFile:
    """ZeRO-1 and ZeRO-2 have a vector for each group, and ZeRO-3 for each sub-group."""

    def __init__(self, value: Any, path: str, model: ModelFile) -> None:
        saved = convert(value, _Saved, path)
        check_known(saved.optimizer_state_dict, path, model)
        wrapper = convert(saved.optimizer_state_dict, _Wrapper, path)
        if wrapper.ds_zero_partition_groups:
            raise refusal("AutoEP", CONVERT)
        self.path = path
        self.is_stage_3 = wrapper.fp32_flat_groups is not None
        self.layout = _layout(wrapper)
        self.paddings = wrapper.param_alignment_paddings
        self.loss_scale = scale_of(wrapper.loss_scaler)
        version = saved.ds_version
        self.job = job_facts(
            version[:40] if isinstance(version, str) else None, saved.ds_config
        )
        masters = wrapper.fp32_flat_groups or wrapper.single_partition_of_fp32_groups
        if not masters:
            raise refusal(f"an optimizer that asyncckpt does not know, in {path}")
        self.masters: list[WholeTensor] = masters
        if not all(map(is_vector, masters)):
            raise malformed(path, "its master weights are not flat tensors")
        counts = wrapper.partition_count
        self.counts = [counts] * len(masters) if isinstance(counts, int) else counts
        inner = wrapper.optimizer_state_dict or wrapper.base_optimizer_state
        self.is_elastic = isinstance(inner, list)
        if self.is_elastic:
            step = wrapper.base_optimizer_state_step
            options = {} if step is None else {"step": step}
            inner = {
                "state": dict(enumerate(inner)),
                "param_groups": [options | {"params": [n]} for n in range(len(inner))],
            }
        self.inner = Inner(inner, len(masters), path)
        if len(self.counts) != len(masters):
            raise malformed(path, "it has not one partition count for each group")

    def vector(self, number: int, key: str) -> Any:
        if key == MASTER:
            return self.masters[number]
        return self.inner.states[number].get(key)

    def facts(self, storage: Storage) -> dict[str, Any]:
        """What is equal in the files of all ranks of one save."""
        facts = {
            "the layout": self.layout,
            "the number of ranks": self.counts,
            "the loss scale": self.loss_scale,
            **self.job,
        }
        for number, state in enumerate(self.inner.states):
            facts[f"the state of group {number}"] = sorted(state)
            for key in filter(state.__contains__, _COUNTERS):
                facts[f"the {key} of group {number}"] = scalar(storage, state[key])
        for number, (options, _) in enumerate(self.inner.groups):
            for key in filter(options.__contains__, _SHARED_OPTIONS):
                name = f"the option {key} of group {number}"
                facts[name] = scalar(storage, options[key])
        return facts


def check_known(wrapper: dict[str, Any], path: str, model: ModelFile) -> None:
    """So far, each change to DeepSpeed's layout has come with a new entry."""
    unknown = wrapper.keys() - _UNUSED - set(_Wrapper.__struct_fields__)
    if model.release > NEWEST and unknown:
        raise NewerFormatError(
            f"{path} was written by DeepSpeed {model.version}, and has entries that "
            f"this asyncckpt does not know: {format_truncated(sorted(unknown))}. "
            "Upgrade asyncckpt."
        )


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in group.items() if k not in ("params", "param_names")}


def scale_of(scaler: Any) -> dict[str, Any] | None:
    return loss_scale_of(scaler.fields) if isinstance(scaler, Record) else None


def is_vector(value: Any) -> bool:
    return (
        isinstance(value, WholeTensor)
        and len(value.shape) == 1
        and value.strides is None
        and is_float(value.dtype)
    )


def is_counter(key: str, value: Any) -> bool:
    is_number = isinstance(value, int | float) or getattr(value, "shape", 0) == ()
    return value is None or (key in _COUNTERS and is_number)


def why_uncut(
    states: list[dict[str, Any]],
    lengths: Sequence[tuple[int, ...]],
    options: list[dict[str, Any]],
) -> str | None:
    """Say why the state of flat vectors cannot be divided among their weights."""
    if any(group.get("use_muon") is True for group in options):
        return "DeepSpeed's Muon keeps its momentum in a layout of its own"
    for state, allowed in zip(states, lengths, strict=True):
        for key, value in state.items():
            is_moment = key != MASTER and is_vector(value) and value.shape[0] in allowed
            if not (is_moment or is_counter(key, value)):
                return (
                    f"its {key!r} belongs to a flat vector of many weights, and is not "
                    "one number for each element"
                )
    return None


def _layout(wrapper: _Wrapper) -> str:
    stage = wrapper.zero_stage
    if wrapper.fp32_flat_groups is not None:
        return "ZeRO-3"
    if stage is None:
        return "BF16_Optimizer"
    if isinstance(stage, Record) and stage.args:  # an enum, by value or by name
        stage = stage.args[-1]
    is_first = isinstance(stage, int | str) and stage in (1, "optimizer_states")
    return "ZeRO-1" if is_first else "ZeRO-2"
