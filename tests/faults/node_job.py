"""A job with a local tier, which traces all that it does and strikes itself on orders.

Each start under torchrun is a *life*. It waits for its orders before it touches any
folder, so the test can change them while no process is at work.
"""

import functools
import hashlib
import json
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import DistributedDataParallelKwargs

from asyncckpt import AsyncCheckpointer, LocalTier
from asyncckpt.save import pipeline, prune, replicas
from asyncckpt.save.drain import Drain
from asyncckpt.save.task import SaveTask
from asyncckpt.storage.local import LocalBackend
from asyncckpt.tier.folder import NodeFolder
from tests.faults.folder_damage import damage
from tests.support import strategies
from tests.support.programs import until
from tests.support.staging import window_if

PHASES = {
    "load": (AsyncCheckpointer, "load"),
    "snapshot": (pipeline, "start"),
    "landing": (pipeline, "land"),
    "replication": (replicas, "fetch"),
    "local prune": (NodeFolder, "prune"),
    "drain": (Drain, "upload"),
    "commit": (pipeline, "_commit"),
    "prune": (prune, "prune"),
}
RUN_EVERY = 3
MOST_STEPS = 100  # that a life takes before it gives up on its kill
_RUN_LATENCY, _RUN_BYTES_PER_SECOND = 0.02, 100_000


class Trace:
    """Appends JSON lines to a file that all processes share, so it has their order."""

    def __init__(self, path, **source):
        self.path, self._source = Path(path), source
        self.path.touch()
        self._offset = 0

    def __call__(self, event, **details):
        line = json.dumps({"event": event, **self._source, **details})
        with self.path.open("ab", buffering=0) as file:
            file.write(f"{line}\n".encode())

    def news(self):
        """The events since the last call."""
        with self.path.open("rb") as file:
            file.seek(self._offset)
            lines = file.read().split(b"\n")[:-1]
        self._offset += sum(len(line) + 1 for line in lines)
        return [json.loads(line) for line in lines]


def give_orders(trace, ready, orders):
    draft = trace.path.with_name("draft")
    draft.write_text(json.dumps(orders))
    draft.rename(ready["orders"])


def _await_orders(trace_path, node):
    workers = [None] * dist.get_world_size()
    dist.all_gather_object(workers, {"node": node, "pid": os.getpid()})
    path = Path(trace_path).with_name(f"orders-{workers[0]['pid']}")
    if dist.get_rank() == 0:
        Trace(trace_path)("ready", workers=workers, orders=str(path))
    until(path.exists)
    return json.loads(path.read_text())


def _around(owner, name):
    """Replace a function with the decorated one, which gets the real one first."""

    def replace(wrapper):
        real = getattr(owner, name)
        replaced = functools.wraps(real)(lambda *a, **k: wrapper(real, *a, **k))
        setattr(owner, name, replaced)

    return replace


class Striker:
    """Traces the phases. Each strike comes a ``delay`` into a phase's ``turn``."""

    def __init__(self, trace, strikes):
        self._trace, self._strikes = trace, strikes
        self._turns, self._lock = 0, threading.Lock()
        sys.setswitchinterval(0.0002)  # or a strike would be 5 ms late
        for phase, (owner, name) in PHASES.items():
            _around(owner, name)(functools.partial(self._in_phase, phase))

    def _in_phase(self, phase, real, *args, **kwargs):
        self._trace("enter", phase=phase)
        with self._lock:
            if self._strikes and self._strikes[0]["phase"] == phase:
                self._turns += 1
                if self._turns == self._strikes[0]["turn"]:
                    threading.Timer(self._strikes[0]["delay"], self._strike).start()
        start = time.monotonic()
        try:
            return real(*args, **kwargs)
        finally:
            self._trace("leave", phase=phase, seconds=time.monotonic() - start)

    def _strike(self):
        strike = self._strikes[0]
        for folder, kind, seed in strike.get("damage", ()):
            self._trace("harm", harmed=Path(folder).name)
            damage(folder, kind, seed)
            self._trace(
                "harm", harmed=Path(folder).name
            )  # A save may have begun since.
        if pids := strike.get("kill"):  # A negative one is a node's process group.
            self._trace("kill")
            for pid in sorted(pids, key=(os.getpid(), -os.getpgrp()).__contains__):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        with self._lock:
            self._strikes, self._turns = self._strikes[1:], 0


def _trace_reports(trace):
    @_around(NodeFolder, "note_complete")
    def _(real, folder, name):
        trace("complete", step=int(name.split("-")[1]))
        real(folder, name)

    @_around(SaveTask, "succeed")
    def _(real, task, checkpoint):
        if checkpoint:
            trace(
                "committed", step=checkpoint.step, leads=os.environ["LOCAL_RANK"] == "0"
            )
        real(task, checkpoint)


