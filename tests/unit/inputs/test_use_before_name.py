"""An input's role comes from how the graph uses it. Its name only breaks ties."""

from pathlib import Path

import pytest
from graphs import FUNCTION, LOCAL, load
from models import check_text, numbers, text

from ortcheck.inputs import given
from ortcheck.inputs.roles import Purpose, role_of
from ortcheck.inputs.usage import Usage

WEIGHTS = (
    f"<float[2,3,1,1] w = {numbers(6)}, float[9,2] table = {numbers(18)}, float one = {{1}}, float far = {{-1e4}}>"
)


@pytest.mark.parametrize(
    ("declared", "name", "body", "purpose"),
    [
        ("float[1,3,4,4]", "masked_image", "y = Relu({})", Purpose.DATA),
        ("float[1,3,4,4]", "mask_input", "y = Conv({}, w)", Purpose.DATA),
        ("int64[1,4]", "mask_tokens", "y = Gather(table, {})", Purpose.IDS),
        ("float[1,4]", "second", "off = Sub(one, {}) y = Mul(off, far)", Purpose.MASK),
        ("float[1,4]", "mask", "y = Mul({}, one)", Purpose.MASK),
    ],
)
def test_masks(ort, declared, name, body, purpose):
    model = load(ort, text(f"g ({declared} {name}) => (float[] y) {WEIGHTS} {{ {body.format(name)} }}"))
    assert role_of(Usage(model), name).purpose is purpose


def test_a_functions_default_attribute_counts(ort):
    source = f"""g (int64[N] ids) => (float[] y) {WEIGHTS} {{ y = local.Columns(table, ids) }}
        {FUNCTION} Columns <along: int = 1> (t, i) => (o) {{ o = Gather<axis: int = @along>(t, i) }}"""
    assert role_of(Usage(load(ort, text(source, domains=LOCAL))), "ids").limit == 2


def test_an_input_named_lst_is_not_polygraphys_format(ort):
    Path("in.json").write_text('{"lst": [[1, 2]]}')
    model = load(ort, text("g (float[1,2] lst) => (float[1,2] y) { y = Neg(lst) }"))
    assert given.read(model, [Path("in.json")], []).samples[0].values["lst"].tolist() == [[1, 2]]


@pytest.mark.parametrize(
    "source",
    [
        "g (float[N,2,3] theta, int64[4] size) => (float[N,H,W,2] y) { y = AffineGrid(theta, size) }",
        f"""g (float[7,N,4] x, int64[3] size) => (float[] y) <float[1,4,4] w = {numbers(16)}>
            {{ h = ConstantOfShape(size) y = RNN<hidden_size=4>(x, w, w, , , h) }}""",
        """g (float[N,2,4,4] x, int64[4] size) => (float[] y) { p, at = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
            y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, at, size) }""",
    ],
    ids=["AffineGrid", "RNN", "MaxUnpool"],
)
def test_a_shape_input_agrees_with_the_batch(source):
    result = check_text(text(source, 20), None, samples=4)
    assert (result.verdict, result.findings) == ("pass", [])
    assert len({str(sample.shapes) for sample in result.coverage.samples if sample.origin == "ordinary"}) > 1
