"""Joins the tensors of a list of parts, such as the stages that one rank holds."""

from __future__ import annotations

import torch
from msgspec.structs import replace
from torch import Tensor

from asyncckpt.errors import UnsupportedStateError, format_truncated
from asyncckpt.format.pieces import Piece, State


def drop_repeats(state: State) -> None:
    """Keep one of two equal tensors with one name, and refuse two that differ."""
    pieces: list[Piece] = []
    places: dict[str, int] = {}
    colliding = []
    for piece in state.pieces:
        names = (piece.tensor.name, *piece.tensor.aliases)
        at = next((places[name] for name in names if name in places), len(pieces))
        if at == len(pieces):
            pieces.append(piece)
        elif _are_equal(state, pieces[at], piece):
            tensor = pieces[at].tensor
            aliases = tuple(dict.fromkeys((tensor.name, *tensor.aliases, *names)))[1:]
            pieces[at] = replace(pieces[at], tensor=replace(tensor, aliases=aliases))
        else:
            colliding.append(piece.tensor.name)
        places.update(dict.fromkeys(names, at))
    if colliding:
        raise UnsupportedStateError(
            "Two parts of a list have different tensors called "
            f"{format_truncated(colliding)}, so nothing was saved. Keep the names that "
            "the layers have in the whole model, as an nn.ModuleDict can and as "
            "get_state_dict does for an optimizer, or give each part a key of its own."
        )
    state.pieces = pieces


def _are_equal(state: State, one: Piece, other: Piece) -> bool:
    forms = [
        (replace(piece.tensor, name="", aliases=()), piece.region)
        for piece in (one, other)
    ]
    if forms[0] != forms[1]:
        return False
    first, second = _bytes(state, one), _bytes(state, other)
    return torch.equal(first, second.to(first.device))


def _bytes(state: State, piece: Piece) -> Tensor:
    flat = state.sources[piece.source].detach().reshape(-1)
    return flat[piece.at : piece.at + piece.region.numel].contiguous().view(torch.uint8)
