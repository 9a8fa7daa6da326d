"""Reads what `ds_to_universal` wrote: a folder for each weight, with whole tensors."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise
from math import prod
from typing import Any

from msgspec import Struct

from asyncckpt.format.regions import Shape
from asyncckpt.load.sources.archives import Archive, open_all, scalar
from asyncckpt.load.sources.contents import FileTensor, WholeTensor
from asyncckpt.load.sources.deepspeed import samples
from asyncckpt.load.sources.deepspeed.errors import malformed, refusal, two_saves
from asyncckpt.load.sources.deepspeed.frozen import ModelFiles
from asyncckpt.load.sources.deepspeed.listing import UNIVERSAL_FOLDER, TagFiles
from asyncckpt.load.sources.deepspeed.model_file import (
    ModelFile,
    Ranks,
    compare,
    is_tensor_parallel,
)
from asyncckpt.load.sources.deepspeed.optimizer_file import (
    Inner,
    check_known,
    options_of,
    scale_of,
)
from asyncckpt.load.sources.deepspeed.trained import (
    Trained,
    add_ties,
    by_name,
    check_shapes,
    drop,
    drop_placeholders,
    key_of,
    with_masters,
)
from asyncckpt.load.sources.files import Files, convert
from asyncckpt.threads import in_parallel

_MASTER, _MOMENTS = "fp32", ("exp_avg", "exp_avg_sq")
_ORIGINAL = "Load the checkpoint that it was converted from."


class _Common(Struct):
    """What is left of the first rank's optimizer file. Under ZeRO-3, all of it is."""

    param_groups: list[dict[str, Any]]
    partition_count: Ranks | list[Ranks]
    zero_stage: Any = None
    loss_scaler: Any = None
    optimizer_state_dict: Any = None
    param_alignment_paddings: list[list[int]] | None = None


def read_universal(listing: TagFiles, models: list[ModelFile]) -> Trained:
    folder, model = listing.files.inside(UNIVERSAL_FOLDER), models[0]
    blob = folder.blob("optimizer_state.pt")
    saved = convert(Archive(folder.storage, blob).value, dict[str, Any], blob.file)
    check_known(
        {k: v for k, v in saved.items() if k != "param_groups"}, blob.file, model
    )
    common = convert(saved, _Common, blob.file)
    counts = common.partition_count
    ranks = counts if isinstance(counts, int) else max(counts, default=1)
    listing.expect(len(models), ranks, blob.file)
    _check_conversion(model, common, ranks)
    groups, steps = _groups(listing, models, common, blob.file)
    # The shapes in the model files are then those of one rank's part.
    is_divided = is_tensor_parallel(model, listing) or bool(
        model.saved.ds_autoep_layers
    )
    shapes = {
        k: v for each in models for group in each.groups for k, v in group.items()
    }
    module = {k: v for each in reversed(models) for k, v in each.module.items()}
    masters: dict[str, FileTensor] = {}
    states = {}
    found = _read_folders(folder, shapes, is_divided)
    for _, names in groups:
        _check_steps(folder, names, found)
    for name, state in found.items():
        key = key_of(name, module)
        masters[key] = state.pop(_MASTER)
        states[key] = steps.get(name, {}) | state
    if not (listing.is_stage_3 or is_divided):
        _check_masters(folder, model, module, masters)
    if listing.is_stage_3 and not is_divided:
        masters = ModelFiles(listing, model, ranks).frozen_weights() | masters
    trained = Trained("universal", with_masters(module, masters))
    trained.loss_scale = scale_of(common.loss_scaler)
    named = [(options, [key_of(n, module) for n in names]) for options, names in groups]
    trained.optimizer = by_name(states, named)
    add_ties(trained, model, masters)
    _drop_incomplete(trained, models, module, is_divided)
    if listing.is_stage_3:
        drop_placeholders(trained, model)
    return trained


def _check_conversion(model: ModelFile, common: _Common, ranks: int) -> None:
    if model.saved.num_experts and not model.saved.ds_autoep_layers:
        raise refusal("MoE layers, which ds_to_universal does not merge", _ORIGINAL)
    is_reordered = (
        model.setting("zero_optimization", "round_robin_gradients") is True
        and common.zero_stage is not None
        and common.optimizer_state_dict is None
        and ranks > 1
    )
    if is_reordered:
        raise refusal(
            "round_robin_gradients, under which ds_to_universal mixes the weights up",
            _ORIGINAL,
        )


