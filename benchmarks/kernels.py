"""Where does a release's kernel differ from its lowering?  python benchmarks/kernels.py [RELEASE [NODES]]

It tries so many random nodes of each family, 1000 by default, and prints the smallest for each kind of difference.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from onnx import printer

from ortcheck.batch import jobs
from ortcheck.config.settings import Settings
from ortcheck.rules.lowerings import NodeWithInputs, lowering_of
from ortcheck.rules.lowerings._cross_check import Conclusion, Disagreement, disagreement_on

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from random_nodes import ATTENTION_FAMILIES, FAMILIES

_TELLING = ("mode", "padding_mode", "coordinate_transformation_mode", "antialias", "output_shape")


def kind_of(disagreement: Disagreement) -> str:
    use = disagreement.use
    words = [use.node.op_type]
    words += [
        value if isinstance(value := use.attribute(name), str) else name for name in _TELLING if use.attribute(name)
    ]
    if use.attribute("auto_pad"):
        words.append(use.attribute("auto_pad").partition("_")[0])
    if max(use.attribute("dilations", [1])) > 1:
        words.append("dilated")
    if use.attribute("ceil_mode") and not use.attribute("auto_pad", "").startswith("SAME"):
        words.append("ceil_mode")
    how = (
        "refused"
        if disagreement.conclusion is Conclusion.REFUSED
        else f"wrong {disagreement.difference.kind}, {disagreement.conclusion.name.lower()}"
    )
    return f"{' '.join(words)}: {how}"


def described(use: NodeWithInputs) -> str:
    operands = [value.tolist() if value.ndim == 1 else value.shape for value in use.feeds.values()]
    return f"{printer.to_text(use.node)} on {operands}"


if __name__ == "__main__":
    release, count = (sys.argv[1:] or ["latest"])[0], int((sys.argv[2:] or [1000])[0])
    with jobs.opened(jobs.Target(release=release), Settings()) as runtime:
        for name, family in (FAMILIES | ATTENTION_FAMILIES).items():
            uses = [family(np.random.default_rng(seed)) for seed in range(count)]
            risky = [use for use in uses if lowering_of(use.node).is_risky(use.node)]
            kinds = defaultdict(list)
            for disagreement in filter(None, runtime.map(lambda use: disagreement_on(runtime, use), risky)):
                if disagreement.conclusion is not Conclusion.ON_A_TIE:
                    kinds[kind_of(disagreement)].append(disagreement.use)
            print(f"{name} on {runtime.version}: {sum(map(len, kinds.values()))} of {len(risky)} risky nodes differ")
            for kind, found in sorted(kinds.items()):
                print(f"  {len(found)} x {kind}\n    {described(min(found, key=lambda use: use.x.size))}", flush=True)
