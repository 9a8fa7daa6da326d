"""Runs the conversions of ``from_pretrained`` on tensors without elements.

This module and ``hub_buffers`` hold all of the private names of transformers and
diffusers that a load needs.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

from asyncckpt.errors import MismatchError, UnsupportedStateError, format_truncated
from asyncckpt.format.conversion import Step, Weight, shape_of, weights_in
from asyncckpt.format.regions import Shape
from asyncckpt.load.fitting.hub_models import HubModel
from asyncckpt.state.describe_trace import Traced, UntraceableError, traced

_REMEDY = "Load it with from_pretrained instead."


@dataclass
class Destinations:
    """Where saved tensors go. The names are the model's own."""

    steps: dict[str, Step] = field(default_factory=dict)
    unplaced: dict[str, str] = field(default_factory=dict)  # each with its new name

    def add(self, name: str, weight: Weight, wanted: Mapping[str, Shape]) -> None:
        if name not in wanted or name in self.steps:
            self.unplaced[weight.name] = name
        else:
            self.steps[name] = weight


def place(
    found: HubModel,
    saved: Mapping[str, Weight],
    wanted: Mapping[str, Shape],
    *,
    is_original: bool,
    renames_only: bool = False,
) -> Destinations:
    """Find what each of the ``wanted`` tensors is made of.

    Some conversions change a tensor and keep its name, so a state_dict that was saved
    from memory must not pass through them. It is known by fitting as well without.
    """
    if not _has_conversions(found):
        return _renamed_by_diffusers(found, saved, wanted)
    model, mapping = found.model, import_module("transformers.conversion_mapping")
    rules = mapping.get_model_conversion_mapping(model)
    if renames_only:
        rules = [rule for rule in rules if not hasattr(rule, "operations")]
    plain, _ = _renamed(model, [], saved, wanted)
    without = _score(plain, wanted)
    if not is_original and without[0] in (len(saved), len(wanted)):
        return plain
    placed, groups = _renamed(model, rules, saved, wanted)
    for name, (converter, sources) in groups.items():
        placed.steps |= _converted(found, name, converter, sources, wanted)
    if (score := _score(placed, wanted)) == without:
        return placed if is_original and _keeps_names(rules, plain) else plain
    return placed if score > without else plain


def ignored(
    found: HubModel, missing: Collection[str], unexpected: Collection[str]
) -> tuple[set[str], set[str]]:
    """Return those of these names that ``from_pretrained`` would not report."""
    model = found.model
    kept = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
    if _has_conversions(found):
        model._adjust_missing_and_unexpected_keys(kept)
    elif found.is_diffusers:
        for pattern in model._keys_to_ignore_on_load_unexpected or ():
            kept.unexpected_keys -= set(filter(re.compile(pattern).search, unexpected))
    return {*missing} - kept.missing_keys, {*unexpected} - kept.unexpected_keys


def _has_conversions(found: HubModel) -> bool:
    return found.is_transformers and bool(find_spec("transformers.core_model_loading"))


def _renamed_by_diffusers(
    found: HubModel, saved: Mapping[str, Weight], wanted: Mapping[str, Shape]
) -> Destinations:
    renamed, placed = dict(saved), Destinations()
    if fix := getattr(found.model, "_fix_state_dict_keys_on_load", None):
        fix(renamed)
    for name, weight in renamed.items():
        placed.add(name, weight, wanted)
    lost = {*saved.values()} - {*renamed.values()}
    placed.unplaced |= {weight.name: weight.name for weight in lost}
    return placed


def _score(placed: Destinations, wanted: Mapping[str, Shape]) -> tuple[int, int]:
    """Count the tensors that fit, and those that have a place at all."""
    steps = placed.steps
    return sum(shape_of(steps[name]) == wanted.get(name) for name in steps), len(steps)


def _keeps_names(rules: list[Any], plain: Destinations) -> bool:
    """Whether ``save_pretrained`` would have written these names as they are."""
    loading = import_module("transformers.core_model_loading")
    undo = [
        rule.reverse_transform()
        for rule in rules
        if isinstance(rule, loading.WeightConverter)
    ]
    return all(loading.apply_converters(name, undo)[0] == name for name in plain.steps)


_Sources = dict[str, list[Weight]]  # by the pattern that they matched


