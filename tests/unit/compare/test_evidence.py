"""Which outputs can show a fault. Nothing here needs a worker."""

import numpy as np
import pytest
from models import text
from onnx import parser

from ortcheck.compare.evidence import why_no_evidence
from ortcheck.graph.model import Model
from ortcheck.runtime.trial import Sample

SOURCE = text("""g (float[N,2] x) => (float[N,2] scores, int64[N] label, float[N,2] boxes, int64[2] size)
    <float[2] w = {1, 2}> { scores = Tanh(x) label = ArgMax<axis=1, keepdims=0>(scores)
    boxes = Mul(x, w) size = Shape(x) }""")
VARIED = [np.float32([[i, i + 1]]) for i in range(3)]
ZEROS = [np.zeros((1, 2), "f4")] * 3
ONE_LABEL = [np.int64([1])] * 3


def reason(tmp_path, inputs=VARIED, **outputs):
    runs = {Sample("", {"x": x}): {name: values[i] for name, values in outputs.items()} for i, x in enumerate(inputs)}
    return why_no_evidence(Model(parser.parse_model(SOURCE), tmp_path), runs)


@pytest.mark.parametrize(
    ("boxes", "words"),
    [
        ([np.zeros((0, 2), "f4")] * 3, "boxes is empty"),
        ([np.full((1, 2), np.nan, "f4")] * 3, "NaN or infinity in boxes"),
        (ZEROS, "boxes is the same"),
        ([np.float32([[3, 4]] * rows) for rows in (1, 2, 3)], "boxes is the same"),
    ],
)
def test_one_output_that_shows_nothing_is_not_covered_by_another(tmp_path, boxes, words):
    assert words in reason(tmp_path, scores=VARIED, boxes=boxes)


def test_one_sample_that_fills_an_output_is_enough(tmp_path):
    assert reason(tmp_path, boxes=[np.zeros((0, 2), "f4")] * 2 + VARIED[:1]) is None


def test_an_output_that_depends_on_no_value_may_stay_the_same(tmp_path):
    assert reason(tmp_path, scores=VARIED, size=[np.int64([1, 2])] * 3) is None


def test_samples_that_are_alike_cannot_show_an_output_to_be_constant(tmp_path):
    assert reason(tmp_path, inputs=ZEROS, scores=ZEROS) is None


def test_a_label_that_stays_the_same_is_covered_by_its_scores_and_not_without_them(tmp_path):
    assert reason(tmp_path, scores=VARIED, label=ONE_LABEL) is None
    assert "label is the same" in reason(tmp_path, label=ONE_LABEL)
    assert reason(tmp_path, inputs=VARIED[:2], label=ONE_LABEL) is None
