"""`findings/` can be attached to a public issue."""

from pathlib import Path

import numpy as np
import outside
from models import EDGE_ONLY, TODAY, text, write


def holds(folder, array):
    return any(array.tobytes() in path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())


def test_a_reproducer_that_needs_real_values_is_private(runtime):
    x = np.float32([1.2345, 0, 6.789, 4.321])
    np.savez("in.npz", x=x)
    done = outside.command(write(EDGE_ONLY), "--inputs", "in.npz", "--python", runtime(TODAY), "--out", "out")
    assert "Do not publish out/private/1" in done.stdout and not Path("out/findings").exists()
    assert holds("out/private/1", x) or holds("out/private/1", -x)


def test_a_single_id_is_replaced_too(runtime):
    source = text(
        "g (int64 id, int64[4] b) => (int64[P,Q] y) <int64[1,1] one = {1}> { r = Div(one, id) y = Mul(r, b) }"
    )
    customer = np.array(48151623)
    np.savez("in.npz", id=customer, b=np.arange(4))
    outside.command(write(source), "--inputs", "in.npz", "--python", runtime(TODAY), "--out", "out")
    assert Path("out/findings/1/inputs.npz").exists() and not holds("out/findings", customer)
