"""Reads the files of the tokenizer or processor that a checkpoint carries."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from asyncckpt.errors import format_truncated
from asyncckpt.exporting.plan import ExportedFile
from asyncckpt.format.attachments import PROCESSOR_FOLDER
from asyncckpt.format.names import attachment_path
from asyncckpt.load.sources import hub_cache
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.sources.files import Files
from asyncckpt.load.sources.ours import Reader
from asyncckpt.log import size_text

TEMPLATES = "additional_chat_templates"
_MOST_BYTES = 512 << 20  # They are held in memory.
# What the tokenizers and processors of transformers write beside a model.
_FOLDER = re.compile(rf"{TEMPLATES}|\w+_tokenizer")
_FILE = re.compile(
    r"(tokenizer|special_tokens_map|added_tokens|normalizer|byte_maps|emoji|tekken"
    r"|word_pronunciation|word_shape|(\w+_)?vocab(-src|-tgt)?"
    r"|(audio_)?tokenizer_config|(video_)?(pre)?processor_config)\.json"
    r"|(vocab|merges|dict)\.txt|chat_template\.(jinja|json)|bpe\.codes"
    r"|(tokenizer|tiktoken|spiece|spm(_char)?|sentencepiece(\.bpe)?)\.model"
    r"|tokenizer\.model\.v\w+|[\w.-]+\.(spm|tiktoken|tokenizer)"
    rf"|{TEMPLATES}/[^/]+\.jinja"
)
# Those that a load, or an inference engine, looks for whatever the tokenizer's class.
_COMMON = re.compile(
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|tekken|vocab)\.json"
    r"|(vocab|merges)\.txt|chat_template\.(jinja|json)|tokenizer\.model\.v\w+"
    r"|(tokenizer|tiktoken|spiece|sentencepiece(\.bpe)?)\.model"
    rf"|{TEMPLATES}/[^/]+\.jinja"
)
_PROCESSOR = "processor_config.json"
_PREPROCESSORS = ("preprocessor_config.json", "video_preprocessor_config.json")
_CODE = re.compile(r"(tokenization|feature_extraction|(\w+_)?processing)_\w+\.py")
# A load would take these for the model, or the next export for its own leftovers.
_RESERVED = re.compile(
    r"(adapter_|generation_)?config\.json|\.asyncckpt-.*"
    r"|(pytorch_|adapter_|diffusion_pytorch_)?(model|lora_weights)([.-].*)?"
    r"\.(safetensors|bin)(\..*)?",
    re.DOTALL,
)


def is_stale(name: str, written: Collection[str]) -> bool:
    """Whether a load would mix an old file, such as a chat template, with ``written``.

    A processor's other parts stay: a feature extractor does not replace a tokenizer.
    """
    if name in _PREPROCESSORS:
        return _PROCESSOR in written
    if name == "chat_template.json":  # Only a processor writes one.
        return _PROCESSOR in written or "chat_template.jinja" in written
    return bool(_COMMON.fullmatch(name)) and any(map(_COMMON.fullmatch, written))


def clashes(found: Collection[str], written: Collection[str]) -> Iterator[str]:
    """Say what the target will load otherwise than the program may expect."""
    hidden = [name for name in _PREPROCESSORS if name in written]
    if hidden and _PROCESSOR in found and _PROCESSOR not in written:
        yield (
            f"its {_PROCESSOR} stays, and a load prefers the settings in that to the "
            f"checkpoint's {hidden[0]}. Remove it unless it fits this model."
        )
    if lost := [n for n in found if n not in written and is_stale(n, written)]:
        yield (
            f"{format_truncated(lost, 4)} of the old tokenizer was removed, and the "
            "checkpoint has no such file. If you need it, save it again."
        )


def tokenizer_files(reader: CheckpointSource) -> tuple[list[ExportedFile], list[str]]:
    """Return the files under their names in an export, and any warnings."""
    with reader.naming_damage():
        if isinstance(reader, Reader):
            return _attached(reader)
        return _beside(Files(reader.storage, reader.folder.name))


def _attached(reader: Reader) -> tuple[list[ExportedFile], list[str]]:
    chosen, reserved = {}, []
    for file in reader.manifest.attachments or ():
        found = attachment_path(file.name)  # None if it could lead out of a folder
        if found and found[0] == 0 and found[1].startswith(PROCESSOR_FOLDER):
            name = found[1].removeprefix(PROCESSOR_FOLDER)
            if _RESERVED.fullmatch(name.partition("/")[0]):
                reserved.append(name)
            else:
                chosen[name] = file
    if too_large := _size_warning(sum(file.size for file in chosen.values())):
        return [], too_large
    reader.check_sizes(chosen.values())
    files = []
    for name, file in chosen.items():
        data = bytearray(file.size)
        reader.read_blocks(file, 0, memoryview(data))
        files.append(ExportedFile(name, bytes(data)))
    left_out = f"Left out the tokenizer's {format_truncated(reserved, 3)}"
    return files, [f"{left_out}, which is a model's name."] if reserved else []


def _beside(folder: Files) -> tuple[list[ExportedFile], list[str]]:
    """Take those in another tool's folder. A single file has none."""
    source = folder.storage.location / folder.folder
    if _is_file(folder):
        return [], []
    found = list(_listed(folder))
    if not any(_FILE.fullmatch(name) for name, _, _ in found):
        return [], []
    if links := [name for name, files, own in found if _is_plain_link(files, own)]:
        return [], [
            f"Left out the tokenizer, since {format_truncated(links, 3)} in {source} "
            "is a symbolic link, and those are not followed. Copy its files yourself."
        ]
    if too_large := _size_warning(sum(files.blob(own).size for _, files, own in found)):
        return [], too_large
    return [
        ExportedFile(name, files.read(own, _MOST_BYTES)) for name, files, own in found
    ], []


def _is_file(place: Files) -> bool:
    above, _, name = place.folder.rpartition("/")
    return bool(name) and Files(place.storage, above).has_file(name)


def _listed(files: Files) -> Iterator[tuple[str, Files, str]]:
    """Yield each file's name in an export, its folder, and its name there."""
    for name, entry in files.entries.items():
        if entry.is_folder and not entry.is_link and _FOLDER.fullmatch(name):
            inner = files.inside(name)
            for own in filter(inner.has_file, inner.entries):
                if _FILE.fullmatch(own) or _FILE.fullmatch(f"{name}/{own}"):
                    yield f"{name}/{own}", inner, own
        elif not entry.is_folder and (_FILE.fullmatch(name) or _CODE.fullmatch(name)):
            yield name, files, name


def _is_plain_link(files: Files, name: str) -> bool:
    """Whether it is a link, and not one of those that make up the Hub's cache."""
    return files.entries[name].is_link and not hub_cache.link_target(
        files.storage.location, files.path(name)
    )


def _size_warning(nbytes: int) -> list[str]:
    if nbytes <= _MOST_BYTES:
        return []
    return [
        f"Left out the tokenizer, whose {size_text(nbytes)} are over the limit of "
        f"{size_text(_MOST_BYTES)}. Call its save_pretrained on the target."
    ]
