"""`--verbose` and the log, with the check of a model replaced by a stand-in."""

import logging
import re
from pathlib import Path

import pytest

import ortcheck
from ortcheck.batch import jobs, log
from ortcheck.cli.commands import app
from ortcheck.config.settings import Settings
from ortcheck.errors import UsageError
from ortcheck.results import Result, RuntimeInfo, Verdict


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    def run(job, progress):
        progress("reading the model")
        logging.getLogger("ortcheck.runtime").debug("trial of %s", "node\n\x1b[2J")
        logging.getLogger("ortcheck.runtime").warning("a warning")
        return Result(str(job.model), "", RuntimeInfo("1.0"), Verdict.PASS)

    monkeypatch.setattr(jobs, "run", run)


def configuration():
    logger = logging.getLogger("ortcheck")
    return logger.level, logger.propagate, list(logger.handlers)


def test_the_log_has_versions_settings_and_steps_each_on_a_timed_line(capsys):
    ortcheck.check("m.onnx", seed=7, verbose=True)
    printed = capsys.readouterr()
    lines = printed.err.splitlines()
    assert printed.out == ""
    assert all(re.match(r" *\d+\.\d\ds [\w.]+: ", line) for line in lines)
    assert "onnxruntime" in lines[0] and "Python" in lines[0]
    assert "m.onnx" in lines[1] and "seed=7" in lines[1]
    assert ": reading the model\n" in printed.err
    assert "runtime: trial of node\\n\\x1b[2J\n" in printed.err


def test_the_flag_leaves_standard_output_as_it_was(capsys):
    app(["check", "m.onnx", "--json"], standalone_mode=False)
    quiet = capsys.readouterr()
    app(["check", "m.onnx", "--json", "--verbose"], standalone_mode=False)
    verbose = capsys.readouterr()
    assert verbose.out == quiet.out
    assert quiet.err == ""
    assert "reading the model" in verbose.err


def test_the_project_can_turn_it_on_and_the_caller_off(capsys):
    Path("pyproject.toml").write_text("[tool.ortcheck]\nverbose = true\n")
    ortcheck.check("m.onnx", verbose=False)
    assert capsys.readouterr().err == ""
    ortcheck.check("m.onnx")
    assert "reading the model" in capsys.readouterr().err


def test_tune_logs_too_and_an_error_leaves_logging_as_it_was(capsys):
    before = configuration()
    with pytest.raises(UsageError, match="one runtime"):
        app(["tune", "m.onnx", "--python", "a", "--python", "b", "--verbose"], standalone_mode=False)
    assert "python=a,b" in capsys.readouterr().err
    assert configuration() == before


def test_without_it_nothing_is_printed_even_where_logging_was_never_set_up(capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    ortcheck.check("m.onnx")
    assert capsys.readouterr() == ("", "")


def test_without_it_the_callers_own_logging_gets_the_records(caplog):
    with caplog.at_level(logging.DEBUG, "ortcheck"):
        ortcheck.check("m.onnx")
    assert {"reading the model", "a warning"} <= set(caplog.messages)


@pytest.mark.parametrize(("verbose", "shown"), [(False, ["starting", "a step"]), (True, [])])
def test_the_log_replaces_the_spinner(verbose, shown):
    spinner = []
    with log.logged_run({Path("m.onnx"): Settings(verbose=verbose)}, spinner.append) as step:
        step("a step")
    assert spinner == shown


def test_calls_that_overlap_print_each_line_once_and_leave_logging_as_it_was(capsys):
    before = configuration()
    first, second = (log.logged_run({Path("m.onnx"): Settings(verbose=True)}, print) for _ in range(2))
    first.__enter__()
    with second as step:
        step("both run")
        first.__exit__(None, None, None)
        step("one runs")
    printed = capsys.readouterr().err
    assert (printed.count("both run"), printed.count("one runs")) == (1, 1)
    assert configuration() == before
