"""Fits another tool's state_dicts to the live job, which alone says what they mean."""

from asyncckpt.load.fitting.restoration import ImportedRestoration

__all__ = ["ImportedRestoration"]
