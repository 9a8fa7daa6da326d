"""A checkpoint's pieces and values back into live objects."""

from asyncckpt.state.restore.restoration import Restoration

__all__ = ["Restoration"]
