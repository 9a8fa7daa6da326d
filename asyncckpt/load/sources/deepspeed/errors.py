"""The ways in which a DeepSpeed checkpoint is turned down."""

from __future__ import annotations

from asyncckpt.errors import DamagedCheckpointError, UnsupportedStateError

RELAUNCH = (
    "Load it with DeepSpeed's own load_checkpoint, in the layout that saved it, and "
    "save the weights from there."
)
CONVERT = "Convert it with DeepSpeed's ds_to_universal, and load the result."


def refusal(what: str, remedy: str = RELAUNCH) -> UnsupportedStateError:
    return UnsupportedStateError(
        f"asyncckpt cannot read a checkpoint that DeepSpeed saved with {what}. {remedy}"
    )


def two_saves(one: str, other: str, evidence: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(
        f"{one} and {other} come from different saves: {evidence}"
    )


def malformed(file: str, what: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"{file} is malformed: {what}")
