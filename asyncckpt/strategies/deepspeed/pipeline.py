"""A `PipelineModule`, whose layers already have the same names on any stage."""

from __future__ import annotations

from typing import Any

from asyncckpt.strategies.layout import Layout


def place_stage(engine: Any, layout: Layout) -> None:
    """Leave a weight that is tied across stages to the first of them to store."""
    if engine.training_data is not None:
        layout.inexact.append(
            "The engine reads its training_data from the start again. To go on where "
            "the saved run was, give train_batch an iterator over "
            "checkpointer.batches(loader)."
        )
    # ZeRO-1 then takes the gradients away before the stages add theirs up.
    if getattr(engine.optimizer, "use_grad_accum_attribute", False):
        return
    for tie in engine.module.tied_comms.values():
        if layout.ranks[layout.rank] != min(tie["ranks"]):
            for name in tie["weight_attr"]:
                layout.params[id(tie["module"].get_parameter(name))].duplicate = True
