"""Python values as typed JSON. Decoding builds only the types that are listed here.

JSON's own types stand for themselves. Any other value is ``{"$": tag, "v": payload}``.
"""

from __future__ import annotations

import math
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from asyncckpt.errors import (
    CheckpointError,
    DamagedCheckpointError,
    UnsupportedStateError,
    UsageError,
    as_checkpoint_error,
)
from asyncckpt.format.codecs import Codec, builtin_codec, builtin_decoder
from asyncckpt.format.limits import MAX_DEPTH, MAX_DIMS, MAX_METADATA_BYTES, exceeded

_INLINE_ARRAY_BYTES = 1 << 16
_REUSED_BYTES = 256  # A value with less JSON is encoded anew wherever it appears.

# Takes a tensor and its path, and returns the number that stands for it.
TensorSink = Callable[[Any, tuple[object, ...]], int]
_T = TypeVar("_T")


class TensorRef:
    """Stands for a tensor that is stored already. It is encoded as a tensor is."""

    __slots__ = ()
    dtype: str
    shape: tuple[int, ...]
    used_as: str | None


_codecs: dict[type, Codec] = {}
_codec_types: dict[str, type] = {}


def register_codec(
    cls: type[_T],
    encode: Callable[[_T], Any],
    decode: Callable[[Any], _T],
    *,
    name: str | None = None,
) -> None:
    """Let values of exactly ``cls`` appear in a ``state_dict`` or in metadata.

    ``encode`` returns something that can be saved already, and ``decode`` is given
    that back. The checkpoint records ``name``, by default the class's own. Register on
    every rank, in the program that saves and in the one that loads.
    """
    if not (isinstance(cls, type) and callable(encode) and callable(decode)):
        raise UsageError("register_codec takes a class and two functions.")
    name = cls.__qualname__ if name is None else name
    other = _codec_types.get(name, cls)
    if _type_name(other) != _type_name(cls):
        raise UsageError(
            f"The codec name {name!r} is taken by {_type_name(other)}. "
            "Pass another as name=."
        )
    _codec_types[name] = cls
    _codecs[cls] = Codec(f"user:{name}", encode, decode)


def encode(value: object, name: str, sink: TensorSink | None = None) -> Any:
    """Copy ``value`` into plain JSON types. Errors give its path, from ``name`` on."""
    return _Encoder(name, sink).node(value, ())


def decode(node: Any, tensors: Sequence[Any] = (), *, lenient: bool = False) -> Any:
    """Undo ``encode``. If ``lenient``, a value with no codec stays encoded.

    A function among the ``tensors`` is called for its tensor.
    """
    try:
        return _Decoder(tensors, lenient).value(node, 0)
    except CheckpointError:
        raise
    except (MemoryError, ImportError) as error:  # this process's fault, not the file's
        raise as_checkpoint_error(error) from error
    except Exception as error:  # any payload at all can stand behind a tag
        raise DamagedCheckpointError(f"a stored value is malformed: {error}") from None


def parse(data: bytes | msgspec.Raw, schema: Any = Any) -> Any:
    try:
        return msgspec.json.decode(data, type=schema)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise DamagedCheckpointError(f"a stored value is malformed: {error}") from None


def convert(value: Any, schema: type[_T], what: str) -> _T:
    """Check a parsed value against ``schema``. ``what`` ends in "is" or "are"."""
    try:
        return msgspec.convert(value, schema)
    except msgspec.ValidationError as error:
        raise DamagedCheckpointError(f"{what} malformed: {error}") from None


def encode_metadata(metadata: Mapping[str, Any] | None) -> bytes:
    if not isinstance(metadata, Mapping | None):
        raise UsageError(f"metadata must be a dict, not {type(metadata).__name__}.")
    node = _MetadataEncoder("metadata", None).node(dict(metadata or {}), ())
    data = msgspec.json.encode(node)
    _check_metadata_size(len(data), "")
    return data


def _check_metadata_size(nbytes: int, where: str) -> None:
    if nbytes > MAX_METADATA_BYTES:
        raise UsageError(
            f"metadata is over the limit of {MAX_METADATA_BYTES >> 20} MiB{where}. "
            "Keep bulk data in a registered object."
        )


