"""Compares two checkpoints' contents, a window at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from asyncckpt.cli.output import shape_text
from asyncckpt.format.dtypes import SAFETENSORS_NAME
from asyncckpt.format.pieces import TensorInfo
from asyncckpt.load import stream
from asyncckpt.load.reader import Reader
from asyncckpt.load.verify import Progress

_ELEMENTS_AT_ONCE = 1 << 20  # in double precision, several times over


@dataclass
class Difference:
    """``kind`` is added, removed, shape, dtype, values, state or per-rank."""

    name: str
    kind: str
    detail: str
    changed: int | None = None  # elements
    max_abs: float | None = None
    relative: float | None = None  # the difference's norm over the first tensor's


def compare(
    first: Reader,
    second: Reader,
    is_selected: Callable[[str], bool],
    progress: Progress | None,
) -> tuple[int, list[Difference]]:
    """How many tensors and objects were compared, and those that are not equal."""
    ones, others = first.saved.tensors, second.saved.tensors
    names = list(filter(is_selected, ones | others))
    found: dict[str, Difference] = {}
    pairs: dict[
        tuple[TensorInfo, TensorInfo], list[str]
    ] = {}  # tied ones are read once
    for name in names:
        if difference := _unlike(name, first, second):
            found[name] = difference
        else:
            pairs.setdefault((ones[name], others[name]), []).append(name)
    tallies = _tally(first, second, list(pairs), progress)
    for (pair, tied), tally in zip(pairs.items(), tallies, strict=True):
        if tally.changed or pair[0].dtype != pair[1].dtype:
            found |= {name: tally.difference(name, *pair) for name in tied}
    objects = first.manifest.components | second.manifest.components
    chosen = list(filter(is_selected, objects))
    states = filter(None, (_compare_state(name, first, second) for name in chosen))
    in_order = [found[name] for name in names if name in found]
    return len(names) + len(chosen), [*in_order, *states]


def _unlike(name: str, first: Reader, second: Reader) -> Difference | None:
    """Why the two cannot be laid side by side."""
    one, other = first.saved.tensors.get(name), second.saved.tensors.get(name)
    if one is None or other is None:
        return _one_sided(name, is_added=one is None)
    if one.shape != other.shape:
        shapes = f"{shape_text(one.shape)} to {shape_text(other.shape)}"
        return Difference(name, "shape", f"shape {shapes}")
    if first.saved.is_bound_to_ranks(one) or second.saved.is_bound_to_ranks(other):
        return Difference(name, "per-rank", "stored per rank: not compared")
    if one.dtype != other.dtype and not {one.dtype, other.dtype} <= {*SAFETENSORS_NAME}:
        return Difference(name, "dtype", f"{one.dtype} to {other.dtype}")
    return None


def _one_sided(name: str, *, is_added: bool) -> Difference:
    if is_added:
        return Difference(name, "added", "only in the second")
    return Difference(name, "removed", "only in the first")


def _compare_state(name: str, first: Reader, second: Reader) -> Difference | None:
    """An object's Python values, as rank 0 stored them."""
    states = []
    for reader in (first, second):
        if name not in reader.manifest.components:
            return _one_sided(name, is_added=reader is first)
        with reader.naming_damage():
            states.append(bytes(reader.index(0).values.get(name, b"")))
    return (
        None if states[0] == states[1] else Difference(name, "state", "Python values")
    )


@dataclass
class _Tally:
    changed: int = 0
    max_abs: float = 0.0
    squares: float = 0.0
    first_squares: float = 0.0

    def add(self, one: Tensor, other: Tensor, has_numbers: bool) -> None:
        if one.dtype == other.dtype:  # by bits: NaN equals itself, and -0.0 is not 0.0
            a, b = (part.view(torch.uint8).view(len(part), -1) for part in (one, other))
            unequal = None if torch.equal(a, b) else (a != b).any(dim=1)
        else:
            unequal = _wide(one) != _wide(other)
        if unequal is not None:
            self.changed += int(unequal.count_nonzero())
        if not has_numbers:
            return
        wide = _wide(one)
        self.first_squares += float(torch.linalg.vector_norm(wide).square())
        if unequal is not None:
            gaps = (wide - _wide(other)).abs().masked_fill_(~unequal, 0)
            largest = float(gaps.max())
            if largest > self.max_abs or math.isnan(largest):
                self.max_abs = largest
            self.squares += float(gaps.dot(gaps))

    def difference(self, name: str, one: TensorInfo, other: TensorInfo) -> Difference:
        kind, detail = "values", f"{self.changed:,} of {math.prod(one.shape):,} values"
        if one.dtype != other.dtype:
            kind, detail = "dtype", f"{one.dtype} to {other.dtype}, {detail}"
        if one.dtype not in SAFETENSORS_NAME:
            return Difference(name, kind, detail, self.changed)
        relative = None
        if self.first_squares:
            relative = math.sqrt(self.squares / self.first_squares)
        return Difference(name, kind, detail, self.changed, self.max_abs, relative)


def _wide(part: Tensor) -> Tensor:
    return part.to(torch.complex128 if part.is_complex() else torch.float64)


def _tally(
    first: Reader,
    second: Reader,
    pairs: list[tuple[TensorInfo, TensorInfo]],
    progress: Progress | None,
) -> list[_Tally]:
    ones, others = [one for one, _ in pairs], [other for _, other in pairs]
    tallies = [_Tally() for _ in pairs]
    done, total = 0, sum(tensor.nbytes for tensor in ones)
    window_bytes = stream.window_for(first.manifest, second.manifest)
    for window in stream.windows((stream.size_of(*p) for p in pairs), window_bytes):
        for (number, _, _), one, other in zip(
            window,
            stream.read_window(first, ones, window),
            stream.read_window(second, others, window),
            strict=True,
        ):
            has_numbers = ones[number].dtype in SAFETENSORS_NAME
            for at in range(0, len(one), _ELEMENTS_AT_ONCE):
                part = slice(at, at + _ELEMENTS_AT_ONCE)
                tallies[number].add(one[part], other[part], has_numbers)
            done += one.nbytes
        if progress:
            progress(done, total)
    return tallies
