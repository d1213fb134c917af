import numpy as np
from models import text, write
from pairs import X, blocks, renamed, with_weights

from ortcheck.checks.reference import fingerprints, names
from ortcheck.checks.reference.files import Files
from ortcheck.checks.reference.interface import bridge
from ortcheck.checks.reference.pairing import Pairing
from ortcheck.graph.load import load
from ortcheck.runtime.trial import Sample


def equals(ort, converted, reference, inputs=X):
    model = load(write(converted), ort.folder)
    bridged = bridge(load(write(reference, "reference.onnx"), ort.folder), model).model
    sample = Sample("", inputs)
    return Pairing.of_equals(*Files(ort, bridged, model, [sample], None).sides(sample))


def inner(pairing):
    return {name: names.unmarked(twin) for name, twin in pairing.pairs.items() if name != twin}


def test_values_pair_tensors_up_to_a_fault_and_position_after_it(ort):
    converted = renamed(with_weights(blocks(2), w_down0=lambda w: -w))
    truth = {
        ours.output[0]: theirs.output[0]
        for ours, theirs in zip(converted.graph.node, blocks(2).graph.node, strict=True)
    }
    del truth["y"]
    pairing = equals(ort, converted, blocks(2))
    assert sorted(inner(pairing).values()) == ["norm0_out", "relu0_out", "up0_out"]
    assert inner(pairing.with_guesses(["y"])) == truth


def test_a_shared_name_does_not_outweigh_the_values(ort):
    interface = "g (float[N,T,16] x) => (float[N,T,16] y)"
    reference = text(interface + "{ a = Sin(x) b = Exp(a) y = Cos(b) }")
    converted = text(interface + "{ b = Sin(x) a = Exp(b) y = Cos(a) }")
    assert inner(equals(ort, converted, reference)) == {"b": "a", "a": "b"}


def test_pairs_that_come_in_opposite_orders_are_dropped(ort):
    interface = "g (float[N,T,16] x) => (float[N,T,16] y)"
    reference = text(interface + "{ p = Sin(x) q = Neg(p) y = Cos(q) }")
    converted = text(interface + "{ m = Neg(x) r = Sin(m) s = Neg(r) y = Cos(s) }")  # r is q, and s is p
    assert inner(equals(ort, converted, reference)) == {}


def test_a_mask_does_not_make_other_scores_look_equal():
    random = np.random.default_rng(0)
    one, other = (np.where(np.arange(128) % 2, -1e9, random.standard_normal(128)) for _ in range(2))
    rounded, unrelated = fingerprints.distances(one, np.array([one * (1 + 1e-7), other]))
    assert rounded < 1e-6 and unrelated > 0.3
