"""The command as a process: on a terminal, in a pipe, and without torch."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.cli.conftest import cli

COMMAND = [sys.executable, "-m", "asyncckpt"]
STYLE = re.compile(r"\x1b\[[0-9;]*m")


def on_terminal(*arguments, columns):
    ours, theirs = pty.openpty()
    environment = os.environ | {"COLUMNS": str(columns), "TERM": "xterm"}
    with subprocess.Popen(
        [*COMMAND, *arguments], stdout=theirs, stderr=theirs, env=environment
    ) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how Linux says that the other end has closed
            while chunk := os.read(ours, 1 << 16):
                shown += chunk
    os.close(ours)
    assert process.returncode == 0
    return STYLE.sub("", shown.decode())


@pytest.mark.parametrize("command", ["--help", "ls", "inspect", "verify", "gc"])
def test_torch_is_not_imported(original, command):
    arguments = [sys.executable, "-X", "importtime", *COMMAND[1:], command, original]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "asyncckpt.cli" in imported
    assert "torch" not in imported


def test_a_copy_shows_its_stages(original, tmp_path):
    shown = on_terminal("copy", original, tmp_path, columns=80)
    assert shown.index("copying") < shown.index("checking") < shown.index("Copied")


def test_names_and_metadata_stay_text(original):
    arguments = ("inspect", original, "--tensors")
    for shown in (on_terminal(*arguments, columns=200), cli(*arguments).out):
        assert r"[bold red]x[/]\x1b]0;title\x07\nforged" in shown
        assert r"model/[red]\x1b[2J" in shown
        assert "\x1b" not in shown


def test_a_narrow_terminal_keeps_the_columns_that_matter(original):
    lines = on_terminal("ls", original, columns=40).splitlines()
    assert max(map(len, lines)) <= 40
    assert [line.split()[:2] for line in lines[1:]] == [
        [step, "committed"] for step in ("10", "20", "30")
    ]


def test_progress_shows_only_on_a_terminal(original):
    assert "(3 of 3)" in on_terminal("verify", original, columns=80)
    assert cli("verify", original).err == ""


def test_a_closed_pipe_ends_it_quietly(original):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(
        [*COMMAND, "ls", original], stdout=writing, stderr=subprocess.PIPE
    )
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")
