"""Generated values suit the role that the graph gives each input."""

import numpy as np
from models import attention, numbers, text, write

from ortcheck.config.settings import Settings, interpret
from ortcheck.graph.load import load
from ortcheck.inputs.generated.generator import Generator


def draw(ort, source, origin="ordinary", **options):
    drawn = Generator(load(write(source), ort.folder), ort, Settings(**interpret(options))).draw()
    found = [sample.values for sample in drawn.accepted if sample.origin == origin]
    assert found
    return found


def test_ids_span_their_table_and_edge_samples_hold_negative_ones(ort):
    source = text(
        f"g (int64[B,S] t) => (float[B,S,1] y) <float[50,1] table = {numbers(50)}> {{ y = Gather(table, t) }}"
    )
    ids = np.concatenate([sample["t"].ravel() for sample in draw(ort, source)])
    assert (ids.min(), ids.max()) == (0, 49)
    assert min(sample["t"].min(initial=0) for sample in draw(ort, source, "edge")) == -1


def test_a_mask_is_known_by_its_use_and_comes_in_every_padding(ort):
    samples = draw(ort, attention())
    assert all(sample["x"].shape[:2] == sample["padding"].shape for sample in samples)
    ends = {(row[0], row[-1]) for sample in samples for row in sample["padding"]}
    assert ends == {(1, 1), (1, 0), (0, 1)}


def test_the_mask_of_a_cache_spans_past_and_new_tokens(ort):
    source = text(f"""g (int64[B,new] input_ids, float[B,total] attention_mask, int64[B,new] position_ids,
        float[B,old,2] past_keys) => (float[B,total] y) <float[9,2] table = {numbers(18)}> {{
        keys = Gather(table, input_ids) all = Concat<axis=1>(past_keys, keys)
        score = ReduceMean<axes=[2], keepdims=0>(all) y = Mul(score, attention_mask) }}""")
    for sample in draw(ort, source):
        past, new = sample["past_keys"].shape[1], sample["input_ids"].shape[1]
        assert sample["attention_mask"].shape[1] == past + new
        assert list(sample["position_ids"][0]) == list(range(past, past + new))


def test_switches_trips_lengths_and_settings(ort):
    source = text("""g (float[B,T] x, int64[B] lengths, int64 rate, int64 trips, bool flag, float[1] speed)
        => (float[B,T] y, bool wide, int64[B] same, bool other) <int64 usual = {16000}> {
        wide = Equal(rate, usual) same = Identity(lengths) other = Not(flag) slow = Div(x, speed)
        y = Loop(trips, "", slow) <body = b (int64 i, bool c, float[B,T] h) => (bool on, float[B,T] r)
            { on = Identity(c) r = Sin(h) }> }""")
    samples = draw(ort, source)
    assert {(int(s["rate"]), bool(s["flag"])) for s in samples} == {
        (r, f) for r in (16000, 8000) for f in (True, False)
    }
    assert {1, 2, 3} <= {int(sample["trips"]) for sample in samples}
    assert all(s["lengths"].max() == s["x"].shape[1] and 0.5 < s["speed"][0] <= 1 for s in samples)


def test_the_seed_decides_the_samples(ort):
    first, again, other = (draw(ort, attention(), seed=seed)[0]["x"] for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
