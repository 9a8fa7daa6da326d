"""Finds the transformers or diffusers models in a live model, and their own names."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from asyncckpt.state.describe_hub import active_adapters
from asyncckpt.state.describe_original import unsharded
from asyncckpt.state.models import ModelView
from asyncckpt.strategies.layout import Param

PEFT_PREFIX = "base_model.model."
# The attributes in which PEFT's layers keep the module that they replaced.
_REPLACED = ("base_layer", "original_module", "token_adapter")


@dataclass
class HubModel:
    """A model of the Hub's libraries, with the PEFT wrapper around it if it has one."""

    model: Any  # a stand-in without wrappers
    outer: str  # what the live keys of the PEFT wrapper, or else of this, begin with
    prefix: str  # what the live keys of ``model`` begin with
    params: dict[str, Param]  # by live key
    modules: dict[str, nn.Module]  # by what their live keys begin with
    peft: Any = None  # the module that has the adapters' configs
    replaced: set[str] = field(default_factory=set)  # prefixes, as in ``modules``
    # By live key, the adapter that it belongs to, and the prefix of the dict it is in.
    adapter_keys: dict[str, tuple[str, str]] = field(default_factory=dict)

    @property
    def is_transformers(self) -> bool:
        return _is(self.model, "transformers.modeling_utils", "PreTrainedModel")

    @property
    def is_diffusers(self) -> bool:
        return _is(self.model, "diffusers.models.modeling_utils", "ModelMixin")

    @property
    def was_built_on_meta(self) -> bool:
        """transformers marks each model whose tensors it has given values."""
        return self.is_transformers and not vars(self.model).get("_is_hf_initialized")

    @property
    def active(self) -> list[str]:
        # transformers knows nothing of the adapters that PEFT injected by itself.
        is_known = not self.is_transformers or self.prefix != self.outer
        is_known |= bool(vars(self.model).get("_hf_peft_config_loaded"))
        adapters = active_adapters(self.peft) if self.peft and is_known else []
        return adapters or list(getattr(self.peft, "peft_config", ()))

    def own_name(self, key: str) -> str:
        """Return what the model called a live key before it was given adapters."""
        if not self.replaced:
            return key.removeprefix(self.prefix)
        path, kept = self.prefix, []
        for part in key.removeprefix(self.prefix).split("."):
            path += f"{part}."
            if path not in self.replaced:
                kept.append(part)
        return ".".join(kept)

    def base_keys(self) -> dict[str, list[str]]:
        """Return the live keys that are no adapter's, by the model's own names."""
        keys = defaultdict(list)
        for key in self.params:
            if key.startswith(self.prefix) and key not in self.adapter_keys:
                keys[self.own_name(key)].append(key)
        return dict(keys)


def live_params(view: ModelView) -> dict[str, Param]:
    start = f"{view.name}/"
    return {
        name[len(start) :]: param
        for param in (*view.weights, *view.buffers)
        for name in (param.name, *param.aliases)
        if name.startswith(start)
    }


def hub_models(view: ModelView) -> Iterator[HubModel]:
    """Yield the outermost ones. The program's own module may hold several."""
    if not any(map(_is_hubs, view.root.modules())):
        return
    named = unsharded(view.root).named_modules()
    modules = {f"{name}." if name else "": module for name, module in named}
    params, outer = live_params(view), None
    for prefix, module in modules.items():
        if (outer is None or not prefix.startswith(outer)) and _is_hubs(module):
            outer = prefix
            yield _hub_model(outer, _under(params, outer), _under(modules, outer))


def _hub_model(
    outer: str, params: dict[str, Param], modules: dict[str, Any]
) -> HubModel:
    root, prefix = modules[outer], outer
    if _is(root, "peft.peft_model", "PeftModel"):
        is_prompt = root.active_peft_config.is_prompt_learning
        prefix += "base_model." if is_prompt else PEFT_PREFIX
    found = HubModel(unsharded(modules[prefix]), outer, prefix, params, modules)
    if configs := getattr(root, "peft_config", None):
        found.peft = root
        _find_adapters(found, configs)
    return found


def _find_adapters(found: HubModel, configs: dict[str, Any]) -> None:
    holders: set[str] = set()
    for prefix, module in found.modules.items():
        if any(cls.__module__.startswith("peft.") for cls in type(module).__mro__):
            found.replaced.update(prefix + name + "." for name in _REPLACED)
            holders.update(
                f"{prefix}{name}."
                for name, child in module._modules.items()
                if type(child).__name__.endswith("Dict") and name not in _REPLACED
            )
    for key in found.params:
        path = ""
        for part in key.split("."):
            if path in holders and part in configs:
                found.adapter_keys[key] = part, path
                break
            path += f"{part}."


def _under(by_key: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {key: value for key, value in by_key.items() if key.startswith(prefix)}


def _is_hubs(module: nn.Module) -> bool:
    return (
        _is(module, "transformers.modeling_utils", "PreTrainedModel")
        or _is(module, "peft.peft_model", "PeftModel")
        or _is(module, "diffusers.models.modeling_utils", "ModelMixin")
        or isinstance(vars(module).get("peft_config"), dict)
    )


def _is(model: nn.Module, module: str, name: str) -> bool:
    return isinstance(model, getattr(sys.modules.get(module), name, ()))
