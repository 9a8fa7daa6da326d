"""The manifest and the ranks' indexes. Nothing that is decoded here is trusted."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from math import prod
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import UNSET, Meta, Raw, Struct, UnsetType
from msgspec.structs import replace

from asyncckpt.errors import (
    DamagedCheckpointError,
    NewerFormatError,
    UnsupportedStateError,
    format_truncated,
)
from asyncckpt.format import hashes
from asyncckpt.format.dtypes import ITEMSIZE
from asyncckpt.format.limits import (
    MAX_DIMS,
    MAX_FILE_BYTES,
    MAX_GROUPS,
    MAX_INT,
    MAX_JSON_BYTES,
    MAX_RANKS,
    escape_for_old_readers,
    excess,
)
from asyncckpt.format.names import attachment_path, writer_of
from asyncckpt.format.pieces import EXACT_KINDS, Component, TensorInfo, component_of
from asyncckpt.format.regions import Region
from asyncckpt.format.rules import Group

VERSION = 1
# The entries that `requires` may have.
STAGES = "stages"  # rules over some ranks, tensors left to another rank, lists of parts
PACKING = "packing"
COMPOSITES = "composites"  # tensor subclasses and sparse tensors
IMPORTED = "imported"  # another tool's state_dicts, which a load fits to the job
_FEATURES = frozenset((STAGES, PACKING, COMPOSITES, IMPORTED))

# Every version keeps this opening: the hash of all the bytes after it.
_OPENING = b'{"asyncckpt":"'
_SEAL = re.compile(re.escape(_OPENING) + rb'([0-9a-f]{32})",')
_UPGRADE = "Upgrade asyncckpt to load it."

Count = Annotated[int, Meta(ge=0, le=MAX_INT)]
_T = TypeVar("_T")
_lies_in = lru_cache(maxsize=4096)(Region.lies_in)


class IndexFile(Struct, frozen=True, gc=False):
    name: str
    size: Annotated[int, Meta(ge=0, le=MAX_JSON_BYTES)]
    hash: str


class Attachment(Struct, frozen=True):
    """A file that a user's hook wrote."""

    name: str
    size: Count
    hashes: list[str]  # one for each block


class Manifest(Struct, frozen=True, kw_only=True):
    version: int = VERSION
    requires: list[str] = []
    folder: str  # the name that it was saved under
    step: Count
    serial: Count
    lineage: Annotated[str, Meta(pattern=r"^[0-9a-f]{8}\Z")]
    time: Annotated[float, Meta(ge=0, le=2**37)]  # of the commit, in Unix seconds
    strategy: str  # for people to read
    tensor_parallel: int = 1  # how many ranks share each batch and each random number
    nbytes: Count  # of all the tensors as stored
    hash: str = hashes.ALGORITHM
    block_bytes: Annotated[int, Meta(ge=4096, le=1 << 28, multiple_of=4096)]
    metadata: Raw
    components: dict[str, Component]
    indexes: Annotated[list[IndexFile], Meta(min_length=1, max_length=MAX_RANKS)]
    groups: list[Group]
    tensors: list[TensorInfo]
    attachments: list[Attachment] | None = None  # None if no hooks were run
    finite: bool | None = None  # of the trainable weights; None if they were not judged
    unequal: list[str] = []  # replicated weights whose copies were found to differ
    homes: list[int] = []  # if a component is staged, a rank for each set of tensors
    keep_best: tuple[str, Literal["min", "max"]] | UnsetType = UNSET  # metric and mode
    # The lineage's saves that the job went back on, by the names they were saved under.
    abandoned: list[str] | UnsetType = UNSET
    # In the local tier: the identities of the saves to the run that it descends from.
    follows: (
        list[Annotated[str, Meta(pattern=r"^[0-9]{1,19}-[0-9a-f]{16}\Z")]] | UnsetType
    ) = UNSET

    @property
    def world_size(self) -> int:
        return len(self.indexes)

    @property
    def has_stages(self) -> bool:
        """Whether the layers were divided among ranks, or among the parts of a list."""
        return bool(self.homes) or STAGES in self.requires

    @property
    def is_imported(self) -> bool:
        """Whether another tool wrote it, or the checkpoint that it is a copy of."""
        return IMPORTED in self.requires


