"""Makes a job's optimizers wait for a snapshot that is still being copied."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from asyncckpt.state.job import Job


class Fence:
    """A hook ahead of each optimizer's step."""

    def __init__(self, job: Job) -> None:
        owners = {
            id(s.owner): s.owner for v in job.optimizers.values() for s in v.slots
        }
        self._optimizers = [weakref.ref(owner) for owner in owners.values()]
        self._hook: Callable[..., None] | None = None

    def put_up(self, wait: Callable[[], None]) -> Callable[[], None]:
        """Call ``wait`` before each step. Return ``lift``."""
        self._hook = lambda *_: wait()
        for ref in self._optimizers:
            if (optimizer := ref()) is not None:
                optimizer.register_step_pre_hook(self._hook)
        return self.lift

    def lift(self) -> None:
        """Remove the hooks. It looks for them, since an interrupt can lose a handle."""
        for ref in self._optimizers:
            hooks = getattr(ref(), "_optimizer_step_pre_hooks", {})
            for key in [key for key, hook in hooks.items() if hook is self._hook]:
                del hooks[key]
        self._hook = None
