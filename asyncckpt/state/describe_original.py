"""Records what transformers' ``save_pretrained`` does to a model's names and shapes.

transformers' own code runs, on tensors without elements. So the record follows the
installed version, and whatever does more than move elements is refused.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from torch.distributed.fsdp import FSDPModule

from asyncckpt import strategies
from asyncckpt.errors import format_truncated
from asyncckpt.format.conversion import Step, Weight, shape_of, weights_in
from asyncckpt.format.description import Original
from asyncckpt.format.regions import Shape
from asyncckpt.state.describe_trace import (
    Traced,
    UntraceableError,
    as_series,
    traced,
)

# A trace takes time for each expert, so a mere change of the config must not repeat it.
_known: WeakKeyDictionary[nn.Module, tuple[object, Original]] = WeakKeyDictionary()


def original_format(
    model: Any, shapes: Mapping[str, Shape], renamed: Mapping[str, str]
) -> Original:
    """``renamed`` has the names of an ordinary export, which are not recorded twice."""
    facts = shapes, renamed, repr(getattr(model, "_weight_conversions", None))
    known = _known.get(model)
    if known is None or known[0] != facts:
        try:
            original = _recorded(model, shapes, renamed)
        except UntraceableError as error:
            original = Original(obstacle=f"transformers' conversion {error}")
        except Exception as error:
            original = Original(
                obstacle=f"transformers' conversion raised {type(error).__name__}"
            )
        known = _known[model] = facts, original
    return known[1]


def class_of(model: Any) -> type:
    """Return the model's own class, and not the subclass that ``fully_shard`` made."""
    return next(cls for cls in type(model).__mro__ if not issubclass(cls, FSDPModule))


def unsharded(model: Any) -> Any:
    """Return a stand-in whose modules have the classes and names that they began with.

    transformers looks its conversions up by those, and finds none for FSDP's classes.
    """
    twin = _with_own_class(model)
    twin.__dict__["named_modules"] = lambda *_, **__: _named_modules(model, "")
    return twin


def _with_own_class(module: nn.Module) -> Any:
    twin: Any = object.__new__(class_of(module))
    twin.__dict__.update(module.__dict__)
    return twin


def _named_modules(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    module = strategies.unwrap(module)
    yield name, _with_own_class(module) if isinstance(module, FSDPModule) else module
    for key, child in module.named_children():
        yield from _named_modules(child, f"{name}.{key}" if name else key)


def _recorded(
    model: Any, shapes: Mapping[str, Shape], renamed: Mapping[str, str]
) -> Original:
    if _quantizer_writes_weights(model):
        return Original(obstacle="its quantizer computes the tensors that it saves")
    try:
        loading = import_module("transformers.core_model_loading")
    except ImportError:
        if getattr(model, "_checkpoint_conversion_mapping", None):
            return Original(obstacle="transformers 4 renames its weights")
        return Original()
    state = {name: traced(Weight(name, shape), shape) for name, shape in shapes.items()}
    twin = unsharded(model)
    twin.__dict__["get_parameter"] = dict(state).__getitem__  # for the whole shape
    written = loading.revert_weight_conversion(twin, state)
    names: dict[str, str] = {}
    others: list[tuple[str, Step]] = []
    for name, tensor in written.items():
        if not isinstance(tensor, Traced):
            raise UntraceableError(f"computes {name}")
        if isinstance(step := tensor.step, Weight) and step.name not in names:
            names[step.name] = name
        else:
            others.append((name, step))
    converted = dict(as_series(others))
    used = {w.name for series in converted.values() for w in weights_in(series.first)}
    if lost := [name for name in shapes if name not in names and name not in used]:
        raise UntraceableError(f"leaves out {format_truncated(lost, 3)}")
    if twice := sorted(used & names.keys()):
        raise UntraceableError(f"writes {format_truncated(twice, 3)} twice")
    for series in converted.values():
        shape_of(series.first)
    return Original(
        {name: new for name, new in names.items() if new != renamed.get(name, name)},
        converted,
        has_rules=written is not state and vars(model).get("_weight_conversions") != [],
    )


def _quantizer_writes_weights(model: Any) -> bool:
    classes = type(getattr(model, "hf_quantizer", None)).__mro__
    return sum("get_state_dict_and_metadata" in vars(cls) for cls in classes) > 1
