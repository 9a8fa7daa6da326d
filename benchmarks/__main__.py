"""Measures asyncckpt beside the hardware's floor and its peers."""

from __future__ import annotations

import argparse
import json
import os
import platform
import signal
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from benchmarks import suites
from benchmarks.contenders import CONTENDERS
from benchmarks.launch import Launcher

_PACKAGES = (
    "asyncckpt torch accelerate deepspeed transformers torchsnapshot s3fs obstore "
    "s3torchconnector torch-checkpointing dlrover"
)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"of {', '.join(suites.SUITES)}; or all. Default: state",
    )
    add(
        "--size",
        type=_positive(float),
        metavar="GIB",
        help="of weights and AdamW state. Default: GPT-2's, 1.39; less in training",
    )
    add("--model", help="a causal LM on the Hub or in a folder, in place of --size")
    add(
        "--ranks",
        type=_positive(int),
        default=1,
        help="on this node. More than one shard with FSDP2, or make two stages",
    )
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add(
        "--url",
        help="a folder or bucket. Only new asyncckpt-bench-* folders in it are "
        "touched. Default: --out",
    )
    add(
        "--only",
        nargs="+",
        choices=CONTENDERS,
        metavar="NAME",
        help=f"of {', '.join(CONTENDERS)}",
    )
    add(
        "--baseline",
        type=_checkout,
        metavar="FOLDER",
        help="another checkout of asyncckpt, to run beside this one",
    )
    add(
        "--rounds",
        type=_positive(int),
        default=3,
        help="processes for each contender. Default: 3",
    )
    add(
        "--saves",
        type=_positive(int),
        default=2,
        help="in each, after the first. Default: 2",
    )
    add(
        "--timeout",
        type=_positive(float),
        default=600,
        metavar="SECONDS",
        help="for each. Default: 600",
    )
    add(
        "--out",
        type=Path,
        default=Path("build/bench"),
        help="for results.json, tables and plots. Default: build/bench",
    )
    add(
        "--append",
        action="store_true",
        help="add to a suite's earlier rounds in --out, instead of replacing them",
    )
    add("--report", action="store_true", help="run nothing: only redraw --out")
    add = parser.add_argument_group("training").add_argument
    add(
        "--data",
        help="a text file, a folder of them, or a Hub dataset NAME[:SUBSET] with a "
        "text column",
    )
    add(
        "--intervals",
        nargs="+",
        type=_positive(int),
        default=[2],
        metavar="STEPS",
        help="Default: 2",
    )
    add(
        "--seconds",
        type=_positive(float),
        default=20,
        help="of training for each contender, in each round. Default: 20",
    )
    add(
        "--batch-size",
        type=_positive(int),
        default=1,
        help="sequences on each rank. Default: 1",
    )
    add(
        "--context",
        type=_positive(int),
        default=32,
        help="tokens in each. Default: 32",
    )
    add = parser.add_argument_group("local and failures").add_argument
    add(
        "--tier",
        type=Path,
        default=Path("/dev/shm"),
        metavar="FOLDER",
        help="for the nodes' folders; local-disk uses --out. Default: /dev/shm",
    )
    add("--kills", type=_positive(int), default=6, help="in each round. Default: 6")
    add(
        "--between-kills",
        type=_positive(float),
        metavar="SECONDS",
        help="on average. Default: as long as seven saves to the bucket take",
    )
    add = parser.add_argument_group("small, many and resume").add_argument
    add(
        "--tensors",
        type=_positive(int, 8),
        default=10_000,
        help="Default: 10,000. many has three times as many",
    )
    add(
        "--samples",
        type=_positive(int, 10_000),
        default=10_000_000,
        help="Default: 10,000,000",
    )
    options = parser.parse_args(arguments)
    if unknown := set(options.suites) - {"all", *suites.SUITES}:
        parser.error(
            f"no suite {min(unknown)!r}: choose from {', '.join(suites.SUITES)}"
        )
    if options.report and not (options.out / "results.json").exists():
        parser.error(f"{options.out} holds no results.json")
    if options.device == "cuda" and (count := len(_gpus())) < options.ranks:
        parser.error(
            f"--ranks {options.ranks} needs as many GPUs, and there are {count}"
        )
    options.url = options.url or str(options.out)
    if "all" in options.suites:
        options.suites = list(suites.SUITES)
    return options


def main(arguments: list[str] | None = None) -> int:
    """Exits with 1 if asyncckpt could not run. A missed target is only reported."""
    from benchmarks import plots, report

    options = parse(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    file, failed = options.out / "results.json", False
    results = json.loads(file.read_text()) if file.exists() else {"suites": {}}
    launcher = Launcher(options.out / "ranks.log", options.timeout)
    for name in [] if options.report else options.suites or ["state"]:
        results["machine"] = _machine(options.device)
        records = results["suites"].get(name, []) if options.append else []
        for record in suites.run(name, options, launcher):
            records.append(record)
            results["suites"][name] = records
            file.write_text(report.as_json(results))
            is_ours = record["spec"]["contender"] in ("asyncckpt", "local")
            failed |= is_ours and "error" in record
    text = report.markdown(results)
    (options.out / "results.md").write_text(text)
    print(f"\n{text}")
    plots.draw(results, options.out)
    print(f"JSON, tables and plots are in {options.out}")
    return int(failed)


def _positive(kind: type, least: float = 1e-9) -> Any:
    def number(text: str) -> Any:
        if not kind(text) >= least:
            raise argparse.ArgumentTypeError(f"{text} is too small")
        return kind(text)

    return number


def _checkout(text: str) -> Path:
    if not Path(text, "asyncckpt", "__init__.py").is_file():
        raise argparse.ArgumentTypeError(f"{text} holds no package asyncckpt")
    return Path(text).absolute()


def _gpus() -> list[str]:
    import torch

    return [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]


def _machine(device: str) -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    versions = {"python": platform.python_version()}
    for name in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return {
        "cpu": names[0] if names else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory": psutil.virtual_memory().total,
        "gpus": _gpus() if device == "cuda" else [],
        "versions": versions,
    }


if __name__ == "__main__":
    if sys.platform != "linux":
        sys.exit("The benchmark needs Linux, for O_DIRECT and /proc.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that it cleans up
    sys.exit(main())
