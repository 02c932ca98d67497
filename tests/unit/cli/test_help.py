"""The help, shell completion and the progress line."""

import io
import subprocess
import sys
from pathlib import Path

import pytest

from backstop_cli import printing
from backstop_sandbox import waiting


@pytest.mark.parametrize("group", [[], ["sandbox"], ["config"]])
def test_no_summary_is_cut_short(cli, group):
    summaries = cli(*group, "--help").stdout.partition("Commands:\n")[2].splitlines()
    assert summaries
    assert [line for line in summaries if line.endswith("...") or not line.endswith(".")] == []


@pytest.mark.parametrize(("typed", "offered"), [("sta", ["status"]), ("status --wa", ["--watch"])])
def test_bash_completes_commands_and_flags(typed, offered, tmp_path):
    words = f"gpu-backstop {typed}"
    env = {"_GPU_BACKSTOP_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
    program = Path(sys.executable).with_name("gpu-backstop")
    result = subprocess.run([program], env=env | {"HOME": str(tmp_path)}, capture_output=True, text=True, check=False)
    assert result.stdout.split() == offered


@pytest.mark.parametrize("is_terminal", [True, False])
async def test_only_a_terminal_gets_a_progress_line_and_it_is_wiped(monkeypatch, is_terminal):
    monkeypatch.setattr(sys, "stderr", stderr := io.StringIO())
    stderr.isatty = lambda: is_terminal
    with printing.progress("Reading", after=0):
        await waiting.until("the line", lambda: "Reading: 0 s" in stderr.getvalue() or not is_terminal)
    assert stderr.getvalue()[-4:] == ("\r\x1b[K" if is_terminal else "")
