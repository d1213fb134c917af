"""The model imports operator sets that it does not use, at versions that this release of ONNX Runtime does not know.
ONNX Runtime adds such imports when it saves an optimized model. Removing them changes no value.

    opset_import: ["": 17, "ai.onnx.ml": 99]  ->  opset_import: ["": 17]
"""

from collections.abc import Iterator

from onnx import ModelProto

from ortcheck.graph import walk
from ortcheck.graph.model import Model
from ortcheck.results import Kind, Stage
from ortcheck.rules import Evidence, Site

STAGE = Stage.MODEL
EXAMPLE = """
<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 99]>
example (float[2] x) => (float[2] y) { y = Neg(x) }
"""


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    """Yield one site if the model does not load, and does load without its unused imports."""
    if evidence.samples or not _unused(model.proto) or not evidence.runtime.run(model, ()).failure:
        return
    site = Site(frozenset(), kind=Kind.LOAD_ERROR)
    proto = walk.copy(model.proto)
    rewrite(proto, site)
    if not evidence.runtime.run(model.derive(proto), ()).failure:
        yield site


def rewrite(proto: ModelProto, site: Site) -> None:
    """Remove the imports of all domains that no node uses."""
    unused = _unused(proto)
    for position in reversed(range(len(proto.opset_import))):
        if proto.opset_import[position].domain in unused:
            del proto.opset_import[position]


def describe(model: Model, site: Site) -> str:
    """Tell the user which imports were removed."""
    return f"removed the unused opset imports {', '.join(_unused(model.proto))}"


def _unused(proto: ModelProto) -> list[str]:
    used = {*walk.STANDARD_DOMAINS, *(node.domain for node in walk.all_nodes(proto))}
    return [entry.domain for entry in proto.opset_import if entry.domain not in used]
