"""What releases offered. A line of ``surface.txt`` is never changed or removed.

``python -m tests.release.test_surface`` prints today's lines.
"""

import inspect
from pathlib import Path

import typer

import asyncckpt
from asyncckpt.cli.app import app
from asyncckpt.cli.output import Exit
from asyncckpt.data import Batches
from asyncckpt.integrations import lightning, transformers

PINNED = set(Path(__file__).with_name("surface.txt").read_text().splitlines())
# Programs are handed these, and never build one.
RETURNED = asyncckpt.Checkpoint, asyncckpt.PendingSave, Batches
# The frameworks' own methods.
OVERRIDES = {"get_resumed_dataloader", "on_exception", "setup", "teardown"}


def function_lines(name, function):
    """A line for each argument, so that adding one leaves the others as they are."""
    yield f"{name}()"
    arguments = inspect.signature(function).parameters.values()
    for at, argument in enumerate(a for a in arguments if a.name != "self"):
        text = argument.replace(annotation=argument.empty)
        place = "keyword" if argument.kind >= argument.KEYWORD_ONLY else f"#{at}"
        yield f"{name}({text}) {place}"


def class_lines(name, cls):
    yield f"class {name}"
    if issubclass(cls, Exception):
        yield from (f"{name} is a {base.__name__}" for base in cls.__bases__)
        return
    if "__init__" in vars(cls) and cls not in RETURNED:
        yield from function_lines(name, cls.__init__)
    members = dict.fromkeys(inspect.get_annotations(cls)) | dict(vars(cls))
    for member, value in members.items():
        is_protocol = member in ("__enter__", "__exit__", "__iter__", "__next__")
        if member in OVERRIDES or (member.startswith("_") and not is_protocol):
            continue
        if inspect.isfunction(value) and not is_protocol:
            yield from function_lines(f"{name}.{member}", value)
        else:
            yield f"{name}.{member}"


def command_lines(name, command):
    yield f"$ {name}"
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    for parameter in command.params:
        if parameter in arguments:
            yield f"$ {name} #{arguments.index(parameter)} {parameter.name}"
            continue
        takes = "" if parameter.is_flag else f" VALUE, by default {parameter.default}"
        for flag in (*parameter.opts, *parameter.secondary_opts):
            yield f"$ {name} {flag}{takes}"
        if parameter.envvar:
            yield f"$ {parameter.envvar}=VALUE {name}"
    for word, below in getattr(command, "commands", {}).items():
        yield from command_lines(f"{name} {word}", below)


def surface():
    prefixes = {asyncckpt: "", transformers: "transformers.", lightning: "lightning."}
    for module, prefix in prefixes.items():
        for name in module.__all__:
            value = getattr(module, name)
            lines = class_lines if inspect.isclass(value) else function_lines
            yield from lines(prefix + name, value)
    yield from class_lines("Batches", Batches)
    yield from command_lines("asyncckpt", typer.main.get_command(app))
    yield from (f"exit code {code.name} = {code.value}" for code in Exit)


def test_all_that_was_released_is_still_offered():
    assert PINNED
    assert sorted(PINNED - set(surface())) == []


def test_nothing_is_offered_by_accident():
    assert sorted(set(surface()) - PINNED) == []


if __name__ == "__main__":
    print(*surface(), sep="\n")
