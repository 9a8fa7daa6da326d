"""What the fork server imports once for all trials on the CPU."""

import os
from contextlib import suppress

os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")

import benchmarks.trials.saving  # noqa: F401

with suppress(ImportError):
    import deepspeed  # noqa: F401
