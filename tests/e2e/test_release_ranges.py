"""A range of releases is whole, or the run says that it is not. The look-ups that fail use an empty local index."""

from pathlib import Path

import pytest
from models import HEALTHY, TODAY, write

import ortcheck
from ortcheck.batch import jobs
from ortcheck.config.settings import Settings
from ortcheck.runtime import releases


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(releases, "cache", lambda: tmp_path)


@pytest.fixture
def no_index(monkeypatch):
    Path("uv.toml").write_text("no-index = true\n")
    monkeypatch.setenv("UV_CONFIG_FILE", str(Path("uv.toml").absolute()))


def test_the_last_patch_is_looked_up_again():
    Path("1.23.txt").write_text("1.23.0")
    assert releases.resolve("1.23") == "1.23.2"


def test_a_range_whose_end_is_not_known_is_unchecked(no_index):
    (result,) = ortcheck.check(write(HEALTHY), ort="1.30..latest").results
    assert (result.verdict, result.runtime.version) == ("unchecked", "1.30..latest")


def test_a_range_that_ends_at_an_earlier_answer_says_so(no_index):
    Path("latest.txt").write_text(TODAY)
    targets = jobs.targets(Settings(ort=("1.30..latest",)))
    assert [target.release for target in targets] == ["1.30", "1.31", "1.32"]
    assert "may be incomplete" in targets[0].note
