"""Keeps a DataLoader's workers alive through a preemption signal.

torchrun signals a rank's whole process group, and Slurm may signal every process. A
worker that dies of it makes the training loop raise, a step before the save. Workers
cannot simply ignore SIGTERM: torch sets its own handler in them, and the loader ends
them with that signal.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
import traceback
from signal import Signals

_LOADERS = (
    "torch.utils.data.dataloader",
    "torchdata.stateful_dataloader.stateful_dataloader",
)


def shield(numbers: set[Signals], parent: int) -> bool:
    """Call it in a new child that has ``numbers`` blocked.

    It returns true in a loader's worker, where they must then stay blocked.
    """
    if not (hasattr(signal, "sigwaitinfo") and _is_forked_by_loader()):
        return False
    threading.Thread(
        target=_obey_only, args=(parent, numbers), name="asyncckpt-shield", daemon=True
    ).start()
    return True


def _is_forked_by_loader() -> bool:
    return any(
        frame.f_globals.get("__name__") in _LOADERS
        and frame.f_code.co_name == "__init__"
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def _obey_only(parent: int, numbers: set[Signals]) -> None:
    while True:
        sent = signal.sigwaitinfo(numbers)
        if sent.si_pid == parent and sent.si_signo == Signals.SIGTERM:
            os._exit(0)  # as torch's own handler does