def decode_metadata(data: bytes | msgspec.Raw) -> dict[str, Any]:
    if len(data) > MAX_METADATA_BYTES:
        raise DamagedCheckpointError(
            f"its metadata is over the limit of {MAX_METADATA_BYTES >> 20} MiB"
        )
    metadata = decode(parse(data), lenient=True)
    if not isinstance(metadata, dict):
        raise DamagedCheckpointError("its metadata is not a mapping")
    return metadata


class _Encoder:
    """Encodes one value, and refuses it as soon as its JSON must be over a limit.

    JSON repeats a value wherever it appears, so a few lists that hold one another can
    stand for terabytes. A large value is therefore encoded once and counted each time.
    """

    def __init__(self, name: str, sink: TensorSink | None) -> None:
        self._name, self._sink = name, sink
        # The JSON so far has at least this many.
        self._bytes = self._containers = self._items = 0
        # By id and depth: the value (held, so that its id stays unique), its node and
        # its counts.
        self._large: dict[tuple[int, int], tuple[Any, Any, tuple[int, int, int]]] = {}

    def node(self, value: Any, path: tuple[object, ...], depth: int = 0) -> Any:
        cls = type(value)
        if (
            value is None
            or cls is bool
            or (cls is int and -(1 << 63) <= value < 1 << 63)
            or (cls is float and math.isfinite(value))
        ):
            return value
        if cls is str and _is_unicode(value):
            self._bytes += len(value)
            if len(value) > _REUSED_BYTES:
                self._check_size(path)
            return value
        if depth >= MAX_DEPTH:
            raise self._refusal(
                path[:8], f"holds itself, or nests deeper than {MAX_DEPTH} levels."
            )
        if self._large and (known := self._large.get((id(value), depth))):
            self._count(path, *known[2])
            return known[1]
        nbytes, containers, items = self._bytes, self._containers, self._items
        node = self._compound(value, path, depth + 1)
        if (nbytes := self._bytes - nbytes) > _REUSED_BYTES:
            counts = nbytes, self._containers - containers, self._items - items
            self._large[id(value), depth] = value, node, counts
            self._check_size(path)
        return node

    def _compound(self, value: Any, path: tuple[object, ...], depth: int) -> Any:
        cls = type(value)
        if cls is list:
            self._count(path, len(value) + 1, 1, max(len(value) - 1, 0))
            return [self.node(v, (*path, i), depth) for i, v in enumerate(value)]
        if cls is dict:
            self._count(path, 4 * len(value) + 1, 1, max(len(value) - 1, 0))
            if all(type(k) is str and k != "$" and _is_unicode(k) for k in value):
                self._bytes += sum(map(len, value))
                return {k: self.node(v, (*path, k), depth) for k, v in value.items()}
            self._count(path, 0, len(value), len(value))
            pairs = [
                [self.node(k, path, depth), self.node(v, (*path, k), depth)]
                for k, v in value.items()
            ]
            return {"$": "dict", "v": pairs}
        if cls not in _codecs and (bulk := self._bulk(value, path, depth)):
            return bulk[0]
        codec = _codecs.get(cls) or builtin_codec(value)
        if codec is None:
            raise self._refusal(
                path,
                f"is a {_type_name(cls)}, which cannot be saved without pickle. Leave "
                "it out, or give its type to asyncckpt.register_codec.",
            )
        self._count(path, len('{"$":"","v":}'), 1, 1)
        payload = self.node(codec.encode(value), path, depth)
        if codec.tag in ("set", "frozenset"):  # in an order that all processes agree on
            payload = sorted(payload, key=repr)
        node = {"$": codec.tag, "v": payload}
        # A module's state_dict keeps the version of each submodule in this attribute.
        if cls is OrderedDict and (versions := vars(value).get("_metadata")):
            node["metadata"] = self.node(dict(versions), (*path, "_metadata"), depth)
        return node

    def _count(
        self, path: tuple[object, ...], nbytes: int, containers: int, items: int
    ) -> None:
        self._bytes += nbytes
        self._containers += containers
        self._items += items
        if self._bytes > MAX_METADATA_BYTES:  # No limit can be reached with less.
            self._check_size(path)

    def _check_size(self, path: tuple[object, ...]) -> None:
        if limit := exceeded(self._bytes, self._containers, self._items):
            raise self._refusal(
                path[:8],
                f"takes the Python values over {limit}. A value counts each time that "
                "it appears. Keep bulk data in a few tensors or NumPy arrays.",
            )

    def _bulk(self, value: Any, path: tuple[object, ...], depth: int) -> list[Any]:
        """The node for a tensor or a large array, whose bytes go to a shard."""
        if self._sink and isinstance(value, TensorRef):
            return [{"$": "tensor", "v": self._sink(value, path)}]
        torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
        if torch and isinstance(value, torch.Tensor):
            if self._sink:
                if value.ndim > MAX_DIMS:
                    raise self._refusal(
                        path,
                        f"has {value.ndim} dimensions, over the limit of {MAX_DIMS}. "
                        "Merge some of them with reshape.",
                    )
                return [{"$": "tensor", "v": self._sink(value, path)}]
            if value.numel() == 1 and not hasattr(value, "device_mesh"):
                return [self.node(value.item(), path, depth)]
            raise self._refusal(
                path,
                "is a tensor of several elements or ranks. Pass a number or a list, "
                "or keep the tensor in a registered object.",
            )
        if (
            self._sink
            and torch
            and numpy
            and type(value) is numpy.ndarray
            and value.nbytes > _INLINE_ARRAY_BYTES
            and (codec := builtin_codec(value))
        ):
            flat = numpy.require(value, requirements="CW").reshape(-1).view("uint8")
            payload = [value.dtype.str, list(value.shape), torch.from_numpy(flat)]
            nodes = [self.node(item, path, depth + 1) for item in payload]
            return [{"$": codec.tag, "v": nodes}]
        return []

    def _refusal(self, path: tuple[object, ...], problem: str) -> CheckpointError:
        return UnsupportedStateError(f"{self._where(path)} {problem}")

    def _where(self, path: tuple[object, ...]) -> str:
        return self._name + "".join(f"[{key!r}]" for key in path)