def _slow_and_trace_run(trace, run):
    """Drains must last for several local saves."""

    @_around(LocalBackend, "write")
    def _(real, backend, file, data, watchdog):
        if file.path.startswith(run):
            time.sleep(_RUN_LATENCY + len(data) / _RUN_BYTES_PER_SECOND)
        real(backend, file, data, watchdog)

    @_around(LocalBackend, "remove_folder")
    def _(real, backend, folder, watchdog):
        if folder.path.startswith(run):
            time.sleep(_RUN_LATENCY)
        real(backend, folder, watchdog)

    def read(real, backend, file, *args):
        if file.path.startswith(run) and file.path.endswith(".safetensors"):
            trace("read from the run")
        return real(backend, file, *args)

    _around(LocalBackend, "read")(read)
    _around(LocalBackend, "read_into")(read)


def _build(strategy, seed):
    # DDP would otherwise add up a life's first gradients in another order.
    handlers = [DistributedDataParallelKwargs(find_unused_parameters=True)]
    return strategies.build(strategy, seed=seed, kwargs_handlers=handlers)


def _digest(accelerator, model, optimizer, scheduler):
    """Of the whole state, as the framework gathers it."""
    tensors = strategies.full_weights(accelerator, model)
    tensors |= strategies.full_optimizer_state(accelerator, model, optimizer)
    tensors |= dict(model.named_buffers()) | {"rng": torch.get_rng_state()}
    digest = hashlib.sha256(repr(scheduler.get_last_lr()).encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].numpy().tobytes())
    return digest.hexdigest()


def uninterrupted(trace_path, strategy, steps, digested_steps):
    """The oracle, which has no checkpointer."""
    dist.init_process_group("gloo")
    trace, step = Trace(trace_path, rank=dist.get_rank()), 0
    *job, loader = _build(strategy, seed=0)
    while step < steps:
        for batch in loader:
            loss = strategies.train_step(*job, batch)
            trace("step", step=(step := step + 1), loss=loss)
            if step in digested_steps:
                trace("state", step=step, digest=_digest(*job))
            if step == steps:
                break
    dist.barrier()


def _train(trace, folder, orders):
    """With no strikes in its orders it takes a few steps, saves to the run and ends."""
    life, campaign = orders["life"], orders["campaign"]
    is_striker = dist.get_rank() == orders["striker"]
    Striker(trace, orders["strikes"] if is_striker else [])
    _trace_reports(trace)
    _slow_and_trace_run(trace, orders["run"])
    # Only a fresh start has the uninterrupted run's seed: the rest must come by load.
    *job, loader = _build(campaign["strategy"], seed=0 if orders["is_fresh"] else life)
    with (
        window_if(campaign["has_window"]) as window,
        AsyncCheckpointer(
            job[0],
            orders["run"],
            every=RUN_EVERY,
            keep_last=3,
            timeout=60,
            local=LocalTier(folder, every=1, replicas=campaign["replicas"]),
            overlap=campaign["overlap"],
            **window,
        ) as checkpointer,
    ):
        step = 0
        if resumed := checkpointer.load():
            step = resumed.step
            trace("loaded", save=[resumed.metadata["life"], step], **resumed.metrics)
            trace("state", step=step, digest=_digest(*job))
        else:
            trace("loaded", save=None)
        last = step + (MOST_STEPS if orders["strikes"] else 2)
        for batch in checkpointer.batches(loader, epochs=10_000):
            loss = strategies.train_step(*job, batch)
            trace("step", step=(step := step + 1), loss=loss)
            if step == last:
                break
            checkpointer.maybe_save(step, metadata={"life": life})
        checkpointer.save(step, metadata={"life": life})
    assert not orders["strikes"], "the kill never came"
    trace("state", step=step, digest=_digest(*job))
    strategies.assert_sharded(campaign["strategy"], *job[:3])
    dist.barrier()


def _live(folder, trace_path):
    # A forked worker has its agent's handlers.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    dist.init_process_group("gloo", timeout=timedelta(minutes=5))
    orders = _await_orders(trace_path, node := Path(folder).name)
    trace = Trace(trace_path, life=orders["life"], rank=dist.get_rank(), node=node)
    try:
        _train(trace, folder, orders)
    except Exception:
        trace("error", text=traceback.format_exc())
        raise


if __name__ == "__main__":
    _live(*sys.argv[1:])