class ShardFile(Struct, frozen=True):
    name: str
    size: Annotated[int, Meta(ge=8, le=MAX_FILE_BYTES)]
    hashes: list[str]  # one for each block, the header included


class Stored(Struct, frozen=True, array_like=True, gc=False):
    """A region that lies row-major in file number ``file``, from byte ``at`` on."""

    file: Count
    at: Count
    region: Region


class Index(Struct, frozen=True):
    """What one rank wrote."""

    files: list[ShardFile]
    pieces: dict[str, list[Stored]]
    own: list[TensorInfo]  # the tensors that it stored apart from other ranks
    values: dict[str, Raw]
    frozen: list[str] = []  # of the float weights in `pieces`, those that do not train
    weights: list[str] = []  # of the buffers in `own`, those that are weights
    elsewhere: list[str] = []  # what it also held, and left to a rank with equal bytes
    imported: Raw | UnsetType = UNSET  # in the first rank's, if the manifest says so


class _Version(Struct):
    """The fields that every later format must keep, besides the opening hash."""

    version: int


class _Files(Struct):
    files: list[ShardFile]


class _Needs(Struct):
    requires: list[str] = []
    hash: str = hashes.ALGORITHM


def encode_manifest(manifest: Manifest) -> bytes:
    body = msgspec.json.encode(manifest)[1:]
    data = b'%s%s",%s' % (_OPENING, hashes.digest(body).encode(), body)
    _check_size(data, "manifest", "a vast number of tensors")
    try:  # A checkpoint that we would refuse to read must never commit.
        decode_manifest(data)
    except DamagedCheckpointError as error:
        raise UnsupportedStateError(f"This state cannot be stored: {error}") from None
    return data


def encode_index(index: Index) -> bytes:
    data = escape_for_old_readers(msgspec.json.encode(index))
    _check_size(data, "index of a rank", "large Python values in state_dicts")
    return data


def looks_like_manifest(data: bytes) -> bool:
    """Whether this starts like a manifest of ours, even a damaged one."""
    return data.startswith(_OPENING) or b'"block_bytes"' in data[:4096]


def decode_manifest(data: bytes) -> Manifest:
    _check_limits(data, "the manifest")
    seal = _SEAL.match(data)
    if not seal or seal[1].decode() != hashes.digest(memoryview(data)[seal.end() :]):
        raise DamagedCheckpointError("the manifest does not match its own hash")
    _check_readable(data)
    manifest = _decode(data, Manifest, "the manifest")
    world = manifest.world_size
    ranks = list(range(world))
    _require([writer_of(file.name) for file in manifest.indexes] == ranks, "file name")
    _check_groups(manifest)
    copies = (rank for each in manifest.components.values() for rank in each.copies)
    _require(all(0 <= rank < world for rank in copies), "list of copies")
    _require(manifest.homes == sorted({*manifest.homes} & {*ranks}), "list of homes")
    _check_tensors(manifest.tensors, manifest)
    for file in manifest.attachments or ():
        _require(attachment_path(file.name) is not None, "file name")
    _check_files(manifest.attachments or (), manifest)
    return manifest


def decode_index(data: bytes, manifest: Manifest, rank: int) -> Index:
    expected = manifest.indexes[rank]
    if len(data) != expected.size or hashes.digest(data) != expected.hash:
        raise DamagedCheckpointError(f"{expected.name} does not match its hash")
    _check_limits(data, expected.name)
    index = _decode(data, Index, expected.name)
    _require(all(writer_of(file.name) == rank for file in index.files), "file name")
    _check_files(index.files, manifest)
    _check_tensors(index.own, manifest)
    _require(all(_can_own(rank, t, manifest) for t in index.own), "list of own tensors")
    return index


