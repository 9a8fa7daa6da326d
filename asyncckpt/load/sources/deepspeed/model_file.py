"""A `*_model_states.pt`: the module, the names of the weights, and the counters."""

from __future__ import annotations

import re
from typing import Annotated, Any

from msgspec import Meta, Struct

from asyncckpt.errors import NewerFormatError, format_truncated
from asyncckpt.format.limits import MAX_DIMS, MAX_INT, MAX_RANKS
from asyncckpt.format.regions import Shape
from asyncckpt.load.sources.archives import Archive, open_all
from asyncckpt.load.sources.deepspeed.errors import (
    CONVERT,
    malformed,
    refusal,
    two_saves,
)
from asyncckpt.load.sources.deepspeed.listing import TagFiles
from asyncckpt.load.sources.files import convert

OLDEST, NEWEST = (0, 6), (0, 20)
Count = Annotated[int, Meta(ge=0, le=MAX_INT)]
Ranks = Annotated[int, Meta(ge=1, le=MAX_RANKS)]
_Shapes = dict[str, Annotated[tuple[Count, ...], Meta(max_length=MAX_DIMS)]]
# Other settings, such as the folder for logs, may differ between the ranks of a job.
_SHARED_SETTINGS = (
    "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps",
    "gradient_clipping", "optimizer", "scheduler", "fp16", "bf16",
)  # fmt: skip
_UNUSED = {
    "csr_tensor_module_names", "sparse_tensor_module_names", "ds_version",
    "universal_checkpoint_info",
}  # fmt: skip


class _Degrees(Struct):
    pp_degree: Ranks
    tp_degree: Ranks


class _Saved(Struct, kw_only=True):
    module: dict[str, Any] | None
    buffer_names: list[str] = []
    optimizer: Any = None
    param_shapes: list[_Shapes] | None = None
    frozen_param_shapes: _Shapes | None = None
    frozen_param_fragments: dict[str, Any] | None = None
    shared_params: dict[str, str] | None = None
    lr_scheduler: Any = None
    data_sampler: Any = None
    random_ltd: Any = None
    global_steps: Count
    global_samples: Count = 0
    skipped_steps: Count = 0
    dp_world_size: Ranks
    mp_world_size: Ranks = 1
    checkpoint_parallel_dimensions: _Degrees | None = None
    num_experts: list[Ranks] | None = None
    ds_autoep_layers: Any = None
    ds_config: Any = None


class ModelFile:
    def __init__(self, archive: Archive, path: str) -> None:
        self.path = path
        found = archive.value
        if not isinstance(found, dict):
            raise malformed(path, "it holds no dict")
        found = {key: value for key, value in found.items() if isinstance(key, str)}
        self.version, self.release = _version(found.get("ds_version"), path)
        self.saved = saved = convert(found, _Saved, path)
        self.module = saved.module or {}
        self.groups: list[dict[str, Shape]] = saved.param_shapes or []
        self.is_partitioned = saved.param_shapes is not None
        self.global_steps, self.skipped_steps = saved.global_steps, saved.skipped_steps
        self.global_samples, self.replicas = saved.global_samples, saved.dp_world_size
        self.scheduler = saved.lr_scheduler
        # as exclude_frozen_parameters leaves it from ZeRO-2 on
        self.omits_frozen = found.get("frozen_param_shapes", {}) is None
        self.client_state = {
            key: value
            for key, value in found.items()
            if key not in _UNUSED and key not in _Saved.__struct_fields__
        }

    def setting(self, *keys: str) -> Any:
        """Return an entry of the configuration, which may have been just a path."""
        value = self.saved.ds_config
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    @property
    def accumulation(self) -> int:
        given = self.setting("gradient_accumulation_steps")
        total = self.setting("train_batch_size")
        each = self.setting("train_micro_batch_size_per_gpu")
        if given is None and type(total) is int and type(each) is int and each > 0:
            given = total // (each * self.replicas)
        return given if type(given) is int and 0 < given < 1 << 31 else 1

    @property
    def notes(self) -> list[str]:
        saved = self.saved
        lost = {"curriculum": saved.data_sampler, "random-LTD": saved.random_ltd}
        return [
            f"The state of DeepSpeed's {name} schedule is not restored."
            for name, state in lost.items()
            if state is not None
        ]

    def check_same_save(self, other: ModelFile) -> None:
        compare(self.path, self._facts(), other.path, other._facts())

    def _facts(self) -> dict[str, Any]:
        return {
            "global_steps": self.global_steps,
            "global_samples": self.global_samples,
            "skipped_steps": self.skipped_steps,
            "the number of ranks": (self.replicas, self.saved.mp_world_size),
            **job_facts(self.version, self.saved.ds_config),
        }


