"""What the local tier can do wrong."""

from asyncckpt.errors import DamagedCheckpointError, HostMemoryError, StorageError

# Of its disk, its memory and its peers. None of them ends training.
TIER_ERRORS = (StorageError, DamagedCheckpointError, HostMemoryError)


class NoCopy(DamagedCheckpointError):
    """No node could give the bytes that were asked for."""
