"""A run's local saves. They have a schedule and a cost of their own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from asyncckpt.errors import UsageError
from asyncckpt.runtime.ledger import Ledger
from asyncckpt.runtime.options import Options
from asyncckpt.runtime.schedule import Schedule
from asyncckpt.save.context import Saves
from asyncckpt.storage import Location
from asyncckpt.tier.state import Tier

if TYPE_CHECKING:
    from asyncckpt.runtime.process import Process


class LocalSaves:
    """``durable`` is the run's other saves, which land in the tier too."""

    def __init__(
        self, process: Process, run: Location, durable: Saves, options: Options
    ) -> None:
        assert options.local
        path = Location.parse(options.local.path)
        if run.is_local and f"{path.path}/".startswith(f"{run.path}/"):
            raise UsageError(
                f"The local tier's folder, {path}, lies inside the run's. Give "
                "LocalTier a folder on each node's own memory or disk."
            )
        self.settings = settings_of(options)
        self.tier = Tier(
            path, options.local.replicas, run, options.timeout, options.tier_bytes
        )
        self.tier.folder.refuse_if_not_ours()
        self._durable = durable
        self.saves = Saves(str(path), beside=durable)
        self.ledger = Ledger(self.saves, beside=durable)
        self.schedule = Schedule(
            f"{run} locally",
            process.signals,
            process.peers,
            self.ledger,
            self.saves.outage,
        )

    def needs_durable(self) -> bool:
        """Whether a save that is due must go to the run. All ranks answer the same."""
        for saves in self.saves, self._durable:
            if saves.latest:
                saves.latest.await_landing("A local save", is_stall=saves is self.saves)
        return self.tier.needs_durable


def settings_of(options: Options) -> object:
    """Checkpointers for which this is equal share one tier."""
    local = options.local
    return local and (local.path, local.replicas, options.timeout, options.tier_bytes)
