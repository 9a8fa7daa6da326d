"""How large a rank's snapshot will be once its optimizers have stepped."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from asyncckpt.state import dtensor
from asyncckpt.state.job import Job
from asyncckpt.state.optimizers import Family
from asyncckpt.state.params import Param

_HEADER_BYTES = 256  # for each tensor, besides its name
_SMALL_STATE_BYTES = 1 << 20  # RNG, counters and the padding of files
# Moments that an optimizer keeps only when an option asks for them.
_OPTIONAL = {
    "max_exp_avg_sq": "amsgrad",
    "momentum_buffer": "momentum",
    "grad_avg": "centered",
}


def expected_bytes(job: Job) -> int:
    """A guess. If it is too low, the first save allocates a buffer of its own."""
    total = sum(_share(param) for param in job.params if param.stored_as is None)
    for view in job.optimizers.values():
        family = view.family
        for slot, holder in zip(view.slots, view.holders, strict=True):
            trained = [p for p, _ in holder.members if p.live.requires_grad]
            if family:
                count = _moments(family, view.inner.param_groups[slot.group])
                total += sum(count * _share(p) + _HEADER_BYTES for p in trained)
            else:
                state = slot.owner.state.get(slot.key, {}).values()
                tensors = (value for value in state if isinstance(value, Tensor))
                total += sum(dtensor.local_of(tensor).nbytes for tensor in tensors)
    return total + total // 500 + _SMALL_STATE_BYTES


def _share(param: Param) -> int:
    numel = -(-param.region.numel // (param.rule.replicas if param.rule else 1))
    return numel * param.data.element_size() + len(param.name) + _HEADER_BYTES


def _moments(family: Family, options: dict[str, Any]) -> int:
    count = sum(
        k not in _OPTIONAL or bool(options.get(_OPTIONAL[k])) for k in family.moments
    )
    return 1 if family.name == "Lion" else count
