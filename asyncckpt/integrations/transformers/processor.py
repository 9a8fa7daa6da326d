"""The files of the trainer's tokenizer or processor, made again only if it changes."""

from __future__ import annotations

import json
import re
import tempfile
from pathlib import Path
from typing import Any

from asyncckpt.integrations.interface import is_secret_key, logger, without_secrets
from asyncckpt.integrations.transformers.fingerprint import fingerprint

_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]", re.DOTALL)
_SHORTEST_SECRET = 12  # A shorter text may be part of any vocabulary.


class ProcessorFiles:
    """Use it on the training thread: a fast tokenizer cannot serve two at once."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._files: dict[str, bytes] = {}
        self._made_from: object = None  # the fingerprint, if there was one
        self._has_failed = False

    def current(self) -> dict[str, bytes]:
        """What ``save_pretrained`` would write now. It warns, and never raises."""
        trainer = self._trainer
        processor = trainer.processing_class
        if processor is None:
            processor = getattr(trainer.data_collator, "tokenizer", None)
        if processor is None or not trainer.is_world_process_zero():
            return {}
        if self._made_from is None or self._made_from != fingerprint(processor):
            self._files, self._made_from = {}, None
            try:
                self._files = _without_credentials(_saved_files(processor))
            except Exception as error:
                self._warn(processor, error)
            else:  # Only now, since save_pretrained may set attributes.
                self._made_from, self._has_failed = fingerprint(processor), False
        return self._files

    def _warn(self, processor: Any, error: Exception) -> None:
        if not self._has_failed:
            logger.warning(
                "Checkpoints from step %d on lack the %s, which could not be saved "
                "(%s). They resume as ever. Until that is mended, save it into each "
                "export yourself.",
                self._trainer.state.global_step,
                type(processor).__name__,
                without_secrets(f"{type(error).__name__}: {error}"),
            )
        self._has_failed = True


def _saved_files(processor: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory(prefix="asyncckpt-") as folder:
        processor.save_pretrained(folder)
        return {
            path.relative_to(folder).as_posix(): path.read_bytes()
            for path in Path(folder).rglob("*")
            if path.is_file()
        }


def _without_credentials(files: dict[str, bytes]) -> dict[str, bytes]:
    """Clean the configs, which repeat every argument that the tokenizer was given."""
    removed: dict[str, str] = {}
    cleaned = dict(files)
    for path, data in files.items():
        if path.endswith(("config.json", "special_tokens_map.json")):
            config = json.loads(data)
            if (clean := _cleaned(config, "", removed)) != config:
                text = json.dumps(clean, indent=2, ensure_ascii=False) + "\n"
                cleaned[path] = text.encode()
    # transformers puts any argument named *_token in the vocabulary.
    for secret, key in removed.items():
        for path, data in cleaned.items():
            if len(secret) >= _SHORTEST_SECRET and secret.encode() in data:
                raise ValueError(
                    f"its {path} would hold the value of {key}. Build it without that "
                    "argument; a Hub token goes in token= or HF_TOKEN"
                )
    return cleaned


def _cleaned(value: Any, key: str, removed: dict[str, str]) -> Any:
    """``removed`` gets each text that is left out, with its key."""
    if isinstance(value, list):
        return [_cleaned(item, key, removed) for item in value]
    if isinstance(value, dict):
        kept = {}
        for name, item in value.items():
            if not _is_credential(name, item):
                # A template is code, in which a URL is text for the model.
                is_code = name.endswith("template")
                kept[name] = item if is_code else _cleaned(item, name, removed)
            elif isinstance(text := _text_of(item), str):
                removed[text] = name
        return kept
    if isinstance(value, str) and (clean := without_secrets(value)) != value:
        removed[value] = key
        return clean
    return value


def _is_credential(key: str, value: Any) -> bool:
    """A model's own special token, such as ``api_token="<api>"``, is none."""
    if not (isinstance(value, str | dict) and is_secret_key(key)):
        return False
    text = _text_of(value)
    return not (
        key.endswith("token")
        and isinstance(text, str)
        and _SPECIAL_TOKEN.fullmatch(text)
    )


def _text_of(value: str | dict[str, Any]) -> Any:
    return value.get("content") if isinstance(value, dict) else value  # an AddedToken's
