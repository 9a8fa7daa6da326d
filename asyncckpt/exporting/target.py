"""Where an export may go, and which files it replaces there. The sources' stay."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from asyncckpt.errors import UsageError, format_truncated
from asyncckpt.exporting import tokenizer
from asyncckpt.exporting.plan import ExportedFile, ExportPlan
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.sources.ours import Reader
from asyncckpt.load.sources.recognise import foreign_names
from asyncckpt.storage import Entry, Location, Storage

_CONFIG = "config.json"


def open_target(
    target: Location,
    readers: Sequence[CheckpointSource],
    options: Mapping[str, Any] | None,
) -> Storage:
    alike = (r for r in readers if r.place.is_same_kind(target))
    if options is None and (first := next(alike, None)):
        storage = first.storage.at(target)
    else:
        storage = Storage(target, options)
    for reader in readers:
        source = reader.place
        is_inside = f"{target}/".startswith(f"{source}/")
        if is_inside and isinstance(reader, Reader):
            raise UsageError(
                f"The target lies in the checkpoint {source}, and would be deleted "
                "with it. Choose a folder outside it."
            )
        if target == source or (is_inside and foreign_names(storage) == [""]):
            raise UsageError(
                f"The target {target} is the checkpoint or a part of it, and an export "
                "would mix its files with those. Choose a new folder."
            )
    return storage


class Target:
    """The export's files, and their place. A place that is taken is refused."""

    def __init__(
        self,
        storage: Storage,
        readers: Sequence[CheckpointSource],
        plan: ExportPlan,
        tokenizer_files: list[ExportedFile],
        overwrite: bool,
    ) -> None:
        self.storage, self._readers, self._overwrite = storage, readers, overwrite
        self._replaces = plan.replaces
        self._tokenizer = {file.name for file in tokenizer_files}
        self.files = [*plan.files[:-1], *tokenizer_files, plan.files[-1]]
        sizes = {entry.name: entry.size for entry in self._found() if not entry.is_link}
        self._unchanged = {
            file.name
            for file in self.files[:-1]
            if not file.entries
            and sizes.get(file.name) == file.size
            and storage.read(file.name, file.size) == file.head
        }
        self.notes: list[str] = []
        if not overwrite:
            self._yield_to_tokenizer(plan)
        if self._tokenizer:
            found = [entry.name for entry in storage.list() if not entry.is_folder]
            clashes = tokenizer.clashes(found, self._tokenizer)
            self.notes += [f"In {storage.location}, {clash}" for clash in clashes]
        if self.old_files() and not re.fullmatch(plan.replaces, _CONFIG):
            self._warn_of_old_config(plan)

    def _warn_of_old_config(self, plan: ExportPlan) -> None:
        """The program may have put it there for these weights, so it is not removed."""
        is_whole_model = re.fullmatch(plan.replaces, "model.safetensors")
        if is_whole_model and any(e.name == _CONFIG for e in self.storage.list()):
            self.notes.append(
                f"The checkpoint has no config, so the {_CONFIG} of the model that was "
                f"in {self.storage.location} stays. Replace it unless it fits this one."
            )

    def _yield_to_tokenizer(self, plan: ExportPlan) -> None:
        """Write no tokenizer if the program has put another one there."""
        found = (entry.name for entry in self._found())
        others = [name for name in found if not re.fullmatch(plan.replaces, name)]
        if others := [name for name in others if name not in self._unchanged]:
            self.files, self._tokenizer = list(plan.files), set()
            self.notes.append(
                f"{self.storage.location} holds {format_truncated(others, 4)} of "
                "another tokenizer, which stays. For the checkpoint's, pass "
                "overwrite=True (--overwrite)."
            )

    def files_to_write(self) -> list[ExportedFile]:
        return [file for file in self.files if file.name not in self._unchanged]

    def old_files(self, but: Collection[str] = ()) -> list[str]:
        """Return the files that the export must replace, as of now."""
        # A program may have put the very same tokenizer there itself.
        fine = {*but, *(self._unchanged & self._tokenizer)}
        found = [entry.name for entry in self._found() if entry.name not in fine]
        for reader in self._readers:
            self._spare(reader, found)
        if found and not self._overwrite:
            raise UsageError(
                f"{self.storage.location} already holds {format_truncated(found, 4)}. "
                "Choose another target, or pass overwrite=True (--overwrite) to "
                "replace them."
            )
        return [name for name in found if name not in self._unchanged]

    def _spare(self, reader: CheckpointSource, found: list[str]) -> None:
        source = reader.place
        if isinstance(reader, Reader) or self.storage.location != source.parent:
            return
        # An index may list any of them, and the export's config comes from there.
        if any(
            name == source.name or source.name.endswith(".json") or "config" in name
            for name in found
            if name not in self._tokenizer
        ):
            raise UsageError(
                f"The export would replace {format_truncated(found, 4)}, and the "
                f"source {source} may need that. Choose another target."
            )

    def _found(self, folder: str = "") -> list[Entry]:
        """List the files that a load would take for a part of the new model."""
        found = []
        for entry in self.storage.list(folder):
            name = f"{folder}/{entry.name}" if folder else entry.name
            is_ours = any(each.startswith(f"{name}/") for each in self._tokenizer)
            if is_ours and (entry.is_link or not entry.is_folder):
                raise UsageError(
                    f"{self.storage.location / name} is a link or a file, and the "
                    "tokenizer needs a folder there. Remove it, or choose another "
                    "target."
                )
            if entry.is_folder and not entry.is_link:
                if is_ours or (self._tokenizer and name == tokenizer.TEMPLATES):
                    found += self._found(name)
            elif (
                re.fullmatch(self._replaces, name)
                or name in self._tokenizer
                or tokenizer.is_stale(name, self._tokenizer)
            ):
                found.append(entry._replace(name=name))
        return found
