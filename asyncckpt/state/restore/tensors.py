"""Plans the tensors that lie among saved Python values."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from asyncckpt import strategies
from asyncckpt.errors import DamagedCheckpointError
from asyncckpt.format import trees, values
from asyncckpt.format.dtypes import torch_dtype
from asyncckpt.format.pieces import ReadItem, TensorInfo
from asyncckpt.state.packing import Composite, PackedTensor
from asyncckpt.state.restore import composites
from asyncckpt.state.restore.context import Context
from asyncckpt.state.restore.models import UNEXPECTED
from asyncckpt.state.restore.stored import SavedPart
from asyncckpt.strategies import subclasses
from asyncckpt.strategies.layout import whole_param


class Unbuilt:
    """A subclass or a sparse tensor. Call it to build it, once its parts are full."""

    def __init__(self, saved: Composite, build: Callable[[], Tensor]) -> None:
        self.shape, self.dtype = saved.shape, torch_dtype(saved.dtype)
        self._build = cache(build)

    def __call__(self) -> Tensor:
        return self._build()


class TensorList:
    """The tensors of a value that is put together from saved parts."""

    def __init__(self, context: Context, whole: SavedPart | None = None) -> None:
        """The tensors of the part ``whole`` are all listed, and keep their numbers."""
        self._context = context
        self._numbers: dict[tuple[SavedPart, int], int] = {}
        self.described: list[PackedTensor] = []
        self.stored: list[TensorInfo] = []  # for a composite, the first of its parts
        self._ranks: list[int] = []
        for number in range(len(whole.packed.tensors) if whole else 0):
            assert whole
            self.add(whole, number)

    def add(self, part: SavedPart, number: int) -> int:
        """List a part's tensor, and return its number here."""
        if (part, number) not in self._numbers:
            self._numbers[part, number] = len(self.stored)
            self.stored.append(stored_in(self._context, part, number))
            self.described.append(part.packed.tensors[number])
            self._ranks.append(part.rank)
        return self._numbers[part, number]

    def adopt(self, part: SavedPart, node: Any) -> Any:
        """List the tensors in a part's ``node``. Return it with their numbers here."""
        if not part.packed.tensors:
            return node
        return trees.renumbered(node, partial(self.add, part))

    def plan(
        self,
        templates: Mapping[int, Tensor] | None = None,
        in_place: Container[int] = (),
    ) -> list[Any] | None:
        """Return a tensor for each that will hold it, or None if one does not fit."""
        found = self.plan_each(templates or {}, in_place)
        tensors = [tensor for tensor in found if tensor is not None]
        return tensors if len(tensors) == len(found) else None

    def plan_each(
        self, templates: Mapping[int, Tensor], in_place: Container[int]
    ) -> list[Any]:
        """``templates`` are the live tensors by number. They say how a DTensor lies."""
        found: list[Any] = []
        for number, pair in enumerate(zip(self.described, self.stored, strict=True)):
            rank, live = self._ranks[number], templates.get(number)
            if number in in_place and pair[0].composite:
                found.append(self._fill_parts(templates[number], pair[0], rank))
            elif number in in_place:
                found.append(self._fill(templates[number], pair[1]))
            elif pair[0].composite:
                found.append(self._unbuilt(pair[0], rank, live))
            elif (tensor := self._fresh(*pair, live)) is not None:
                found.append(_dressed(tensor, pair[0]))
            else:
                found.append(None)
        return found

    def _fill(self, live: Tensor, stored: TensorInfo) -> Tensor | None:
        context, name = self._context, stored.name
        param = strategies.of(live).place(live, name, context.job.layout)
        param = param or whole_param(strategies.local_of(live), None)
        if context.fits(stored, param, name) and context.castable(
            stored, live.dtype, name
        ):
            context.items.append(ReadItem(stored, param.region, param.data))
            return live
        return None

    def _fill_parts(
        self, live: Tensor, described: PackedTensor, rank: int
    ) -> Tensor | None:
        leaves = subclasses.leaves_of(strategies.shard_of(live)).items()
        filled = [
            self._fill(leaf, _stored(self._context, described.name + path, rank))
            for path, leaf in leaves
        ]
        return None if any(leaf is None for leaf in filled) else live

    def _unbuilt(
        self, described: PackedTensor, rank: int, template: Tensor | None
    ) -> Unbuilt | None:
        context, saved, spread = self._context, described.composite, described.spread
        assert saved
        build = composites.builder(context, saved, described.name, template)
        shard = None if template is None else strategies.shard_of(template)
        inner = (
            subclasses.parts_of(shard)
            if shard is not None and subclasses.is_subclass(shard)
            else {}
        )
        parts: dict[str, Any] = {
            key: self._unbuilt(part, rank, inner.get(key))
            if part.composite
            else self._fresh(part, _stored(context, part.name, rank), None)
            for key, part in saved.parts.items()
        }
        if build is None or any(part is None for part in parts.values()):
            return None
        dtensors, layout = strategies.dtensor_strategy, context.job.layout
        # A shard fits only its own place in the same mesh.
        if (
            spread
            and (
                rank != layout.rank
                or dtensors().rebuild(spread, torch.empty(0), layout) is None
            )
        ) or (isinstance(template, DTensor) and not spread):
            context.refuse_recut(described.name)
            return None

        def finish() -> Tensor:
            tensor = build({k: p() if callable(p) else p for k, p in parts.items()})
            whole = dtensors().rebuild(spread, tensor, layout) if spread else tensor
            assert whole is not None
            return _dressed(whole, described)

        return Unbuilt(saved, finish)

    def _fresh(
        self, described: PackedTensor, stored: TensorInfo, template: Tensor | None
    ) -> Tensor | None:
        context, name, spread = self._context, described.name, described.spread
        layout, is_bound = context.job.layout, context.stored.is_bound(stored)
        device, dtype = self._device_of(described), torch_dtype(stored.dtype)
        tensor: DTensor | None
        if is_bound and not context.stored.is_own(stored):
            tensor = None
        elif spread and described.local:
            tensor = strategies.dtensor_strategy().rebuild(
                spread, context.fresh(stored, device, described.order), layout
            )
        elif isinstance(template, DTensor):
            tensor = torch.empty_like(template, dtype=dtype, requires_grad=False)  # type: ignore[assignment]
        elif spread and (template is None or is_bound):
            local = torch.empty(spread.local_shape, dtype=dtype, device=device)
            tensor = strategies.dtensor_strategy().rebuild(spread, local, layout)
        else:
            return context.fresh(stored, device, described.order)
        if tensor is None and not (is_bound or described.local):
            context.misfits[UNEXPECTED].append(f"{name} {list(stored.shape)}")
        elif tensor is None:
            context.refuse_recut(name)
        elif not described.local:
            param = strategies.dtensor_strategy().place(tensor, name, layout)
            if not context.fits(stored, param, name):
                return None
            context.items.append(ReadItem(stored, param.region, param.data, live=False))
        return tensor

    def _device_of(self, described: PackedTensor) -> torch.device:
        own, index = self._context.job.device, described.device_index
        if not described.on_device:
            return torch.device("cpu")
        # A rank that spans several GPUs gets each tensor back where it lay.
        spans = own.type == "cuda" and self._context.same_layout
        if spans and index is not None and 0 <= index < torch.cuda.device_count():
            return torch.device("cuda", index)
        return own


