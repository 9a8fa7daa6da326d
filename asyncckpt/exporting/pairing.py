"""Checks by their values that an average's shadows were paired with the right weights.

Shapes alone cannot show that a list was in another order, or covered another adapter.
"""

from __future__ import annotations

from collections import defaultdict
from math import prod

import torch
from torch import Tensor

from asyncckpt.exporting.average import BY_COPY_TO
from asyncckpt.exporting.model import StoredModel, refusal
from asyncckpt.format.dtypes import is_float
from asyncckpt.format.pieces import TensorInfo
from asyncckpt.format.regions import Shape, whole
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.windows import RegionReader, as_tensor

_SAMPLE = 512  # elements
_FEWEST = 16  # With fewer, two tensors may be alike by chance.


def check_pairing(reader: CheckpointSource, model: StoredModel) -> None:
    """Refuse if a shadow is unlike its own weight, and much like another."""
    alike: dict[Shape, dict[str, TensorInfo]] = defaultdict(dict)
    for name, weight in model.unaveraged.items():
        if weight.kind == "weight" and is_float(weight.dtype):
            alike[weight.shape][name] = weight
    groups = [
        weights
        for shape, weights in alike.items()
        if len(weights) > 1
        and len(shape) > 1
        and prod(shape) >= _FEWEST
        and not model.averaged.isdisjoint(weights)
    ]
    # Read all at once, since small neighbours share a hash block.
    pairs = [(name, weight) for weights in groups for name, weight in weights.items()]
    own = _samples(reader, dict(pairs))
    shadows = _samples(
        reader, {n: model.tensors[n] for n in own if n in model.averaged}
    )
    for weights in groups:
        names = list(weights)
        samples = torch.stack([own[name] for name in names])
        for at, name in enumerate(names):
            if name in shadows:
                likeness = (samples @ shadows[name]).nan_to_num()
                # Chance gives short samples a high correlation more often.
                clear = 0.9 if samples.shape[1] >= 4 * _FEWEST else 0.99
                if likeness[at] < 0.5 and likeness.max() > clear:
                    raise refusal(
                        model.name,
                        f"the shadow in the place of {name} follows "
                        f"{names[int(likeness.argmax())]}, so the two lists differ",
                        BY_COPY_TO,
                    )


def _samples(
    reader: CheckpointSource, tensors: dict[str, TensorInfo]
) -> dict[str, Tensor]:
    """Each tensor's first elements, scaled so that dot products are correlations."""
    wanted = [
        (tensor, whole(tensor.shape).between(0, min(prod(tensor.shape), _SAMPLE)))
        for tensor in tensors.values()
    ]
    read = zip(tensors.values(), RegionReader(reader).read(wanted), strict=True)
    parts = (as_tensor(data, tensor.dtype).double() for tensor, data in read)
    centred = (part - part.mean() for part in parts)
    return {
        name: part / part.norm() for name, part in zip(tensors, centred, strict=True)
    }
