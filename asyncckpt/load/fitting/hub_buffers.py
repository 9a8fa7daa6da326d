"""What ``to_empty`` takes from a model, and no checkpoint gives back.

A buffer that is not persistent, such as the rotary frequencies, is in no file.
``from_pretrained`` computes it from the config, and ties the weights again.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from copy import deepcopy
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from asyncckpt.errors import MismatchError, UnsupportedStateError, format_truncated
from asyncckpt.load.fitting.hub_models import HubModel
from asyncckpt.log import logger
from asyncckpt.state.describe_original import class_of


def is_empty(found: HubModel, key: str) -> bool:
    """Whether nothing has written to a weight since it left the meta device."""
    param = found.params[key]
    return found.was_built_on_meta and not (param.live._version or param.data._version)


def refuse_broken_ties(found: HubModel, present: Collection[str]) -> None:
    for one, other in _broken_ties(found) if found.was_built_on_meta else ():
        if (one in present) != (other in present):
            raise MismatchError(f"{_tie_again(one, other)} Nothing was changed.")


def tie_notes(found: HubModel) -> list[str]:
    """Where a file has both tensors, the load is right, but training will part them."""
    return [_tie_again(*pair) for pair in _broken_ties(found)][:1]


def _broken_ties(found: HubModel) -> Iterator[tuple[str, str]]:
    tied = vars(found.model).get("all_tied_weights_keys") or {}
    keys = found.base_keys() if tied else {}
    for target, source in tied.items():
        if target in keys and source in keys:
            pair = keys[target][0], keys[source][0]
            params = (found.params[key] for key in pair)
            if len({id(param.stored_as or param) for param in params}) == 2:
                yield pair


def _tie_again(one: str, other: str) -> str:
    return (
        f"The config ties {one} to {other}, but here they are apart, as to_empty "
        "leaves them. Call model.tie_weights() after to_empty, and before you make "
        "the optimizer."
    )


def refills(found: HubModel, notes: list[str]) -> list[tuple[Tensor, Tensor]]:
    """Return the buffers that have empty storage, each with its value.

    Empty storage cannot be told from a value that the program chose in every case. So
    a buffer is filled only on evidence, and any other difference gets a note.
    """
    live = {
        found.own_name(prefix + name): buffer
        for prefix, module in found.modules.items()
        for name, buffer in _unsaved_buffers(module)
        if prefix.startswith(found.prefix) and type(buffer) in (Tensor, nn.Parameter)
    }
    if on_meta := [name for name, buffer in live.items() if buffer.is_meta]:
        raise UnsupportedStateError(
            f"{format_truncated(on_meta, 3)} is on the meta device. Give the model "
            "storage with model.to_empty(device=...), and then load."
        )
    if not live or not (found.is_transformers or found.is_diffusers):
        return []
    values = {
        name: value
        for name, value in _fresh_buffers(found).items()
        if name in live and value.shape == live[name].shape
    }
    held = {name: live[name].detach().cpu() for name in values}
    wrong = [name for name in values if not _is_close(held[name], values[name])]
    is_intact = any(value.any() for n, value in values.items() if n not in wrong)
    unwritten = [n for n in live if found.was_built_on_meta and not live[n]._version]
    if any(_is_garbage(held[name], values[name], is_intact) for name in wrong):
        empty = [name for name in live if name in values or not live[name]._version]
    else:
        empty = unwritten if not is_intact or {*wrong} & {*unwritten} else []
    if unknown := [name for name in empty if name not in values]:
        raise UnsupportedStateError(
            f"{format_truncated(unknown, 3)} has empty storage and is in no "
            "checkpoint, and the model's _init_weights does not compute it. Fill it in "
            "place after to_empty, and then load."
        )
    if kept := [name for name in wrong if name not in empty and values[name].any()]:
        notes.append(
            f"{format_truncated(kept, 3)} is in no checkpoint, and differs from what "
            "the config gives. It was left as it is. If it is empty storage from "
            "to_empty, the model computes wrongly: build it in torch.device('meta')."
        )
    return [(live[name], values[name]) for name in empty]


def _unsaved_buffers(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name in sorted(module._non_persistent_buffers_set):
        if (buffer := module._buffers.get(name)) is not None and buffer.numel():
            yield name, buffer


def _is_close(held: Tensor, value: Tensor) -> bool:
    """The program may have cast it to bfloat16 and back."""
    value = value.to(held.dtype)
    if torch.equal(held, value) or not held.is_floating_point():
        return torch.equal(held, value)
    return torch.allclose(held.float(), value.float(), 2**-7, 0, equal_nan=True)


def _is_garbage(held: Tensor, value: Tensor, is_intact: bool) -> bool:
    """Whether it holds what no program would have chosen in place of ``value``."""
    if not held.any():  # Fresh pages are zeros, but then they are in every buffer.
        return not is_intact
    if not value.any() or held.is_complex():  # Such a buffer is a cache or a counter.
        return False
    held, value = held.double(), value.double()
    sizes, usual = held.abs()[held != 0], value.abs()[value != 0]
    return bool(
        held.isnan().any()
        or sizes.max() > usual.max() * 2**24
        or sizes.min() < usual.min() / 2**40
        or (value.min() > 0 and held.min() < 0)
    )


def _fresh_buffers(found: HubModel) -> dict[str, Tensor]:
    """Compute them in a second model, whose weights stay on the meta device."""
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
            build = _from_transformers if found.is_transformers else _from_diffusers
            return build(found.model)
    except Exception:
        # The class may need more than a config. The caller refuses if that matters.
        logger.debug("Could not build a second model for its buffers.", exc_info=True)
        return {}


def _from_transformers(model: Any) -> dict[str, Tensor]:
    initialization = import_module("transformers.initialization")
    with (
        torch.device("meta"),
        initialization.meta_device_safe_creation_ops(),
        # Under ZeRO-3, a model's parts would be built in zero.Init, with collectives.
        import_module("transformers.modeling_utils").set_zero3_state(),
    ):
        twin = class_of(model)(deepcopy(model.config))
    for tensor in twin.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True
    empty = {}
    for prefix, module in twin.named_modules():
        for name, buffer in _unsaved_buffers(module):
            module._buffers[name] = torch.empty_like(buffer, device="cpu")
            empty[f"{prefix}.{name}".lstrip(".")] = module._buffers[name]
    twin.initialize_weights()
    filled = {name: twin.get_buffer(name) for name in empty}
    return {n: b for n, b in filled.items() if b._version or b is not empty[n]}


def _from_diffusers(model: Any) -> dict[str, Tensor]:
    with import_module("accelerate").init_empty_weights(include_buffers=False):
        twin = model.from_config(model.config)
    return dict(twin.named_buffers(remove_duplicate=False))