def shards_in(index: bytes) -> list[ShardFile]:
    """Decode only an index's list of files."""
    return _decode(index, _Files, "an index").files


def stored_pieces(index: Index, tensor: TensorInfo) -> list[Stored]:
    """The pieces of ``tensor`` in ``index``: consecutive ranges of one box.

    No two share a byte, so a tensor is never larger than the files that hold it.
    """
    pieces = index.pieces.get(tensor.name, [])
    itemsize = ITEMSIZE[tensor.dtype]
    before, end = None, (0, 0)
    for piece in pieces:
        region = piece.region
        stop = piece.at + region.numel * itemsize
        if not (
            _lies_in(region, tensor.shape)
            and (before is None or region == before.between(before.stop, region.stop))
            and piece.file < len(index.files)
            and piece.at % itemsize == 0
            and (piece.file, piece.at) >= end
            and stop <= index.files[piece.file].size
        ):
            raise _invalid(f"piece of {tensor.name}")
        before, end = region, (piece.file, stop)
    return pieces


def _check_readable(data: bytes) -> None:
    version = _decode(data, _Version, "the manifest").version
    if version > VERSION:
        raise NewerFormatError(
            f"This checkpoint has format version {version}, and this asyncckpt reads "
            f"up to {VERSION}. {_UPGRADE}"
        )
    _require(version > 0, "version")
    needs = _decode(data, _Needs, "the manifest")
    unknown = [name for name in needs.requires if name not in _FEATURES]
    unknown += {needs.hash} - {hashes.ALGORITHM}
    if unknown:
        raise NewerFormatError(
            f"This checkpoint requires {format_truncated(map(repr, unknown))}, which "
            f"this asyncckpt does not know. {_UPGRADE}"
        )


def _check_groups(manifest: Manifest) -> None:
    world, groups = manifest.world_size, manifest.groups
    whole = sum(len(group) == world for group in groups)
    if whole > MAX_GROUPS:
        raise DamagedCheckpointError(
            f"it has {whole} orders of all ranks, over the limit of {MAX_GROUPS}"
        )
    _require(
        (whole == len(groups) or STAGES in manifest.requires)
        and all(
            group
            and len(set(group)) == len(group)
            and 0 <= min(group) <= max(group) < world
            for group in groups
        ),
        "group",
    )


def _can_own(rank: int, tensor: TensorInfo, manifest: Manifest) -> bool:
    rule = tensor.rule
    return rule is None or (tensor.per_rank and rank in manifest.groups[rule.group])