def open_stages(listing: TagFiles) -> list[ModelFile]:
    """Return the first rank's file of each pipeline stage or tensor-parallel part."""
    path, name = listing.files.path, listing.model_name(0)
    first = ModelFile(listing.archive(name), path(name))
    if not listing.is_universal:
        _check_parallelism(listing, first)
    names = map(listing.model_name, range(1, first.saved.mp_world_size))
    archives = {path(name): listing.archive(name) for name in names}
    open_all(archives.values())
    others = [ModelFile(archive, name) for name, archive in archives.items()]
    for other in others:
        other.check_same_save(first)
    return [first, *others]


def is_tensor_parallel(model: ModelFile, listing: TagFiles) -> bool:
    saved = model.saved
    if degrees := saved.checkpoint_parallel_dimensions:
        return degrees.pp_degree != saved.mp_world_size
    if saved.module is None and listing.layers:
        return any(layer[2] not in ("", "-model_00") for layer in listing.layers)
    return saved.mp_world_size > 1


def job_facts(version: Any, config: Any) -> dict[str, Any]:
    """What every file of one job has in common."""
    facts = {"DeepSpeed's version": version}
    for key in _SHARED_SETTINGS if isinstance(config, dict) else ():
        facts[f"the setting {key}"] = config.get(key)
    return facts


def compare(
    path: str, facts: dict[str, Any], other: str, others: dict[str, Any]
) -> None:
    for key in facts | others:
        one, two = _describe(facts.get(key)), _describe(others.get(key))
        if one != two:
            evidence = f"{key} is {one[:200]} in one and {two[:200]} in the other"
            raise two_saves(path, other, evidence)


def _describe(value: Any, depth: int = 3) -> str:
    """Return a short text that is equal for equal plain values."""
    if value is None or isinstance(value, float | str):
        return repr(value)[:200]
    if isinstance(value, int) and abs(value) <= MAX_INT << 64:
        return repr(value)
    if depth and isinstance(value, list | tuple):
        items = (_describe(each, depth - 1) for each in value[:24])
        return f"[{format_truncated(items, 24)}]"
    if depth and isinstance(value, dict) and len(value) <= 24:
        pairs = (
            f"{_describe(k, 0)}: {_describe(v, depth - 1)}" for k, v in value.items()
        )
        return f"{{{format_truncated(sorted(pairs), 24)}}}"
    return "..."


def _version(version: Any, path: str) -> tuple[str, tuple[int, int]]:
    """Return it as text and as numbers. A newer minor version gets further checks."""
    oldest, newest = (f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
    too_old = refusal(
        f"a version before {oldest}", "Use the zero_to_fp32.py beside it."
    )
    if version is None:
        raise too_old
    found = isinstance(version, str) and re.match(r"(\d{1,6})\.(\d{1,6})", version)
    if not found or int(found[1]) > NEWEST[0]:
        raise NewerFormatError(
            f"{path} was written by DeepSpeed {_describe(version, 0)}, and this "
            f"asyncckpt knows the files of {oldest} to {newest}. Upgrade asyncckpt."
        )
    number = int(found[1]), int(found[2])
    if number < OLDEST:
        raise too_old
    return version[:40], number


def _check_parallelism(listing: TagFiles, model: ModelFile) -> None:
    saved = model.saved
    if saved.ds_autoep_layers:
        raise refusal("AutoEP", CONVERT)
    if is_tensor_parallel(model, listing):
        raise refusal("tensor or sequence parallelism", CONVERT)
    if saved.module is None and not model.is_partitioned:
        raise refusal("pipeline parallelism and no ZeRO, which names no weights")
    if saved.num_experts and not model.is_partitioned:
        raise refusal("MoE layers and no names for the optimizer's weights")
    if listing.is_stage_3 and (saved.num_experts or saved.mp_world_size > 1):
        raise refusal("ZeRO-3 beside MoE layers or a pipeline")
