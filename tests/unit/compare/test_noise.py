"""The noise code, on onnx's numpy implementation, so that no worker is needed."""

import numpy as np
import pytest
from models import text
from onnx import numpy_helper, parser
from onnx.reference import ReferenceEvaluator

from ortcheck.compare.metrics.difference import EPS, difference_of
from ortcheck.compare.rounding import envelope, jitter, noise
from ortcheck.graph.model import Model
from ortcheck.runtime.trial import Outcome

X = np.random.default_rng(0).standard_normal(200).astype("f4")


class InNumpy:
    def run_uncached(self, model, samples):
        evaluator = ReferenceEvaluator(model.proto)
        runs = [evaluator.run(None, dict(sample.values)) for sample in samples]
        return Outcome(
            runs={s: dict(zip(model.index.outputs, r, strict=True)) for s, r in zip(samples, runs, strict=True)}
        )


def model_of(body, tmp_path, output="float"):
    return Model(parser.parse_model(text(f"g (float[N] x) => ({output}[N] y) {body}")), tmp_path)


def estimate(model, x, spoil):
    (want,) = ReferenceEvaluator(model.proto).run(None, {"x": x})
    got = spoil(want.copy())
    subject = noise.NoiseExperiment(InNumpy(), model, {"x": x}, {"y": want})
    return noise.estimate(subject, {"y": got}, {"y": difference_of(want, got)}, {"y": noise.Allowance()})["y"]


@pytest.mark.parametrize(("error", "is_explained"), [(8 * EPS, True), (1e-4, False), (0.1, False)])
def test_a_stable_function_may_be_off_by_a_few_roundings_only(tmp_path, error, is_explained):
    found = estimate(model_of("{ y = Tanh(x) }", tmp_path), X, lambda y: y * np.float32(1 + error))
    assert (found.is_explained, found.noise < 8 * EPS) == (is_explained, True)


def test_the_same_error_is_explained_where_the_function_magnifies_rounding(tmp_path):
    model = model_of("<float big = {1000}> { y = Sub(x, big) }", tmp_path)
    found = estimate(model, X + np.float32(1000.3), lambda y: y * np.float32(1 + 1e-4))
    assert (found.is_explained, found.noise > 1e-5) == (True, True)


@pytest.mark.parametrize(("flipped", "is_explained"), [([0], True), (range(1, 40), False)])
def test_a_label_may_flip_only_on_a_tie(tmp_path, flipped, is_explained):
    def flip(y):
        y[list(flipped)] ^= True
        return y

    x = X.copy()
    x[0] = 0.3
    model = model_of("<float limit = {0.3}> { y = Greater(x, limit) }", tmp_path, "bool")
    assert estimate(model, x, flip).is_explained == is_explained


def test_a_run_of_another_shape_is_no_noise():
    assert noise.deviation(X, [X[:5], X * np.float32(1.5)]).peak == pytest.approx(0.5)


@pytest.mark.parametrize(("wrong", "is_inside"), [(slice(0, 10), True), (slice(10, 20), False)])
def test_noisy_elements_excuse_only_themselves(wrong, is_inside):
    noisy, got = X.copy(), X.copy()
    noisy[:10] += 1
    got[wrong] += 0.5
    assert envelope.is_inside(X, got, difference_of(X, got), [noisy], margin=2, spare=0.05) == is_inside


def test_whole_numbers_stay_where_they_may_be_ids(tmp_path):
    x = np.float32([1, 2, 3, 4, 5, 6, 7, 8, 0.3])
    (sample,) = jitter.jittered_samples(model_of("{ y = Floor(x) }", tmp_path), {"x": x}, EPS, 1)
    assert (sample.values["x"] != x).tolist() == [False] * 8 + [True]


def test_weights_move_by_their_last_bit_and_scalars_stay(tmp_path):
    model = model_of("<float scale = {0.3}> { m = Mul(x, w) y = Mul(m, scale) }", tmp_path)
    model.proto.graph.initializer.append(numpy_helper.from_array(X, "w"))
    scale, w = map(
        numpy_helper.to_array, jitter.with_jittered_constants(model, jitter.is_weight, EPS).proto.graph.initializer
    )
    assert (scale, np.all(w != X), np.allclose(w, X, rtol=2 * EPS, atol=0)) == (np.float32(0.3), True, True)
