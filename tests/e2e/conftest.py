import json
import platform
import shutil
import sys

import pytest
from click.testing import CliRunner

from ortcheck.cli.commands import app
from ortcheck.runtime import releases


@pytest.fixture(scope="session")
def runtime():
    """`runtime("1.23.2")` is an interpreter with that release, and fails the test if it cannot be installed.

    Faults are pinned to releases, so that no later release can fix them.
    """
    return releases.install


@pytest.fixture
def tune(monkeypatch):
    """What `ortcheck tune --json` prints, for a test that does not care which options are the fastest."""
    monkeypatch.setattr("ortcheck.variants.race.ROUNDS", 1)

    def run(*words):
        done = CliRunner().invoke(app, ["tune", "--json", *map(str, words)], catch_exceptions=False)
        return json.loads(done.stdout)

    return run


@pytest.fixture
def target(request, monkeypatch):
    """The name of a `--target` that can run here. `x86-avx2` is emulated even where the host could stand in for it."""
    name = request.param
    program = {"web": "npm", "x86-avx2": "qemu-x86_64"}.get(name)
    if program and not shutil.which(program):
        pytest.skip(f"needs {program}")
    if name != "web" and (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("needs Linux on x86-64")
    monkeypatch.setattr("ortcheck.runtime.targets._is_native", lambda name, host: False)
    return name
