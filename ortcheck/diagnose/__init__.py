"""Why a model fails with no optimizer at work."""

from ortcheck.diagnose import support
from ortcheck.errors import UnsupportedError
from ortcheck.graph.model import Model
from ortcheck.inputs.generate import Drawn
from ortcheck.inputs.given import Given
from ortcheck.judge.difference import PLAIN, close, compare
from ortcheck.results import Finding
from ortcheck.runtime.trial import Failure
from ortcheck.search.hunt import Bench


def defects(model: Model, drawn: Drawn, given: Given, bench: Bench) -> list[Finding]:
    if drawn.failure:
        if lack := support.lack(drawn.failure):
            raise UnsupportedError(lack, drawn.failure.plain)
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
    if drawn.failure:
        return f"the model does not load ({drawn.failure.plain}); run ortcheck check on it."
    reason = next((failure.plain for failure in drawn.rejected.values()), "")
    return f"the model accepted none of the invented samples ({reason}); give --inputs, or sizes with --shape."


def _failure(failure: Failure, sample: str | None) -> Finding:
    nodes = [failure.node] if failure.node else []
    return Finding("model", "error", failure.kind, "disable", nodes=nodes, message=failure.plain, sample=sample)
