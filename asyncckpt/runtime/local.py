"""A run's local saves. They have a schedule and a cost of their own."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from asyncckpt.errors import UsageError
from asyncckpt.log import logger
from asyncckpt.metrics import LOCAL_STEP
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
        self._durable, self._reported = durable, -1.0
        self.saves = Saves(str(path), beside=durable)
        self.ledger = Ledger(self.saves, beside=durable)
        self.schedule = Schedule(
            f"{run} locally",
            process.signals,
            process.peers,
            self.ledger,
            self.saves.outage,
        )

    def await_landings(self) -> None:
        for saves in self.saves, self._durable:
            if saves.latest:
                saves.latest.await_landing("A local save", is_stall=saves is self.saves)

    def needs_durable(self) -> bool:
        """Whether a save that is due must go to the run. All ranks answer the same."""
        self.await_landings()
        return self.tier.needs_durable

    def report_end(self) -> None:
        """Say so if the job ends at a step that only the local tier has."""
        tier, newest = self.tier, self._durable.outage.newest
        step, lost = tier.metrics.get(LOCAL_STEP, -1), tier.undrained
        if tier.rank or not newest or step <= newest.step or step == self._reported:
            return
        self._reported = step
        logger.log(
            logging.WARNING if lost else logging.INFO,
            "The job ends, and step %d is only in the local tier. %s has step %d.%s",
            step,
            tier.run,
            newest.step,
            f" The save of step {lost[-1]} never reached it: call load() and save()."
            if lost
            else "",
        )


def settings_of(options: Options) -> object:
    """Checkpointers for which this is equal share one tier."""
    local = options.local
    return local and (local.path, local.replicas, options.timeout, options.tier_bytes)
