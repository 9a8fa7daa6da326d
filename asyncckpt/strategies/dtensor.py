"""FSDP2, HSDP and tensor parallelism: a DTensor's local tensor is a box."""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import _mesh_resources
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard

from asyncckpt.errors import UnsupportedStateError
from asyncckpt.format import hashes
from asyncckpt.format.regions import Packing, Region, Shape, is_packing
from asyncckpt.format.rules import Cuts, Rule, box_of
from asyncckpt.strategies.base import Scope, Strategy
from asyncckpt.strategies.layout import (
    DTensorLayout,
    Layout,
    Param,
    check_plain,
    is_plain,
)
from asyncckpt.strategies.subclasses import is_composite, unwrapped

# Along these axes a mesh repeats whatever it does not cut. Along any other, such as
# pipeline stages or experts, one name may stand for different tensors.
_REPEATING_AXES = ("cp", "sp")
_TENSOR_PARALLEL_AXES = ("tp", "tensor_parallel")


class DTensors(Strategy):
    def enter(self, module: Any, layout: Layout, scope: Scope) -> Scope:
        layout.labels.add("FSDP2")
        state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for group in groups:
            if group is None or group.is_sharded:
                continue
            # A forward pass with no backward left gathered copies in the shards' place.
            layout.before_load.append(module.reshard)
            for managed in group.fsdp_params:
                info, shard = managed._module_info, managed.sharded_param
                if id(shard) not in layout.params:
                    layout.params[id(shard)] = self.place(
                        shard, info.param_name, layout
                    )
                for owner, name in zip(
                    (info.module, *info.shared_modules),
                    (info.param_name, *info.shared_param_names),
                    strict=True,
                ):
                    names = layout.displaced.setdefault(id(owner), {})
                    names[name] = layout.params[id(shard)]
        return scope

    def place(self, tensor: Any, name: str, layout: Layout) -> Param:
        spec, local = tensor._spec, unwrapped(tensor._local_tensor)
        key = spec.mesh, spec.placements
        found = layout.memo.get(key)
        if found is None:
            found = layout.memo[key] = _read_mesh(*key, name, layout)
        cuts, packing, index, rule = found
        shape = tuple(spec.shape)
        if packing and not is_packing(packing, shape):
            raise UnsupportedStateError(
                f"{name} packs {packing[1]} blocks into {shape[packing[0]]} rows or "
                f"columns, which {packing[2]} ranks cannot share evenly. Choose a "
                "tensor-parallel size that divides each block."
            )
        region = _region(shape, cuts, packing, index)
        if not (is_plain(local) or is_composite(local)):
            check_plain(local, name)
        if local.shape != region.size and (region.stop or local.numel()):
            raise UnsupportedStateError(
                f"{name} has a local shape of {tuple(local.shape)}, but its placements "
                f"{spec.placements} give {region.size}. Shard it as torch.chunk would."
            )
        return Param(shape, region, rule, local, tensor)

    def check_root(self, module: nn.Module, name: str, weights: list[Param]) -> None:
        is_sharded = all(isinstance(param.live, DTensor) for param in weights)
        if not (is_sharded or isinstance(module, FSDPModule)):
            raise UnsupportedStateError(
                f"{name} is part of a module that FSDP shards, and holds only a copy "
                "of its weights now. Give the checkpointer that whole module."
            )

    def local_of(self, tensor: DTensor) -> Tensor:
        return tensor._local_tensor

    def local_like(self, tensor: DTensor, like: DTensor) -> Tensor | None:
        ours, theirs = tensor._spec, like._spec
        alike = ours is theirs or (
            ours.placements == theirs.placements
            and (ours.mesh is theirs.mesh or ours.mesh == theirs.mesh)
            and ours.shape == theirs.shape
        )
        return tensor._local_tensor if alike else None

    def describe(self, tensor: DTensor, name: str, layout: Layout) -> DTensorLayout:
        placements: list[tuple[str, int, int]] = []
        for placement in tensor.placements:
            if isinstance(placement, _StridedShard):
                placements.append(
                    ("strided", placement.dim, int(placement.split_factor))
                )
            elif type(placement) is Shard:
                placements.append(("shard", placement.dim, 0))
            elif type(placement) is Replicate:
                placements.append(("replicate", 0, 0))
            elif type(placement) is Partial:
                placements.append((placement.reduce_op, 0, 0))
            else:
                raise _unknown(name, tensor.placements)
        if (key := ("name", id(tensor.device_mesh))) not in layout.memo:
            layout.memo[key] = tensor.device_mesh, _mesh_name(tensor.device_mesh)
        mesh = layout.memo[key][1]
        return DTensorLayout(
            mesh,
            placements,
            tuple(tensor.shape),
            tensor.stride(),
            tuple(tensor._local_tensor.shape),
        )

    def rebuild(
        self, spread: DTensorLayout, local: Tensor, layout: Layout
    ) -> DTensor | None:
        """Wrap ``local`` as ``spread`` says. None if no live weight has such a mesh."""
        if "meshes" not in layout.memo:
            live = (*(p.live for p in layout.params.values()), *layout.other_tensors)
            meshes = {t.device_mesh for t in live if isinstance(t, DTensor)}
            layout.memo["meshes"] = {_mesh_name(mesh): mesh for mesh in meshes}
        mesh = layout.memo["meshes"].get(spread.mesh)
        if mesh is None:
            return None
        placements = [
            _StridedShard(dim, split_factor=factor)
            if kind == "strided"
            else {"shard": Shard(dim), "replicate": Replicate()}.get(kind)
            or Partial(kind)
            for kind, dim, factor in spread.placements
        ]
        # Not from_local, which would move it to the mesh's device and take a view.
        meta = TensorMeta(torch.Size(spread.shape), spread.stride, local.dtype)
        spec = DTensorSpec(mesh, tuple(placements), meta)
        return DTensor(local, spec, requires_grad=False)


