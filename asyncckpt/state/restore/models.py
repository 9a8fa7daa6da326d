"""Plans the load of weights, buffers and modules' extra state."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from typing import Any

from torch import Tensor, nn

from asyncckpt.errors import DamagedCheckpointError, MismatchError, some
from asyncckpt.format import values
from asyncckpt.format.pieces import Want
from asyncckpt.state.extras import extras_of, load_extras
from asyncckpt.state.params import Param
from asyncckpt.state.restore.context import Context, Step

MISSING = "Not in the checkpoint"
UNEXPECTED = "Only in the checkpoint"


def plan_weights(context: Context, components: Collection[str]) -> None:
    """A weight that two models share is loaded if either of them is asked for."""
    job, saved = context.job, context.saved
    prefixes = tuple(f"{name}/" for name in components)
    live = set()
    for param in job.params:
        names = [n for n in (param.name, *param.aliases) if n.startswith(prefixes)]
        live.update(names)
        if names and param.stored_as is None:
            _plan_param(context, param, names)
    shared = {name: tensor for name, tensor in saved.tensors.items() if tensor.rule}
    for name, tensor in (shared | saved.own(context.home)).items():
        if (
            tensor.kind in ("weight", "buffer")
            and name.startswith(prefixes)
            and name not in live
        ):
            context.misfits[UNEXPECTED].append(f"{name} {list(tensor.shape)}")


def plan_extras(context: Context, name: str) -> None:
    if hooked := context.job.models[name].hooked:
        context.notes.append(
            "Weights are filled in place, so do not count on the load_state_dict "
            f"post-hooks of {some(hooked, 3)}. Renew by hand what they derive."
        )
    packed = context.packed(name)
    if packed is None:
        return
    if not isinstance(packed.value, dict):
        raise DamagedCheckpointError(f"the extra state of {name} is malformed")
    modules = context.job.models[name].extras
    for prefix in packed.value.keys() - modules.keys():
        context.misfits[UNEXPECTED].append(f"the extra state of {name}/{prefix[:-1]}")
    for prefix in modules.keys() - packed.value.keys():
        if extras_of(modules[prefix]):
            context.misfits[MISSING].append(f"the extra state of {name}/{prefix[:-1]}")
    if (tensors := context.tensors_of(packed)) is not None:
        prepare = partial(_prepare_extras, modules, packed.value, tensors)
        context.preparations.append((name, prepare))


def _plan_param(context: Context, param: Param, names: list[str]) -> None:
    found = {}
    for name in names:
        if stored := context.find(name):
            found[stored.name] = stored
        else:
            context.misfits[MISSING].append(f"{name} {list(param.shape)}")
    if len(found) > 1:
        context.misfits["Tied here, but apart in the checkpoint"].append(
            " and ".join(found)
        )
        return
    for stored in found.values():
        if context.fits(stored, param, names[0]) and context.castable(
            stored, param.data.dtype, names[0]
        ):
            context.wants.append(Want(stored, param.region, param.data, param.at))


def _prepare_extras(
    modules: dict[str, nn.Module], node: Any, tensors: list[Tensor]
) -> Step:
    extras = values.decode(node, tensors)

    def apply() -> None:
        errors: list[str] = []
        for prefix, module in modules.items():
            if prefix in extras:
                errors += (prefix + e for e in load_extras(module, extras[prefix]))
        if errors:
            raise MismatchError("\n".join(errors))

    return apply
