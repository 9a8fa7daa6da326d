"""The names of a checkpoint's folder and files."""

from __future__ import annotations

import re
from dataclasses import dataclass

MANIFEST = "manifest.json"
ATTACHMENTS = "hooks"
LOCK = ".lock"

_FOLDER = re.compile(r"step-([0-9]{8,})-([0-9]{6,})-([0-9a-f]{8})([0-9a-f]{8})")
_ATTACHMENT = re.compile(
    ATTACHMENTS + r"/rank-([0-9]{5,9})(?:\.[0-9]{1,9})?/([^\0\ud800-\udfff]{1,900})"
)
_RANK_FILE = re.compile(
    r"rank-([0-9]{5,9})(-[0-9]{3,9})?(\.[0-9]{1,9})?\.(json|safetensors)"
)


@dataclass(frozen=True)
class Attempt:
    """The parts of a folder's name. Each attempt at a save has a folder of its own."""

    step: int
    serial: int
    lineage: str
    token: str

    @property
    def folder(self) -> str:
        return f"step-{self.step:08d}-{self.serial:06d}-{self.lineage}{self.token}"

    @property
    def identity(self) -> str:
        """What a save's folder in the local tier and its folder in the run share."""
        return f"{self.step}-{self.lineage}{self.token}"

    @staticmethod
    def parse(folder: str) -> Attempt | None:
        if match := _FOLDER.fullmatch(folder):
            attempt = Attempt(int(match[1]), int(match[2]), match[3], match[4])
            if attempt.folder == folder:
                return attempt
        return None


def step_text(identity: str) -> str:
    """The step in an `Attempt.identity`, which may come from a damaged file."""
    return identity.partition("-")[0]


def shard_name(rank: int, number: int, retry: int = 0) -> str:
    return f"rank-{rank:05d}-{number:03d}{_suffix(retry)}.safetensors"


def index_name(rank: int, retry: int = 0) -> str:
    return f"rank-{rank:05d}{_suffix(retry)}.json"


def attachment_name(rank: int, path: str, retry: int = 0) -> str:
    return f"{ATTACHMENTS}/rank-{rank:05d}{_suffix(retry)}/{path}"


def attachment_path(name: str) -> tuple[int, str] | None:
    """Return the rank and path in ``name``, or None if it could leave the folder."""
    match = _ATTACHMENT.fullmatch(name)
    if not match or {"", ".", ".."} & set(match[2].split("/")):
        return None
    return int(match[1]), match[2]


def is_rank_file(name: str) -> bool:
    """Whether ``name`` is a shard's or an index's, and so stays inside its folder."""
    return writer_of(name) is not None


def writer_of(name: str) -> int | None:
    """The rank in the name of a shard or an index."""
    match = _RANK_FILE.fullmatch(name)
    return int(match[1]) if match else None


def _suffix(retry: int) -> str:
    return f".{retry}" if retry else ""


# 0.1.0 stored a hook's large file in numbered parts.
_PART = re.compile(r"(.*[^/])\.asyncckpt-part-([0-9]{5})", re.DOTALL)


def whole_path(path: str) -> str:
    """The path of the file that ``path`` is a part of, or else ``path`` itself."""
    match = _PART.fullmatch(path)
    return match[1] if match and match[1].rpartition("/")[2].strip(".") else path