STRATEGY = DTensors()


def _mesh_name(mesh: Any) -> str:
    return hashes.digest(repr((mesh.mesh.tolist(), mesh.mesh_dim_names)).encode())


@lru_cache(maxsize=4096)
def _region(shape: Shape, cuts: Cuts, packing: Packing, index: int) -> Region:
    offset, size = box_of(shape, cuts, index)
    return Region(offset, size, 0, prod(size), (), packing)


def _read_mesh(
    mesh: Any, placements: tuple[Any, ...], name: str, layout: Layout
) -> tuple[Cuts, Packing, int, Rule | None]:
    """Return how the placements divide a tensor, this rank's box, and the rule."""
    ranks = mesh.mesh
    me = layout.ranks[layout.rank]
    if mesh.get_coordinate() is None:
        raise UnsupportedStateError(
            f"{name} lies on a mesh that this rank is not part of. Give the "
            "checkpointer only the objects that live on this rank."
        )
    axes, packing = _cutting_axes(placements, ranks.shape, name)
    cuts = tuple((placements[axis].dim, ranks.shape[axis]) for axis in axes)
    others = [axis for axis in range(ranks.ndim) if axis not in axes]
    boxes = ranks.permute(*axes, *others).reshape(prod(n for _, n in cuts), -1).tolist()
    index = next(i for i, holders in enumerate(boxes) if me in holders)
    if any(ranks.shape[axis] > 1 for axis in others) and axes:
        layout.labels.add("replicas")
    for model in layout.models:
        # In transformers, ranks may share a batch with no weight cut along that axis.
        if (getattr(model, "_tp_size", None) or 1) > 1 and (
            grid := getattr(model, "_device_mesh", None)
        ):
            for axis, line in _root_lines(grid, me):
                if axis in _TENSOR_PARALLEL_AXES:
                    layout.twins = layout.local_ranks(line)
    inside = set(ranks.flatten().tolist())
    for axis, line in _root_lines(mesh, me):
        if axis in _TENSOR_PARALLEL_AXES and len(line) > 1:
            layout.labels.add("TP")
            layout.twins = layout.local_ranks(line)
        if inside.intersection(line) == {me} and _repeats_along(axis, layout):
            boxes = [[r + other - me for other in line for r in box] for box in boxes]
    sharing = layout.sharing([sorted(box) for box in boxes])
    rule = None
    if sharing:
        rule = Rule(sharing.group, cuts, replicas=sharing.replicas, packing=packing)
    return cuts, packing, index, rule


def _repeats_along(axis: str, layout: Layout) -> bool:
    """Whether the ranks along this mesh axis hold equal copies of a tensor.

    Tensor parallelism written by hand cuts plain tensors and leaves no sign, so such an
    axis counts only if some DTensor uses it.
    """
    if axis not in _TENSOR_PARALLEL_AXES:
        return axis in _REPEATING_AXES
    return any(
        isinstance(param, DTensor) and axis in (param.device_mesh.mesh_dim_names or ())
        for model in layout.models
        for param in model.parameters()
    )


def _cutting_axes(
    placements: tuple[Any, ...], sizes: Shape, name: str
) -> tuple[list[int], Packing]:
    """Return the mesh axes that cut the tensor, in their order, and its packing."""
    order: list[int] = []
    packing: Packing = ()
    for axis in reversed(range(len(placements))):
        placement = placements[axis]
        if type(placement) is Replicate:
            continue
        if not (type(placement) is Shard or isinstance(placement, _StridedShard)):
            raise _unknown(name, placements)
        # A strided shard cuts the parts that later axes have made of its dimension.
        factor, at, parts = int(getattr(placement, "split_factor", 1)), 0, 1
        while parts < factor and at < len(order):
            if placements[order[at]].dim == placement.dim:
                parts *= sizes[order[at]]
            at += 1
        is_first = all(placements[later].dim != placement.dim for later in order)
        if parts != factor and is_first and not packing:
            # With no such axis, the parts are the blocks of a packed weight.
            if sizes[axis] > 1:
                packing = placement.dim, factor, sizes[axis]
        elif parts != factor or (
            packing and packing[0] == placement.dim and factor == 1 < sizes[axis]
        ):
            raise _unknown(name, placements)
        order.insert(at, axis)
    return order, packing


def _root_lines(mesh: Any, me: int) -> list[tuple[str, list[int]]]:
    """For each named axis of the root mesh, the ranks beside us."""
    if hasattr(mesh, "_get_root_mesh"):
        root = mesh._get_root_mesh()
    else:  # torch 2.9
        root = _mesh_resources.get_root_mesh(mesh)
    ranks = root.mesh
    point = (ranks == me).nonzero()[0].tolist()
    return [
        (name, ranks[(*point[:axis], slice(None), *point[axis + 1 :])].tolist())
        for axis, name in enumerate(root.mesh_dim_names or ())
    ]


def _unknown(name: str, placements: object) -> UnsupportedStateError:
    return UnsupportedStateError(
        f"{name} is a DTensor with the placements {placements}, which asyncckpt cannot "
        "address. Redistribute it to Shard or Replicate."
    )
