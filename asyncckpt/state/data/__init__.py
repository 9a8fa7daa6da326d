"""The position in the training data.

A shuffled order is never stored. We keep the random state that its epoch began with,
and a resume opens the epoch again under that state and skips what was consumed.
"""

from asyncckpt.state.data.positions import Positions
from asyncckpt.state.data.track import Batches

__all__ = ["Batches", "Positions"]
