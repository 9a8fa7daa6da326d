"""A folder or URL, normalised so that two spellings of one place are equal."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from asyncckpt.errors import UsageError

_ALIASES = {"local": "file", "s3a": "s3", "gcs": "gs"}
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+._-]*)://(.*)", re.DOTALL)
_CHAINED_URL = re.compile(r"[\w+.-]+::.*://", re.DOTALL)
_FLATTENED_URL = re.compile(r"(s3a?|gs|gcs|az|abfss?|hdfs|hf|memory|file):/(?!/)")
_BURIED_URL = re.compile(r"""(?:^[\s"']+|/)(s3a?|gs|gcs|az|abfss?):/""")
_PASSWORD = re.compile(r"[^/:]*:(?!\d+/)[^@]*@")
_SECRET_QUERY = re.compile(r"[?&][\w-]*(sig|token|key|secret|pass)[\w-]*=", re.I)
_BUCKET = re.compile(r"[\w.-]+|arn:[\w:.-]+", re.ASCII)


@dataclass(frozen=True)
class Location:
    """A place that holds files. Build one with :meth:`parse`."""

    protocol: str
    path: str  # absolute when local, else what follows "://"

    @classmethod
    def parse(cls, path: str | os.PathLike[str]) -> Location:
        """Normalise a folder or URL. Nothing in it is a pattern or an escape."""
        # No message here quotes the text: a malformed URL may hold a secret.
        if not isinstance(path, str | os.PathLike):
            raise UsageError(
                f"The path must be a str or os.PathLike, not {type(path).__name__}."
            )
        text = os.fsdecode(path)
        if not text.strip():
            raise UsageError("The path is empty. Give a folder or a URL.")
        if "\0" in text:
            raise UsageError("The path holds a NUL character. Remove it.")
        if _CHAINED_URL.match(text):
            raise UsageError(
                "Chained URLs (with '::') are not supported, because a cache or an "
                "archive cannot commit atomically. Give the store's own URL."
            )
        if flattened := _FLATTENED_URL.match(text):
            raise UsageError(
                f"The path starts with '{flattened[0]}', which is what pathlib makes "
                f"of '{flattened[0]}/'. Pass a URL as a str, with both slashes."
            )
        url = _URL.fullmatch(text)
        if url is None:
            if buried := _BURIED_URL.search(text):
                raise UsageError(
                    f"The path has something before its '{buried[1]}:', so it would "
                    "name a local folder. Give the URL alone, with no folder, quote "
                    "or space before it."
                )
            return cls._local(text)
        protocol, rest = url[1].lower(), url[2]
        protocol = _ALIASES.get(protocol, protocol)
        if protocol == "file":
            return cls._local(re.sub("^localhost(?=/)", "", rest))
        return cls._remote(protocol, rest)

    @classmethod
    def _local(cls, text: str) -> Location:
        if not text:
            raise UsageError("The URL names no folder. Write file:///some/folder.")
        try:
            return cls("file", os.path.realpath(os.path.expanduser(text)))
        except FileNotFoundError:
            raise UsageError(
                "The path is relative, and the working folder no longer exists. "
                "Give an absolute path."
            ) from None

    @classmethod
    def _remote(cls, protocol: str, rest: str) -> Location:
        has_buckets = protocol in ("s3", "gs")
        top = rest.partition("/")[0]
        has_no_users = has_buckets or protocol in ("http", "https")
        has_login = _PASSWORD.match(rest) or (has_no_users and "@" in top)
        if _SECRET_QUERY.search(rest) or (has_login and not top.startswith("arn:")):
            raise UsageError(
                f"The {protocol}:// URL holds credentials, which would end up in "
                "logs. Pass them in storage_options instead."
            )
        if not has_buckets:
            _check_protocol(protocol)
        elif not _BUCKET.fullmatch(top):
            raise UsageError(
                f"The URL names no valid bucket. Write {protocol}://bucket/folder, "
                "and give an endpoint as storage_options={'endpoint_url': ...}."
            )
        parts = [part for part in rest.split("/") if part not in ("", ".")]
        if ".." in parts or not parts:
            raise UsageError(
                f"The {protocol}:// URL must name a folder, without any '..'."
            )
        # hdfs:///a names a folder on the default host, and hdfs://a names a host.
        root = "/" if rest.startswith("/") and protocol != "memory" else ""
        return cls(protocol, root + "/".join(parts))

    @property
    def is_local(self) -> bool:
        return self.protocol == "file"

    def is_same_kind(self, other: Location) -> bool:
        """Whether one kind of client serves both. Azure has several protocols."""
        protocols = {self.protocol, other.protocol}
        return len(protocols) == 1 or protocols <= {"az", "abfs", "abfss"}

    def shares_options_with(self, other: Location) -> bool:
        """Whether this place's storage options are harmless for ``other``."""
        return self.is_local or self.is_same_kind(other)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Location | None:
        """The folder above, or None for a bucket and for the root folder."""
        above = self.path.rpartition("/")[0]
        if self.is_local and self.path != "/":
            above = above or "/"
        return Location(self.protocol, above) if above else None

    def __truediv__(self, name: str) -> Location:
        """The place called ``name`` inside this one. The empty name is this one."""
        if not name:
            return self
        if "\0" in name or {"", ".", ".."} & set(name.split("/")):
            raise UsageError(f"{name!r} is not a name inside {self}.")
        return Location(self.protocol, f"{self.path.rstrip('/')}/{name}")

    def __str__(self) -> str:
        return self.path if self.is_local else f"{self.protocol}://{self.path}"


def _check_protocol(protocol: str) -> None:
    from fsspec.registry import known_implementations, registry

    if protocol not in registry and protocol not in known_implementations:
        raise UsageError(
            f"Unknown protocol '{protocol}://'. Use a folder, s3://, gs://, az://, or "
            "one of fsspec.available_protocols()."
        )
