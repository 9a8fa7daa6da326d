"""What the checkpoint hooks get as ``checkpoint["state_dict"]``, with no gather."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel

from asyncckpt import Checkpoint
from asyncckpt.integrations.interface import unwrapped_key


def live_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return this rank's own tensors. FSDP's ``state_dict`` would gather them."""
    is_fsdp = hasattr(module, "_flat_param") or any(
        isinstance(each, FullyShardedDataParallel) for each in module.modules()
    )
    if not is_fsdp:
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


class StoredWeights(UserDict[str, Any]):
    """What `pack` described. A weight is read, whole, only if a hook asks for it."""

    _source: Checkpoint
    _given: dict[str, Any]
    _saved: list[str]  # the model's keys that the save hooks had kept

    @classmethod
    def unpack(cls, packed: Mapping[str, Any], source: Checkpoint) -> StoredWeights:
        names = packed["names"]
        if names is None:
            keys = (
                n[len("model/") :] for n in source.names() if n.startswith("model/")
            )
            names = {key: key for key in keys}
        weights = cls(
            {k: _Unread(f"model/{unwrapped_key(n)}") for k, n in names.items()}
        )
        weights.update(packed["others"])
        weights._source, weights._given = source, weights.data.copy()
        weights._saved = list(names.values())
        return weights

    def __getitem__(self, key: str) -> Any:
        if isinstance(value := super().__getitem__(key), _Unread):
            value = self.data[key] = self._given[key] = self._source.read(value.name)
        return value

    def edits(self, left: Mapping[str, Any], module: nn.Module) -> Edits:
        """Compare what the load hooks have ``left`` with the weights of ``module``."""
        entries = left.data if isinstance(left, StoredWeights) else left
        live = live_weights(module)
        replaced = {
            key: value
            for key, value in entries.items()
            if key in live
            and not isinstance(value, _Unread)
            and _identity(value) != _identity(live[key])
        }
        given = set(map(id, self._given.values()))
        return Edits(
            replaced,
            [key for key, value in replaced.items() if id(value) not in given],
            [key for key in self._saved if key in live and key not in entries],
        )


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
