"""Forks programs that end as a script does: through the interpreter's own exit.

A child of ``multiprocessing`` leaves by ``os._exit`` instead. See ``programs.py``.
"""

import importlib
import json
import os
import sys
from contextlib import redirect_stdout


def _preload():
    with redirect_stdout(sys.stderr):  # stdout carries the replies
        importlib.import_module("tests.support.preload")


def _serve():
    """Returns only in a child, with its orders."""
    for line in sys.stdin:
        orders = json.loads(line)
        if "poll" in orders:
            pid, status = os.waitpid(orders["poll"], os.WNOHANG)
            reply = os.waitstatus_to_exitcode(status) if pid else None
        elif (reply := os.fork()) == 0:
            return orders
        print(json.dumps(reply), flush=True)
    sys.exit()


def _run(orders):
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open(orders["log"], os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.stdout.reconfigure(line_buffering=True)
    os.environ.update(orders["environment"])
    module = importlib.import_module(orders["module"])
    getattr(module, orders["function"])(*orders["args"])


if __name__ == "__main__":
    _preload()
    _run(_serve())
