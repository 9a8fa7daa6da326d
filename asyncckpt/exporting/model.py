"""A model as a checkpoint holds it: its description, and its tensors by their keys."""

from __future__ import annotations

from dataclasses import dataclass, field

from asyncckpt.errors import UnsupportedStateError
from asyncckpt.format.description import Description
from asyncckpt.format.pieces import TensorInfo


@dataclass
class StoredModel:
    name: str
    type: str
    description: Description
    # The names of a tied weight share one object.
    tensors: dict[str, TensorInfo] = field(default_factory=dict)
    extra: list[str] = field(default_factory=list)  # of those, the modules' extra state
    left_out: list[str] = field(default_factory=list)  # keys that hold no tensor
    edited: list[str] = field(default_factory=list)  # keys that a hook drops or renames
    # For an average: the keys that have its shadows, and the model's own tensors.
    averaged: set[str] = field(default_factory=set)
    unaveraged: dict[str, TensorInfo] = field(default_factory=dict)


def refusal(
    model: str,
    reason: str,
    remedy: str = "Load the checkpoint into the model, and call save_pretrained.",
) -> UnsupportedStateError:
    return UnsupportedStateError(f"Cannot export {model}: {reason}. {remedy}")
