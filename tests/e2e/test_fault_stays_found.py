"""The judge's principle: nothing unrelated that is added to a model excuses a fault, or makes one."""

import contextlib

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from models import NORM_CONSTANTS, TODAY, norm, numbers, text
from toys import against, loaded

from ortcheck.compare.judge import compare
from ortcheck.runtime.pool import trial_pool
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample
from ortcheck.variants import session

CONSTANTS = f"""{NORM_CONSTANTS}, float zero = {{0}}, float half = {{0.5}}, float third = {{0.3333}},
    float white = {{100}}, float step = {{0.05}}, uint8 origin = {{128}}, float[8,8] w = {numbers(64, 3, 0.4)},
    float[8] column = {{0,0,1e6,0,0,0,0,0}}, float[8] mask = {{0,-1e9,-1e9,0,-1e9,-1e9,-1e9,-1e9}},
    float[8] units = {{0,0,0,0,1e2,1e3,1e5,1e6}}"""


def wrong_exponent(is_faulty, bias):
    return norm("u", "h", "four" if is_faulty else "two").replace("shift", bias)


def sign_of_zero(is_faulty, bias):
    """Adding zero makes -0 into +0, and ONNX Runtime removes that Add. No region is wrong, only what follows."""
    added = "zero" if is_faulty else "half"
    return f"""kept = Relu(u) down = Neg(kept) sum = Add(down, {added}) steep = Mul(sum, four)
        inverse = Reciprocal(steep) angle = Atan(inverse) h = Add(angle, {bias})"""


FAULTS = [wrong_exponent, sign_of_zero]
BIASES = ["shift", "column", "mask", "units"]
BEFORE = {
    "nothing": "u = Tanh(x)",
    "a healthy region": f"{norm('x', 'early')} u = Tanh(early)",
}
BESIDE = {
    "nothing": "other = Neg(x)",
    "a healthy region": norm("x", "other"),
    "a float16 branch": "narrow = Cast<to=10>(x) sine = Sin(narrow) other = Cast<to=1>(sine)",
    "a float16 constant": "narrow = Cast<to=10>(third) wide = Cast<to=1>(narrow) other = Add(x, wide)",
    "a quantizer": "sine = Sin(x) q = QuantizeLinear(sine, step, origin) other = DequantizeLinear(q, step, origin)",
}
AFTER = {
    "nothing": ("float", "y = Neg({h})"),
    "a softmax": ("float", "y = Softmax({h})"),
    "a threshold": ("bool", "y = Greater({h}, half)"),
    "an ArgMax": ("int64", "bounded = Tanh({h}) mixed = MatMul(bounded, w) y = ArgMax<axis=1>(mixed)"),
    "an image": ("uint8", "unit = Sigmoid({h}) bright = Mul(unit, white) y = Cast<to=2>(bright)"),
    "a healthy region": ("float", "bounded = Tanh({h})" + norm("bounded", "y")),
}
OTHER_BRANCH = {
    "no If": None,
    "a Cast": "n2 = Cast<to=10>(u) s2 = Sin(n2) e = Cast<to=1>(s2)",
    "a quantizer": "s2 = Sin(u) q2 = QuantizeLinear(s2, step, origin) e = DequantizeLinear(q2, step, origin)",
}


def model_text(core, before, beside, after, other_branch):
    result = "h"
    if OTHER_BRANCH[other_branch]:
        result = "chosen"
        core = f"""chosen = If(yes) <then_branch = a () => (float[N,8] h) {{ {core} }},
            else_branch = b () => (float[N,8] e) {{ {OTHER_BRANCH[other_branch]} }}>"""
    element, ending = AFTER[after]
    return text(f"""g (float[N,8] x, bool yes) => ({element}[N,M] y, float[N,8] other) <{CONSTANTS}>
        {{ {BEFORE[before]} {core} {ending.format(h=result)} {BESIDE[beside]} }}""")


@pytest.fixture(scope="module")
def faulty_runtime(runtime, tmp_path_factory):
    running = Runtime(trial_pool(runtime(TODAY), 2), tmp_path_factory.mktemp("scratch"))
    with contextlib.closing(running):
        yield running


def judged(runtime, source, seed):
    """The mismatches and the doubts."""
    sample = Sample("", {"x": np.random.default_rng(seed).standard_normal((64, 8), "f4"), "yes": np.array(True)})
    judgement = compare(against(session.levels(runtime, loaded(runtime, source))[-1], sample))
    assert judgement.candidate.outputs(sample) is not None
    return judgement.mismatches, judgement.inconclusive


@settings(max_examples=25, suppress_health_check=list(HealthCheck))
@given(*map(st.sampled_from, [FAULTS, BIASES, *map(list, [BEFORE, BESIDE, AFTER, OTHER_BRANCH])]), st.integers(0, 99))
@example(wrong_exponent, "mask", "nothing", "nothing", "a softmax", "no If", 0)
@example(wrong_exponent, "column", "nothing", "a float16 constant", "nothing", "a Cast", 0)
@example(sign_of_zero, "shift", "a healthy region", "a healthy region", "a healthy region", "no If", 0)
@example(sign_of_zero, "column", "a healthy region", "a quantizer", "an image", "no If", 0)
def test_a_fault_stays_found_and_its_healthy_twin_passes(
    faulty_runtime, fault, bias, before, beside, after, other_branch, seed
):
    faulty, healthy = (
        model_text(fault(is_faulty, bias), before, beside, after, other_branch) for is_faulty in (True, False)
    )
    # Behind a softmax, a large column leaves nothing of the others, and this fault shows in outputs alone.
    is_erased = fault is sign_of_zero and after == "a softmax" and bias in ("column", "units")
    mismatches, _ = judged(faulty_runtime, faulty, seed)
    assert mismatches or is_erased
    assert judged(faulty_runtime, healthy, seed) == ([], {})
