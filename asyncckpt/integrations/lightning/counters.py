"""The counters of Lightning's loops, read and set without its logic for restarts.

That logic guesses from the counters where a save was made, and then skips or repeats
hooks. Our saves are made at two known points, so a resume needs no guess.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from asyncckpt.integrations.interface import rng
from asyncckpt.integrations.lightning.packages import Patches


def read(trainer: Any) -> dict[str, Any]:
    with Patches() as patches:
        patches.set(trainer.fit_loop, "on_save_checkpoint", dict)  # asks the loaders
        counters: dict[str, Any] = trainer.fit_loop.state_dict()
    return counters


def write(trainer: Any, counters: dict[str, Any]) -> None:
    trainer.fit_loop.load_state_dict(counters)
    _forget_restart(trainer.fit_loop)


def moment(trainer: Any) -> dict[str, Any]:
    """Record what the user's code could see now, so that it can be run again."""
    return {"counters": read(trainer), "rng": rng.capture(trainer.strategy.root_device)}


@contextmanager
def back_at(trainer: Any, then: dict[str, Any]) -> Iterator[None]:
    """Run a block with the counters and the random state of a `moment`."""
    now, device = read(trainer), trainer.strategy.root_device
    with rng.unchanged(device):
        write(trainer, then["counters"])
        rng.restore(then["rng"], device)
        yield
    write(trainer, now)


def _forget_restart(loop: Any) -> None:
    loop.on_iteration_done()
    for inner in vars(loop).values():
        if hasattr(inner, "on_iteration_done"):
            _forget_restart(inner)
