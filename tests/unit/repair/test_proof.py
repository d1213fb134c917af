import numpy as np
import pytest
from models import LOSSY, LOSSY_CONSTANTS, text, write
from toys import against

from ortcheck.graph.load import load
from ortcheck.repair.proof import prove_file
from ortcheck.results import Origin
from ortcheck.runtime.trial import Sample
from ortcheck.variants import session


@pytest.mark.parametrize(("outlier", "holds"), [(1, True), (1e4, False)])
def test_a_fix_is_also_run_with_the_trade_offs_that_it_ships_with(ort, outlier, holds):
    path = write(text(f"g (float[N,32] x) => (float[N,8] m) <{LOSSY_CONSTANTS}> {{ {LOSSY} }}"))
    default = session.levels(ort, load(path, ort.folder))[-1]
    precise = default.with_settings(default.offered_settings())
    x = np.random.default_rng(0).standard_normal((64, 32), "f4")
    x[:, 0] = outlier
    comparison = against(default, Sample("", {"x": x}, Origin.GIVEN))
    assert prove_file(comparison, path, precise.options, precise.options).holds
    assert prove_file(comparison, path, default.options, precise.options).holds == holds