def _renamed(
    model: Any,
    rules: list[Any],
    saved: Mapping[str, Weight],
    wanted: Mapping[str, Shape],
) -> tuple[Destinations, dict[str, tuple[Any, _Sources]]]:
    """Place what is only renamed, and group the rest by the tensor that it becomes."""
    loading = import_module("transformers.core_model_loading")
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {p: each for each in converters for p in each.source_patterns}
    prefix, placed = model.base_model_prefix, Destinations()
    groups: dict[str, tuple[Any, _Sources]] = {}
    for key in sorted(saved, key=loading.dot_natural_key) if rules else saved:
        name, pattern = loading.rename_source_key(
            key, renamings, converters, prefix, wanted
        )
        if name not in wanted and key in wanted:
            name, pattern = loading.rename_source_key(key, [], [], prefix, wanted)
        if pattern is None or name not in wanted:
            placed.add(name, saved[key], wanted)
        else:
            _, sources = groups.setdefault(name, (by_pattern[pattern], {}))
            sources.setdefault(pattern, []).append(saved[key])
    for name in groups.keys() & placed.steps.keys():
        twice = placed.steps.pop(name)
        placed.unplaced |= {weight.name: name for weight in weights_in(twice)}
    return placed, groups


def _converted(
    found: HubModel,
    name: str,
    converter: Any,
    sources: _Sources,
    wanted: Mapping[str, Shape],
) -> dict[str, Step]:
    keys = format_truncated((w.name for ws in sources.values() for w in ws), 3)
    if gaps := [gap for weights in sources.values() for gap in _gaps(weights)]:
        raise MismatchError(
            f"{name} is put together from numbered tensors, and the checkpoint lacks "
            f"{format_truncated(gaps, 3)}. Nothing was changed."
        )
    converter = copy(converter)
    converter.collected_tensors = {
        pattern: [traced(weight, weight.shape) for weight in weights]
        for pattern, weights in sources.items()
    }
    model = copy(found.model)
    # A sharded parameter does not have the whole shape.
    vars(model)["get_parameter"] = lambda n: traced(Weight(n, wanted[n]), wanted[n])
    try:
        made = converter.convert(name, model=model, config=model.config)
        steps = {target: _step_of(tensor) for target, tensor in made.items()}
        is_moved = not all(isinstance(step, Weight) for step in steps.values())
        if is_moved and vars(model).get("hf_quantizer"):
            raise UntraceableError("is for a model that is not quantized")
    except UntraceableError as error:
        operations = ", ".join(type(op).__name__ for op in converter.operations)
        raise UnsupportedStateError(
            f"Cannot make {name} of {keys}: transformers' conversion ({operations}) "
            f"{error}. {_REMEDY}"
        ) from None
    except Exception as error:
        counts = (f"{len(ws)} like {ws[-1].name}" for ws in sources.values())
        raise MismatchError(
            f"Cannot make {name} of what the checkpoint has for it: "
            f"{' and '.join(counts)}. A tensor is missing or has another shape. "
            "Nothing was changed."
        ) from error
    used = {weight.name for step in steps.values() for weight in weights_in(step)}
    if lost := [w.name for ws in sources.values() for w in ws if w.name not in used]:
        raise MismatchError(
            f"{name} could be made of any of {keys}, and transformers would leave out "
            f"{format_truncated(lost, 3)}. Nothing was changed."
        )
    return steps


def _step_of(made: Any) -> Step:
    tensor = made[0] if isinstance(made, list) else made
    if not isinstance(tensor, Traced) or _has_zeros(tensor.step):
        raise UntraceableError("computes its values")
    shape_of(tensor.step)  # which raises if a reshape does not fit
    return tensor.step


def _has_zeros(step: Step) -> bool:
    if isinstance(step, Weight):
        return False
    parts = [step.of] if hasattr(step, "of") else getattr(step, "parts", ())
    return not parts or any(map(_has_zeros, parts))


def _gaps(weights: list[Weight]) -> Iterator[str]:
    """Yield the first name that a numbered series lacks, for each such series.

    transformers joins whichever there are, so a gap would shift those after it.
    """
    if len(weights) < 2:
        return
    names = [re.split(r"(\d+)", weight.name) for weight in weights]
    numbers: dict[tuple[str, str], set[str]] = defaultdict(set)
    for at, column in enumerate(zip(*names, strict=False)):
        if at % 2 and len(set(column)) > 1:
            for parts in names:
                numbers["".join(parts[:at]), "".join(parts[at + 1 :])].add(parts[at])
    for (before, after), seen in numbers.items():
        if absent := {*range(len(seen))} - {int(n[:18]) for n in seen}:
            yield f"{before}{min(absent)}{after}"
