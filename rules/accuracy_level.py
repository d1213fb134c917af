"""A MatMulNBits with an accuracy_level is far more wrong than rounding its input to 8 bits explains, with and without
optimization. That happens when its scales are not an initializer, or when ONNX Runtime inserts a Cast for float16
scales. The kernel without an accuracy_level is right, but slower.

    MatMulNBits<accuracy_level=4>(x, packed, scales)  ->  MatMulNBits(x, packed, scales)
"""

from collections.abc import Iterator

from onnx import ModelProto

from ortcheck.compare.rounding.activations import RoundingLimit
from ortcheck.graph import tags, walk
from ortcheck.graph.model import Model, may_round_its_input
from ortcheck.isolate.minimal import minimal
from ortcheck.results import Stage
from ortcheck.rules import Evidence, Site

STAGE = Stage.MODEL
EXAMPLE = """
<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>
example (float[4,16] x, float[2] scales) => (float[4,2] y)
<uint8[2,1,8] packed = {17, 250, 3, 96, 141, 78, 200, 35, 119, 164, 9, 231, 60, 182, 47, 213}>
{
    y = com.microsoft.MatMulNBits<K=16, N=2, bits=4, block_size=16, accuracy_level=4>(x, packed, scales)
}
"""
_MAX_SAMPLES = 3  # each takes one or two more runs of a model that is usually large
_MESSAGE = "The outputs are far from those of the same model without an accuracy_level"


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    """Yield one site with the fewest nodes that must lose their accuracy_level for the outputs to be right.

    A model that is right with its shipped options is left to the check of the levels, which sees that difference.
    """
    if model.without_activation_rounding is model:
        return
    runtime, samples = evidence.runtime, evidence.given_first[:_MAX_SAMPLES]
    limit = RoundingLimit(runtime, model, samples)
    file = model.source or model
    if not samples or not limit.far_exceeded_on(runtime.run(file, samples)):
        return
    sample = limit.far_exceeded_on(runtime.run(file, samples, evidence.shipped))
    if sample is None:
        return

    def is_enough(nodes: list[int]) -> bool:
        proto = walk.copy(model.proto)
        rewrite(proto, Site(frozenset(nodes)))
        return not limit.far_exceeded_on(runtime.run_uncached(model.derive(proto), samples, evidence.shipped))

    candidates = sorted(tags.within(filter(may_round_its_input, walk.all_nodes(model.proto))))
    yield Site(frozenset(minimal(candidates, is_enough)), sample=sample, message=_MESSAGE)


def rewrite(proto: ModelProto, site: Site) -> None:
    """Remove the accuracy_level of the site's nodes."""
    for node in walk.all_nodes(proto):
        if tags.of(node) in site.nodes:
            kept = [attribute for attribute in node.attribute if attribute.name != "accuracy_level"]
            node.ClearField("attribute")
            node.attribute.extend(kept)


def describe(model: Model, site: Site) -> str:
    """Tell the user which nodes now compute in full precision."""
    return f"removed the accuracy_level of {site.label(model)}"
