"""Counts the NaN and infinite values of a checkpoint while it is being verified."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict

import numpy as np

from asyncckpt.format.dtypes import ITEMSIZE
from asyncckpt.format.finite import can_be_non_finite, count_non_finite
from asyncckpt.format.manifest import Manifest, stored_pieces
from asyncckpt.format.pieces import TensorInfo, component_of
from asyncckpt.load.reader import Reader


class ValueCheck:
    """Use it inside ``reader.naming_damage``. ``inspect`` is thread-safe."""

    def __init__(self, reader: Reader) -> None:
        self._manifest = reader.manifest
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._weights: set[str] = set()  # those not known to be frozen
        self._pieces: dict[str, list[tuple[TensorInfo, int, int]]] = defaultdict(list)
        ranks = range(reader.manifest.world_size)
        reader.fetch_indexes(ranks)
        for rank in ranks:
            index, own = reader.index(rank), reader.saved.own(rank)
            frozen = set(index.frozen)
            for name in index.pieces:
                tensor = own.get(name) or reader.saved.tensors.get(name)
                if not (tensor and can_be_non_finite(tensor.dtype)):
                    continue
                is_weight = tensor.kind == "weight" or name in index.weights
                if is_weight and name not in frozen:
                    self._weights.add(tensor.name)
                for piece in stored_pieces(index, tensor):
                    stop = piece.at + piece.region.numel * ITEMSIZE[tensor.dtype]
                    file = index.files[piece.file].name
                    self._pieces[file].append((tensor, piece.at, stop))

    def inspect(self, file: str, offset: int, data: memoryview) -> None:
        """Look at the values in ``data``, which lies in ``file`` from ``offset`` on."""
        stretch = np.frombuffer(data, np.uint8)
        for tensor, start, stop in self._pieces.get(file, ()):
            values = stretch[max(start - offset, 0) : max(stop - offset, 0)]
            if count := count_non_finite(values, tensor.dtype):
                with self._lock:
                    self._counts[tensor.name] += count

    def counts(self) -> dict[str, int]:
        """For each tensor of any kind that has such values, how many."""
        return dict(sorted(self._counts.items()))

    def in_trainable_weights(self) -> list[str]:
        """The trainable weights that have such values. Other tensors may, rightly."""
        weights = self._weights
        if self._manifest.finite is None:  # it may not say which weights are frozen
            weights = weights & _with_moments(self._manifest) or weights
        return sorted(weights & self._counts.keys())


def _with_moments(manifest: Manifest) -> set[str]:
    """The weights that an optimizer has state for: ``<optimizer>/<weight>/<key>``."""
    names = {t.name.rpartition("/")[0] for t in manifest.tensors if t.kind == "moment"}
    # A weight that no model owns is itself named after its optimizer.
    return names | {
        name.removeprefix(f"{component_of(name, manifest.components)}/")
        for name in names
    }