def _check_files(files: Sequence[ShardFile | Attachment], manifest: Manifest) -> None:
    _require(len({file.name for file in files}) == len(files), "list of files")
    for file in files:
        blocks = -(-file.size // manifest.block_bytes)
        _require(len(file.hashes) == blocks, f"list of hashes for {file.name}")


def _check_tensors(tensors: list[TensorInfo], manifest: Manifest) -> None:
    names = [name for tensor in tensors for name in (tensor.name, *tensor.aliases)]
    _require(len(set(names)) == len(names), "list of tensors, with a name twice")
    checked = set()
    for tensor in tensors:
        form = tensor.dtype, tensor.used_as, tensor.shape, tensor.rule, tensor.home
        if form in checked:
            continue
        checked.add(form)
        for dtype in (tensor.dtype, tensor.used_as or tensor.dtype):
            if dtype not in ITEMSIZE:
                raise NewerFormatError(
                    f"{tensor.name} has the unknown dtype {dtype!r}. {_UPGRADE}"
                )
        shape, rule = tensor.shape, tensor.rule
        _require(
            len(shape) <= MAX_DIMS
            and all(0 <= length <= MAX_INT for length in shape)
            and prod(length or 1 for length in shape) <= MAX_INT >> 4,
            f"shape for {tensor.name}",
        )
        _require(
            0 <= tensor.home < manifest.world_size
            if rule is None
            else 0 <= rule.group < len(manifest.groups)
            and len(rule.cuts) <= MAX_DIMS
            and rule.fits(shape, len(manifest.groups[rule.group]))
            and tensor.nbytes <= manifest.nbytes,
            f"rule for {tensor.name}",
        )


def _decode(data: bytes, schema: type[_T], what: str) -> _T:
    try:
        return msgspec.json.decode(data, type=schema)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise DamagedCheckpointError(f"{what} is malformed: {error}") from None


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise _invalid(what)


def _invalid(what: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"it has an invalid {what}")


def _check_limits(data: bytes, what: str) -> None:
    if limit := excess(data):
        raise DamagedCheckpointError(f"{what} is over {limit}")


def _check_size(data: bytes, what: str, usual_cause: str) -> None:
    if limit := excess(data):
        raise UnsupportedStateError(
            f"The {what} would be over {limit}. Look for {usual_cause}, and keep bulk "
            "data in a registered object, as a few tensors or NumPy arrays."
        )


class Saved:
    """Finds tensors by any of their names. ``index`` fetches a rank's index."""

    def __init__(self, manifest: Manifest, index: Callable[[int], Index]) -> None:
        self.manifest = manifest
        self.index = index
        self.tensors = _by_name(manifest.tensors)
        self._own: dict[int, dict[str, TensorInfo]] = {}
        self._staged = tuple(
            f"{n}/" for n, c in manifest.components.items() if c.staged
        )
        self._members = cache(lambda number: frozenset(manifest.groups[number]))
        self._elsewhere = cache(lambda rank: frozenset(index(rank).elsewhere))

    def own(self, rank: int) -> dict[str, TensorInfo]:
        """Return the tensors that ``rank`` stored apart from other ranks or groups."""
        if rank not in self._own:
            tensors = self.index(rank).own
            self._own[rank] = _by_name(
                [t if t.rule else replace(t, home=rank) for t in tensors]
            )
        return self._own[rank]

    def copy_of(self, name: str, rank: int) -> TensorInfo | None:
        """Return the tensor that ``name`` meant on ``rank``, or the only one."""
        listed = self.tensors.get(name)
        if listed and self.is_shared(listed):
            return listed
        return self.own(rank).get(name)

    def is_shared(self, tensor: TensorInfo) -> bool:
        """Whether it is known to be the only tensor of its name."""
        return not tensor.per_rank and bool(tensor.rule or self.is_staged(tensor.name))

    def is_staged(self, name: str) -> bool:
        """Whether ranks held different tensors of the component that has this one."""
        return name.startswith(self._staged)

    def is_bound_to_ranks(self, tensor: TensorInfo) -> bool:
        """Whether ranks stored different copies, so that none stands for all."""
        if tensor.kind not in EXACT_KINDS or self.is_shared(tensor):
            return False
        components = self.manifest.components
        component = component_of(tensor.name, components)
        return tensor.per_rank or not component or components[component].differs_by_rank

    def holders(self, tensor: TensorInfo) -> Group:
        """Return the ranks that stored it."""
        return (
            self.manifest.groups[tensor.rule.group] if tensor.rule else (tensor.home,)
        )

    def has_held(self, rank: int, name: str) -> bool:
        """Whether ``rank`` had a tensor of this name, even if another stored it."""
        listed = self.tensors.get(name)
        if listed and listed.rule and rank in self._members(listed.rule.group):
            return True
        return name in self.own(rank) or name in self._elsewhere(rank)

    @property
    def homes(self) -> list[int]:
        """A rank of each stage. Together their values cover every component."""
        return self.manifest.homes or [0]


def _by_name(tensors: list[TensorInfo]) -> dict[str, TensorInfo]:
    return {name: t for t in tensors for name in (t.name, *t.aliases)}
