"""The `layer_*` files of a pipeline, under the names that its `PipelineModule` has."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from asyncckpt.errors import DamagedCheckpointError
from asyncckpt.load.sources.archives import open_all
from asyncckpt.load.sources.contents import FileTensor, WholeTensor
from asyncckpt.load.sources.deepspeed import samples
from asyncckpt.load.sources.deepspeed.listing import TagFiles
from asyncckpt.load.sources.deepspeed.model_file import ModelFile
from asyncckpt.load.sources.files import convert
from asyncckpt.storage import Storage

_TIED = "tied_modules."


class Layers:
    """A file does not say if it holds a frozen layer or a tied one. Its values do."""

    def __init__(self, listing: TagFiles, stages: list[ModelFile]) -> None:
        path = listing.files.path
        archives = {
            int(found[1]): (listing.archive(found[0]), path(found[0]))
            for found in listing.layers
        }
        open_all(archive for archive, _ in archives.values())
        owners = {
            name.partition(".")[0]
            for model in stages
            for names in (*model.groups, model.saved.buffer_names)
            for name in names
        }
        for owner in sorted(owners):
            if owner.isdecimal() and len(owner) < 7 and int(owner) not in archives:
                suffix = listing.layers[0][2] if listing.layers else ""
                name = path(f"layer_{int(owner):02d}{suffix}-model_states.pt")
                raise DamagedCheckpointError(f"{name} is missing")
        self.named: dict[str, Any] = {}
        self._unclear: dict[int, dict[str, Any]] = {}
        for number, (archive, name) in sorted(archives.items()):
            state = convert(archive.value, dict[str, Any], name)
            if str(number) in owners:
                self.named |= _under(f"{number}.", state)
            elif state:
                self._unclear[number] = state

    def rest(
        self, storage: Storage, masters: Mapping[str, FileTensor]
    ) -> dict[str, Any]:
        """Return the entries of the tied layers and of the frozen ones."""
        tied: dict[str, dict[str, FileTensor]] = {}
        for name, master in masters.items():
            if name.startswith(_TIED) and 0 not in master.shape:
                module, _, key = name.removeprefix(_TIED).partition(".")
                tied.setdefault(f"{_TIED}{module}.", {})[key] = master
        found: dict[str, Any] = {}
        for number, state in self._unclear.items():
            copied = (p for p, own in tied.items() if _is_copy(storage, state, own))
            found = _under(next(copied, f"{number}."), state) | found
        return found


def _under(prefix: str, state: dict[str, Any]) -> dict[str, Any]:
    return {prefix + key: value for key, value in state.items()}


def _is_copy(
    storage: Storage, state: dict[str, Any], masters: dict[str, FileTensor]
) -> bool:
    pairs = []
    for key, master in masters.items():
        low = state.get(key)
        if not (isinstance(low, WholeTensor) and low.shape == master.shape):
            return False
        pairs.append((low, samples.first_part(master)))
    return all(samples.agreements(storage, pairs))
