import numpy as np
from models import text, write

from ortcheck.graph.load import load
from ortcheck.runtime.trial import Sample


def test_a_hang_is_tried_again_under_a_longer_limit(ort):
    source = text("""g (float[1] x, int64 trips) => (float[1] y) { y = Loop(trips, "", x) <body =
        b (int64 i, bool go, float[1] a) => (bool on, float[1] c) { on = Identity(go) c = Sin(a) }> }""")
    model, sample = load(write(source), ort.folder), Sample("", {"x": np.ones(1, "f4"), "trips": np.array(200_000)})
    assert ort.run(model, [sample], timeout=0.02).result(sample).kind == "hang"
    assert ort.run(model, [sample]).outputs(sample) is not None


def test_a_run_in_dirty_memory_is_a_trial_of_its_own_but_shares_the_saved_graph(ort):
    model = load(write(text("g (float[1] x) => (float[1] y) { y = Atan(x) }")), ort.folder)
    sample = Sample("", {"x": np.ones(1, "f4")})
    dirty = ort.run(model, [sample], save=True, dirty_memory=True)
    clean = ort.run(model, [sample], save=True)
    assert (clean.graph is dirty.graph, clean.outputs(sample) is dirty.outputs(sample)) == (True, False)
    assert ort.run(model, [sample], save=True, dirty_memory=True).outputs(sample) is dirty.outputs(sample)
