from toys import TWO_FAULTS, Careless, against, loaded, sample

from ortcheck.compare.judge import compare
from ortcheck.config.session_options import SessionOptions
from ortcheck.isolate.search import find_faults
from ortcheck.isolate.severity import Policy
from ortcheck.repair.fewest import fewest_edits
from ortcheck.results import Level


def test_the_fewest_edits_are_one_fence_for_each_site(ort):
    careless = Careless(ort, loaded(ort, TWO_FAULTS), SessionOptions(Level.ALL))
    search = find_faults([against(careless, sample())], Policy())
    plan = fewest_edits(search)
    assert sorted(edit.describe(search.model).split()[4] for edit in plan.edits) == ["cos", "sin"]
    assert compare(search.comparison.against(careless.on(plan.model))).agreement == "same"
