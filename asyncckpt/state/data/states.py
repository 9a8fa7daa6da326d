"""Finds the parts of a loader that have a state, and compares states."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from asyncckpt.format import values


def is_stateful(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def outermost_stateful(chain: Iterable[Any]) -> Any:
    """``chain`` goes from the inside out. A module does not count."""
    found = [p for p in chain if is_stateful(type(p)) and not isinstance(p, nn.Module)]
    return found[-1] if found else None


def are_equal(one: Any, other: Any) -> bool:
    (ours, our_tensors), (theirs, their_tensors) = _encoded(one), _encoded(other)
    return ours == theirs and all(map(torch.equal, our_tensors, their_tensors))


def _encoded(state: Any) -> tuple[Any, list[Tensor]]:
    tensors = []

    def take(tensor: Tensor, path: object) -> int:
        tensors.append(tensor.cpu())
        return 0

    return values.encode(state, "state", take), tensors
