"""Agreement among all ranks, for the length of one call.

Rank 0 publishes an invitation with a fresh token, and the others join it. All further
keys begin with that token, so keys that an earlier run of the job left in the store do
no harm. Then come rounds: ranks submit payloads, and all read one verdict. The first
verdict to be written stands, so ranks cannot come to different conclusions.
"""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import msgspec

from asyncckpt.distributed import calls
from asyncckpt.distributed.calls import Call, Verdict
from asyncckpt.distributed.peers import Peers
from asyncckpt.distributed.store import RoundKeys, polling
from asyncckpt.errors import CheckpointError, RankError, describe_error, rebuild_error
from asyncckpt.interrupts import always
from asyncckpt.log import logger
from asyncckpt.threads import Flag, Task

_T = TypeVar("_T")
_WARN_SECONDS = 30.0
_CATCH_UP_SECONDS = 5.0
_LINGER_SECONDS = 5.0
_BEAT_SECONDS = 2.0
_MOST_RANKS_LISTED = 64


@dataclass
class Timeouts:
    """Seconds to wait for ranks to arrive, and then for a sign of life."""

    arrival: float
    silence: float
    until: float = float("inf")

    def hurry(self, seconds: float) -> None:
        """From any thread: wait at most this long for an absent or a silent rank."""
        self.until = min(self.until, time.monotonic() + seconds)
        self.silence = min(self.silence, max(seconds, 4 * _BEAT_SECONDS))


def invitation_key(channel: str) -> str:
    """This key is set while rank 0 waits for the others to arrive."""
    return f"{channel}/invitation"


