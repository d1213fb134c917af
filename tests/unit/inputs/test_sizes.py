"""Generated sizes are long enough for the strides and for real texts, and no longer."""

import pytest
from generated import INTEGERS, generator
from models import numbers

HALVE = "MaxPool<kernel_shape=[2], strides=[2]>"
STRETCHES = {
    "tiled": "u{k} = Tile(p{k}, repeats) g{k} = Slice(u{k}, first, length, last)",
    "gathered": "g{k} = Gather<axis=2>(p{k}, segments)",
    "resized": "g{k} = Resize(p{k}, , , shape)",
}
CONSTANTS = f"<{INTEGERS}, int64 ten = {{10}}, int64[1] last = {{2}}, int64[3] repeats = {{1,1,10}}>"


def stride(ort, body, inputs="float[1,1,T] x", constants=CONSTANTS):
    return generator(ort, f"g ({inputs}) => (float[] y) {constants} {{ {body} }}").sizer.stride


@pytest.mark.parametrize("stretch", STRETCHES)
def test_a_pool_on_a_side_branch_counts_once(ort, stretch):
    body = f"""h0 = {HALVE}(x) shape = Shape(h0) length = Shape<start=2>(h0) end = Squeeze(length)
        steps = Range(zero, end, one) segments = Div(steps, ten)"""
    for k in range(3):
        body += f" p{k} = AveragePool<kernel_shape=[10], strides=[10], ceil_mode=1>(h{k}) "
        body += STRETCHES[stretch].format(k=k) + f" h{k + 1} = Mul(g{k}, h{k})"
    assert stride(ort, f"{body} y = Relu(h3)") == 20


@pytest.mark.parametrize(
    "joining", ["j = Relu(other)", "j = ReduceMean(x)", "j = Slice(x, first, far, last, four)", "j = Resize(x, , , s)"]
)
def test_what_joins_the_main_path_does_not_shorten_its_stride(ort, joining):
    body = f"a = {HALVE}(x) b = {HALVE}(a) s = Shape(b) {joining} c = Add(j, b) y = {HALVE}(c)"
    constants = f"<{INTEGERS}, int64[1] last = {{2}}, int64[1] four = {{4}}, int64[1] far = {{9999}}>"
    assert stride(ort, body, "float[1,1,T] x, float[1] other", constants) == 8


def test_strides_on_different_axes_do_not_multiply(ort):
    body = f"a = MaxPool<kernel_shape=[3,1], strides=[3,1]>(x) b = Squeeze(a, last) c = {HALVE}(b) y = {HALVE}(c)"
    assert stride(ort, body, "float[1,1,3,T] x") == 4


def test_a_deep_and_wide_model_gets_a_length_that_it_can_afford(ort):
    pools = " ".join(f"h{k + 1} = MaxPool<kernel_shape=[2], strides=[2], ceil_mode=1>(h{k})" for k in range(200))
    sizer = generator(ort, f"g (float[1,4096,T] h0) => (float[] h200) {{ {pools} }}").sizer
    assert 64 < sizer.preferred(0, heavy=False).sizes["T"] <= 2**28 // (200 * 4096)


def text_model(after="y = Add(words, weights)", constants=""):
    return f"""g (int64[B,T] ids, float[B,S] mask) => (float[] y)
        <{INTEGERS}, float[50] table = {numbers(50)}{constants}>
        {{ words = Gather(table, ids) weights = Relu(mask) {after} }}"""


def shapes_of_ids(ort, source, **options):
    drawn = generator(ort, source, **options).draw()
    assert {sample.origin for sample in drawn.rejected} <= {"edge"}
    return [sample.values["ids"].shape for sample in drawn.accepted if sample.origin == "ordinary"]


@pytest.mark.parametrize(("options", "count"), [({}, 13), ({"samples": 3}, 3)])
def test_one_text_has_a_realistic_length(ort, options, count):
    *short, (rows, length) = shapes_of_ids(ort, text_model(), **options)
    assert (len(short) + 1, rows) == (count, 1)
    assert max(shape[1] for shape in short) < 40 < 128 < length


def test_the_long_text_stays_inside_the_table_of_positions(ort):
    after = "length = Shape<start=1>(ids) rows = Slice(places, first, length) y = Sum(words, rows, weights)"
    source = text_model(after, f", float[64] places = {numbers(64)}")
    assert 40 < max(length for _, length in shapes_of_ids(ort, source)) <= 64


def test_the_users_length_stands(ort):
    assert {length for _, length in shapes_of_ids(ort, text_model(), dim={"T": [9]})} == {9}


def test_a_synthesizer_gets_no_long_text(ort):
    source = text_model("h = Add(words, weights) y = Resize(h, , scales)", ", float[2] scales = {1, 256}")
    assert max(length for _, length in shapes_of_ids(ort, source)) < 40
