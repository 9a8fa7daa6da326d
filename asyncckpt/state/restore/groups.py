"""Matches an optimizer's parameters and groups to the saved ones, by name."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from asyncckpt.errors import some
from asyncckpt.state.optimizers import OptimizerView, SavedGroup
from asyncckpt.state.params import Param
from asyncckpt.state.restore.context import Context

# These choose a kernel for this machine, and say nothing about the run.
_KERNEL_OPTIONS = ("foreach", "fused", "capturable", "differentiable")
# The lists in torch's schedulers that have an entry for each group.
_PER_GROUP = (
    "base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs",
    "base_momentums", "max_momentums",
)  # fmt: skip


class Groups:
    def __init__(
        self, context: Context, name: str, view: OptimizerView, saved: list[SavedGroup]
    ) -> None:
        self._context, self._name, self._view = context, name, view
        self.numbers = {p: n for n, group in enumerate(saved) for p in group.params}
        # For each live group, the saved ones that its parameters were in.
        self._sources: list[list[int]] = [[] for _ in view.inner.param_groups]
        for slot, holder in zip(view.slots, view.holders, strict=True):
            sources = self._sources[slot.group]
            for param, _ in holder.members:
                number = self.numbers.get(self.saved_name(param) or "")
                if number is not None and number not in sources:
                    sources.append(number)
        for index, names in enumerate(view.group_names()):
            if not names and index < len(saved) and not saved[index].params:
                self._sources[index].append(index)
        if saved and self._sources != [[n] for n in range(len(saved))]:
            firsts = [
                (s or [min(i, len(saved) - 1)])[0] for i, s in enumerate(self._sources)
            ]
            context.regrouped[id(view.inner)] = firsts, len(saved)

    def saved_name(self, param: Param) -> str | None:
        """What the saved optimizer called ``param``. A tied one has several names."""
        if param.name in self.numbers:
            return param.name
        names = list(param.aliases)
        stored = self._context.find(param.name)
        if stored and param.stored_as is None:
            names += [stored.name, *stored.aliases]
        return next((name for name in names if name in self.numbers), None)

    def options(
        self, saved: list[dict[str, Any]], same_class: bool
    ) -> list[dict[str, Any]]:
        """For each live group, the options on which its saved groups agree."""
        keep = (
            _KERNEL_OPTIONS
            if same_class
            else (*_KERNEL_OPTIONS, "decoupled_weight_decay")
        )
        found = []
        for index, sources in enumerate(self._sources):
            first, *others = [saved[number] for number in sources] or [{}]
            options = {k: v for k, v in first.items() if k not in (*keep, "params")}
            if unequal := [
                key for key, value in options.items()
                if any(repr(other.get(key)) != repr(value) for other in others)
            ]:  # fmt: skip
                self._context.notes.append(
                    f"Group {index} of {self._name} joins saved groups that differ in "
                    f"{some(unequal)}. It keeps the value that this program gave it."
                )
            found.append({k: v for k, v in options.items() if k not in unequal})
        self._note_splits(found)
        return found

    def _note_splits(self, options: list[dict[str, Any]]) -> None:
        live, first = self._view.inner.param_groups, dict[int, int]()
        for index, sources in enumerate(self._sources):
            other = first.setdefault(sources[0], index) if len(sources) == 1 else index
            if lost := [
                key
                for key in options[index]
                if repr(live[index].get(key)) != repr(live[other].get(key))
            ]:
                self._context.notes.append(
                    f"Groups {other} and {index} of {self._name} were one in the saved "
                    f"run, so both now have its {some(lost)}."
                )


def set_options(group: dict[str, Any], options: dict[str, Any]) -> None:
    for key, value in options.items():
        live = group.get(key)
        if isinstance(live, Tensor) and live.numel() == 1 and value is not None:
            # A compiled step or a CUDA graph has this very tensor.
            live.fill_(value.item() if isinstance(value, Tensor) else value)
        elif (
            isinstance(live, float) and isinstance(value, Tensor) and value.numel() == 1
        ):
            group[key] = value.item()
        else:
            group[key] = value


def regroup_scheduler(state: Any, numbers: list[int], saved_count: int) -> None:
    """Give each live group the entries of the saved group that it stands for."""
    if not isinstance(state, dict):
        return
    for key in _PER_GROUP:
        if isinstance(state.get(key), list) and len(state[key]) == saved_count:
            state[key] = [state[key][number] for number in numbers]
    for inner in state.get("_schedulers", ()):
        regroup_scheduler(inner, numbers, saved_count)
