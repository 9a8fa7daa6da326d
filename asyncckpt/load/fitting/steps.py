"""Reads of converted tensors, which have yet to be written."""

from collections.abc import Iterator, Mapping

from asyncckpt.format.conversion import Step
from asyncckpt.format.pieces import ReadItem, TensorInfo


def read_items(
    step: Step, sources: Mapping[str, TensorInfo], item: ReadItem
) -> Iterator[ReadItem]:
    raise NotImplementedError
