"""Reads the models in a folder, in whichever form their strategy saved them."""

from __future__ import annotations

from typing import Any

from asyncckpt.errors import DamagedCheckpointError, format_truncated
from asyncckpt.load.sources import configs, dcp, deepspeed, weights
from asyncckpt.load.sources.accelerate.listing import AccelerateFiles
from asyncckpt.load.sources.contents import Contents
from asyncckpt.load.sources.files import Files
from asyncckpt.load.sources.state_dicts import free_name

_MOST_FOLDERS = 16


def add(contents: Contents, kind: str, value: Any, stem: str = "") -> str:
    """Add a state_dict under the name that a live job would give it."""
    name = free_name(stem or kind, set(contents.state))
    contents.state[name], contents.kinds[name] = value, kind
    return name


def read_sharded(files: Files, name: str, key: str, contents: Contents) -> Any:
    """Return the state_dict in one of FSDP's folders, which has it under ``key``."""
    sharded = dcp.read(files.inside(name))
    contents.world_size = max(contents.world_size, sharded.world_size)
    contents.notes += sharded.notes
    if not isinstance(state := sharded.state.get(key), dict):
        raise DamagedCheckpointError(f"{files.path(name)} holds no {key}")
    return state


def add_models(listing: AccelerateFiles, contents: Contents) -> None:
    """Add them, and all else that a DeepSpeed engine saved.

    Trainer also writes a model.safetensors under FSDP and ZeRO. That may have a lower
    precision, and Trainer itself does not resume from it.
    """
    files = listing.files
    for name in listing.engines:
        _add_engine(contents, deepspeed.read(files.inside(name)))
    for name in listing.fsdp:
        if files.has_folder(name):
            add(contents, "model", read_sharded(files, name, "model", contents))
        else:
            add(contents, "model", weights.read_state(files, name.removesuffix(".bin")))
    if listing.fsdp:
        contents.tool += ", FSDP"
    if not contents.state and not listing.is_trainer:
        _add_state_dicts(listing, contents)
    if "model" in contents.state:
        _describe(files, contents)
    else:
        _add_pretrained(files, contents)


def _add_engine(contents: Contents, engine: Contents) -> None:
    if not contents.state:
        contents.tool += f", {engine.tool}"
        contents.step, contents.metadata = engine.step, engine.metadata
    for name, value in engine.state.items():
        add(contents, engine.kinds[name], value, name)
    contents.world_size = max(contents.world_size, engine.world_size)
    contents.unreadable |= engine.unreadable
    contents.notes += (note for note in engine.notes if note not in contents.notes)


def _add_state_dicts(listing: AccelerateFiles, contents: Contents) -> None:
    for number in range(listing.plain_models):
        ending = f"_{number}" if number else ""
        state = weights.read_state(listing.files, f"model{ending}")
        if state is None:
            state = weights.read_state(listing.files, f"pytorch_model{ending}")
        if state is None:
            path = listing.files.path(f"model{ending}.safetensors")
            raise DamagedCheckpointError(f"{path} is missing")
        add(contents, "model", state)


def _describe(files: Files, contents: Contents) -> None:
    """Use the config beside a state_dict that ``save_pretrained`` did not write."""
    is_adapter = files.has_file(configs.ADAPTER_CONFIG)
    if description := configs.describe(files, contents.state["model"], is_adapter):
        if description.get("library") == "transformers":
            obstacle = "its weights are as transformers holds them in memory"
            description["original"] = {"obstacle": obstacle}
        contents.exports["model"] = description


def _add_pretrained(files: Files, contents: Contents) -> None:
    """Hooks of ``save_state``, and adapters with a name, have folders of their own."""
    own = dcp.read(files) if dcp.recognises(files) else weights.read_model(files)
    inner: dict[str, Contents] = {}
    if own is None or files.has_file(configs.ADAPTER_CONFIG):
        for name in sorted(filter(files.has_folder, files.entries))[:_MOST_FOLDERS]:
            is_link = files.entries[name].is_link
            if not is_link and (found := weights.read_model(files.inside(name))):
                inner[name] = found
    if own and inner:
        contents.notes.append(
            f"The further adapters in {format_truncated(inner, 4)} were not loaded."
        )
    if own or len(inner) == 1:
        inner = {"model": own or inner.popitem()[1]}
    if not inner or not all("model" in each.state for each in inner.values()):
        raise DamagedCheckpointError(f"{files.path(_lost_model(files))} is missing")
    for stem, each in inner.items():
        name = add(contents, "model", each.state["model"], stem)
        contents.notes += each.notes
        if each.exports:
            contents.exports[name] = each.exports["model"]


def _lost_model(files: Files) -> str:
    if files.has_folder("optimizer_0"):
        return "pytorch_model_fsdp_0"
    if files.has_file("latest"):
        return files.tag()
    is_adapter = files.has_file(configs.ADAPTER_CONFIG)
    return "adapter_model.safetensors" if is_adapter else "model.safetensors"
