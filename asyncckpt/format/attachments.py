"""Tells the tokenizer among a checkpoint's attached files from those of the program."""

from __future__ import annotations

from asyncckpt.format.manifest import Attachment, Manifest
from asyncckpt.format.names import attachment_path

#: Rank 0's folder for the files of a ``Trainer``'s tokenizer or processor.
PROCESSOR_FOLDER = "processing_class/"
#: An empty file. It says that the program itself wrote a folder of that name.
PROGRAMS_OWN = "_asyncckpt.txt"


def program_files(manifest: Manifest) -> list[Attachment]:
    """The files that hooks, subclasses or callbacks wrote. A load gives these back."""
    files = manifest.attachments or []
    if "trainer" not in manifest.components:
        return files
    found = [(file, *(attachment_path(file.name) or (0, ""))) for file in files]
    if any(path == PROGRAMS_OWN for _, _, path in found):
        return [file for file, _, path in found if path != PROGRAMS_OWN]
    return [
        file
        for file, rank, path in found
        if rank or not path.startswith(PROCESSOR_FOLDER)
    ]
