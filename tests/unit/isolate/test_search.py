from dataclasses import replace

import pytest
from models import text
from toys import TWO_FAULTS, Careless, Swapper, against, loaded, sample

from ortcheck.compare.judge import compare
from ortcheck.config.session_options import SessionOptions
from ortcheck.graph import tags
from ortcheck.isolate.fault import isolate
from ortcheck.isolate.search import find_faults
from ortcheck.isolate.severity import Policy
from ortcheck.results import Level, Origin


@pytest.fixture
def careless(ort):
    return Careless(ort, loaded(ort, TWO_FAULTS))


def test_a_mismatch_is_located_blamed_reduced_and_disguised(careless):
    comparison = against(careless.without(["cos_of_abs"]), sample())
    (mismatch,) = compare(comparison).mismatches
    fault = isolate(comparison, mismatch)
    assert (fault.culprits, fault.real_values) == (("sin_of_neg",), ())
    assert tags.labels(careless.model.proto, fault.nodes) == ("sin",)
    assert [node.op_type for node in fault.case.model.proto.graph.node] == ["Neg", "Sin"]


def test_every_fault_is_found_and_their_repair_is_right(careless):
    comparison = against(careless, sample())
    search = find_faults([comparison], Policy())
    assert sorted(fault.culprits for fault in search.errors) == [("cos_of_abs",), ("sin_of_neg",)]
    assert compare(comparison.against(search.repaired(careless))).agreement == "same"


@pytest.mark.parametrize(
    ("origin", "policy", "is_error"),
    [
        (Origin.GIVEN, Policy(), True),
        (Origin.EDGE, Policy(), False),
        (Origin.EDGE, Policy(strict=True), True),
        (Origin.ORDINARY, Policy(only_warns=True), False),
    ],
)
def test_the_policy_and_the_sample_decide_what_is_an_error(careless, origin, policy, is_error):
    search = find_faults([against(careless.without(["cos_of_abs"]), sample(0, origin))], policy)
    assert [fault.is_error for fault in search.faults] == [is_error]


def test_a_right_candidate_has_no_fault_and_is_conclusive(careless):
    right = careless.without(["cos_of_abs", "sin_of_neg"])
    search = find_faults([against(right, sample(0), sample(1))], Policy())
    assert (search.faults, search.inconclusive, search.skipped, search.why_incomplete()) == ([], {}, [], None)


def test_a_tool_needs_only_a_script_to_be_blamed(ort):
    tool = Swapper(ort, loaded(ort, TWO_FAULTS))
    (fault,) = find_faults([against(tool, sample())], Policy()).faults
    assert fault.culprits == ("Sin",)
    assert replace(tool, skipped=frozenset(["Sin"])) == fault.removed_from(tool)


def test_many_harmless_mismatches_make_no_error(ort, monkeypatch):
    count = 14
    outputs = ", ".join(f"float[N,4] y{i}" for i in range(count))
    sites = " ".join(f"a{i} = Neg(x) b{i} = Sin(a{i}) y{i} = Sub(b{i}, b{i})" for i in range(count))
    model = loaded(ort, text(f"g (float[N,4] x) => ({outputs}) {{ {sites} }}"))
    # No piece is cut out, so each wrong region is seen only through an output that it does not move.
    monkeypatch.setattr("ortcheck.isolate.fault.locate", lambda oracle, whole: whole)
    search = find_faults([against(Careless(ort, model, SessionOptions(Level.ALL)), sample())], Policy())
    assert (search.faults, len(search.harmless)) == ([], count)
