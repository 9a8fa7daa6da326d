"""Matches an optimizer's parameters and groups to the saved ones, by name."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from asyncckpt.errors import DamagedCheckpointError, format_truncated
from asyncckpt.state.restore.context import Context
from asyncckpt.state.restore.optimizer_parts import JoinedOptimizer, names_of
from asyncckpt.strategies.layout import Param
from asyncckpt.strategies.optimizers import OptimizerView

# These choose a kernel for this machine, and say nothing about the run.
KERNEL_OPTIONS = ("foreach", "fused", "capturable", "differentiable")
# In a group of experts, DeepSpeed says with these which ranks hold them.
_LAYOUT_OPTIONS = ("moe", "name")
# The lists in torch's schedulers that have an entry for each group.
_PER_GROUP = (
    "base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs",
    "base_momentums", "max_momentums",
)  # fmt: skip


class Groups:
    def __init__(
        self, context: Context, view: OptimizerView, joined: JoinedOptimizer
    ) -> None:
        self._context, self._name, self._view = context, view.name, view
        saved = joined.value.groups
        self.numbers = {
            p: n for n, g in reversed([*enumerate(saved)]) for p in g.params
        }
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
        self.is_regrouped = bool(saved) and self._sources != [
            [n] for n in range(len(saved))
        ]
        if saved:
            context.group_sources[id(view.inner)] = [
                joined.sources[(sources or [min(index, len(saved) - 1)])[0]]
                for index, sources in enumerate(self._sources)
            ]

    def saved_name(self, param: Param) -> str | None:
        """What the saved optimizer called ``param``. A tied one has several names."""
        if param.name in self.numbers:
            return param.name
        names = names_of(self._context, param)
        return next((name for name in names if name in self.numbers), None)

    def options(
        self, saved: list[dict[str, Any]], same_class: bool
    ) -> list[dict[str, Any]]:
        """For each live group, the options on which its saved groups agree."""
        if not all(isinstance(options, dict) for options in saved):
            raise DamagedCheckpointError(f"the groups of {self._name} are malformed")
        keep = (
            KERNEL_OPTIONS
            if same_class
            else (*KERNEL_OPTIONS, "decoupled_weight_decay")
        )
        found = []
        for index, sources in enumerate(self._sources):
            first, *others = [saved[number] for number in sources] or [{}]
            options = {k: v for k, v in first.items() if k not in (*keep, "params")}
            live = self._view.inner.param_groups[index]
            if any("moe" in group for group in (live, first, *others)):
                options = {k: v for k, v in options.items() if k not in _LAYOUT_OPTIONS}
            if unequal := [
                key for key, value in options.items()
                if any(repr(other.get(key)) != repr(value) for other in others)
            ]:  # fmt: skip
                self._context.notes.append(
                    f"Group {index} of {self._name} joins saved groups that differ in "
                    f"{format_truncated(unequal)}. It keeps the value that this "
                    "program gave it."
                )
            found.append({k: v for k, v in options.items() if k not in unequal})
        self._note_splits(found)
        return found

    def for_each(self, saved: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """For each live group, the entry of its first saved group."""
        firsts = (sources[0] if sources else len(saved) for sources in self._sources)
        return [saved[first] if first < len(saved) else {} for first in firsts]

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
                    f"run, so both now have its {format_truncated(lost)}."
                )


class OptionSetter:
    """Gives groups their saved options, with care for those that are tensors.

    A live tensor is filled in place, since a compiled step or a CUDA graph may have it.
    Groups that share one here, but not in the saved run, get one each.
    """

    def __init__(self, context: Context, name: str, keeps_forms: bool) -> None:
        """If ``keeps_forms``, a tensor here stays one, and a float stays a float."""
        self._filled, self._name = context.filled_options, name
        self._keeps_forms = keeps_forms
        self._given: dict[int, Tensor] = {}  # by id of the saved tensor

    def set(self, group: dict[str, Any], options: dict[str, Any]) -> None:
        for key, value in options.items():
            live = group.get(key)
            is_tensor = isinstance(value, Tensor) and value.numel() == 1
            keeps_form = self._keeps_forms or group.get("capturable")
            if not keeps_form and id(value) in self._given:
                group[key] = self._given[id(value)]
            elif (
                isinstance(live, Tensor)
                and live.numel() == 1
                and (is_tensor or (keeps_form and value is not None))
            ):
                group[key] = self._fill(live, value)
                if is_tensor:
                    self._given[id(value)] = group[key]
            elif keeps_form and is_tensor and isinstance(live, float):
                group[key] = value.item()
            else:
                group[key] = value

    def _fill(self, live: Tensor, value: Any) -> Tensor:
        name, first = self._filled.setdefault(id(live), (self._name, value))
        was_shared = first is value or (
            # Only within one optimizer does the checkpoint show whether two tensors
            # were the same.
            (name != self._name or not isinstance(value, Tensor))
            and bool(first == value)
        )
        return (live if was_shared else live.clone()).fill_(float(value))


def regroup_scheduler(state: Any, sources: list[tuple[Any, int, int]]) -> None:
    """Give each live group the entries of the saved group that it stands for.

    For each, ``sources`` has a scheduler's state, the group's number, and the total.
    """
    if not all(isinstance(each, dict) for each in (state, *(s[0] for s in sources))):
        return
    for key in _PER_GROUP:
        if all(
            isinstance(saved.get(key), list) and len(saved[key]) == total
            for saved, _, total in sources
        ):
            state[key] = [saved[key][number] for saved, number, _ in sources]
    chained = state.get("_schedulers", ())
    if all(
        len(saved.get("_schedulers", ())) == len(chained) for saved, _, _ in sources
    ):
        for at, inner in enumerate(chained):
            regroup_scheduler(
                inner, [(s["_schedulers"][at], n, t) for s, n, t in sources]
            )
