"""Reads what ZeRO-1, ZeRO-2, ZeRO-3 and `BF16_Optimizer` have divided among ranks."""

from __future__ import annotations

import re
from math import prod
from typing import Any

from asyncckpt.load.sources.archives import scalar
from asyncckpt.load.sources.contents import FileTensor
from asyncckpt.load.sources.deepspeed import samples
from asyncckpt.load.sources.deepspeed.errors import malformed, refusal, two_saves
from asyncckpt.load.sources.deepspeed.experts import check_all_trained, read_experts
from asyncckpt.load.sources.deepspeed.frozen import ModelFiles
from asyncckpt.load.sources.deepspeed.layers import Layers
from asyncckpt.load.sources.deepspeed.listing import TagFiles
from asyncckpt.load.sources.deepspeed.model_file import ModelFile, compare
from asyncckpt.load.sources.deepspeed.stage import Stage
from asyncckpt.load.sources.deepspeed.trained import (
    Trained,
    add_ties,
    by_name,
    drop_placeholders,
    with_masters,
)
from asyncckpt.load.sources.deepspeed.vectors import VectorSlice
from asyncckpt.storage import Storage

Owners = dict[str, tuple[Stage, VectorSlice]]


def read_partitioned(listing: TagFiles, models: list[ModelFile]) -> Trained:
    storage, model = listing.files.storage, models[0]
    layers = Layers(listing, models) if model.saved.module is None else None
    stages = []
    for number, each in enumerate(models):
        own = (
            layers.named
            if layers
            else each.module | read_experts(listing, number, each)
        )
        stages.append(Stage(listing, number, each, own))
    first = stages[0].first
    listing.expect(len(stages), stages[0].ranks, first.path)
    for stage in stages:
        stage.check_ends()
        scales = [{"the loss scale": s.first.loss_scale} for s in (stage, stages[0])]
        compare(stage.first.path, scales[0], first.path, scales[1])
    owners = _owners(storage, stages)
    masters: dict[str, FileTensor] = {
        name: stage.tensor(place) for name, (stage, place) in owners.items()
    }
    module = layers.rest(storage, masters) if layers else {}
    for stage in stages:
        module |= {k: v for k, v in stage.module.items() if k not in module}
    if any(each.saved.num_experts for each in models):
        check_all_trained(module, masters)
    notes = []
    if first.is_stage_3:
        others = ModelFiles(listing, model, stages[0].ranks)
        masters = others.frozen_weights() | masters
        notes = others.notes() + _check_updates(listing, stages[0])
    trained = Trained(first.layout, with_masters(module, masters), notes=notes)
    trained.loss_scale = first.loss_scale
    add_ties(trained, model, masters)
    if first.is_stage_3:
        drop_placeholders(trained, model)
    if reason := next(filter(None, map(Stage.why_no_state, stages)), None):
        trained.lose_optimizer(reason)
        return trained
    states = {name: stage.state(place) for name, (stage, place) in owners.items()}
    trained.optimizer = by_name(states, _groups(stages, owners))
    if first.is_elastic:
        trained.notes.append(
            "With elastic_checkpoint, DeepSpeed saves no options of the optimizer, so "
            "the learning rate is the live one until the scheduler's next step."
        )
    return trained


def _owners(storage: Storage, stages: list[Stage]) -> Owners:
    """Leave a weight that is tied across stages to the first of them."""
    owners: Owners = {}
    for stage in stages:
        for place in (place for places in stage.places for place in places):
            owner, kept = owners.setdefault(place.name, (stage, place))
            if kept is place:
                continue
            if owner is stage or kept.shape != place.shape:
                raise malformed(stage.model.path, f"it has {place.name} twice")
            copies = owner.tensor(kept), stage.tensor(place)
            if prod(place.shape) and not samples.mostly_agree(
                storage,
                [(samples.first_part(copies[0]), samples.first_part(copies[1]))],
            ):
                raise refusal(f"copies of {place.name} that differ between its stages")
    return owners


def _groups(
    stages: list[Stage], owners: Owners
) -> list[tuple[dict[str, Any], list[str]]]:
    """Each stage has its own optimizer, so each of their groups stays one."""
    groups = []
    for stage in stages:
        for options, vectors in stage.first.inner.groups:
            places = (place for vector in vectors for place in stage.places[vector])
            names = [place.name for place in places if owners[place.name][1] is place]
            groups.append((options, names))
    return groups


def _check_updates(listing: TagFiles, stage: Stage) -> list[str]:
    """ZeRO-3's model files have no weights to compare, but they count the updates.

    The counts may rightly differ, if a run once loaded only weights. So it takes a
    second sign to call them two saves.
    """
    storage, model, inner = listing.files.storage, stage.model, stage.first.inner
    made = scalar(storage, inner.states[0].get("step"))
    counted = model.global_steps - model.skipped_steps
    # Older versions make one update with no gradients as they start.
    extra = (0, 1) if model.release < (0, 14) else (0,)
    if not isinstance(made, int | float) or made - counted in extra:
        return []
    evidence = f"the optimizer has made {made:.0f} updates, and the engine {counted}"
    tag = re.fullmatch(r"global_step(\d{1,18})", listing.files.name)
    is_mistagged = tag and made - int(tag[1]) + model.skipped_steps in extra
    scheduled = isinstance(model.scheduler, dict) and model.scheduler.get("_last_lr")
    rates = [options.get("lr") for options, _ in inner.groups]
    is_comparable = isinstance(scheduled, list) and all(
        isinstance(rate, float) for rate in (*scheduled, *rates)
    )
    if is_mistagged or (is_comparable and scheduled != rates):
        raise two_saves(stage.first.path, model.path, evidence)
    paths = f"{stage.first.path} and {model.path}"
    return [f"{paths} may come from different saves: {evidence}."]
