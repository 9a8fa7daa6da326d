"""DeepSpeed's MoE layers. Each rank numbers its experts from 0, and we number all."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

from asyncckpt.format.regions import Shape
from asyncckpt.load.sources.archives import open_all
from asyncckpt.load.sources.deepspeed.errors import malformed, refusal
from asyncckpt.load.sources.deepspeed.listing import TagFiles
from asyncckpt.load.sources.deepspeed.model_file import ModelFile
from asyncckpt.load.sources.files import convert

_EXPERT = re.compile(r"(.*\.experts\.deepspeed_experts\.)(\d{1,6})(\..*)")


def read_experts(listing: TagFiles, stage: int, model: ModelFile) -> dict[str, Any]:
    """Return the entries of the module's state_dict that have files of their own."""
    names = []
    for layer, experts in enumerate(model.saved.num_experts or ()):
        for expert in range(experts):
            name = f"layer_{layer}_expert_{expert}_mp_rank_{stage:02d}_model_states.pt"
            listing.files.blob(name)
            names.append(name)
    present = (found[0] for found in listing.experts if int(found[3]) == stage)
    listing.expect_names(names, present, model.path)
    archives = {listing.files.path(name): listing.archive(name) for name in names}
    open_all(archives.values())
    found: dict[str, Any] = {}
    for path, archive in archives.items():
        found |= convert(archive.value, dict[str, Any], path)
    return found


def holders(
    shapes: dict[str, Shape],
    sharing: int,
    ranks: int,
    model: ModelFile,
    module: Mapping[str, Any],
) -> Iterator[tuple[dict[str, Shape], range]]:
    """Yield the weights that a group has on each set of ``sharing`` ranks."""
    if sharing == ranks:
        yield shapes, range(ranks)
        return
    sets, rest = divmod(ranks, sharing)
    matches = [found for name in shapes if (found := _EXPERT.fullmatch(name))]
    if rest or len(matches) != len(shapes) or not model.saved.num_experts:
        raise refusal("a group that only some ranks share, and that is not of experts")
    local = {found[0]: _count(found, module) // sets for found in matches}
    if any(int(found[2]) >= local[found[0]] for found in matches):
        raise malformed(model.path, "its experts do not divide among its ranks")
    for number in range(sets):
        renamed = {
            f"{m[1]}{number * local[m[0]] + int(m[2])}{m[3]}": shapes[m[0]]
            for m in matches
        }
        if model.setting("use_data_before_expert_parallelism") is True:
            yield renamed, range(number * sharing, (number + 1) * sharing)
        else:
            yield renamed, range(number, ranks, sets)


def check_all_trained(module: Mapping[str, Any], masters: Mapping[str, Any]) -> None:
    """In a dense group, the masters of different ranks' experts are mixed up."""
    for name in module.keys() - masters.keys():
        if (found := _EXPERT.fullmatch(name)) and f"{found[1]}0{found[3]}" in masters:
            raise refusal(f"an expert's weight ({name}) in a group without moe=True")


def _count(found: re.Match[str], module: Mapping[str, Any]) -> int:
    return next(n for n in count() if f"{found[1]}{n}{found[3]}" not in module)
