"""Runs the command in this process, on input that it must refuse."""

import contextlib
import io
import sys
from pathlib import Path
from unittest import mock

import pytest
from outside import without_progress

from ortcheck.cli import main


def refused(*words):
    """The one line that the command prints. It must exit with 2, name a next step, and write nothing."""
    before = set(Path().rglob("*"))
    out = io.StringIO()
    err = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["ortcheck", *map(str, words), "--out", "out"]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as stopped,
    ):
        main()
    line = without_progress(err.getvalue())
    assert (stopped.value.code, out.getvalue(), line.count("\n")) == (2, "", 1), line
    assert set(Path().rglob("*")) == before
    assert "; " in line
    return line
