from dataclasses import replace
from pathlib import Path

import pytest
from models import write
from toys import TWO_FAULTS, Careless, Swapper, against, loaded, sample

from ortcheck.compare.judge import compare
from ortcheck.config.session_options import DEFAULTS, SessionOptions
from ortcheck.isolate.search import find_faults
from ortcheck.isolate.severity import Policy
from ortcheck.repair.fewest import fewest_edits
from ortcheck.repair.proof import prove_file
from ortcheck.repair.repair import repair
from ortcheck.results import Level
from ortcheck.variants import session

FIXED = Path("fixed.onnx")


def unseen(attempt):
    return [sample(10 * attempt), sample(10 * attempt + 1)]


@pytest.fixture
def search(ort):
    careless = Careless(ort, loaded(ort, TWO_FAULTS), SessionOptions(Level.ALL))
    return find_faults([against(careless, sample())], Policy())


def test_the_fewest_edits_are_one_fence_for_each_site(search):
    plan = fewest_edits(search)
    assert sorted(edit.describe(search.model).split()[-1] for edit in plan.edits) == ["cos", "sin"]
    fenced = search.comparison.candidate.on(plan.model)
    assert compare(search.comparison.against(fenced)).agreement == "same"


def test_the_levels_get_a_model_and_session_options_both_proved_on_new_samples(search):
    repaired = repair(search, unseen, FIXED)
    assert (repaired.model_proof.holds, FIXED.exists(), repaired.new_samples) == (True, True, 2)
    assert repaired.session_proof.fix.options.disabled == {"sin_of_neg", "cos_of_abs"}


def test_a_tool_gets_its_result_without_the_guilty_step(ort):
    model = loaded(ort, TWO_FAULTS)
    comparison = against(Swapper(ort, model), sample())
    levels = find_faults(comparison.against_each(session.levels(ort, model)), Policy())
    repaired = repair(find_faults([comparison], Policy()), unseen, FIXED, levels)
    assert (repaired.session_proof, repaired.plan.edits) == (None, [])
    assert "Sin" in repaired.model_proof.fix.model.operators


def test_a_fix_that_is_not_proved_is_not_kept(ort):
    model = loaded(ort, TWO_FAULTS)
    comparison = against(Swapper(ort, model), sample())
    levels = find_faults(comparison.against_each(session.levels(ort, model)), Policy())
    search = find_faults([comparison], Policy())
    misjudged = replace(search, faults=[replace(search.faults[0], culprits=("Exp",))])
    repaired = repair(misjudged, lambda attempt: [], FIXED, levels)
    assert (repaired.model_proof, FIXED.exists()) == (None, False)


@pytest.mark.parametrize(("source", "holds"), [(TWO_FAULTS, True), (TWO_FAULTS.replace("Exp(", "Abs("), False)])
def test_a_proof_reads_the_file_back(search, source, holds):
    assert prove_file(search.comparison, write(source, FIXED), DEFAULTS, DEFAULTS).holds == holds
