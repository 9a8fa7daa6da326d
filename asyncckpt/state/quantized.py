"""bitsandbytes' 4-bit weights, whose scales and settings are written but never read."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

# In the key of a tensor that holds the settings as JSON. Then comes nf4 or fp4.
SETTINGS = ".quant_state.bitsandbytes__"


def holds_codes(weight: Tensor) -> bool:
    """Whether the elements of ``weight`` may mean nothing without further state."""
    return not weight.is_floating_point() or hasattr(weight, "quant_state")


def restore_offsets(
    module: nn.Module, live: Mapping[str, Any], saved: Mapping[str, Any]
) -> None:
    """Double quantisation keeps the mean of its scales among the settings."""
    for key in live.keys() & saved.keys():
        weight, found, _ = key.partition(SETTINGS)
        if not found:
            continue
        offset = json.loads(bytes(saved[key].tolist())).get("nested_offset")
        scales = live[f"{weight}.absmax"].data_ptr()
        for owner in (*module.parameters(), *module.modules()):
            state = getattr(owner, "quant_state", None)
            if offset is not None and state and state.absmax.data_ptr() == scales:
                state.offset.fill_(offset)
