"""Times our load of a DCP checkpoint against ``dcp.load``, on several numbers of ranks.

GPT-2 and its AdamW state are saved under FSDP2. Each load is a new job's, and the two
contenders take turns. Both must arrive at the same bytes.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.launch import Launcher
from benchmarks.spec import GIB, CannotRun, Samples, Spec

_CONTENDERS = ("asyncckpt", "dcp")
_FIGURES = {"restart": "a new job", "again": "once more"}


def compare(launcher: Launcher, spec: Spec, repeats: int) -> dict[str, Samples]:
    """Return each contender's seconds, which are those of its slowest rank."""
    found: dict[str, Samples] = {name: {} for name in _CONTENDERS}
    fingerprints = set()
    for repeat in range(repeats):
        for name in _CONTENDERS[:: -1 if repeat % 2 else 1]:
            ranks = launcher.run(replace(spec, contender=name))
            fingerprints.update(zip(*(r["fingerprint"] for r in ranks), strict=True))
            for figure in _FIGURES:
                seconds = max(rank[figure][0] for rank in ranks)
                found[name].setdefault(figure, []).append(seconds)
    if len(fingerprints) > 1:
        raise CannotRun("the loads did not restore the same state")
    return found


def report(launcher: Launcher, saved: Spec, options: argparse.Namespace) -> None:
    nbytes = sum(rank["bytes"][0] for rank in launcher.run(saved))
    print(
        f"{nbytes / GIB:.2f} GiB saved by DCP on {saved.ranks} ranks, {options.cache} "
        f"page cache. Median (least-most) of {options.repeats}, in seconds.\n\n"
        "| Ranks | Load | asyncckpt | dcp.load | Ratio |\n|---|---|---|---|---|"
    )
    for ranks in options.ranks:
        spec = replace(
            saved,
            trial="foreign_dcp.load",
            strategy="fsdp2" if ranks > 1 else "plain",
            ranks=ranks,
            data=options.cache,
        )
        found = compare(launcher, spec, options.repeats)
        for figure, label in _FIGURES.items():
            ours, theirs = (found[name][figure] for name in _CONTENDERS)
            ratio = statistics.median(ours) / statistics.median(theirs)
            cells = ranks, label, _spread(ours), _spread(theirs), f"{ratio:.2f}x"
            print("|", " | ".join(map(str, cells)), "|", flush=True)


def _spread(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.2f} ({min(seconds):.2f}-{max(seconds):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=float, default=1, help="GiB of state")
    parser.add_argument("--saved-ranks", type=int, default=2)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 1, 3])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cache", choices=("cold", "warm"), default="cold")
    parser.add_argument("--folder", help="on the disk to measure")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        log = Path(folder, "log")
        saved = Spec(
            "foreign_dcp.save",
            "dcp",
            folder,
            size=options.size,
            strategy="fsdp2" if options.saved_ranks > 1 else "plain",
            ranks=options.saved_ranks,
        )
        try:
            report(Launcher(log, timeout=600), saved, options)
        except CannotRun as error:
            sys.exit(f"{log.read_text()[-4000:]}\nThe benchmark failed: {error}")


if __name__ == "__main__":
    main()