def _groups(
    listing: TagFiles, models: list[ModelFile], common: _Common, path: str
) -> tuple[list[tuple[dict[str, Any], list[str]]], dict[str, dict[str, Any]]]:
    """Return the groups, and the counts of updates that no weight's folder has."""
    model = models[0]
    if listing.is_stage_3:
        inner = Inner(common.optimizer_state_dict, len(model.groups), path)
        steps = {
            name: {"step": state["step"]}
            for names, state in zip(model.groups, inner.states, strict=True)
            for name in names
            if "step" in state
        }
        return [
            (options, [name for vector in vectors for name in model.groups[vector]])
            for options, vectors in inner.groups
        ], steps
    if any(len(each.groups) != len(common.param_groups) for each in models):
        raise refusal("stages that have different parameter groups", _ORIGINAL)
    return [
        (options_of(group), [*{k: 0 for each in models for k in each.groups[number]}])
        for number, group in enumerate(common.param_groups)
    ], {}


def _read_folders(
    folder: Files, shapes: dict[str, Shape], is_divided: bool
) -> dict[str, dict[str, Any]]:
    def archives_of(name: str) -> dict[str, tuple[Archive, str]]:
        own = folder.inside(name)
        keys = [_MASTER, *_MOMENTS, *(["step"] * own.has_file("step.pt"))]
        blobs = {key: own.blob(f"{key}.pt") for key in keys}
        return {k: (Archive(own.storage, blob), blob.file) for k, blob in blobs.items()}

    names = [name for name, shape in shapes.items() if prod(shape) or is_divided]
    listed = in_parallel(archives_of, names, folder.storage.read_concurrency)
    open_all(archive for each in listed for archive, _ in each.values())
    found: dict[str, dict[str, Any]] = {}
    for name, archives in zip(names, listed, strict=True):
        state = found[name] = {}
        master, shape = archives[_MASTER][0].value, shapes[name]
        if is_divided and isinstance(master, dict):  # It has been merged.
            shape = getattr(master.get("param"), "shape", shape)
        for key, (archive, path) in archives.items():
            value = archive.value
            state[key] = value if key == "step" else _tensor(value, shape, path)
    return found


def _tensor(value: Any, shape: Shape, path: str) -> WholeTensor:
    is_flat = not isinstance(value, dict)  # as it is from ZeRO-3
    tensor = value if is_flat else value.get("param")
    if not isinstance(tensor, WholeTensor):
        raise malformed(path, "it holds no tensor")
    if tensor.shape == shape:
        return tensor
    # Older versions leave padding at the end of a small weight.
    if not (is_flat and len(tensor.shape) == 1 and tensor.shape[0] >= prod(shape)):
        raise malformed(path, f"it holds {list(tensor.shape)}, not {list(shape)}")
    return replace(tensor.between(0, prod(shape)), shape=shape)


def _check_steps(
    folder: Files, names: list[str], found: dict[str, dict[str, Any]]
) -> None:
    """The weights of a group were one vector, and had one count of updates."""
    counted = [name for name in names if "step" in found.get(name, {})]
    steps = {
        folder.path(name): {"the step": scalar(folder.storage, found[name]["step"])}
        for name in counted
    }
    for (one, step), (other, next_step) in pairwise(steps.items()):
        compare(one, step, other, next_step)


def _check_masters(
    folder: Files, model: ModelFile, module: dict[str, Any], masters: dict[str, Any]
) -> None:
    check_shapes(module, {name: master.shape for name, master in masters.items()})
    pairs = [
        (low, master)
        for name, master in masters.items()
        if isinstance(low := module.get(name), WholeTensor)
    ]
    # All are compared, since the configuration may not tell of round_robin_gradients.
    differing = samples.agreements(folder.storage, pairs).count(False)
    if differing > max(len(pairs) // 10, 1):
        raise two_saves(folder.folder, model.path, samples.DISAGREEMENT)


def _drop_incomplete(
    trained: Trained, models: list[ModelFile], module: dict[str, Any], is_divided: bool
) -> None:
    buffers = [name for each in models for name in each.saved.buffer_names]
    if models[0].saved.module is None:
        trained.notes.append(
            "ds_to_universal keeps neither the frozen weights nor the buffers of a "
            "pipeline."
        )
    elif is_divided:
        parts = [
            name
            for name, value in module.items()
            if isinstance(value, WholeTensor)
            and trained.weights[name] is value
            and name not in buffers
        ]
        drop(trained, parts, "a weight that is not trained was not merged")