class _MetadataEncoder(_Encoder):
    def _check_size(self, path: tuple[object, ...]) -> None:
        _check_metadata_size(self._bytes, f" at {self._where(path[:8])}")


class _Decoder:
    def __init__(self, tensors: Sequence[Any], lenient: bool) -> None:
        self._tensors, self._lenient = tensors, lenient

    def value(self, node: Any, depth: int) -> Any:
        if not isinstance(node, list | dict):
            return node
        if depth >= MAX_DEPTH:
            raise ValueError(f"it nests deeper than {MAX_DEPTH} levels")
        depth += 1
        if isinstance(node, list):
            return [self.value(item, depth) for item in node]
        if "$" not in node:
            return {key: self.value(item, depth) for key, item in node.items()}
        tag, payload = node["$"], node["v"]
        if tag == "tensor":
            tensor = self._tensors[payload]
            return tensor() if callable(tensor) else tensor
        if tag == "dict":
            return {self.value(k, depth): self.value(v, depth) for k, v in payload}
        payload = self.value(payload, depth)
        if tag.startswith("user:"):
            return self._users(tag.removeprefix("user:"), payload)
        value = builtin_decoder(tag)(payload)
        if "metadata" in node:
            value._metadata = OrderedDict(self.value(node["metadata"], depth))
        return value

    def _users(self, name: str, payload: Any) -> Any:
        if name not in _codec_types:
            if self._lenient:
                return payload
            raise UnsupportedStateError(
                f"The checkpoint holds a value of the type {name!r}. Call "
                "asyncckpt.register_codec for it before loading."
            )
        try:
            return _codecs[_codec_types[name]].decode(payload)
        except Exception as error:  # the codec's fault: no proof of damage
            raise UnsupportedStateError(
                f"The codec for {name!r} failed to decode a value: {error!r}"
            ) from error


def _is_unicode(text: str) -> bool:
    """False for the lone surrogates that undecodable file names turn into."""
    if text.isascii():
        return True
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _type_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
