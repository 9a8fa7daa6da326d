"""Reads the folders of ``accelerator.save_state``, and Trainer's ``checkpoint-N``."""

from __future__ import annotations

import json
from typing import Any

from asyncckpt.errors import (
    DamagedCheckpointError,
    UnsupportedStateError,
    format_truncated,
)
from asyncckpt.format import values
from asyncckpt.format.limits import excess
from asyncckpt.load.sources.accelerate.counts import compare_counts
from asyncckpt.load.sources.accelerate.generators import Generators
from asyncckpt.load.sources.accelerate.listing import (
    TRAINER_STATE,
    AccelerateFiles,
    recognises,
)
from asyncckpt.load.sources.accelerate.models import add, add_models, read_sharded
from asyncckpt.load.sources.archives import Archive, open_all
from asyncckpt.load.sources.contents import SAVE_STATE, Contents
from asyncckpt.load.sources.files import Files

__all__ = ["read", "recognises"]


def read(files: Files) -> Contents:
    listing = AccelerateFiles(files)
    tool = "transformers' Trainer" if listing.is_trainer else SAVE_STATE
    contents, generators = Contents(tool, {}), Generators(listing)
    progress = _trainer_state(files) if listing.is_trainer else None
    add_models(listing, contents)
    _add_objects(listing, contents, generators)
    _require_optimizer(listing, contents)
    if progress is not None:
        contents.step = progress["global_step"]
        add(contents, "object", progress, "trainer_state")
    elif (step := generators.micro_step()) is not None:
        add(contents, "counters", {"step": step}, "accelerator")
    if listing.generators:
        contents.rng = generators.of_rank
    contents.world_size = max(contents.world_size, listing.world_size)
    contents.notes += compare_counts(listing, contents)
    if listing.loaders:
        contents.notes.append(
            f"The data loaders' state in {format_truncated(listing.loaders, 4)} was "
            "not used."
        )
    return contents


def _add_objects(
    listing: AccelerateFiles, contents: Contents, generators: Generators
) -> None:
    files = listing.files
    names = [*listing.optimizers, *listing.schedulers, *listing.scalers]
    archives = {
        name: Archive(files.storage, files.blob(name))
        for name in (*names, *listing.registered)
        if not files.has_folder(name)
    }
    open_all([*archives.values(), *generators.needed()])

    def state_dict(name: str, key: str) -> dict[str, Any]:
        value = archives[name].value
        if not (isinstance(value, dict) and (key in value or not key)):
            raise DamagedCheckpointError(f"{files.path(name)} holds no state_dict")
        return value

    for name in listing.optimizers:
        if files.has_folder(name):
            state = read_sharded(files, name, "optimizer", contents)
        else:
            state = state_dict(name, "param_groups")
        add(contents, "optimizer", state)
    for name in listing.schedulers:
        add(contents, "scheduler", state_dict(name, ""))
    for name in listing.scalers:
        add(contents, "scaler", state_dict(name, ""))
    for number, name in enumerate(listing.registered):
        value = archives[name].value
        # accelerate's documentation registers a scheduler, and does not prepare it.
        is_scheduler = isinstance(value, dict) and {"last_epoch", "_last_lr"} <= {
            *value
        }
        kind = "scheduler" if is_scheduler else "object"
        add(contents, kind, value, f"object_{number}" if number else "object")


def _require_optimizer(listing: AccelerateFiles, contents: Contents) -> None:
    """Refuse a folder that would load as weights alone, though it had more."""
    files, kinds = listing.files, set(contents.kinds.values())
    has_optimizer = "optimizer" in kinds or any(
        isinstance(value, dict) and "param_groups" in value
        for value in contents.state.values()
    )
    signs = [*listing.schedulers, *listing.scalers]
    if listing.is_trainer:  # With save_only_model, it writes none of these.
        signs += [*listing.generators.values(), *filter(files.has_file, ["latest"])]
        # ZeRO-3 may save an engine even then, if it cannot gather the weights.
        is_full = listing.generators or not listing.engines
        if has_optimizer and is_full and "scheduler" not in kinds:
            raise DamagedCheckpointError(f"{files.path('scheduler.pt')} is missing")
    else:
        signs = listing.schedulers  # A scaler is saved for a model alone, too.
    if signs and not has_optimizer and not listing.engines:
        raise DamagedCheckpointError(
            f"{files.path(listing.optimizer_name())} is missing, though {signs[0]} "
            "shows that an optimizer was saved. To take the weights alone, pass the "
            "path of their own file or folder"
        )


def _trainer_state(files: Files) -> dict[str, Any]:
    what = files.path(TRAINER_STATE)
    if not files.has_file(TRAINER_STATE):
        raise DamagedCheckpointError(
            f"{what} is missing. It is written last, so the save may not have finished"
        )
    data = files.read(TRAINER_STATE)
    if limit := excess(data):
        raise DamagedCheckpointError(f"{what} is over {limit}")
    try:
        state = json.loads(data)  # A loss that was logged may be a bare NaN.
        values.encode(state, "it")
    except (ValueError, RecursionError, UnsupportedStateError) as error:
        raise DamagedCheckpointError(
            f"{what} is malformed: {str(error).rstrip('.')}"
        ) from None
    if not (isinstance(state, dict) and type(state.get("global_step")) is int):
        raise DamagedCheckpointError(f"{what} has no global_step")
    return state
