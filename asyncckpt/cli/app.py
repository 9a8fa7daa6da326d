"""The commands' names, and how each failure becomes an exit code."""

from __future__ import annotations

import functools
import io
import sys
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version
from typing import Annotated, Any

import typer

from asyncckpt.cli.copy import copy
from asyncckpt.cli.diff import diff
from asyncckpt.cli.export import export
from asyncckpt.cli.gc import gc
from asyncckpt.cli.inspect import inspect
from asyncckpt.cli.ls import ls
from asyncckpt.cli.output import Exit, exit_code, print_json, silence_stdout, tell
from asyncckpt.cli.verify import verify
from asyncckpt.errors import CheckpointError, describe_error

app = typer.Typer(
    name="asyncckpt",
    help="List, check, compare, export, copy and clean up checkpoints.",
    epilog="Exit codes: 0 fine, 1 damage or a difference, 2 wrong usage, 3 no such "
    "checkpoint, 4 any other failure.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they can show local variables, and so credentials
    context_settings={"help_option_names": ["-h", "--help"]},
)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    app(prog_name="asyncckpt")


def _print_version(asked: bool) -> None:
    if asked:
        try:
            print(f"asyncckpt {version('asyncckpt')}")
        except PackageNotFoundError:
            print("asyncckpt (not installed)")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    pass


def _guarded(command: Callable[..., Exit]) -> Callable[..., Any]:
    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            code = _reported(command, arguments)
            sys.stdout.flush()
        except BrokenPipeError:
            silence_stdout()
            code = Exit.CLOSED_PIPE
        except KeyboardInterrupt:
            code = Exit.INTERRUPTED
        except OSError as error:  # such as output that goes to a full disk
            silence_stdout()
            tell(f"error: {error}")
            code = Exit.FAILED
        raise typer.Exit(code)

    return run


def _reported(command: Callable[..., Exit], arguments: dict[str, Any]) -> Exit:
    try:
        return command(**arguments)
    except CheckpointError as error:
        kind, message = describe_error(error)
        tell(f"error: {message}")
        if arguments["as_json"]:
            print_json({"error": kind, "message": message})
        return exit_code(error)


for _command in (ls, inspect, verify, diff, export, copy, gc):
    app.command()(_guarded(_command))
