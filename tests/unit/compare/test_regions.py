"""Splitting two graphs into regions, and measuring one. Nothing here needs a worker."""

import numpy as np
import pytest
from models import text
from onnx import parser
from onnx.reference import ReferenceEvaluator

from ortcheck.compare.metrics.difference import Difference
from ortcheck.compare.regions import batches
from ortcheck.compare.regions.measurement import Activity, describe
from ortcheck.compare.regions.split import Regions, feeds, result_name
from ortcheck.graph import tags
from ortcheck.graph.model import Model

BASELINE = "[neg] a = Neg(x) [abs] h = Abs(a) [tanh] t = Tanh(h) [sin] s = Sin(t) [cos] y = Cos(s)"
OPTIMIZED = "h = Abs(x) t = Tanh(h) y = Exp(t)"


@pytest.fixture
def split(tmp_path):
    def model(body):
        proto = parser.parse_model(text(f"g (float[N] x) => (float[N] y) <float step = {{0.1}}> {{ {body} }}"))
        tags.add(proto)
        return Model(proto, tmp_path)

    return lambda baseline=BASELINE, optimized=OPTIMIZED: Regions(model(baseline), model(optimized))


def test_shared_names_are_the_cuts_and_only_rewritten_regions_are_changed(split):
    regions = split()
    assert (regions.cuts, list(regions.changed)) == ({"h", "t", "y"}, ["h", "y"])
    assert split(BASELINE, BASELINE).changed == {}


def test_a_region_reaches_back_to_the_cuts_before_it(split):
    regions = split()
    assert (regions.sources(regions.baseline, ["y"]), regions.needs(["h", "y"])) == (["t"], {"x", "h", "t", "y"})
    assert tags.labels(regions.baseline.proto, regions.tags("y", regions.baseline)) == ("sin", "cos")


def test_a_dropped_cut_joins_its_region_to_the_next(split):
    regions = split().without(["t", "h"])
    assert (list(regions.changed), regions.sources(regions.baseline, ["y"])) == (["y"], ["x"])


def test_regions_run_apart_each_on_the_values_that_it_is_given(split):
    regions = split()
    values = {"x": np.float32([-2]), "h": np.float32([7]), "t": np.float32([0])}
    model = regions.apart(regions.candidate, ["h", "y"], values)
    results = ReferenceEvaluator(model.proto).run([result_name("h"), result_name("y")], feeds(model, values))
    assert [result.item() for result in results] == [2, 1]


def test_a_tensor_that_is_only_quantized_is_no_cut(split):
    body = "r = Relu(x) q = QuantizeLinear(r, step) y = DequantizeLinear(q, step)"
    assert split(body, body).cuts == {"q", "y"}


def test_regions_that_do_not_fit_in_memory_together_are_split(split):
    regions = split()
    assert list(batches.split(regions, ["h", "y"], {})) == [["h", "y"]]
    assert list(batches.split(regions, ["h", "y"], dict.fromkeys("xhty", batches.MAX_ELEMENTS))) == [["h"], ["y"]]


@pytest.mark.parametrize(
    ("operand", "activity"),
    [([], Activity.EMPTY), ([np.nan] * 2, Activity.NAN), ([0, 0], Activity.FLAT), ([0, 1], Activity.VARIED)],
)
def test_a_measurement_says_what_the_region_had_to_work_on(operand, activity):
    x = np.float32(operand)
    assert describe("y", Difference(), x, x, [x]).activity is activity
