"""The command line."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.gpu.report import Report
from benchmarks.gpu.runner import Runner
from benchmarks.gpu.sizes import SIZES

_CHECKS_SHARE = 0.45  # of the time, at most
_ENVIRONMENT = {
    "TEST_BACKEND": "",  # accelerate chooses it, as for any job
    "GLOO_SOCKET_IFNAME": "lo",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "HF_HUB_OFFLINE": "1",
}


def _default_size() -> str:
    if not torch.cuda.is_available():
        return "tiny"
    return (
        "full"
        if torch.cuda.get_device_properties(0).total_memory > 38 << 30
        else "small"
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gpu-report")
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    parser.add_argument(
        "--scratch", default=".", help="a folder on the disk to measure"
    )
    parser.add_argument("--size", choices=SIZES, help="by default, what the GPU holds")
    parser.add_argument("--seconds", type=float, default=500, help="the time limit")
    parser.add_argument("--only", default="", help="a pattern for the parts' names")
    arguments = parser.parse_args()
    start, size = time.monotonic(), SIZES[arguments.size or _default_size()]
    os.environ.update(_ENVIRONMENT)
    if size.device == "cuda":
        os.environ["TEST_START"] = "spawn"  # An import may have started CUDA.
    report = Report(arguments.out, size)
    with tempfile.TemporaryDirectory(
        prefix="gpu-report-", dir=arguments.scratch
    ) as top:
        runner = Runner(report, size, os.path.abspath(top), arguments.only)
        runner.check_all(start + _CHECKS_SHARE * arguments.seconds)
        runner.time_all(start + arguments.seconds)
    passed = sum(result.state == "passed" for result in report.results)
    print(*report.targets(), sep="\n")
    print(f"{passed} of {len(report.results)} passed. The report is {arguments.out}.")
    return 0 if 0 < passed == len(report.results) else 1


if __name__ == "__main__":
    sys.exit(main())
