"""Gives schedulers, scalers, counters and users' objects their saved ``state_dict``."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from asyncckpt import rng
from asyncckpt.data import stateful_loaders
from asyncckpt.errors import format_truncated
from asyncckpt.format.pieces import Component, Kind
from asyncckpt.format.values import TensorRef
from asyncckpt.load.fitting.fit import Fit
from asyncckpt.load.fitting.overlay import overlaid, unlike_scheduler
from asyncckpt.load.fitting.wrappers import ObjectFit
from asyncckpt.load.sources.builder import ValuePacker
from asyncckpt.state.launch import is_scheduler
from asyncckpt.state.sources import Member


def fit_object(fit: Fit, member: Member) -> None:
    name, obj, pace = member.name, member.obj, member.pace
    kinds: dict[TensorRef, Kind] = {}
    if member.kind == "counters":
        state = _counters(fit, member)
    elif member.kind == "scaler":
        state = _scaler(fit, member)
    elif member.kind == "scheduler" or is_scheduler(obj):
        state = _scheduler(fit, member)
        pace = _pace(fit, state) or pace
    else:
        wrapper = ObjectFit(fit, member, _live_state(fit, obj))
        state, kinds = wrapper.state(), wrapper.kinds
    if state is None or not fit.is_readable(name, state):
        return
    packer = ValuePacker(fit.listing, name, lambda t: kinds.get(t, "value"), ties=False)
    cls = type(obj).__name__
    packed: dict[str, Any] = {"value": packer.node(state), "type": cls}
    if is_scheduler(obj) and (view := fit.job.optimizer_of(obj)):
        packed["optimizer"] = view.part
    fit.listing.add_value(
        name, Component(member.kind, cls, pace=pace), packer, **packed
    )


def _live_state(fit: Fit, obj: Any) -> Any:
    """Return None if it has no state yet. A loader's would start its workers."""
    with suppress(Exception), rng.unchanged(fit.job.device):
        return None if stateful_loaders.is_loader(obj) else obj.state_dict()
    return None


def _scheduler(fit: Fit, member: Member) -> Any:
    name, live = member.name, _live_state(fit, member.obj)
    found = fit.choose(name, "scheduler", part=member.part)
    if found is None and member.kind == "object":  # such as one of timm's
        return ObjectFit(fit, member, live).state()
    if found is None:
        return None
    state = overlaid(live, found.value)
    if keys := unlike_scheduler(live, state):
        fit.refuse(
            name,
            "Types differ",
            f"{name} is a {type(member.obj).__name__} here, and the saved one is of "
            f"another class: they differ in having {format_truncated(keys)}",
        )
        return None
    return state


def _pace(fit: Fit, state: Any) -> int | None:
    """Tell from its count whether accelerate stepped it once for each process."""
    manifest = fit.saved.manifest
    count = state.get("last_epoch") if isinstance(state, dict) else None
    paces = (1, manifest.world_size) if manifest.step else ()
    # Where the step tells nothing, accelerate's default is the likeliest.
    has_moved = manifest.world_size != len(fit.job.layout.ranks)
    usual = has_moved and fit.is_save_state
    fitting = (pace for pace in paces if count == pace * manifest.step)
    return next(fitting, manifest.world_size if usual else None)


def _scaler(fit: Fit, member: Member) -> Any:
    if found := fit.choose(member.name, "scaler"):
        return found.value
    loss_scale = _saved_counters(fit, "deepspeed").get("loss_scale")
    if not (isinstance(loss_scale, dict) and member.obj.is_enabled()):
        return None
    state = member.obj.state_dict()
    with suppress(KeyError, TypeError, ValueError):
        clean = int(loss_scale["cur_iter"]) - int(loss_scale["last_overflow_iter"]) - 1
        tracker = max(clean, 0) % state["growth_interval"]
        return state | {
            "scale": float(loss_scale["cur_scale"]),
            "_growth_tracker": tracker,
        }
    return None


def _counters(fit: Fit, member: Member) -> Any:
    live = member.obj.state_dict()
    saved = _saved_counters(fit, "deepspeed" if member.engine else "accelerator")
    if saved and member.engine:
        return saved
    if type(step := saved.get("step")) is int:
        # No gradients were saved, so the next update must get all its micro-batches.
        return live | {"step": step - step % live["accumulation"]}
    if not (member.engine and any(each.kind == "optimizer" for each in fit.found)):
        return None
    state: dict[str, Any] = {"updates": fit.saved.manifest.step}
    found = "loss_scale" in live and fit.choose(member.name, "scaler")
    with suppress(KeyError, TypeError, ValueError):
        if found:
            step, clean = state["updates"], int(found.value["_growth_tracker"])
            state["loss_scale"] = {
                "cur_scale": float(found.value["scale"]),
                "cur_iter": step,
                "last_overflow_iter": step - clean - 1,
            }
    return state


def _saved_counters(fit: Fit, name: str) -> dict[str, Any]:
    found = (f.value for f in fit.found if (f.name, f.kind) == (name, "counters"))
    return next((value for value in found if isinstance(value, dict)), {})
