"""A job that saves at every step, and is killed at a moment that a seed chooses.

It appends all that it does to a trace, one JSON line at a time.
"""

import functools
import hashlib
import json
import os
import random
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from asyncckpt import AsyncCheckpointer
from asyncckpt.save import pipeline, prune
from tests.support import strategies
from tests.support.staging import window_if

# A save's parts run beside the next snapshot, so they are named first.
PHASES = {
    "prune": (prune, "prune"),
    "commit": (pipeline, "_commit"),
    "write": (pipeline, "write_share"),
    "snapshot": (AsyncCheckpointer, "save"),
    "load": (AsyncCheckpointer, "load"),
}
VICTIMS = ([0], [1], [0, 1])
MOST_STEPS = 8  # that a job takes before its kill


def fate(seed, number):
    """Kill ``number`` comes a ``share`` of the way through a phase's ``turn``."""
    chance = random.Random(f"{seed} {number}")
    aims = ("prune", "write", "commit", "prune", "write", "commit", "snapshot", "load")
    phase = aims[number % len(aims)]
    return {
        "phase": phase,
        "turn": 1 if phase == "load" else chance.randint(2, 3),
        "share": chance.random(),
        "victims": VICTIMS[(number + number // 6) % 3],
    }


class Trace:
    def __init__(self, path):
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._rank = dist.get_rank()

    def __call__(self, event, *details):
        os.write(self._file, f"{json.dumps([self._rank, event, *details])}\n".encode())


def read_trace(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def _arm(trace, doom):
    """Trace the phases, and set the kill off from within the chosen one."""
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    sys.setswitchinterval(0.0002)  # or the killer would be 5 ms late

    def kill(delay):
        time.sleep(delay)
        trace("kill", doom["victims"])
        for rank in reversed(doom["victims"]):  # this is rank 0, so it goes last
            with suppress(ProcessLookupError):
                os.kill(pids[rank], signal.SIGKILL)

    def traced(phase, function):
        seconds = []

        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            trace("enter", phase)
            aimed = doom and (phase, len(seconds) + 1) == (doom["phase"], doom["turn"])
            if aimed and dist.get_rank() == 0:
                delay = doom["share"] * min(seconds, default=0.03)
                threading.Thread(target=kill, args=(delay,)).start()
            start = time.monotonic()
            result = function(*args, **kwargs)
            seconds.append(time.monotonic() - start)
            trace("leave", phase)
            if phase == "commit":
                trace("committed", result[0].attempt.step)
            return result

        return wrapper

    for phase, (owner, name) in PHASES.items():
        setattr(owner, name, traced(phase, getattr(owner, name)))


def _digest(accelerator, model):
    weights = strategies.full_weights(accelerator, model).values()
    return hashlib.sha256(b"".join(w.numpy().tobytes() for w in weights)).hexdigest()


def uninterrupted(trace_path, strategy, steps):
    dist.init_process_group("gloo")
    trace, step = Trace(trace_path), 0
    accelerator, model, *rest, loader = strategies.build(strategy)
    while step < steps:
        for batch in loader:
            loss = strategies.train_step(accelerator, model, *rest, batch)
            step += 1
            trace("step", step, loss, _digest(accelerator, model))
    dist.barrier()


def train(trace_path, strategy, path, options, has_window, doom):
    """Without a ``doom`` it takes two steps and ends."""
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    trace = Trace(trace_path)
    trace("start")
    # Only a fresh start has the uninterrupted run's seed: the rest must come by load.
    seed = 1 if any(e[1] == "committed" for e in read_trace(trace_path)) else 0
    accelerator, model, *rest, loader = strategies.build(strategy, seed=seed)
    _arm(trace, doom)
    with (
        window_if(has_window) as window,
        AsyncCheckpointer(
            accelerator, path, storage_options=options, keep_last=1, **window
        ) as c,
    ):
        resumed = c.load()
        step = first = resumed.step if resumed else 0
        trace("loaded", step, _digest(accelerator, model))
        for batch in c.batches(loader, epochs=10_000):
            loss = strategies.train_step(accelerator, model, *rest, batch)
            step += 1
            trace("step", step, loss, _digest(accelerator, model))
            c.save(step)
            if step - first == (MOST_STEPS if doom else 2):
                break
    if doom:
        threading.Event().wait()  # the kill is on its way
    dist.barrier()


def _forget_addresses(restarts):
    """gloo would dial the dead job's ports. Our own stale keys stay, to be met."""
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    if os.environ["RANK"] == "0":
        for key in store.list_keys():
            if "default_pg" in key and "asyncckpt" not in key:
                store.delete_key(key.removeprefix("/"))
        store.set(f"forgotten/{restarts}", "")
    store.wait([f"forgotten/{restarts}"])


if __name__ == "__main__":  # under torchrun, which restarts it after each kill
    *arguments, dooms = json.loads(sys.argv[1])
    restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    _forget_addresses(restarts)
    dist.init_process_group("gloo")
    train(*arguments, dooms[restarts] if restarts < len(dooms) else None)
