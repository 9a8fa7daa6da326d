"""Runs every part in processes of its own, so that none can stop the others."""

from __future__ import annotations

import os
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu import edges, lost_time, resume
from benchmarks.gpu.contenders import CONTENDERS
from benchmarks.gpu.report import Report, Result
from benchmarks.gpu.sizes import Size
from tests.cuda import checks
from tests.support.ranks import run_ranks

_CHECK_SECONDS = 90  # for one launch
_LEAST_SECONDS = 10  # With less time left, nothing more is started.

Launch = Callable[..., list[Any]]  # takes the ranks, a function and its arguments


class OutOfTime(Exception):
    pass


class Runner:
    def __init__(self, report: Report, size: Size, scratch: str, only: str) -> None:
        self._report, self._size = report, size
        self._scratch, self._only = scratch, only

    def check_all(self, deadline: float) -> None:
        """Side by side, since these measure no time."""
        parts = [
            ("Exact resume", str(c), partial(self._resume, c)) for c in resume.CASES
        ]
        parts[6:6] = [
            ("Beside CUDA", _title(check), partial(_alone, check, self._size))
            for check in edges.CHECKS
        ]
        device = torch.device(self._size.device, 0)
        parts += [
            ("Snapshots", _title(check), partial(_alone, check, device))
            for check in checks.CHECKS
            if check is not checks.check_ddp_and_fsdp2_on_real_ranks
        ]
        with ThreadPoolExecutor(min(max((os.cpu_count() or 1) // 2, 1), 8)) as threads:
            for section, name, part in parts:
                threads.submit(self.run, section, name, part, deadline, _CHECK_SECONDS)

    def time_all(self, deadline: float) -> None:
        names = [name for name in CONTENDERS if re.search(self._only, name)]
        for number, name in enumerate(names):
            share = (deadline - time.monotonic()) / (len(names) - number)
            part = partial(self._time, name, share)
            self.run("Lost time", name, part, deadline, 3 * share)
        rates = partial(_alone, edges.rates_of_this_machine, self._size)
        self.run("Lost time", "rates of this machine", rates, deadline, _CHECK_SECONDS)

    def _resume(self, case: resume.Case, launch: Launch, folder: str) -> None:
        went_on, resumed = (
            launch(2, resume.train, case, self._size.device, folder, resumes)
            for resumes in (False, True)
        )
        assert resumed == went_on, f"the losses were {went_on}, and then {resumed}"

    def _time(self, name: str, seconds: float, launch: Launch, folder: str) -> str:
        (figures,) = launch(0, lost_time.measure, name, self._size, folder, seconds)
        self._report.figures[name] = figures
        return ", ".join(f"{k} {figures[k]:.3f} s" for k in ("lost", "durable", "load"))

    def run(
        self,
        section: str,
        name: str,
        part: Callable[[Launch, str], str | None],
        deadline: float,
        most_seconds: float,
    ) -> None:
        if not re.search(self._only, name):
            return
        with tempfile.TemporaryDirectory(
            dir=self._scratch, ignore_cleanup_errors=True
        ) as top:
            log, folder = Path(top, "log"), Path(top, "run")
            log.touch()
            folder.mkdir()

            def launch(ranks: int, *call: Any) -> list[Any]:
                if (left := deadline - time.monotonic()) < _LEAST_SECONDS:
                    raise OutOfTime
                timeout = min(left, max(most_seconds, _LEAST_SECONDS))
                return run_ranks(ranks, _logging_to, log, *call, timeout=timeout)

            try:
                result = Result(
                    section, name, "passed", part(launch, str(folder)) or ""
                )
            except OutOfTime:
                result = Result(section, name, "NOT RUN", "no time was left")
            except Exception as error:
                text = (str(error).strip() or repr(error)).splitlines()[-1][:300]
                output = log.read_text(errors="replace")[-4000:]
                result = Result(section, name, "FAILED", text, f"{error}\n{output}")
        self._report.add(result)


def _alone(check: Callable[..., Any], what: object, launch: Launch, folder: str) -> Any:
    return launch(0, check, what, folder)[0]


def _title(check: Callable[..., Any]) -> str:
    return check.__name__.removeprefix("check_").replace("_", " ")


def _logging_to(log: Path, function: Callable[..., Any], *args: Any) -> Any:
    with open(log, "a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    return function(*args)
