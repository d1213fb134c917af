"""A small tensor that ONNX Runtime must read as it loads, such as the target of a Reshape, is in the external data.
ONNX Runtime itself saves such files if its threshold for external data is low. Storing it in the graph is exact.
"""

from collections.abc import Iterator

from onnx import ModelProto

from ortcheck.graph import weights
from ortcheck.graph.model import Model
from ortcheck.results import Kind, Stage
from ortcheck.rules import Evidence, Site

STAGE = Stage.MODEL


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    """Match if the file does not load for that reason. The working copy has its small tensors in the graph."""
    if model.source is None or evidence.samples:
        return
    failure = evidence.runtime.run(model.source, []).failure
    if failure and "external tensors" in failure.message and evidence.runtime.run(model, []).failure != failure:
        yield Site(frozenset(), kind=Kind.LOAD_ERROR)


def rewrite(proto: ModelProto, site: Site) -> None:
    """Leave the working copy as it is, as saving it is the edit."""


def describe(model: Model, site: Site) -> str:
    """What `rewrite` did."""
    return f"stored the tensors of under {weights.LARGE >> 10} KB in the graph"
