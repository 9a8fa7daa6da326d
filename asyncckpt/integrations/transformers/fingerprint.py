"""Tells whether a tokenizer or processor has changed, without writing its files."""

from __future__ import annotations

import io
import pickle
from typing import Any

from tokenizers import AddedToken, Tokenizer
from torch import nn
from transformers import PreTrainedTokenizerBase

# What mere use changes.
_CACHES = ("cache", "deprecation_warnings")
# What a fast tokenizer was built from. It is large, and only the backend is saved.
_SOURCES = ("_vocab", "_merges", "_vocab_scores")
_SAMPLED_TOKENS = 512


def fingerprint(processor: object) -> object:
    """A value that is equal as long as the state is, or None if that cannot be told."""
    out = io.BytesIO()
    pickler = _StatePickler(out)
    try:
        pickler.dump(processor)
    except Exception:
        return None
    return out.getvalue(), pickler.held


class _StatePickler(pickle.Pickler):
    """Walks an object's state at the speed of C. Its bytes are only ever compared."""

    def __init__(self, out: io.BytesIO) -> None:
        super().__init__(out)
        # Otherwise the bytes depend on which equal strings happen to be one object.
        self.fast = True
        self.held: list[object] = []  # compared by identity

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, AddedToken):  # Some have thousands, and this is quicker.
            return list, (repr(obj),)
        if isinstance(obj, nn.Module):  # such as an audio codec, which is saved by name
            self.held.append(obj)
            return list, ()
        if isinstance(obj, Tokenizer):
            self.held.append(obj)
            return list, (_backend_state(obj),)
        if isinstance(obj, PreTrainedTokenizerBase):
            is_fast = isinstance(vars(obj).get("_tokenizer"), Tokenizer)
            skipped = _CACHES + _SOURCES if is_fast else _CACHES
            state = [each for each in vars(obj).items() if each[0] not in skipped]
            self.held.append(type(obj))
            return list, (state,)
        return NotImplemented


def _backend_state(backend: Tokenizer) -> list[Any]:
    """All but the truncation and the padding, which each call sets anew.

    Only a new model has a new vocabulary, so a sample of that will do.
    """
    model, size = backend.model, backend.get_vocab_size(with_added_tokens=False)
    options = (getattr(model, name) for name in dir(model) if name[0] != "_")
    return [
        backend.normalizer,
        backend.pre_tokenizer,
        backend.post_processor,
        backend.decoder,
        repr(sorted(backend.get_added_tokens_decoder().items())),
        [type(model), size, *(each for each in options if not callable(each))],
        [*map(model.id_to_token, range(0, size, size // _SAMPLED_TOKENS + 1))],
    ]
