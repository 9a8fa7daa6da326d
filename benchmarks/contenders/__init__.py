"""Each way to checkpoint, behind one interface. Imported by name, when it runs."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from benchmarks.contenders.base import Contender

# By name: its label in tables and plots, and its class.
CONTENDERS = {
    "floor": ("floor", "floors.Floor"),
    "obstore": ("bare obstore", "floors.Obstore"),
    "control": ("control, no saves", "floors.Idle"),
    "asyncckpt": ("asyncckpt", "ours.Ours"),
    "overlap": ("asyncckpt, overlap", "ours.Overlap"),
    "window": ("asyncckpt, window", "ours.Window"),
    "stateful": ("asyncckpt, Stateful", "ours.Wrapped"),
    "baseline": ("asyncckpt, baseline", "ours.Ours"),
    "dcp": ("DCP, default", "dcp.Default"),
    "dcp-tuned": ("DCP, tuned", "dcp.Tuned"),
    "dcp-process": ("DCP, process", "dcp.InProcess"),
    "s3torchconnector": ("s3torchconnector", "dcp.Connector"),
    "torch-checkpointing": (
        "torch-checkpointing",
        "torch_checkpointing.TorchCheckpointing",
    ),
    "torchsnapshot": ("TorchSnapshot", "others.TorchSnapshot"),
    "save_state": ("accelerate save_state", "others.SaveState"),
    "deepspeed": ("DeepSpeed", "others.DeepSpeed"),
    "decoupled": ("DeepSpeed, decoupled", "others.Decoupled"),
    "budget": ("2%, fast store", "scheduled.Budget"),
    "budget-throttled": ("2%, throttled store", "scheduled.Throttled"),
    "fixed-throttled": ("Every 10 steps, throttled store", "scheduled.Fixed"),
    "budget-control": ("control, pretended saves", "scheduled.Pretending"),
    "local-floor": ("floor", "tier_floors.Replicating"),
    "sending-floor": ("floor, replica not written", "tier_floors.Sending"),
    "bucket": ("bucket alone", "tier.Bucket"),
    "local": ("local tier", "tier.Local"),
    "dlrover": ("DLRover, no replica", "dlrover.Flash"),
}
OURS = ("asyncckpt", "overlap", "window", "stateful", "baseline", "local")
FLOORS = ("floor", "obstore", "control", "local-floor", "sending-floor")


def label(name: str) -> str:
    return CONTENDERS[name][0] if name in CONTENDERS else name


def find(name: str) -> type[Contender]:
    module, _, cls = CONTENDERS[name][1].partition(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), cls)
