"""What a module puts in its ``state_dict`` beyond its weights and buffers."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from asyncckpt.log import logger

# Their hooks and overrides rename, tie or gather weights, and add no state.
_FRAMEWORKS = (
    "accelerate.",
    "deepspeed.",
    "lightning",
    "peft.",
    "torch.",
    "transformers.",
    "trl.",
)


def has_extras(cls: type[nn.Module]) -> bool:
    """Whether any module of this class may have some. Hooks can add them to others."""
    return (
        cls.get_extra_state is not nn.Module.get_extra_state
        or cls._save_to_state_dict is not nn.Module._save_to_state_dict
        or _is_users(cls.state_dict)
    )


def any_users(hooks: dict[int, Any]) -> bool:
    return any(map(_is_users, hooks.values()))


def extras_of(module: nn.Module) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    module._save_to_state_dict(entries, "", True)
    own = {
        key: value
        for key, value in entries.items()
        if key not in module._parameters and key not in module._buffers
    }
    return own | _added(module) if _adds_entries(module) else own


def load_extras(module: nn.Module, saved: dict[str, Any]) -> list[str]:
    """Give ``module`` what ``extras_of`` returned. Returns what went wrong."""
    errors: list[str] = []
    if _adds_entries(module):
        # With the live weights, since a hook may hand out rounded copies of them.
        state, plain = module.state_dict(), _plain(module)
        state.update({key: plain[key] for key in state.keys() & plain.keys()} | saved)
        module.load_state_dict(state, strict=False)
    elif saved.keys() == {"_extra_state"}:
        module.set_extra_state(saved["_extra_state"])
        return errors
    else:
        metadata = {"version": module._version}
        module._load_from_state_dict(dict(saved), "", metadata, False, [], [], errors)
    return errors + _fill_ignored(module, saved)


def _is_users(function: Any) -> bool:
    function = getattr(function, "func", function)  # inside a `partial`
    return not (getattr(function, "__module__", "") or "").startswith(_FRAMEWORKS)


def _adds_entries(module: nn.Module) -> bool:
    """Whether a user's code has a say in its ``state_dict``, and we may call that."""
    if not (any_users(module._state_dict_hooks) or _is_users(type(module).state_dict)):
        return False
    if any("_is_fsdp_managed_module" in vars(m) for m in module.modules()) or any(
        hasattr(p, "placements") or hasattr(p, "ds_tensor") for p in module.parameters()
    ):
        _warn_once(type(module).__name__)  # its state_dict might gather
        return False
    return True


@cache
def _warn_once(name: str) -> None:
    logger.warning(
        "%s overrides state_dict or has a hook on it, which is not called on a sharded "
        "module. Its weights and buffers are saved. If it adds other state, move that "
        "to a buffer or to get_extra_state.",
        name,
    )


def _plain(module: nn.Module) -> dict[str, Any]:
    """The ``state_dict`` as it would be with no hook or override."""
    entries: dict[str, Any] = {}
    for name, inner in module.named_modules(remove_duplicate=False):
        inner._save_to_state_dict(entries, name and f"{name}.", True)
    return entries


def _added(module: nn.Module) -> dict[str, Any]:
    """A weight under another name is no addition."""
    plain = _plain(module)
    held = {_memory(value) for value in plain.values()} - {None}
    return {
        key: value
        for key, value in module.state_dict().items()
        if key not in plain and _memory(value) not in held
    }


def _memory(value: object) -> int | None:
    if isinstance(value, Tensor) and value.layout is torch.strided and value.numel():
        return value.untyped_storage().data_ptr()
    return None


def _fill_ignored(module: nn.Module, saved: dict[str, Any]) -> list[str]:
    """bitsandbytes' 4-bit layers write their scales, but do not read them back."""

    def unequal() -> dict[str, Tensor]:
        return {
            key: live
            for key, live in extras_of(module).items()
            if key != "_extra_state"
            and type(live) is Tensor
            and isinstance(saved.get(key), Tensor)
            and not _same(live, saved[key])
        }

    for key, live in unequal().items():
        if live.shape == saved[key].shape:
            live.copy_(saved[key])
    return [f"{key} does not take its saved value" for key in unequal()]


def _same(live: Tensor, saved: Tensor) -> bool:
    saved = saved.to(live)
    return live.shape == saved.shape and bool(
        ((live == saved) | ((live != live) & (saved != saved))).all()  # NaN is NaN
    )
