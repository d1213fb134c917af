"""What a release offered stays, and the help is quick."""

import inspect
import subprocess
import sys

import pytest

import ortcheck
from ortcheck.cli.commands import app

COMMON = "inputs shape dim samples seed atol rtol python ort provider custom-ops out json timeout"
RELEASED = {
    "check": f"{COMMON} expected tool model-type session strict no-fix junit markdown jobs scheduler version",
    "tune": COMMON,
    "optimizers": "python ort",
    "view": "",
}


@pytest.mark.parametrize("command", RELEASED)
def test_each_released_flag_is_still_there(command):
    flags = {flag for parameter in app.commands[command].params for flag in parameter.opts}
    assert flags >= {f"--{name}" for name in RELEASED[command].split()}


def test_each_released_keyword_is_still_there():
    keywords = set(RELEASED["check"].replace("-", "_").split()) - {"json", "version"}
    assert inspect.signature(ortcheck.check).parameters.keys() >= {"model", *keywords}
    assert list(inspect.signature(ortcheck.session).parameters)[:2] == ["model", "options"]


def test_help_imports_nothing_heavy():
    words = [sys.executable, "-X", "importtime", "-m", "ortcheck", "--help"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"onnx", "onnxruntime", "numpy"}
