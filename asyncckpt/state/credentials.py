"""Recognises credentials in the configs that a checkpoint records."""

from __future__ import annotations

import re

_SECRET_KEY = re.compile(
    r"(^|_)(password|passwd|secret|credentials?|authorization|storage_options)($|_)"
    r"|(^|_)(api|access|account|private)_?key($|_)"
    r"|(^|(hf|hub|auth|access|api|session|sas|bearer)_)token$",
    re.IGNORECASE,
)
_SECRET_TEXT = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
_URL = re.compile(r"(://)(?:[^\s/]*@)?([^\s?]*)(?:\?\S*)?")


def is_secret_key(key: str) -> bool:
    return bool(_SECRET_KEY.search(key))


def without_secrets(text: str) -> str:
    """``text`` without Hub tokens, and without a URL's user, password and query."""
    return _URL.sub(r"\1\2", _SECRET_TEXT.sub("", text))
