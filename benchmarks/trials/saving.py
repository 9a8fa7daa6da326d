"""Saves and loads of a state that stands still."""

from __future__ import annotations

import gc
import os
import time
from collections import defaultdict
from urllib.parse import urlsplit

import psutil

from benchmarks import contenders, meters
from benchmarks.contenders.base import Contender
from benchmarks.job import Job, build
from benchmarks.spec import CannotRun, Samples, Spec


def save_and_load(spec: Spec) -> Samples:
    """A first save, some later ones, and cold loads of the last."""
    job, samples = build(spec), defaultdict(list)
    job.step()
    samples["bytes"].append(job.state_bytes())
    samples["tensors"].append(len(job.tensors()))
    kind = contenders.find(spec.contender)
    gc.collect()
    memory = meters.PeakMemory()
    contender = kind(job)
    await_idle()
    for step in range(spec.saves + 1):
        clear(job)
        job.change()
        for figure, value in timed_save(job, contender, step).items():
            samples[figure if step else f"first_{figure}"].append(value)
    samples["memory"].append(memory.extra_bytes())
    saved = job.fingerprint()
    samples["fingerprint"].append(saved)
    memory.forget_peak()
    for figure in ("load", "busy_load") if spec.busy else ("load",) * spec.saves:
        job.change()
        seconds, from_disk = _load(job, contender, busy=figure == "busy_load")
        samples[figure].append(seconds)
        samples["disk_read"].append(from_disk)
        if job.fingerprint() != saved:
            raise CannotRun("its load did not restore the saved state")
    if contender.host_memory:
        samples["window"].append(contender.host_memory)
        samples["window_save"] += samples["memory"]
        samples["window_load"].append(memory.extra_bytes())
    return samples


def restart(spec: Spec) -> Samples:
    """A new job's load: other weights, no optimizer state, and no warm memory."""
    job = build(spec, seed=1)
    kind, held = contenders.find(spec.contender), job.state_bytes()
    memory = meters.PeakMemory()
    contender = kind(job)
    samples = {"restart": [_load(job, contender, busy=False)[0]]}
    if contender.host_memory:
        moments = job.state_bytes() - held  # They are the job's own memory.
        samples["window_restart"] = [memory.extra_bytes() - moments]
    return samples | {"fingerprint": [job.fingerprint()]}


def count_bytes_sent(spec: Spec) -> Samples:
    """As the network interfaces count them, so other traffic can only add to it."""
    job, samples = build(spec), defaultdict(list)
    job.step()
    samples["bytes"].append(job.state_bytes())
    contender = contenders.find(spec.contender)(job)
    for step in range(spec.saves + 1):
        job.step()
        before = _bytes_sent()
        figures = timed_save(job, contender, step)
        job.meet()
        prefix = "" if step else "first_"
        samples[f"{prefix}sent"].append(_bytes_sent() - before)
        samples[f"{prefix}durable"].append(figures["durable"])
    _check_load(job, contender, spec.saves)
    return samples


def clear(job: Job) -> None:
    """Delete the trial's saves, if they are in a folder."""
    url = job.spec.url
    if job.accelerator.is_main_process and os.path.isdir(url):
        for name in os.listdir(url):
            meters.remove(f"{url}/{name}")


def check_restores(job: Job, contender: Contender, step: int) -> None:
    """Save once more, and require that a load brings back the same bits."""
    if contender.saves:
        contender.save(step)
        contender.wait()
        job.meet()
        _check_load(job, contender, step)


def _check_load(job: Job, contender: Contender, step: int) -> None:
    saved = job.fingerprint()
    job.change()
    contender.load(step)
    if job.fingerprint() != saved:
        raise CannotRun("its load did not restore the saved state")


def timed_save(job: Job, contender: Contender, step: int) -> dict[str, float]:
    job.meet()
    cpu, start = meters.cpu_seconds(), time.perf_counter()
    contender.save(step)
    job.settle()
    stall = time.perf_counter() - start
    with meters.gil_bound_loop(job.spec.busy):
        durable = contender.wait() - start
    figures = {"stall": stall, "durable": durable}
    if not job.spec.busy:
        figures["cpu"] = meters.cpu_seconds() - cpu
    job.meet()
    return figures


def _load(job: Job, contender: Contender, *, busy: bool) -> tuple[float, int]:
    meters.evict(job.spec.url)
    job.meet()
    with meters.gil_bound_loop(busy):
        read, start = meters.disk_bytes_read(), time.perf_counter()
        contender.load(job.spec.saves)
        job.settle()
        return time.perf_counter() - start, meters.disk_bytes_read() - read


def await_idle() -> None:
    """Stands for the steps before a first save, in which a contender may prepare."""
    for _ in range(300):
        before = meters.cpu_seconds()
        time.sleep(0.1)
        if meters.cpu_seconds() - before < 0.02:
            return


def _bytes_sent() -> int:
    counters = psutil.net_io_counters(pernic=True)
    host = urlsplit(os.environ.get("AWS_ENDPOINT_URL", "")).hostname
    loopback = host in ("127.0.0.1", "localhost")
    return sum(c.bytes_sent for nic, c in counters.items() if (nic == "lo") == loopback)
