"""A small tensor that ONNX Runtime needs while loading the model, such as the target shape of a Reshape, is stored in
the external data file. ONNX Runtime itself saves such files if its size threshold for external data is low. Storing the
tensor in the graph changes no value.

    Reshape(x, target in external data)  ->  Reshape(x, target in the graph)
"""

from collections.abc import Iterator

from onnx import ModelProto

from ortcheck.graph import weights
from ortcheck.graph.model import Model
from ortcheck.results import Kind, Stage
from ortcheck.rules import Evidence, Site

STAGE = Stage.MODEL


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    """Yield one site if the user's file fails to load because a small tensor is in its external data.

    ortcheck's working copy keeps small tensors in the graph, so the working copy must not fail in the same way.
    """
    if model.source is None or evidence.samples:
        return
    failure = evidence.runtime.run(model.source, []).failure
    if failure and "external tensors" in failure.message and evidence.runtime.run(model, []).failure != failure:
        yield Site(frozenset(), kind=Kind.LOAD_ERROR)


def rewrite(proto: ModelProto, site: Site) -> None:
    """Do nothing: the working copy already holds its small tensors in the graph, so saving that copy is the fix."""


def describe(model: Model, site: Site) -> str:
    """Tell the user which tensors were moved into the graph."""
    return f"moved the tensors smaller than {weights.LARGE >> 10} KB from the external data into the graph"
