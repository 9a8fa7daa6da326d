"""Runs first in every Python process that a test starts."""

import gc

# With the default, importing torch and transformers spends seconds on collections.
gc.set_threshold(100_000)