class Rendezvous:
    """One call on all ranks. An error inside its ``with`` reaches all ranks."""

    def __init__(
        self, peers: Peers, call: Call, timeouts: Timeouts, channel: str = "calls"
    ) -> None:
        self._peers = peers
        self._call, self._timeouts = call, timeouts
        self._invitation = invitation_key(channel)
        self._keys: RoundKeys | None = None  # None for a single rank
        self._present = peers.size
        self._error: tuple[str, str] | None = None  # of the verdict that stands
        self._is_blocked = False
        # Whether this rank is waiting for ranks to submit, or else only for rank 0.
        self._awaits_all: bool | None = None
        self.payloads = [call.payload]  # on rank 0, those of all calls once they arrive
        self._if_interrupted = always(self._abandon)

    @property
    def rank(self) -> int:
        return self._peers.rank

    @property
    def peers(self) -> Peers:
        return self._peers

    @property
    def token(self) -> str:
        """A text that all ranks share once they have arrived, and no other call has."""
        return self._keys.token if self._keys else ""

    @property
    def has_failed(self) -> bool:
        """Whether an error verdict has reached every rank."""
        return self._error is not None

    @property
    def shared_error(self) -> CheckpointError | None:
        """That verdict. A rank that failed at the same time has raised its own."""
        return rebuild_error(*self._error) if self._error else None

    def __enter__(self) -> Rendezvous:
        self._if_interrupted.__enter__()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: object
    ) -> None:
        if error is not None:
            self.fail(error)
        with suppress(RankError):
            self._leave()
        self._if_interrupted.__exit__()

    def arrive(self) -> None:
        """Wait until every rank has come for the same call."""
        if self._peers.size == 1:
            return
        first = verdict = self._arrive(self._call, self._timeouts.arrival)
        while self.rank in verdict.ahead:
            # The others are still failing an earlier call. Arrive again, in case they
            # make this call next. Otherwise one slip would put every later call out of
            # step.
            self._leave()
            call = msgspec.structs.replace(self._call, repeated=True)
            verdict = self._arrive(call, min(_CATCH_UP_SECONDS, self._timeouts.arrival))
        self._conclude(first if verdict.error else verdict)

    def gather(self, payload: Any, schema: Any = Any) -> list[Any]:
        """Send ``payload`` to rank 0, and follow with `decide` on every rank.

        Rank 0 waits, and gets all payloads by rank. Other ranks get none, at once.
        """
        if not (keys := self._keys):
            return [payload]
        keys.submit(payload)
        if self.rank:
            return []
        with self._awaiting(all_ranks=True):
            for _ in self._until_silence(keys):
                self.check()
                if payloads := keys.all_payloads(schema):
                    return payloads
        self._give_up(keys, self._absent())
        raise AssertionError("only rank 0 can give a verdict that is no error")

    def decide(self, result: _T | None, schema: Any = Any) -> _T:
        """Return rank 0's ``result`` on every rank, unless a rank has failed first."""
        if (keys := self._keys) and self.rank:
            received: _T = self._receive(keys, schema, blames_absent=True)
            return received
        if keys:
            self._conclude(keys.give(Verdict(result)))
        return cast(_T, result)

    def gather_and_decide(
        self, payload: Any, choose: Callable[[list[Any]], _T], schema: Any = Any
    ) -> _T:
        """Return on every rank what the pure ``choose`` makes of all payloads."""
        payloads = self.gather(payload, schema)
        return self.decide(None if self.rank else choose(payloads))

    def broadcast(self, result: _T | None, schema: Any = Any) -> _T:
        """Return rank 0's ``result`` on every rank.

        Unlike `decide`, it succeeds on rank 0 even if another rank has given up.
        """
        if (keys := self._keys) and self.rank:
            received: _T = self._receive(keys, schema, blames_absent=False)
            return received
        if keys:
            with suppress(RankError):
                keys.round += not keys.give(Verdict(result)).error
        return cast(_T, result)

    def check(self) -> None:
        """Raise if another rank has failed this round already."""
        if self._keys and (verdict := self._keys.verdict()) and verdict.error:
            self._conclude(verdict)

    def fail(self, error: BaseException) -> None:
        """Make ``error`` the verdict of the first round that has none."""
        name, message = describe_error(error)
        refusal = Verdict(error=(name, f"On rank {self.rank}: {message}"))
        with suppress(RankError):  # with the store gone, nobody is left to tell
            while self._keys and not self.has_failed:
                self._error = self._keys.give(refusal).error
                self._keys.round += not self.has_failed

    @contextmanager
    def heartbeat(self) -> Iterator[None]:
        """Show signs of life during work that has deadlines of its own."""
        keys, done = self._keys, Flag()
        if not keys:
            yield
            return

        def beat() -> None:
            with suppress(RankError):
                while not done.wait(min(self._timeouts.silence / 8, _BEAT_SECONDS)):
                    keys.beat()

        def stop() -> None:
            done.set()
            heartbeat.cancel()
            heartbeat.join()

        heartbeat = Task("asyncckpt-beat", beat)
        with always(stop):
            heartbeat.start()
            yield

    # Another thread may call the next three, until the ``with`` ends.

    def awaited_ranks(self) -> list[int]:
        """The ranks that this one is waiting for now, as far as it can tell."""
        if (awaits_all := self._awaits_all) is None:
            return []
        # The list of absent ranks is long to fetch.
        is_cheap = self.rank == 0 or self._peers.size <= _MOST_RANKS_LISTED
        return self._absent() if awaits_all and is_cheap else [0]

    def report_blocked(self, is_blocked: bool) -> None:
        """Tell the other ranks whether this one's training is waiting for the call."""
        if (keys := self._keys) and is_blocked != self._is_blocked:
            self._is_blocked = is_blocked
            keys.count_blocked(1 if is_blocked else -1)

    def is_needed_soon(self) -> bool:
        """Whether some rank is blocked, or has failed and only waits for the end."""
        if not (keys := self._keys):
            return False
        return keys.is_any_blocked() or bool((v := keys.verdict()) and v.error)

    @contextmanager
    def _awaiting(self, *, all_ranks: bool) -> Iterator[None]:
        self._awaits_all = all_ranks
        try:
            yield
        finally:
            self._awaits_all = None

    def _keys_for(self, token: str) -> RoundKeys:
        return RoundKeys(self._peers.client, self.rank, self._peers.size, token)

    def _abandon(self) -> None:
        """Tell the other ranks, if an interrupt has kept ``__exit__`` from it."""
        if self._keys:
            self.fail(CheckpointError(f"{self._call.text} was interrupted."))
            with suppress(RankError):
                self._leave()

    def _arrive(self, call: Call, seconds: float) -> Verdict:
        self._present = self._peers.size
        try:
            with always(self._withdraw_invitation):
                if self.rank == 0:
                    keys = self._keys = self._keys_for(secrets.token_hex(8))
                    keys.submit(call)
                    self._peers.client.put(self._invitation, keys.token.encode())
                with self._awaiting(all_ranks=True):
                    verdict = self._await_arrivals(call, seconds)
        except BaseException as error:
            # Ctrl-C must not then wait for the absent ranks to leave.
            self.fail(error)
            with suppress(RankError):
                self._discount_absent()
            raise
        if verdict.error:
            self._discount_absent()
        return verdict

    def _withdraw_invitation(self) -> None:
        if self.rank == 0:
            with suppress(RankError):
                self._peers.client.delete(self._invitation)

    def _discount_absent(self) -> None:
        if self._keys and self._keys.round == 0:
            self._present -= len(self._keys.absent())

    def _await_arrivals(self, call: Call, seconds: float) -> Verdict:
        start, warned = time.monotonic(), False
        for waited in self._polling():
            # Read first: rank 0 gives its verdict before it invites anew.
            invited = self.rank and self._peers.client.peek(self._invitation)
            keys = self._keys
            if keys and (verdict := keys.verdict()):
                return verdict
            if invited and not (keys and keys.token == invited.decode()):
                self._join(self._keys_for(invited.decode()), call)
            elif self.rank == 0 and keys and (made := keys.all_payloads(Call)):
                self.payloads = [each.payload for each in made]
                return keys.give(calls.compare(made))
            if time.monotonic() > min(start + seconds, self._timeouts.until):
                break
            # Only rank 0, or a rank that has no invitation, warns: the list of absent
            # ranks is long to fetch.
            if waited > _WARN_SECONDS and not (warned or (self.rank and self._keys)):
                warned = True
                logger.warning("%s", calls.still_waiting(call, self._absent(), waited))
        verdict = calls.never_came(call, self._absent(), time.monotonic() - start)
        return self._keys.give(verdict) if self._keys else verdict

    def _join(self, keys: RoundKeys, call: Call) -> None:
        if keys.verdict():  # That rendezvous ended without this rank.
            self._keys = None
        else:
            self._keys = keys
            keys.submit(call)

    def _absent(self) -> list[int]:
        """Return the ranks that have not submitted, or else rank 0."""
        keys = self._keys
        return (keys.absent() if keys else []) or [0]

    def _until_silence(self, keys: RoundKeys) -> Iterator[float]:
        """Yields for as long as some rank shows signs of life."""
        timeouts = self._timeouts
        seen, quiet, checked = None, 0.0, time.monotonic()
        for waited in self._polling():
            yield waited
            elapsed = time.monotonic() - checked
            if elapsed > min(timeouts.silence / 8, 1.0):
                checked += elapsed
                # A longer gap means that this process was suspended, and is no other
                # rank's fault.
                quiet += min(elapsed, _BEAT_SECONDS)
                if seen != (seen := keys.pulse()):
                    quiet = 0.0
                elif quiet > timeouts.silence:
                    return

    def _receive(self, keys: RoundKeys, schema: Any, *, blames_absent: bool) -> Any:
        with self._awaiting(all_ranks=blames_absent):
            for _ in self._until_silence(keys):
                if verdict := keys.verdict():
                    return msgspec.convert(self._conclude(verdict), schema)
        silent = self._absent() if blames_absent else [0]
        return msgspec.convert(self._give_up(keys, silent), schema)

    def _give_up(self, keys: RoundKeys, silent: list[int]) -> Any:
        verdict = calls.fell_silent(self._call, silent, self._timeouts.silence)
        return self._conclude(keys.give(verdict))

    def _conclude(self, verdict: Verdict) -> Any:
        if verdict.error:
            self._error = verdict.error
            raise rebuild_error(*verdict.error)
        assert self._keys
        self._keys.round += 1
        return verdict.result

    def _leave(self) -> None:
        keys, self._keys = self._keys, None
        if not keys:
            return
        keys.leave(self._present)
        if self.rank == 0:
            # The store may live in this process, and must last until the others have
            # read it.
            for waited in self._polling():
                if waited > _LINGER_SECONDS or keys.have_all_left():
                    break

    def _polling(self) -> Iterator[float]:
        return polling(self._peers.size if self.rank else 0)  # Rank 0 goes first.
