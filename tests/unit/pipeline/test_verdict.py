from pathlib import Path

import numpy as np
import pytest
from models import HEALTHY, write

from ortcheck.checks.base import Check
from ortcheck.checks.result import CheckResult, Results, SampleCoverage
from ortcheck.checks.task import Task
from ortcheck.config.settings import Settings
from ortcheck.pipeline import verdict
from ortcheck.results import OutputDifference


class Careless(Check):
    name = "--careless"

    def run(self, task, earlier):
        return None


@pytest.fixture
def task(ort):
    for name in "ab":
        np.savez(f"{name}.npz", x=np.ones((1, 4), "f4"))
    settings = Settings(inputs=(Path("a.npz"), Path("b.npz")), dim={"N": (8,)})
    return Task.open(write(HEALTHY), ort, settings, Path("out"))


def gaps(task, result):
    check = Careless()
    return verdict.gaps(task, [check], Results({check: result} if result else {}))


@pytest.mark.parametrize(("forgotten", "words"), [("b.npz", "b.npz was not judged"), ("--dim", "at --dim N=8")])
def test_a_check_must_judge_each_given_sample_and_each_named_size(task, forgotten, words):
    assert gaps(task, CheckResult(judged=SampleCoverage(task.samples))).reasons == []
    others = [sample for sample in task.samples if not sample.name.startswith(forgotten)]
    (reason,) = gaps(task, CheckResult(judged=SampleCoverage(others))).reasons
    assert reason.startswith("--careless was not checked") and words in reason


def test_what_a_default_check_leaves_out_is_only_a_note(task):
    found = gaps(task, CheckResult(unchecked="it did not start.", is_optional=True))
    assert (found.reasons, found.notes) == ([], ["--careless was not checked: it did not start."])


def test_a_check_that_did_not_run_is_no_pass(task):
    assert gaps(task, None).reasons == ["--careless was not checked."]


def test_a_difference_beyond_its_limit_is_no_pass_without_a_finding(task):
    result = CheckResult(differences=[OutputDifference("reference", "y", 11, 11, limit=0.1)])
    assert "in y (against reference) exceeds its limit" in gaps(task, result).reasons[0]
