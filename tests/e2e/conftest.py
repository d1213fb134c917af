import json

import pytest
from click.testing import CliRunner

from ortcheck.cli.commands import app
from ortcheck.runtime import releases


@pytest.fixture(scope="session")
def runtime():
    """`runtime("1.23.2")` is an interpreter with that release, and fails the test if it cannot be installed.

    Faults are pinned to releases, so that no later release can mend them.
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
