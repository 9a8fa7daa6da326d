"""What training has frozen, unfrozen or put in another mode since ``fit`` began.

Only changes count as state. What the script sets at a launch stays its own choice.
"""

from __future__ import annotations

from torch import nn

from asyncckpt.integrations.interface import unwrapped_key

_OF_MODULES = ("training", "track_running_stats")


class Flags:
    def __init__(self, root: nn.Module) -> None:
        # Pruning renames a weight, perhaps only after the saved run had begun.
        masks = (name for name, _ in root.named_buffers() if name.endswith("_mask"))
        unpruned = {f"{mask[:-5]}_orig": mask[:-5] for mask in masks}
        weights = root.named_parameters()
        found: list[tuple[str, object, str]] = [
            *((unpruned.get(name, name), p, "requires_grad") for name, p in weights),
            *(
                (name, module, flag)
                for name, module in root.named_modules()
                for flag in _OF_MODULES
                if flag in vars(module)
            ),
        ]
        # An earlier fit may have set these before this one began.
        self._loaded: set[str] = set()
        self._at_start = [
            (unwrapped_key(f"{name}.{flag}"), obj, flag, getattr(obj, flag))
            for name, obj, flag in found
        ]

    def state_dict(self) -> dict[str, bool]:
        return {
            name: now
            for name, obj, flag, before in self._at_start
            if (now := getattr(obj, flag)) != before or name in self._loaded
        }

    def load_state_dict(self, changed: dict[str, bool]) -> None:
        self._loaded = set(changed)
        for name, obj, flag, before in self._at_start:
            if getattr(obj, flag) != (wanted := changed.get(name, before)):
                setattr(obj, flag, wanted)
