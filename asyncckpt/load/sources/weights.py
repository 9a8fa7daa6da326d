"""Folders of ``save_pretrained``, and single safetensors or ``torch.save`` files."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct

from asyncckpt.errors import (
    CheckpointNotFoundError,
    DamagedCheckpointError,
    UnsupportedStateError,
    UsageError,
    format_truncated,
)
from asyncckpt.load.sources import configs, safetensors
from asyncckpt.load.sources.archives import Archive, open_all
from asyncckpt.load.sources.contents import Contents, WholeTensor
from asyncckpt.load.sources.files import Blob, Files, read_blobs
from asyncckpt.load.sources.unpickle import Record

_ADAPTER = "adapter_model"
# In the order in which `from_pretrained` looks for them.
_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model")
_FORMS = ("safetensors", "safetensors.index.json", "bin", "bin.index.json")
_ANY_STEM = "|".join((*_STEMS, _ADAPTER))
# Such as model.fp16.safetensors, and model.safetensors.index.fp16.json.
_STANDARD = re.compile(
    rf"({_ANY_STEM})(\.\w+)?\.(safetensors|bin)((\.\w+)?\.index(\.\w+)?\.json)?"
)
_INDEX = re.compile(r".+\.index(\.\w+)?\.json")
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5,}(\.\w+)?\.(safetensors|bin)")
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pth.tar")
# What a loop of one's own saves beside the weights.
_COMPANION = re.compile(r"(optimizer|scheduler|scaler)\.(pt|pth|bin)")
_PIPELINE = "model_index.json"
_LFS_POINTER, _LFS_BYTES = b"version https://git-lfs", 1024


class _Index(Struct):
    weight_map: dict[str, str]


def recognises(files: Files) -> bool:
    return bool(_candidates(files) or _shards(files)) or files.has_file(_PIPELINE)


def read(files: Files) -> Contents:
    if files.has_file(_PIPELINE):
        parts = (name for name in sorted(files.entries) if files.has_folder(name))
        raise UsageError(
            f"{files.name} is a diffusers pipeline. Pass the folder of one of its "
            f"models: {format_truncated(parts)}."
        )
    if not (contents := read_model(files)):
        if not (names := _candidates(files)):
            raise _without_index(files, _shards(files)[0])
        contents = read_file(files, _only(files, names))
    for match in filter(None, map(_COMPANION.fullmatch, sorted(files.entries))):
        if match[1] not in contents.state:
            contents.state[match[1]] = _value(files, match[0])
            contents.kinds[match[1]] = match[1]
    return contents


def read_model(files: Files) -> Contents | None:
    """Return what ``save_pretrained`` left in a folder, if anything."""
    model = _named_by_config(files) or _find(files, _STEMS)
    adapter = _find(files, [_ADAPTER])
    if model and adapter:
        raise UsageError(
            f"{files.name} holds both a model and an adapter. Load {model} and then "
            f"{adapter}, each by its own path."
        )
    name = model or adapter
    if not name:
        return None
    contents = _described(files, name, _state_dict(files, name))
    if files.has_file(f"{name}.index.json"):
        contents.notes.append(
            f"Read {name}, as from_pretrained does, and not the shards that "
            f"{name}.index.json lists. They may be from a later save."
        )
    return contents


def read_state(files: Files, stem: str) -> dict[str, Any] | None:
    """Return the state_dict in ``stem.safetensors`` or ``stem.bin``, sharded or not."""
    name = _find(files, [stem])
    return _state_dict(files, name) if name else None


def read_file(files: Files, name: str) -> Contents:
    """Read a safetensors file, an index of shards, or a ``torch.save`` file."""
    if _STANDARD.fullmatch(name):
        return _described(files, name, _state_dict(files, name))
    value, tool = _value(files, name), _format(files, name)
    if _INDEX.fullmatch(name) or _is_state_dict(value):
        return Contents(tool, {"model": value}, {"model": "model"})
    if value.keys() == {"state", "param_groups"}:
        return Contents(tool, {"optimizer": value})
    return Contents(tool, value)


def _candidates(files: Files) -> list[str]:
    return [
        name
        for name in sorted(files.entries)
        if (name.endswith(_SUFFIXES) or _INDEX.fullmatch(name))
        and files.has_file(name)
        and not (_SHARD.fullmatch(name) or _COMPANION.fullmatch(name))
        # Other .bin files are tokens, settings or another runtime's.
        and (_STANDARD.fullmatch(name) or not name.endswith(".bin"))
        and not name.startswith(".")
    ]


def _shards(files: Files) -> list[str]:
    return sorted(name for name in files.entries if _SHARD.fullmatch(name))


def _named_by_config(files: Files) -> str | None:
    with suppress(DamagedCheckpointError):
        config = configs.read_config(files, configs.CONFIG) or {}
        if isinstance(name := config.get("transformers_weights"), str):
            return name
    return None


def _find(files: Files, stems: Sequence[str]) -> str | None:
    """Return the file that ``from_pretrained`` takes, or else the only variant."""
    for name in (f"{stem}.{form}" for stem in stems for form in _FORMS):
        if files.has_file(name):
            return name
    variants = [
        name
        for name in _candidates(files)
        if (match := _STANDARD.fullmatch(name)) and match[1] in stems
    ]
    if variants:
        return _only(files, [n for n in variants if ".safetensors" in n] or variants)
    for name in _shards(files):
        if re.split(r"[.-]", name)[0] in stems:
            raise _without_index(files, name)
    return None


def _only(files: Files, names: list[str]) -> str:
    if len(names) > 1:
        raise CheckpointNotFoundError(
            f"{files.name} holds several files of weights: {format_truncated(names)}. "
            "Pass the path of one."
        )
    return names[0]


def _without_index(files: Files, shard: str) -> DamagedCheckpointError:
    index = _SHARD.sub(r"\1.\3.index.json", shard)
    return DamagedCheckpointError(f"{files.path(index)} is missing")


def _format(files: Files, name: str) -> str:
    is_safetensors = ".safetensors" in name
    if not (is_safetensors or name.endswith(_SUFFIXES) or _INDEX.fullmatch(name)):
        blob = files.blob(name)  # A blob in the Hub's cache has no suffix.
        [start] = read_blobs(files.storage, [blob.part(0, min(blob.size, 9))])
        is_safetensors = start[8:] == b"{"
    return "safetensors" if is_safetensors else "torch.save"


def _described(files: Files, name: str, state: dict[str, Any]) -> Contents:
    description = configs.describe(files, state, name.startswith(_ADAPTER))
    library = description.get("library", "").replace("peft", "PEFT")
    return Contents(
        f"save_pretrained of {library}" if library else _format(files, name),
        {"model": state},
        {"model": "model"},
        exports={"model": description} if description else {},
    )


def _state_dict(files: Files, name: str) -> dict[str, Any]:
    value = _value(files, name)
    if value and not any(isinstance(item, WholeTensor) for item in value.values()):
        raise UnsupportedStateError(
            f"{files.path(name)} is not a model's state_dict, as its name says: it "
            f"holds {format_truncated(value, 4)}. Give it another name, and pass its "
            "path."
        )
    return value


def _is_state_dict(value: dict[str, Any]) -> bool:
    return bool(value) and all(
        isinstance(item, WholeTensor) or "." in key or key == "_extra_state"
        for key, item in value.items()
    )


def _value(files: Files, name: str) -> dict[str, Any]:
    return _sharded(files, name) if _INDEX.fullmatch(name) else _open(files, [name])[0]


def _sharded(files: Files, index: str) -> dict[str, Any]:
    _refuse_pointers(files, [index], [files.blob(index)])
    weight_map = files.json(index, _Index).weight_map
    names = sorted(set(weight_map.values()))
    if missing := [name for name in names if not files.has_file(name)]:
        raise DamagedCheckpointError(
            f"{format_truncated(map(files.path, missing), 3)}, which {index} lists, "
            f"{'is' if len(missing) == 1 else 'are'} missing"
        )
    shards = dict(zip(names, _open(files, names), strict=True))
    listed = {(name, key) for key, name in weight_map.items()}
    held = {(name, key) for name, shard in shards.items() for key in shard}
    if listed != held:
        name, key = min(listed ^ held)
        raise DamagedCheckpointError(
            f"{files.path(name)} and {index} are from two different saves: only the "
            f"{'index' if (name, key) in listed else 'shard'} has {key} there"
        )
    return {key: shards[name][key] for key, name in weight_map.items()}


def _open(files: Files, names: Sequence[str]) -> list[dict[str, Any]]:
    """Return the dict in each of these files, which are of one format."""
    blobs, paths = list(map(files.blob, names)), list(map(files.path, names))
    _refuse_pointers(files, names, blobs)
    if all(_format(files, name) == "safetensors" for name in names):
        return safetensors.read_headers(files.storage, blobs, paths)
    archives = [Archive(files.storage, blob) for blob in blobs]
    open_all(archives)
    return [_dict_in(a.value, path) for a, path in zip(archives, paths, strict=True)]


def _refuse_pointers(files: Files, names: Sequence[str], blobs: list[Blob]) -> None:
    small = {n: b for n, b in zip(names, blobs, strict=True) if b.size < _LFS_BYTES}
    starts = read_blobs(files.storage, list(small.values()))
    for name, start in zip(small, starts, strict=True):
        if start.startswith(_LFS_POINTER):
            raise DamagedCheckpointError(
                f"{files.path(name)} is a Git LFS pointer, and not the file itself. "
                "Run `git lfs pull` there"
            )


def _dict_in(value: Any, path: str) -> dict[str, Any]:
    for item in value.values() if isinstance(value, dict) else [value]:
        if isinstance(item, Record) and "_modules" in item.fields:
            raise UnsupportedStateError(
                f"{path} holds a whole pickled module, a {item.name}, and only its "
                "code can say what its weights are. If you trust the file, load it "
                "with torch.load and save the module's state_dict()."
            )
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        kind = value.name if isinstance(value, Record) else type(value).__name__
        raise UnsupportedStateError(
            f"{path} holds a {kind.replace('WholeTensor', 'tensor')}, and not a dict "
            "of names. Save a state_dict, or a dict of them."
        )
    return value
