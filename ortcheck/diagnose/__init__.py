"""Why a model fails with no optimizer at work."""

import re

from onnx import defs

from ortcheck.errors import UncheckedError
from ortcheck.graph.model import Model
from ortcheck.inputs.generate import Drawn
from ortcheck.inputs.given import Given
from ortcheck.judge.difference import PLAIN, close, compare
from ortcheck.results import Finding
from ortcheck.runtime.trial import Failure
from ortcheck.search.hunt import Bench

_LACKS = {
    r"Unsupported model IR version|Unknown model file format version": "the model's IR version",
    r"official support for domain|only \*guarantees\* support": "the model's opset",
    r"is not a registered function/op": "a custom operator of the model",
    r"Could not find an implementation|Failed to find kernel|NOT_IMPLEMENTED": "a kernel that the model needs",
}


def defects(model: Model, drawn: Drawn, given: Given, bench: Bench) -> list[Finding]:
    if drawn.failure:
        _raise_if_unsupported(drawn.failure, bench.runtime.version)
        return [_failure(drawn.failure, None)]
    for sample in given.samples:
        if sample in drawn.rejected:
            return [_failure(drawn.rejected[sample], sample.name)]
    for sample, expected in given.expected.items():
        for name, want in expected.items():
            got = drawn.accepted[sample][name]
            difference = compare(want.astype(got.dtype), got)
            tolerance = bench.tolerance
            if not close(want, got, tolerance.atol, tolerance.rtol) if tolerance else difference.size > PLAIN:
                message = f"{name} {difference}, compared with --expected"
                return [Finding("model", "error", difference.kind, "disable", message=message, sample=sample.name)]
    return []


def why_no_sample(drawn: Drawn) -> str:
    reason = next((failure.plain for failure in drawn.rejected.values()), "")
    return f"the model accepted none of the invented samples ({reason}); give --inputs, or sizes with --shape."


def _failure(failure: Failure, sample: str | None) -> Finding:
    nodes = [failure.node] if failure.node else []
    return Finding("model", "error", failure.kind, "disable", nodes=nodes, message=failure.plain, sample=sample)


def _raise_if_unsupported(failure: Failure, version: str) -> None:
    lack = next((what for pattern, what in _LACKS.items() if re.search(pattern, failure.message)), None)
    unknown = re.search(r"No Op registered for (\w+)", failure.message)
    if lack or (unknown and defs.has(unknown[1])):
        raise UncheckedError(
            f"onnxruntime {version} lacks {lack or 'an operator of the model'} ({failure.plain}); "
            "test a runtime that has it with --python."
        )
