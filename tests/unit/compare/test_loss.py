"""The measure of what a quantized or float16 model loses."""

import numpy as np
import pytest
from graphs import load
from models import text

from ortcheck.compare.metrics import scores
from ortcheck.compare.metrics.loss import HALF_LIMIT, QUANTIZED_LIMIT, LossMeasure, worst_loss
from ortcheck.results import Origin
from ortcheck.runtime.trial import Sample


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, "f4")


def passing_on(name="y", operator="Identity"):
    return text(f"g (float[] x) => (float[] {name}) {{ {name} = {operator}(x) }}")


def loss_of(ort, pairs, source=None, inputs=None, **options):
    """The worst loss of a model's one output. `pairs` has the exact and the lossy value for each sample."""
    model = load(ort, source or passing_on())
    (name,) = model.index.outputs
    runs = {}
    for number, (want, got) in enumerate(pairs):
        runs[Sample(str(number), {"x": want if inputs is None else inputs}, Origin.GIVEN)] = {name: want}, {name: got}
    return worst_loss(LossMeasure(ort, model, **options).of(runs))[1]


def test_the_loss_is_the_error_over_the_standard_deviation(ort):
    want, error = 3 * normal(1, 1000), 0.3 * normal(1, 1000, seed=1)
    assert loss_of(ort, [(want, want + error)]).size == pytest.approx(0.1, rel=0.1)
    assert loss_of(ort, [(want, want)]).size == 0


def test_an_offset_hides_nothing(ort):
    pressure = 1013 + normal(1, 200)
    assert loss_of(ort, [(pressure, np.full_like(pressure, 1013))]).size > 0.9


def test_one_number_near_zero_is_judged_on_the_scale_of_all_samples(ort):
    logits = np.float32([-4, 3, 0.001, 5, -2, 1, -6, 2]).reshape(-1, 1, 1)
    assert loss_of(ort, [(logit, logit + 0.02) for logit in logits]).size < 0.01


def test_scores_beside_boxes_in_pixels_have_a_scale_of_their_own(ort):
    want = np.concatenate([320 + 100 * normal(1, 4, 50), np.abs(normal(1, 1, 50)) / 4], axis=1)
    got = want.copy()
    got[:, 4] = 0
    loss = loss_of(ort, [(want, got)])
    assert loss.size > QUANTIZED_LIMIT and loss.text == "is constant at index 4 of axis 1, where it should vary"


def test_a_slice_may_be_further_off_than_the_whole(ort):
    want = normal(1, 32, 100)
    got = want.copy()
    got[:, 7] += 0.3 * normal(100, seed=1)
    assert loss_of(ort, [(want, got)]).size < QUANTIZED_LIMIT
    got[:, 7] += 0.6 * normal(100, seed=2)
    assert loss_of(ort, [(want, got)]).size > QUANTIZED_LIMIT


def test_changed_labels_are_counted_against_those_that_are_not_the_background(ort):
    mask = np.zeros((1, 40, 40), np.int64)
    mask[0, :5, :5] = 1
    source = text("g (int64[] x) => (int64[] y) { y = Identity(x) }")
    loss = loss_of(ort, [(mask, 0 * mask)], source)
    assert loss.size > QUANTIZED_LIMIT and loss.text == "changes in 100% of its labels other than 0"


@pytest.mark.parametrize("is_half", [False, True])
@pytest.mark.parametrize(("second", "is_tie"), [(2.999, True), (0, False)])
def test_a_near_tie_is_no_changed_label(ort, is_half, second, is_tie):
    source = text("g (float[N,3] x) => (int64[N] y) { y = ArgMax<axis=1, keepdims=0>(x) }")
    inputs = np.float32([[3, second, -3], [-1, 0, 4]])
    loss = loss_of(ort, [(np.array([0, 2]), np.array([1, 2]))], source, inputs, is_half=is_half)
    assert (loss.size == 0) if is_tie else (loss.size > QUANTIZED_LIMIT)


def test_in_float16_one_element_that_is_far_off_counts(ort):
    want = normal(1, 100_000)
    got = want.copy()
    got[0, 5] += 1
    assert loss_of(ort, [(want, got)], is_half=True).size > HALF_LIMIT > loss_of(ort, [(want, got)]).size


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_new_nan_or_infinity_is_beyond_every_limit(ort, value):
    want = normal(1, 100)
    assert loss_of(ort, [(want, np.where(np.arange(100) == 3, np.float32(value), want))]).size == np.inf


