"""Times our export and resume of a ZeRO-3 checkpoint against DeepSpeed's own tools.

GPT-2 and its AdamW state are saved by the engine. The contenders take turns, and must
arrive at the same bytes. Only our export is flushed to the disk within its time.
"""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.launch import Launcher
from benchmarks.meters import evict
from benchmarks.spec import GIB, CannotRun, Samples, Spec

_CONTENDERS = ("asyncckpt", "deepspeed")
_TRIALS = "foreign_deepspeed."


def export_command(spec: Spec) -> Samples:
    """As from a shell, with the start of Python and the imports."""
    target = f"{spec.url}/exported"
    arguments = ["-m", "asyncckpt", "export", spec.url, target, "--dtype", "float32"]
    if spec.contender == "deepspeed":
        script = f"{spec.url}/zero_to_fp32.py"
        arguments = [script, spec.url, target, "--safe_serialization"]
    if spec.data == "cold":
        evict(spec.url)
    start = time.perf_counter()
    with open(f"{spec.url}/log", "a") as log:
        process = subprocess.Popen([sys.executable, *arguments], stdout=log, stderr=log)
        _, process.returncode, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if process.returncode:
        raise CannotRun(f"the export by {spec.contender} failed")
    shutil.rmtree(target)
    return {"seconds": [seconds], "peak": [usage.ru_maxrss << 10]}


def export_call(launcher: Launcher, spec: Spec) -> Samples:
    return _alone(launcher, spec, "export")


def resume(launcher: Launcher, spec: Spec) -> Samples:
    seconds = 0.0
    if spec.contender == "deepspeed":
        seconds = _alone(launcher, spec, "convert")["seconds"][0]
    ranks = launcher.run(replace(spec, trial=_TRIALS + "resume"))
    shutil.rmtree(f"{spec.url}/universal", ignore_errors=True)
    return {
        "seconds": [seconds + max(rank["seconds"][0] for rank in ranks)],
        "fingerprint": [rank["fingerprint"][0] for rank in ranks],
    }


def _alone(launcher: Launcher, spec: Spec, trial: str) -> Samples:
    spec = replace(spec, trial=_TRIALS + trial, strategy="plain", ranks=1)
    return launcher.run(spec)[0]


def compare(
    label: str, trial: Callable[[Spec], Samples], spec: Spec, repeats: int
) -> None:
    found: dict[str, list[Samples]] = {name: [] for name in _CONTENDERS}
    for repeat in range(repeats):
        for name in _CONTENDERS[:: -1 if repeat % 2 else 1]:
            found[name].append(trial(replace(spec, contender=name)))
    everyone = (each for samples in found.values() for each in samples)
    if len({tuple(each.get("fingerprint", ())) for each in everyone}) > 1:
        raise CannotRun(f"{label}: the results differ")
    ours, theirs = ([each["seconds"][0] for each in found[n]] for n in _CONTENDERS)
    ratio = statistics.median(ours) / statistics.median(theirs)
    peaks = (
        [p for each in found[n] for p in each.get("peak", ())] for n in _CONTENDERS
    )
    memory = (f"{max(each) / 2**20:.0f}" if each else "" for each in peaks)
    cells = label, _spread(ours), _spread(theirs), f"{ratio:.2f}x", *memory
    print("|", " | ".join(cells), "|", flush=True)


def _spread(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.2f} ({min(seconds):.2f}-{max(seconds):.2f})"


def report(launcher: Launcher, spec: Spec, options: argparse.Namespace) -> None:
    nbytes = sum(rank["bytes"][0] for rank in launcher.run(spec))
    size, repeats = f"{nbytes / GIB:.2f} GiB", options.repeats
    compare(f"{size}: export, the command", export_command, spec, repeats)
    compare(f"{size}: export, the call", partial(export_call, launcher), spec, repeats)
    for ranks in options.ranks if spec.size == max(options.sizes) else ():
        label = f"{size}: resume on {ranks}"
        compare(label, partial(resume, launcher), replace(spec, ranks=ranks), repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sizes", type=float, nargs="+", default=[0.25, 1], help="GiB of state"
    )
    parser.add_argument("--saved-ranks", type=int, default=2)
    parser.add_argument("--ranks", type=int, nargs="*", default=[1, 3])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cache", choices=("cold", "warm"), default="cold")
    parser.add_argument("--folder", help="on the disk to measure")
    options = parser.parse_args()
    print(
        f"Saved by ZeRO-3 on {options.saved_ranks} ranks, {options.cache} page cache. "
        f"Median (least-most) of {options.repeats}, in seconds. Memory is the peak in "
        "MiB: of the whole command, or what the call adds.\n\n"
        "| Task | asyncckpt | DeepSpeed | Ratio | Our memory | Its memory |\n"
        "|---|---|---|---|---|---|"
    )
    for size in options.sizes:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            log = Path(folder, "log")
            spec = Spec(
                _TRIALS + "save",
                "deepspeed",
                folder,
                size=size,
                strategy="zero3",
                ranks=options.saved_ranks,
                data=options.cache,
            )
            try:
                report(Launcher(log, timeout=600), spec, options)
            except CannotRun as error:
                sys.exit(f"{log.read_text()[-4000:]}\nThe benchmark failed: {error}")


if __name__ == "__main__":
    main()
