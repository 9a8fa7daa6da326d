"""Marks for what the oldest supported frameworks cannot do themselves."""

from importlib.metadata import version

import pytest
from packaging.version import Version


def is_older(package, than):
    return Version(version(package)).release < Version(than).release


needs_deepspeed_0_20 = pytest.mark.skipif(
    is_older("deepspeed", "0.20"), reason="needs DeepSpeed 0.20"
)
trains_experts = pytest.mark.skipif(
    is_older("torch", "2.10"), reason="this torch cannot train sharded experts on gloo"
)