def test_a_cache_is_not_what_users_read():
    assert scores.without_kv_cache(["present.0.key", "logits", "present.29.value"]) == ["logits"]
    assert scores.without_kv_cache(["present.0.key"]) == ["present.0.key"]


@pytest.mark.parametrize("convert", [np.log, np.asarray], ids=["logits", "probabilities"])
def test_the_agreement_and_the_divergence_of_class_scores(ort, convert):
    want, got = np.array([[0.7, 0.3], [0.4, 0.6]]), np.array([[0.7, 0.3], [0.8, 0.2]])
    divergence = (0.4 * np.log(0.4 / 0.8) + 0.6 * np.log(0.6 / 0.2)) / 2
    runs = [({"scores": convert(want)}, {"scores": convert(got)})]
    assert scores.agreement(load(ort, passing_on("scores")), runs) == (0.5, pytest.approx(divergence, rel=0.01))


@pytest.mark.parametrize("as_scores", [False, True])
def test_a_rare_class_that_vanishes_is_beyond_the_limit(ort, as_scores):
    want = np.zeros((1, 100, 100), np.int64)
    want[0, :40], want[0, 90, :20] = 1, 2
    pair, source = (want, np.minimum(want, 1)), text("g (int64[] x) => (int64[] y) { y = Identity(x) }")
    if as_scores:
        pair, source = [np.eye(3, dtype="f4")[mask].transpose(0, 3, 1, 2) for mask in pair], passing_on("logits")
    loss = loss_of(ort, [pair], source)
    assert loss.size > QUANTIZED_LIMIT and loss.text == "loses 100% of class 2"


@pytest.mark.parametrize(
    ("name", "rows", "offsets", "lost"),
    [("y", 6, [1013], 1), ("y", 12, [0, 0, 0], 1), ("scores", 12, [0, 0, 0], 2), ("y", 12, range(950, 974), 19)],
)
def test_columns_that_became_constant_are_a_fault_on_few_rows_too(ort, name, rows, offsets, lost):
    want = np.float32(offsets) + normal(rows, len(offsets))
    want[:, lost:] *= 1000
    got = want.copy()
    got[:, :lost] = np.float32(offsets)[:lost]
    loss = loss_of(ort, list(zip(want[:, None], got[:, None], strict=True)), passing_on(name))
    assert loss.size > QUANTIZED_LIMIT and "is constant" in loss.text


def test_a_small_change_of_probabilities_has_a_small_loss(ort):
    want = np.float32([[0.01, 0.002, 0.001]])
    assert loss_of(ort, [(want, want + 0.02)], passing_on(operator="Sigmoid")).size == pytest.approx(0.02)


def detections(count, seed=0):
    """Rows of a box, a score and a class, the best first."""
    random = np.random.default_rng(seed)
    scores = np.linspace(0.9, 0.3, count)[:, None]
    return np.hstack([640 * random.random((count, 4)), scores, random.integers(0, 80, (count, 1))]).astype("f4")


def with_column(rows, column, change):
    rows = rows.copy()
    rows[:, column] = change(rows[:, column])
    return rows


@pytest.mark.parametrize("has_batch", [False, True])
@pytest.mark.parametrize(
    ("change", "is_right"),
    [
        (lambda rows: rows[[1, 0, *range(2, 20)]], True),
        (lambda rows: rows[:-1], True),
        (lambda rows: np.vstack([rows[:-1], detections(20, seed=1)[-1:]]), True),
        (lambda rows: rows[5:], False),
        (lambda rows: rows[:0], False),
        (lambda rows: with_column(rows, 4, np.zeros_like), False),
        (lambda rows: with_column(rows, 5, lambda ids: 79 - ids), False),
    ],
    ids=["swapped", "the last lost", "another last", "the best lost", "none left", "no scores", "other classes"],
)
def test_a_list_that_the_model_selects_is_compared_as_a_set(ort, has_batch, change, is_right):
    source = text("g (float[] x, bool[] keep) => (float[] y) { y = Compress<axis=0>(x, keep) }")
    pair = [rows[None] if has_batch else rows for rows in (detections(20), change(detections(20)))]
    size = loss_of(ort, [pair], source).size
    assert size < HALF_LIMIT if is_right else QUANTIZED_LIMIT < size < np.inf
