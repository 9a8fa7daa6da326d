"""Raises an exception at each line of a call in turn, as a signal handler would."""

import contextlib
import itertools
import logging
import os
import sys
import threading
import zlib

import torch

import asyncckpt
from asyncckpt import interrupts, threads

_PACKAGE = os.path.dirname(asyncckpt.__file__) + os.sep
# What an interrupt does in these depends on the caller.
_HELPERS = {
    module.__file__
    for module in (
        *(interrupts, threads, threading, contextlib, logging),
        *(torch.autograd.grad_mode, torch.utils.hooks),
    )
}


class Interrupter:
    """Each ``call`` is interrupted at the first new point that ``is_wanted`` accepts.

    A point is a line of the package, or a line of a helper with the calls that lead to
    it from the package. The exceptions take their ``kinds`` in turn.
    """

    def __init__(self, kinds, is_wanted):
        self._kinds, self._is_wanted = itertools.cycle(kinds), is_wanted
        self._seen = set()
        self.points = []
        self.raised = None  # in the latest call

    def call(self, function):
        """Return what ``function`` returns or raises."""
        self.raised = None
        sys.settrace(self._enter)
        try:
            return function()
        except BaseException as error:
            return error
        finally:
            sys.settrace(None)

    def _enter(self, frame, event, argument):
        name = frame.f_code.co_filename
        # A helper counts only where the package calls it.
        while name in _HELPERS and not name.startswith(_PACKAGE):
            name = (frame := frame.f_back).f_code.co_filename
        return self._line if name.startswith(_PACKAGE) else None

    def _line(self, frame, event, argument):
        if event == "line" and (place := _place_of(frame)) not in self._seen:
            self._seen.add(place)
            if self._is_wanted(point := _text_of(place)):
                self.points.append(point)
                self.raised = next(self._kinds)(point)
                raise self.raised  # This also ends the tracing.
        return self._line


def one_in(count):
    """A fixed sample of the points."""
    return lambda point: zlib.crc32(point.encode()) % count == 0


def _place_of(frame):
    """The offset tells the line that opens a ``with`` from the one that closes it."""
    file = frame.f_code.co_filename
    caller = file in _HELPERS and _place_of(frame.f_back)
    return file, frame.f_lineno, frame.f_lasti, caller


def _text_of(place):
    file, line, offset, caller = place
    name = os.path.basename(file) if file in _HELPERS else file.removeprefix(_PACKAGE)
    here = f"{name}:{line}+{offset}"
    return f"{here} < {_text_of(caller)}" if caller else here