def stored_in(context: Context, part: SavedPart, number: int) -> TensorInfo:
    """Return the stored tensor that a part's values refer to by ``number``."""
    if not 0 <= number < len(part.packed.tensors):
        raise DamagedCheckpointError("a stored value is malformed: it lacks a tensor")
    described = part.packed.tensors[number]
    return _stored(
        context, (described.stored_names() or [described.name])[0], part.rank
    )


def _stored(context: Context, name: str, rank: int) -> TensorInfo:
    if (stored := context.saved.copy_of(name, rank)) is None:
        raise DamagedCheckpointError(f"its values refer to {name}, which it lacks")
    return stored


class LiveValue:
    """A live ``state_dict``, encoded as a save would, with its tensors by path."""

    def __init__(self, state: Any, name: str) -> None:
        self.listed: list[Tensor] = []
        self.node = values.encode(state, name, self._take)
        numbers = trees.tensors(self.node) if self.listed else {}
        self.tensors = {path: self.listed[number] for path, number in numbers.items()}

    def templates(self, node: Any) -> dict[int, Tensor]:
        """Return the live tensor for each number in a saved ``node``, by its path."""
        found: dict[int, Tensor] = {}
        for path, number in trees.tensors(node).items() if self.tensors else ():
            if path in self.tensors:
                found.setdefault(number, self.tensors[path])
        return found

    def _take(self, tensor: Tensor, path: object) -> int:
        self.listed.append(tensor)
        return len(self.listed) - 1


def _dressed(tensor: Tensor, described: PackedTensor) -> Tensor:
    """Make the tensor a parameter, or require gradients, as when it was saved."""
    learns = described.requires_grad and (
        tensor.is_floating_point() or tensor.is_complex()
    )
    if described.is_parameter:
        return nn.Parameter(tensor, learns)
    return tensor.detach().requires_grad_() if learns else tensor
