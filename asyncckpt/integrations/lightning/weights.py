"""What the checkpoint hooks get as ``checkpoint["state_dict"]``, with no gather."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel

from asyncckpt import Checkpoint
from asyncckpt.integrations.interface import digest_of, unwrapped_key
from asyncckpt.integrations.lightning.job import AVERAGE


def is_fsdp1(module: nn.Module) -> bool:
    return hasattr(module, "_flat_param") or any(
        isinstance(each, FullyShardedDataParallel) for each in module.modules()
    )


def live_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return this rank's own tensors. FSDP's ``state_dict`` would gather them."""
    if not is_fsdp1(module):
        return module.state_dict()
    named = (
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    )
    return {unwrapped_key(name): tensor.detach() for name, tensor in named}


def pack(left: Mapping[str, Any], live: Mapping[str, Tensor]) -> dict[str, Any]:
    """Describe what save hooks have made of ``live``, without the model's own bytes."""
    owners = {_identity(tensor): key for key, tensor in live.items()}
    names, others = {}, {}
    for key, value in left.items():
        if key in live and _identity(live[key]) == _identity(value):
            names[key] = key
        elif owner := owners.get(_identity(value)):
            names[key] = unwrapped_key(owner)
        else:
            others[key] = value
    is_unchanged = names == {key: key for key in live}
    return {"names": None if is_unchanged else names, "others": others}


@dataclass(frozen=True)
class _Unread:
    name: str


@dataclass(frozen=True)
class _Read:
    name: str
    tensor: Tensor
    digest: str  # which shows a hook's change in place


class StoredWeights(UserDict[str, Any]):
    """What `pack` described. A weight is read, whole, only if a hook asks for it."""

    _source: Checkpoint
    _names: set[str]  # of the source's tensors
    _given: dict[str, Any]
    _reads: dict[int, _Read]  # by the tensor's id
    _saved: list[str]  # the model's keys that the save hooks had kept

    @classmethod
    def unpack(cls, packed: Mapping[str, Any], source: Checkpoint) -> StoredWeights:
        weights, stored, names = cls(), source.names(), packed["names"]
        weights._source, weights._names, weights._reads = source, set(stored), {}
        if names is None:
            keys = (n[len("model/") :] for n in stored if n.startswith("model/"))
            names = {key: key for key in keys}
        weights.update({k: _Unread(weights._name_of(n)) for k, n in names.items()})
        weights.update(packed["others"])
        weights._given, weights._saved = weights.data.copy(), list(names.values())
        return weights

    def __getitem__(self, key: str) -> Any:
        if isinstance(value := super().__getitem__(key), _Unread):
            tensor = self.data[key] = self._source.read(value.name)
            self._reads[id(tensor)] = _Read(value.name, tensor, digest_of(tensor))
        return self.data[key]

    def edits(self, left: Mapping[str, Any], module: nn.Module) -> Edits:
        """Compare what the load hooks have ``left`` with the weights of ``module``."""
        entries = left.data if isinstance(left, StoredWeights) else left
        live, given = live_weights(module), set(map(id, self._given.values()))
        replaced, new = {}, []
        for key, value in entries.items():
            if key not in live or _identity(value) == _identity(live[key]):
                continue
            name = self._stored_as(value)
            if name == self._name_of(key):
                continue
            is_unread = isinstance(value, _Unread)
            replaced[key] = self._source.read(value.name) if is_unread else value
            before = self._given.get(key)
            is_as_saved = isinstance(before, _Unread) and before.name == name
            if not (is_as_saved or id(value) in given):
                new.append(key)
        removed = [key for key in self._saved if key in live and key not in entries]
        return Edits(replaced, new, removed)

    def _name_of(self, key: str) -> str:
        """Lightning's hooks see an average, if there is one, in place of the model."""
        key = unwrapped_key(key)
        own, averaged = f"model/{key}", f"{AVERAGE}/module.{key}"
        is_alias = own not in self._names and f"{AVERAGE}/n_averaged" in self._names
        return averaged if averaged in self._names or is_alias else own

    def _stored_as(self, value: Any) -> str | None:
        """Name the stored tensor that ``value`` still equals, if there is one."""
        if isinstance(value, _Unread):
            return value.name
        read = self._reads.get(id(value))
        return read.name if read and read.digest == digest_of(value) else None


@dataclass(frozen=True)
class Edits:
    replaced: dict[str, Any]  # all that Lightning would load in place of the saved
    new: list[str]  # of those, the ones that a load hook has made
    removed: list[str]


def _identity(value: Any) -> object:
    """Equal for two views of the same memory, as after ``detach``."""
    if type(value) in (Tensor, nn.Parameter) and value.numel() and not value.is_sparse:
        return value.data_ptr(), value.shape, value.stride(), value.dtype
    return id(value)
