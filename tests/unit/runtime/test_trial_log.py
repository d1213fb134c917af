"""Each trial leaves one line, which says what ran and what came of it."""

import logging
import re
from pathlib import Path

import numpy as np
import pytest
from models import HEALTHY, write

from ortcheck.config.provider import Provider
from ortcheck.config.session_options import SessionOptions
from ortcheck.graph.load import load
from ortcheck.results import Level
from ortcheck.runtime import trial_log
from ortcheck.runtime.trial import Sample

GOOD = Sample("good", {"x": np.ones((2, 4), "f4")})
TOO_WIDE = Sample("too wide", {"x": np.ones((2, 5), "f4")})


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.DEBUG, trial_log.logger.name)
    return lambda: [record.getMessage() for record in caplog.records if record.name == trial_log.logger.name]


def test_a_file_goes_by_its_name_and_a_remembered_trial_has_no_line(ort, lines):
    path = write(HEALTHY, "mine.onnx").absolute()
    ort.run(path, [GOOD])
    ort.run(path, [GOOD])
    (line,) = lines()
    assert re.fullmatch(r"trial of mine.onnx: level disable, 1 sample: ok in \d+\.\d{3} s", line)


def test_a_piece_goes_by_its_size_and_hash_and_a_failure_names_its_sample(ort, lines):
    model = load(write(HEALTHY), ort.folder)
    ort.run_uncached(model.derive(model.proto), [GOOD, TOO_WIDE])
    (line,) = lines()
    assert re.match(r"trial of 3 nodes #[0-9a-f]{8}: level disable, 2 samples: 1 ok, run-error on 'too wide'", line)
    assert "invalid dimensions" in line
    assert "\n" not in line


def test_every_option_that_is_not_the_default_is_named(lines):
    provider = Provider("CUDAExecutionProvider", {"device_id": "1"})
    options = SessionOptions(Level.ALL, threads=4, provider=provider).without(["B", "A"]).with_entry("key", "1")
    events = [{"failure": "crash", "message": "the process died with SIGSEGV"}]
    trial_log.log_trial(Path("m.onnx"), [], options, {"dirty_memory": True}, events, 0.25)
    assert lines() == [
        "trial of m.onnx: level all, without A B, key=1, threads 4, on CUDAExecutionProvider device_id=1, "
        "dirty memory, 0 samples: crash while loading (the process died with SIGSEGV) in 0.250 s"
    ]


def test_nothing_is_formatted_while_the_log_is_off(caplog):
    caplog.set_level(logging.INFO, trial_log.logger.name)
    untouchable = object()  # any attempt to describe it raises
    trial_log.log_trial(untouchable, untouchable, untouchable, untouchable, untouchable, 0)
    assert not caplog.records
