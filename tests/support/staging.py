"""Stagers without a save around them, and a hold on those of real saves."""

import threading
from contextlib import contextmanager, nullcontext
from unittest import mock

from asyncckpt.format import hashes
from asyncckpt.runtime import options
from asyncckpt.save.memory import make_stager
from asyncckpt.save.plan import Planner
from asyncckpt.staging.stager import Stager


def staged(state, rank=0, *, planner=None, window=None, timeout=10):
    """A stager as `save` leaves it. In a window, nothing has been copied yet."""
    planner = planner or Planner()
    plan = planner.plan(state, rank)
    wanted = min(plan.buffer_bytes, window or plan.buffer_bytes)
    stager, _, _ = make_stager(state, plan, planner, wanted, timeout)
    stager.start()
    stager.copy_rest()
    stager.seal()
    return stager


def files_of(stager):
    """Each file's bytes, by number, as the writer gets them."""
    if stager._filler is None:
        stager.fill_ahead()
    files = {}
    for number in stager.order:
        with stager.file(number) as data:
            files[number] = bytes(data)
    stager.check()
    return [files[number] for number in sorted(files)]


@contextmanager
def tiny_window():
    """Yield options under which a few KiB of state take many files and two reads."""
    with (
        mock.patch.object(options, "LEAST_HOST_MEMORY", 0),
        mock.patch.object(hashes, "BLOCK_BYTES", 4096),
    ):
        yield {"host_memory": 16 << 10}


def window_if(is_wanted):
    return tiny_window() if is_wanted else nullcontext({})


@contextmanager
def copying_late():
    """The background makes deferred copies only at the fence, or after this block."""
    go_on, fill_ahead, fence = threading.Event(), Stager.fill_ahead, Stager.fence

    def held(stager):
        assert go_on.wait(900)
        fill_ahead(stager)

    def opening(stager):
        go_on.set()
        fence(stager)

    with mock.patch.multiple(Stager, fill_ahead=held, fence=opening):
        try:
            yield
        finally:
            go_on.set()
