"""Reads a tag folder of DeepSpeed's `save_checkpoint` or of its `ds_to_universal`."""

from __future__ import annotations

from typing import Any

from asyncckpt.load.sources.contents import Contents
from asyncckpt.load.sources.deepspeed.listing import TagFiles, recognises
from asyncckpt.load.sources.deepspeed.model_file import ModelFile, open_stages
from asyncckpt.load.sources.deepspeed.partitioned import read_partitioned
from asyncckpt.load.sources.deepspeed.replicated import read_replicated
from asyncckpt.load.sources.deepspeed.trained import Trained
from asyncckpt.load.sources.deepspeed.universal import read_universal
from asyncckpt.load.sources.files import Files

__all__ = ["read", "recognises"]


def read(files: Files) -> Contents:
    listing = TagFiles(files)
    stages = open_stages(listing)
    first = stages[0]
    if listing.is_universal:
        trained = read_universal(listing, stages)
    elif first.is_partitioned:
        trained = read_partitioned(listing, stages)
    else:
        trained = read_replicated(listing, stages)
    state: dict[str, Any] = {"model": trained.weights}
    if trained.optimizer is not None:
        state["optimizer"] = trained.optimizer
    if first.scheduler is not None:
        state["scheduler"] = first.scheduler
    kinds = {name: name for name in state} | {"deepspeed": "counters"}
    state["deepspeed"] = _counters(first, trained)
    return Contents(
        tool=f"DeepSpeed {first.version}, {trained.layout}",
        state=state,
        kinds=kinds,
        step=first.global_steps,
        world_size=first.replicas * len(stages),
        metadata=first.client_state,
        notes=[*dict.fromkeys(trained.notes), *first.notes],
        unreadable=trained.unreadable,
    )


def _counters(model: ModelFile, trained: Trained) -> dict[str, Any]:
    counters: dict[str, Any] = {
        "global_steps": model.global_steps,
        "global_samples": model.global_samples,
        "micro_steps": model.global_steps * model.accumulation,  # It is not saved.
        "skipped_steps": model.skipped_steps,
        "accumulation": model.accumulation,
    }
    if trained.loss_scale:
        counters["loss_scale"] = trained.loss_scale
    return counters
