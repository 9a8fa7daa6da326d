"""A hook's file that is too large for one request is stored in numbered parts."""

from __future__ import annotations

import re

PART_BYTES = 1 << 30

_PART = re.compile(r"(.*[^/])\.asyncckpt-part-([0-9]{5})", re.DOTALL)


def part_path(path: str, number: int) -> str:
    return f"{path}.asyncckpt-part-{number:05d}"


def whole_path(path: str) -> str:
    """The path of the file that ``path`` is a part of, or else ``path`` itself."""
    match = _PART.fullmatch(path)
    return match[1] if match and match[1].rpartition("/")[2].strip(".") else path
