"""Candidates with faults of their own making, so that the search and the repair can be tested on any release."""

from dataclasses import dataclass, replace

import numpy as np
from models import text, write

from ortcheck.compare.comparison import Comparison
from ortcheck.graph import walk
from ortcheck.graph.load import load
from ortcheck.results import Origin
from ortcheck.runtime.trial import Sample
from ortcheck.variants.session import Session, unoptimized
from ortcheck.variants.tool import Tool

TWO_FAULTS = text("""g (float[N,4] x) => (float[N,4] y, float[N,4] z) {
    [tanh] a = Tanh(x) [neg] b = Neg(a) [sin] c = Sin(b) [exp] y = Exp(c)
    [atan] d = Atan(x) [abs] e = Abs(d) [cos] z = Cos(e) }""")
# For each step: a node of the second type that reads one of the first becomes the third.
REWRITES = {
    "harmless": ("Sin", "Exp", "Exp"),
    "sin_of_neg": ("Neg", "Sin", "Cos"),
    "cos_of_abs": ("Abs", "Cos", "Sin"),
}


@dataclass(frozen=True)
class Careless(Session):
    """A session whose optimizers are `REWRITES`."""

    def run(self, samples, timeout=None):
        proto = walk.copy(self.model.proto)
        maker = {name: node.op_type for node in proto.graph.node for name in node.output}
        fired = []
        for step, (first, second, new) in REWRITES.items():
            for node in proto.graph.node:
                if step not in self.options.disabled and node.op_type == second and maker.get(node.input[0]) == first:
                    node.op_type = new
                    fired.append(step)
        return replace(self.runtime.run(self.model.derive(proto), samples, save=True), fired=tuple(fired))

    def suspects(self, outcome):
        return [list(REWRITES)]


class Swapper(Tool):
    """An offline tool, with all that one needs."""

    title = "Swapper"
    setup = "import onnx\nsteps = ['Exp', 'Sin']"

    def script(self):
        swaps = {old: new for old, new in {"Exp": "Exp", "Sin": "Cos"}.items() if old not in self.skipped}
        return (
            "import onnx\nmodel = onnx.load(source)\n"
            f"for node in model.graph.node: node.op_type = {swaps!r}.get(node.op_type, node.op_type)\n"
            "onnx.save(model, target)\n"
        )


def sample(seed=0, origin=Origin.ORDINARY):
    return Sample(f"sample {seed}", {"x": np.random.default_rng(seed).standard_normal((3, 4), "f4")}, origin)


def loaded(runtime, source):
    return load(write(source, f"{abs(hash(source))}.onnx"), runtime.folder)


def against(candidate, *samples):
    """A candidate against its own model, unoptimized."""
    return Comparison(unoptimized(candidate.runtime, candidate.model), candidate, samples)


def two_files(runtime, source, changed, *samples):
    """One model against a changed one, as if an optimizer had made that."""
    reference, candidate = (unoptimized(runtime, loaded(runtime, one)) for one in (source, changed))
    return Comparison(reference, candidate, samples)
